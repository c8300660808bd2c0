"""Every command's time, locally and over SSH, by the number of brokers and of objects."""

import argparse
import contextlib
import tempfile
from pathlib import Path

import yaml

from benchmarks.common import MQDEPLOY, median_of, rewrite, run, spec_file, timed
from benchmarks.topology import mixed
from deployer import api
from deployer.converge.observe import live_apis
from deployer.converge.session import Session
from tests.hosts.fleet import Fleet

LOOKING = ("validate", "plan", "up", "status", "credentials", "logs", "ctl status", "smoke", "dead-letters")


@contextlib.contextmanager
def on_hosts(fleet, brokers):
    hosts = [f"mq{number}" for number in range(1, brokers + 1)]
    path = fleet.write()
    (path.parent / "hosts.yaml").write_text(yaml.safe_dump(fleet.inventory(hosts, hosts[:2])))
    rewrite(path, accept=["no-redundancy"] * (brokers == 1))
    try:
        yield path
    finally:
        api.load(path).down(destroy=True)


def measure(path, brokers, objects):
    def command(words):
        name, *rest = words.split()
        return run(MQDEPLOY, name, path, *rest)

    rewrite(path, vhosts={"a": mixed(objects, 0.2 if objects < 1000 else 0.01)})
    times = {"first up": timed(command, "up")}
    times |= {words: median_of(3, command, words) for words in (*LOOKING, "migrate --dry-run")}
    with tempfile.TemporaryDirectory() as folder, Session(api.load(path).project) as session:
        Path(folder, "export.json").write_bytes(live_apis(session.read())[0].fetch("GET", "/api/definitions"))
        times["import"] = timed(run, MQDEPLOY, "import", f"{folder}/new.yaml", f"{folder}/export.json", "--name=new")
        times["render"] = timed(command, f"render --out {folder}/rendered")
        times["backup"] = timed(command, f"backup {folder}/backup.tar.gz")
        last = session.layout.brokers[-1].service
        times["rotate passwords"] = timed(command, "rotate passwords")
        if brokers > 1:
            times["drain"], times["revive"] = timed(command, f"drain {last}"), timed(command, "revive")
        times["down"], times["up after down"] = timed(command, "down"), timed(command, "up")
        times["destroy"] = timed(command, "down --destroy --yes")
        times["restore"] = timed(command, f"restore {folder}/backup.tar.gz")
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--places", nargs="+", default=["local", "ssh"], choices=["local", "ssh"])
    parser.add_argument("--sizes", nargs="+", default=["1x10", "3x10000", "7x10"], metavar="BROKERSxOBJECTS")
    options = parser.parse_args()
    sizes = [tuple(map(int, size.split("x"))) for size in options.sizes]
    most = max(sizes)[0]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        fleet = Fleet("mqdeploy-bench", Path(folder, "fleet"))
        for place in options.places:
            if place == "ssh":
                undo.callback(fleet.remove)
                fleet.start([f"mq{number}" for number in range(1, most + 1)])
                with on_hosts(fleet, most) as path:
                    run(MQDEPLOY, "up", path)  # sends the images
            for brokers, objects in sizes:
                with on_hosts(fleet, brokers) if place == "ssh" else spec_file(rabbitmq={"nodes": brokers}) as path:
                    times = ", ".join(f"{name} {it:.2f}" for name, it in measure(path, brokers, objects).items())
                print(f"{place}, {brokers} brokers, {objects:,} objects: {times}", flush=True)


if __name__ == "__main__":
    main()
