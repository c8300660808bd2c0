import secrets

import pytest
import yaml

from tests.hosts.fleet import Fleet
from tests.lab import Lab


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    fleet = Fleet(f"mqdeploy-test-{secrets.token_hex(3)}", tmp_path_factory.mktemp("fleet") / "keys")
    try:
        yield fleet.start(["mq1", "mq2", "mq3", "mq4"])
    finally:
        fleet.remove()


class HostsLab(Lab):
    def __init__(self, folder, fleet, **ssh):
        super().__init__(folder, **fleet.spec())
        self.hosts(fleet.inventory(**ssh))

    def hosts(self, inventory):
        (self.folder / "hosts.yaml").write_text(yaml.safe_dump(inventory, sort_keys=False))
        return self


@pytest.fixture(scope="session")
def lab(fleet, tmp_path_factory):
    return HostsLab(tmp_path_factory.mktemp("hosts"), fleet)
