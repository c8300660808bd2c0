"""Judges whether a cluster is healthy, from each part's own view."""

from collections.abc import Iterator

from deployer.broker.definitions import Definitions
from deployer.plan.balancers import is_stranded
from deployer.plan.observed import QueueView, Seen, some
from deployer.plan.replicas import copies_wanted
from deployer.plan.topology import matching_policies, policies_by_vhost
from deployer.render.layout import Layout
from deployer.render.policies import safe_defaults

_CONDITIONS = {
    "absent": "has no container; run `mqdeploy up`",
    "stopped": "is stopped; run `mqdeploy up`",
    "frozen": "is paused; run `mqdeploy up`",
    "starting": "runs but does not serve: it is booting, waiting for its peers or hung; see `mqdeploy logs`",
    "idle": "runs with RabbitMQ stopped; run `mqdeploy up`",
    "drained": "was left in maintenance mode; run `mqdeploy up`",
    "locked-out": "turns mqdeploy's login down; run `mqdeploy up`",
    "unmanageable": "serves, but its management API does not answer",
}


def problems(layout: Layout, seen: Seen) -> list[str]:
    found = [error for host in layout.project.hosts if (error := seen.hosts[host].error)]
    return [*found, *broker_problems(layout, seen), *queue_problems(layout, seen), *_balancers(layout, seen)]


def broker_problems(layout: Layout, seen: Seen) -> Iterator[str]:
    expected = {broker.node for broker in layout.brokers + layout.leaving}
    serving = {broker.node for broker in layout.brokers if seen.nodes[broker.service].condition == "serving"}
    for broker in layout.brokers:
        view = seen.nodes[broker.service]
        if view.condition in _CONDITIONS and not layout.is_drained(broker.service):
            yield f"{broker.node} {_CONDITIONS[view.condition]}."
        if view.condition != "serving":
            continue
        if view.members != expected:
            yield f"{broker.node} lists the members {some(sorted(view.members))}, not {some(sorted(expected))}."
        elif apart := sorted((serving - view.running) | set(view.partitions)):
            yield f"{broker.node} is partitioned from {some(apart)}; check the network between them."
        if view.stopped_vhosts:
            yield f"{broker.node} turns clients away from the vhost {some(view.stopped_vhosts)}; run `mqdeploy up`."
        yield from (f"{alarm}: publishers are blocked." for alarm in view.alarms)
    gone = [it.node for it in layout.brokers if seen.nodes[it.service].blank or seen.hosts[it.host].error]
    gone = [node for node in gone if not seen.has_forgotten(node)]
    if layout.state.formed and len(layout.brokers) > 1 and len(layout.brokers) - len(gone) <= len(layout.brokers) // 2:
        yield (
            f"A majority is lost: {some(gone)} have no data or can't be reached. If they won't come back, follow "
            "'A majority lost for good' in docs/day-two.md."
        )


def queue_problems(layout: Layout, seen: Seen) -> Iterator[str]:
    if seen.queues is None:
        if any(view.condition == "serving" for view in seen.nodes.values()):
            yield "No broker could list the queues."
        return
    project, vhosts = layout.project, layout.project.spec.all_vhosts
    resting = {broker.node for broker in layout.brokers if layout.is_drained(broker.service)}
    needed = {kind: safe_defaults(project, kind).keys() for kind in ("quorum", "classic")}
    findings: dict[str, list[QueueView]] = {}
    for queue in seen.queues:
        if queue.exclusive:
            continue
        if len(queue.online) <= (0 if queue.type == "classic" else len(queue.members) // 2):
            findings.setdefault("Unavailable, with too few replicas running", []).append(queue)
        elif len({*queue.online, *resting.intersection(queue.members)}) < copies_wanted(project, queue):
            findings.setdefault("Short of replicas", []).append(queue)
        if queue.vhost in vhosts and not needed.get(queue.type, set()) <= queue.settings.keys():
            cause = f"the policy {queue.policy} wins and lacks them" if queue.policy else "no policy applies"
            remedy = "declare it in the spec" if queue.policy else "run `mqdeploy up`"
            findings.setdefault(f"Without replication and no-loss settings ({cause}; {remedy})", []).append(queue)
    yield from (f"{finding}: {some(queues)}." for finding, queues in findings.items())


def skipped_policies(definitions: Definitions, seen: Seen) -> Iterator[str]:
    """The broker says nothing when it passes over a policy."""
    policies = policies_by_vhost(definitions)
    for queue in seen.queues or ():
        ours = policies.get(queue.vhost, [])
        expected = [policy["name"] for policy in matching_policies(ours, queue.type, queue.name)]
        if expected and queue.policy not in expected and queue.policy in (None, *(it["name"] for it in ours)):
            yield f"The broker skipped the policy {expected[0]} for {queue}; check that a {queue.type} queue takes its keys."


def _balancers(layout: Layout, seen: Seen) -> Iterator[str]:
    active = [balancer for balancer in layout.balancers if not layout.is_drained(balancer.haproxy)]
    services = [(it.host, name) for it in active for name in (it.haproxy, it.keepalived) if name]
    for host, name in services + [("local", gateway.service) for gateway in layout.gateways]:
        container = seen.container(host, name)
        if not seen.hosts[host].error and not (container and container.running):
            yield f"{name} is not running; run `mqdeploy up`."
    serving = {name for name, view in seen.nodes.items() if view.condition == "serving" and not layout.is_drained(name)}
    for balancer in active:
        container, backends = seen.container(balancer.host, balancer.haproxy), seen.backends.get(balancer.name)
        if is_stranded(layout.local, balancer, seen):
            yield f"{balancer.haproxy} lost its network when Keepalived restarted; run `mqdeploy up`."
        elif backends is None and container and container.running:
            yield f"{balancer.haproxy} does not answer; see `mqdeploy logs`."
        elif backends is not None and (
            out := sorted(serving.intersection(it.service for it in layout.brokers) - backends)
        ):
            yield f"{balancer.haproxy} sends no clients to {some(out)}: the health check fails."
    if layout.vip and len(seen.holders) != 1:
        who = f"{' and '.join(seen.holders)} all hold" if seen.holders else "No balancer holds"
        yield f"{who} the VIP {layout.vip}; check that VRRP (IP protocol 112) passes between the balancers."
