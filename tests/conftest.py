import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.lab")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# So that two workers end together, and the shared cluster, which runs on until the end, is not left idle for long.
ORDER = ("test_day_two", "test_mirror", "shared", "test_hosts", "test_sites")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests tell one story, so they stay on one worker; and so do all files that use the shared cluster."""
    sharing = {item.path for item in items if "mq_cluster" in item.fixturenames}

    def group(item):
        return "shared" if item.path in sharing else item.path.stem

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
    items.sort(key=lambda item: (*ORDER, group(item)).index(group(item)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A cluster is gone by the time anyone reads a failure, so the report takes its complaints along."""
    report = yield
    for lab in item.funcargs.values() if report.when == "call" and report.failed else ():
        if hasattr(lab, "complaints"):
            report.sections.append((f"warnings and errors of {lab.name}", lab.complaints()))
    return report
