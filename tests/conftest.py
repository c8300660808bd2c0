import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.lab")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The quick tests first."""
    items.sort(key=lambda item: ["unit", "cluster", "hosts"].index(item.path.parent.name))
