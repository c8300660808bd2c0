import pytest
import yaml

from deployer.images.build import build_all
from tests.lab import ONE_BROKER, ROOT, Lab


@pytest.fixture(scope="session", autouse=True)
def images():
    """Built first, so that no test tries to pull. Without an engine this fails; it never skips."""
    build_all(["4.2", "3.13"])


@pytest.fixture(scope="session")
def shared(images, mq_cluster, tmp_path_factory):
    """Three brokers, two balancers. A test leaves it healthy."""
    spec = yaml.safe_load((ROOT / "tests/cluster/shared.yaml").read_text())
    return Lab(tmp_path_factory.mktemp("shared"), **spec | {"name": mq_cluster.cluster.name})


@pytest.fixture(scope="module")
def solo(images, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("solo") / "a földer", **ONE_BROKER) as lab:
        lab.up()
        yield lab
