"""Plans HAProxy, Keepalived and the local gateways."""

from deployer.plan.changes import difference, needs_new_container, needs_new_files
from deployer.plan.observed import Seen
from deployer.plan.steps import Plan, Step, Wanted
from deployer.render.layout import Balancer


def free_ports(plan: Plan, wanted: Wanted, seen: Seen) -> None:
    _remove(plan, wanted, seen, ("gateway",))


def converge(plan: Plan, wanted: Wanted, seen: Seen) -> None:
    if wanted.layout.balancers and all(wanted.layout.is_drained(it.haproxy) for it in wanted.layout.balancers):
        plan.refusals.append("No balancer would be left but drained ones; revive one first.")
    # The standbys first: if the change breaks one, the clients are still on the other.
    balancers = sorted(wanted.layout.balancers, key=lambda balancer: balancer.name in seen.holders)
    changes, removals = Plan(), Plan()
    _change(changes, wanted, seen, balancers)
    _remove(removals, wanted, seen, ("keepalived", "haproxy"))
    # A Keepalived that the holder sends no adverts to takes the VIP as well. So one that leaves goes before the others
    # forget it, if they can serve, and one that comes starts after they have learnt of it.
    keepaliveds = {balancer.keepalived for balancer in balancers}
    if any(step.action == "start" and step.services[0] in keepaliveds for step in changes.steps):
        changes.steps.sort(key=lambda step: not (step.action == "reload" and step.target in keepaliveds))
    covered = any(seen.backends.get(it.name) and not wanted.layout.is_drained(it.haproxy) for it in balancers)
    plan.steps += removals.steps + changes.steps if covered else changes.steps + removals.steps


def _change(plan: Plan, wanted: Wanted, seen: Seen, balancers: list[Balancer]) -> None:
    for balancer in balancers:
        names = tuple(filter(None, (balancer.keepalived, balancer.haproxy)))
        if wanted.layout.is_drained(balancer.haproxy) and not all(_running(wanted, seen, name) for name in names):
            continue
        if wanted.layout.local and balancer.keepalived and not _current(wanted, seen, balancer.keepalived):
            _converge(plan, wanted, seen, names)  # HAProxy lives in Keepalived's network
        elif is_stranded(wanted.layout.local, balancer, seen):
            reason = "Keepalived has restarted, and its network with it"
            plan.steps.append(Step("start", balancer.haproxy, reason, services=(balancer.haproxy,)))
        else:
            for name in names:
                _converge(plan, wanted, seen, (name,))


def gateways(plan: Plan, wanted: Wanted, seen: Seen) -> None:
    for gateway in wanted.layout.gateways:
        _converge(plan, wanted, seen, (gateway.service,))


def is_stranded(local: bool, balancer: Balancer, seen: Seen) -> bool:
    haproxy = seen.container(balancer.host, balancer.haproxy)
    keepalived = seen.container(balancer.host, balancer.keepalived or "")
    return bool(local and haproxy and keepalived and haproxy.running and haproxy.started < keepalived.started)


def _running(wanted: Wanted, seen: Seen, name: str) -> bool:
    container = seen.container(wanted.services[name].host, name)
    return container is not None and container.running


def _current(wanted: Wanted, seen: Seen, name: str) -> bool:
    return _running(wanted, seen, name) and not needs_new_container(wanted.services[name], seen)


def _converge(plan: Plan, wanted: Wanted, seen: Seen, names: tuple[str, ...]) -> None:
    service, target = wanted.services[names[0]], ", ".join(names)
    if not _running(wanted, seen, service.name):
        plan.steps.append(Step("start", target, "not running", services=names))
    elif needs_new_container(service, seen):
        plan.steps.append(Step("recreate", target, difference(service, seen), "restart", services=names))
    elif needs_new_files(service, seen):
        plan.steps.append(Step("reload", target, difference(service, seen), "reload", services=names))


def _remove(plan: Plan, wanted: Wanted, seen: Seen, roles: tuple[str, ...]) -> None:
    for role in roles:
        for view in seen.hosts.values():
            for name, container in view.containers.items():
                if container.role == role and name not in wanted.services:
                    plan.steps.append(Step("remove", name, "not in the spec", "restart", services=(name,)))
