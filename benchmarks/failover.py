"""Outages: the worst of our trials against the median of the recipe's, under the same clients and faults."""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
from dataclasses import replace

from benchmarks import recipe
from benchmarks.common import deployed, report, run
from deployer.broker import amqp
from deployer.hosts.local import LocalShell
from deployer.images.names import KEEPALIVED
from deployer.proof.drill import faults
from deployer.proof.drill.judge import judge
from deployer.proof.drill.load import Load, connect
from deployer.proof.drill.runner import await_whole, client_target, finish, place, settle
from deployer.proof.drill.scenarios import Stage
from deployer.proof.scratch import scratch_vhost
from deployer.waiting import until_clear

TARGETS = {
    "kill-leader": 10,
    "isolate-leader": 6,
    "freeze-leader": 6,
    "partition": 4,
    "kill-haproxy": 4,
    "isolate-balancer": 4,
    "host-loss": 4,
    "mirror": 10,
}
_numbers = itertools.count()


def trial(load, blows, until_delivered, heal=None):
    """`heal` waits for the cluster to be whole. Without it, the trial ends under the fault, and proves no absence of loss."""
    assert not settle(load, 60, 0.7)
    with faults.injected(blows, 400):
        stalled = settle(load, 150, 1)
        assert not (stalled and heal), stalled  # one of the recipe's that never returns is out for all that time
        if until_delivered or not heal:
            load.stop_publishing()
            until_clear(lambda: ["more"] * bool(load.outstanding()), 200 * until_delivered, 0.5)
    if heal:
        heal()
        if not load.history.end:
            assert not settle(load, 60, 1)
        finish(load, lambda: load.now() > load.history.end + 100)
    return judge(load.history)


def ours(names, trials, reload, **spec):
    results = {name: [] for name in names}
    with deployed(**spec) as (_, session), scratch_vhost(session, "drill") as scratch:
        for name in names * trials:
            queue, api = f"q{next(_numbers)}", session.api(session.layout.brokers[0])
            api.call("PUT", "queues/{}/{}", scratch.name, queue, body={"durable": True})
            blow = Stage(session).blow("isolate-leader" if name == "mirror" else name, scratch.name, queue)
            target, scratch = client_target(scratch), replace(scratch, api=api)

            def heal():
                assert not await_whole(session, scratch.name)  # noqa: B023

            with Load(queue) as load:
                load.start(place(scratch, target), place(scratch, target), target)
                for balancer in session.layout.balancers * reload:  # which leaves the clients with its old workers
                    run("docker", "exec", session.layout.container(balancer.haproxy), "sh", "-c", "kill -USR2 1")
                results[name].append(trial(load, blow.faults, False, heal))
            print(f"ours, {name}: {results[name][-1]}", file=sys.stderr, flush=True)
            session.api(session.layout.brokers[0]).delete("queues/{}/{}", scratch.name, queue)
    return results


def recipe_faults(name):
    shell, leader = LocalShell(), "recipe-rabbit-1"

    def silence(container, matches=faults.EVERYTHING, vip=None):
        return faults.silence(shell, KEEPALIVED, "recipe", f"container:{container}", matches, vip)

    peers = ", ".join(list(recipe.BROKERS.values())[1:3])
    cut_balancer = silence("recipe-keepalived-1", vip=recipe.VIP)
    return {
        "kill-leader": [faults.kill(shell, leader)],
        "freeze-leader": [faults.freeze(shell, leader)],
        "partition": [silence(leader, [f"ip saddr {{ {peers} }}", f"ip daddr {{ {peers} }}"])],
        "kill-haproxy": [faults.kill(shell, "recipe-haproxy-1")],
        "isolate-balancer": [cut_balancer],
        "host-loss": [
            cut_balancer.beside(silence(leader)).then(
                faults.kill(shell, "recipe-keepalived-1", "recipe-haproxy-1", leader)
            )
        ],
    }.get(name, [silence(leader)])


def recipe_is_whole():
    brokers = list(recipe.BROKERS)[:3]

    def whole():
        said = recipe.ctl(brokers[0], "cluster_status", "--formatter=json", check=False)
        return said.startswith("{") and len(json.loads(said)["running_nodes"]) == 3

    recipe.await_true(lambda: all(recipe.answers(recipe.BROKERS[name]) for name in brokers) and whole(), "the brokers")
    # A new worker takes all servers for up, which saves the ten seconds of two good checks.
    run("docker", "exec", "recipe-haproxy-1", "sh", "-c", "kill -USR2 1")
    holds = lambda number: recipe.VIP in run("docker", "exec", f"recipe-keepalived-{number}", "ip", "address")  # noqa: E731
    recipe.await_true(lambda: holds(1) and not holds(2) and recipe.answers(), "the VIP")


def theirs(names, trials, version):
    results = {name: [] for name in names}
    with contextlib.ExitStack() as cluster:
        for number, name in itertools.product(range(trials), names):
            # Mnesia does not mend a partition by itself.
            if number + names.index(name) == 0 or name == "mirror":
                cluster.close()
                recipe.build(cluster.enter_context(recipe.workspace()), version=version)
            recipe_is_whole()
            with Load(f"q{next(_numbers)}", None if name == "mirror" else {"x-queue-type": "quorum"}) as load:
                with amqp.connected(recipe.target(recipe.BROKERS["recipe-rabbit-1"])) as connection:
                    load.declare(connection.channel())  # so that it leads there
                connections = [connect(recipe.target()) for _ in range(12)]
                load.start(connections[:6], connections[6:], recipe.target())
                found = trial(load, recipe_faults(name), number == 0 and name == "isolate-balancer")
            results[name].append(found)
            print(f"recipe, {name}: {gap(name, found)} s", file=sys.stderr, flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", default=list(TARGETS))
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--recipe-trials", type=int, default=3, help="0 prints our figures alone")
    parser.add_argument("--version", default="4.2")
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--reload", action="store_true", help="reload our HAProxy between connecting and the fault")
    options = parser.parse_args()
    groups = [([name for name in options.faults if name != "mirror"], options.version, "quorum")]
    for names, version, mode in [*groups, ([name for name in options.faults if name == "mirror"], "3.13", "mirror")]:
        if names:
            spec = {
                "rabbitmq": {"version": version},
                "replication": {"mode": mode},
                "tls": "auto" if options.tls else "off",
            }
            mine = ours(names, options.trials, options.reload, **spec)
            baseline = theirs(names, options.recipe_trials, version)
            for name in names:
                summarize(name, mine[name], baseline[name])


def gap(name, judgement):
    """Consumers would only flatter that one row, so they get a line of their own."""
    return judgement.publisher_gap_s if name == "isolate-balancer" else judgement.outage_s


def summarize(name, mine, baseline):
    def gaps(trials):
        return [gap(name, it) for it in trials]

    delay = max(it.delivery_delay_s for it in mine)
    print(
        f"{name}: ours {gaps(mine)}, longest delay {delay}, {sum(it.lost for it in mine)} lost, {sorted({it.verdict for it in mine})}; recipe {gaps(baseline)}"
    )
    if baseline:
        report(name, max(gaps(mine)), statistics.median(gaps(baseline)), f">={TARGETS[name]}")
    if baseline and name == "isolate-balancer":
        consumers = [[it.consumer_gap_s for it in trials] for trials in (mine, baseline)]
        report(f"{name}: consumers", max(consumers[0]), statistics.median(consumers[1]), ">=1")
        report("longest delivery delay after a lost balancer", delay, baseline[0].delivery_delay_s, ">=6")


if __name__ == "__main__":
    main()
