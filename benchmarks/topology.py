"""Applying and comparing many objects."""

import argparse
import random
import time

from benchmarks import recipe
from benchmarks.common import MQDEPLOY, NAME, median_of, report, rewrite, run, spec_file, timed
from benchmarks.deploy import peak_memory
from deployer import api
from deployer.broker.definitions import as_export
from deployer.converge.observe import live_apis
from deployer.converge.session import Session
from deployer.render.topology import vhost_definitions
from deployer.spec.topology import Vhost


def mixed(count, queue_share=0.2):
    """A fifth quorum queues, a fifth exchanges, and bindings."""
    chance, queues = random.Random(count), int(count * queue_share)
    exchanges = {f"x{number}": {"type": chance.choice(["direct", "topic", "fanout"])} for number in range(count // 5)}
    names, each_has = list(exchanges), (count - queues - len(exchanges)) // queues

    def bindings():
        return [{"exchange": chance.choice(names), "key": f"k.{number}"} for number in range(each_has)]

    return {"exchanges": exchanges, "queues": {f"q{number}": {"bindings": bindings()} for number in range(queues)}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest", type=int, default=50_000)
    largest = parser.parse_args().largest
    with spec_file() as path:
        run(MQDEPLOY, "up", path)
        empty, project = median_of(5, run, MQDEPLOY, "plan", path), api.load(path).project
        call = median_of(
            5, lambda: recipe.ctl(f"{NAME}-rabbit-1", "set_policy", "--priority=-9999", "p", "^$", '{"expires":1}')
        )
        with Session(project) as session:
            client = live_apis(session.read())[0]
            export = as_export(vhost_definitions(project, "bulk", Vhost.model_validate(mixed(1000))).items())
            bulk = timed(lambda: client.call("POST", "definitions", body=export, timeout=600))
            client.delete("vhosts/bulk")
        rewrite(path, vhosts={"a": mixed(1000)})
        applied = timed(run, MQDEPLOY, "up", path)
        report("up with 1,000 objects, against a CLI call each", applied, 1000 * call, ">=20")
        report("up with 1,000 objects, against one bulk import", applied, bulk, "<=1")
        rewrite(path, vhosts={"a": mixed(1000), "b": mixed(4000)})
        run(MQDEPLOY, "up", path)
        report("plan with 5,000 objects, against none", median_of(5, run, MQDEPLOY, "plan", path), empty, "<=3")
        # Beyond this, the objects are mostly bindings: two cores don't carry ten thousand quorum queues.
        vhosts, total = {"a": mixed(1000), "b": mixed(4000)}, 5000
        for goal in (5000, largest // 2, largest):
            if goal > total:
                vhosts[f"to-{goal}"], total = mixed(goal - total, 0.005), goal
                rewrite(path, vhosts=vhosts)
                print(f"up to {goal:,} objects: {timed(run, MQDEPLOY, 'up', path):.1f} s")
            started = time.monotonic()
            memory = peak_memory(MQDEPLOY, "plan", path)
            print(f"plan with {goal:,} objects: {time.monotonic() - started:.2f} s, {memory:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
