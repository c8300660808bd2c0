"""Deploying over SSH, against deploying locally; and how many SSH exchanges a command makes one after another."""

import tempfile
import time
from pathlib import Path

import paramiko
import yaml

from benchmarks.common import MQDEPLOY, median_of, report, run, timed
from benchmarks.deploy import cold
from deployer import api
from tests.hosts.fleet import Fleet

DELAY = 0.5


def depth(work):
    """Each command or tunnel opens a channel. Delay them all, and the time added tells how many are in sequence."""
    plain, opening = timed(work), paramiko.Transport.open_channel

    def delayed(*args, **options):
        time.sleep(DELAY)
        return opening(*args, **options)

    paramiko.Transport.open_channel = delayed
    try:
        return round((timed(work) - plain) / DELAY)
    finally:
        paramiko.Transport.open_channel = opening


def main():
    local, hosts = cold(tls="auto"), [f"mq{number}" for number in range(1, 6)]
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet("mqdeploy-bench", Path(folder, "fleet"))
        try:
            path = fleet.start(hosts).write()
            run(MQDEPLOY, "up", path)  # sends the images
            run(MQDEPLOY, "down", path, "--destroy", "--yes")
            report("cold up on three hosts, against a local one", timed(run, MQDEPLOY, "up", path), local, "<=1.5")
            for count in (3, 5):
                (path.parent / "hosts.yaml").write_text(yaml.safe_dump(fleet.inventory(hosts[:count])))
                (cluster := api.load(path)).up()
                for command in ("status", "up"):
                    seconds = median_of(3, run, MQDEPLOY, command, path)
                    print(
                        f"{command} on {count} hosts: {seconds:.2f} s, {depth(getattr(cluster, command))} channels in sequence",
                        flush=True,
                    )
        finally:
            fleet.remove()


if __name__ == "__main__":
    main()
