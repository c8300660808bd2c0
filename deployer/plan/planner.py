"""Puts the plan together, in the order that keeps the cluster serving."""

from deployer.plan import balancers, brokers, replicas, topology, upgrade
from deployer.plan.observed import Seen
from deployer.plan.steps import Plan, Step, Wanted
from deployer.secrets.state import newest_state


def make_plan(wanted: Wanted, seen: Seen, *, prune: bool = False, allow: frozenset[str] = frozenset()) -> Plan:
    plan = Plan(notices=list(wanted.notices))
    if wanted.layout.state.migration:
        brokers.bring_up(plan, wanted, seen)  # which a migration needs in order to go on
        if not plan.steps:
            plan.refusals.append(
                "A migration was cut short, and clients are kept out; finish it with `mqdeploy migrate`."
            )
        return plan
    _hosts(plan, wanted, seen)
    upgrade.check(plan, wanted, seen, allow)
    balancers.free_ports(plan, wanted, seen)
    brokers.bring_up(plan, wanted, seen)
    replicas.restore(plan, wanted, seen)
    balancers.converge(plan, wanted, seen)
    brokers.remove_leaving(plan, wanted, seen)
    upgrade.end_mirroring(plan, wanted, seen)
    upgrade.enable_flags(plan, wanted, seen, allow)
    brokers.roll(plan, wanted, seen)
    balancers.gateways(plan, wanted, seen)
    plan.steps += [Step("grant", name, "this cluster's links need their user there") for name in wanted.grants]
    topology.converge(plan, wanted, seen, prune)
    return plan


def _hosts(plan: Plan, wanted: Wanted, seen: Seen) -> None:
    state, hosts = wanted.layout.state, wanted.layout.project.hosts
    missing: dict[str, list[str]] = {}
    for host in hosts:
        for pin in state.sites[host].images.values():
            if not pin.id:
                missing.setdefault(pin.name, []).append(host)
    plan.steps += [Step("fetch", image, f"not on {', '.join(where)}") for image, where in missing.items()]
    if stale := [host for host in hosts if newest_state([seen.hosts[host].files]) != state]:
        plan.steps.append(Step("store", "secrets and settings", f"missing or outdated on {', '.join(stale)}"))
