"""The fixtures mq_cluster and mq_vhost. Until a test asks for one, nothing else of mqdeploy is imported."""

import os
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from deployer.pytest_plugin.cluster import MqCluster, MqVhost

_RUN = pytest.StashKey[str]()
_CLUSTER = pytest.StashKey["MqCluster"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mqdeploy")
    group.addoption("--mq-spec", metavar="PATH", help="the spec for mq_cluster; by default three brokers and a VIP")
    group.addoption("--mq-logs", metavar="DIR", default="mq-logs", help="where a failed test's cluster logs go")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_RUN] = getattr(config, "workerinput", {}).get("mq_run") or os.urandom(4).hex()


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """xdist's workers share one cluster."""
    node.workerinput["mq_run"] = node.config.stash[_RUN]


def pytest_unconfigure(config: pytest.Config) -> None:
    if _RUN in config.stash and not hasattr(config, "workerinput"):
        from deployer.pytest_plugin.runs import Run

        Run(config.stash[_RUN]).finish()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and "mq_cluster" in getattr(item, "fixturenames", ()) and _CLUSTER in item.config.stash:
        folder = item.config.invocation_params.dir / item.config.getoption("--mq-logs")
        report.sections.append(("mqdeploy", item.config.stash[_CLUSTER].save_logs(folder, item.nodeid)))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    if "mq_cluster" not in getattr(item, "fixturenames", ()):
        return (yield)
    from deployer.pytest_plugin.runs import Run

    with Run(item.config.stash[_RUN]).using():
        return (yield)


@pytest.fixture(scope="session")
def mq_cluster(pytestconfig: pytest.Config) -> Iterator["MqCluster"]:
    """A real RabbitMQ cluster, started once per test run, with faults to try your reconnect code on."""
    from deployer.errors import Failure
    from deployer.pytest_plugin.cluster import MqCluster
    from deployer.pytest_plugin.runs import Run

    spec = pytestconfig.getoption("--mq-spec")
    try:
        cluster = MqCluster(Run(pytestconfig.stash[_RUN]), spec and pytestconfig.invocation_params.dir / spec)
    except Failure as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    pytestconfig.stash[_CLUSTER] = cluster
    with cluster:
        yield cluster


@pytest.fixture
def mq_vhost(mq_cluster: "MqCluster") -> Iterator["MqVhost"]:
    """An empty vhost with the cluster's policies, for this test alone."""
    with mq_cluster.vhost() as vhost:
        yield vhost
