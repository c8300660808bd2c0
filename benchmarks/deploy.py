"""Time to a cluster, and the cost of looking at one and changing it."""

import argparse
import os
import statistics
import subprocess
import sys
import time

from benchmarks import recipe
from benchmarks.common import MQDEPLOY, NAME, median_of, report, rewrite, run, spec_file, timed
from deployer import api
from deployer.converge.session import Session
from deployer.proof.drill.judge import judge
from deployer.proof.drill.runner import loaded
from deployer.proof.scratch import scratch_vhost


def cold(**spec):
    with spec_file(**spec) as path:
        return timed(run, MQDEPLOY, "up", path)


def baseline(work):
    with recipe.workspace() as folder:
        return timed(work, folder)


def peak_memory(*argv):
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return os.wait4(process.pid, 0)[2].ru_maxrss / 1024


def bare_restart():
    """Of one of the recipe's brokers, until it serves again."""
    with recipe.workspace() as folder:
        recipe.build(folder)

        def restart(name):
            run("docker", "restart", name)
            recipe.await_true(lambda: recipe.answers(recipe.BROKERS[name]), name)

        return sum(timed(restart, name) for name in list(recipe.BROKERS)[:3])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--starts", type=int, help="instead, so many cold starts in a row, none of which may fail")
    options = parser.parse_args()
    if options.starts:
        times = [cold() for _ in range(options.starts)]
        print(f"{len(times)} cold starts, none failed: {min(times):.1f} to {max(times):.1f} s")
        return
    alone = {"rabbitmq": {"nodes": 1}, "balancer": {"count": 0}}
    rounds = [
        (
            cold(),
            baseline(recipe.build),
            baseline(lambda _: recipe.boot()),
            cold(**alone),
            baseline(lambda _: recipe.boot(1)),
        )
        for _ in range(options.rounds)
    ]
    ours, by_hand, floor, one, bare = map(statistics.median, zip(*rounds, strict=True))
    report("cold up, against the recipe", ours, by_hand, ">=1.5")
    report("cold up, against three bare brokers", ours, floor, "<=1.35")
    report("one broker, against docker run", one, bare, "<=1.2")
    report(
        "--help, against a bare Python",
        median_of(15, run, MQDEPLOY, "--help"),
        median_of(15, run, sys.executable, "-c", ""),
        "<=5",
    )
    restarts = bare_restart()
    with spec_file() as path:
        print(f"peak memory of up: {peak_memory(MQDEPLOY, 'up', path):.0f} MB (under 150)")
        call = median_of(7, recipe.ctl, f"{NAME}-rabbit-1", "list_users")
        for command in ("status", "up"):
            report(
                f"{command} with nothing to do, against rabbitmqctl",
                median_of(7, run, MQDEPLOY, command, path),
                call,
                "<=2",
            )
        report("smoke, against cold up", median_of(3, run, MQDEPLOY, "smoke", path), ours, "<=0.33")
        with Session(api.load(path).project) as session:

            def vhost():
                with scratch_vhost(session, "test", users=("admin",)):
                    pass

            session.read()
            report("mq_vhost, against cold up", median_of(15, vhost), ours, "<=0.02")
            rewrite(path, rabbitmq={"memory": "1g"})
            report("roll, against three bare restarts", timed(run, MQDEPLOY, "up", path), restarts, "<=1.5")
            rewrite(path, rabbitmq={"memory": "2g"})
            with scratch_vhost(session.read(), "load") as scratch, loaded(scratch, "load") as load:
                run(MQDEPLOY, "up", path)
                time.sleep(2)  # the leaders are still moving
        killed = api.load(path).drill(["kill-leader"] * 3).scenarios
        report(
            "longest gap in a roll, against kill-leader",
            judge(load.history).outage_s,
            max(it.judgement.outage_s for it in killed),
            "<=1",
        )


if __name__ == "__main__":
    main()
