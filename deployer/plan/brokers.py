"""Plans the brokers: boot, repair, join, leave and rolling restart."""

from deployer.plan.changes import changed_files, difference, needs_new_container, needs_new_files
from deployer.plan.observed import AT_WORK, Seen, some
from deployer.plan.replicas import only_copies
from deployer.plan.steps import Plan, Step, Wanted
from deployer.render.layout import Broker
from deployer.render.services import DEFINITION, trust_of


def bring_up(plan: Plan, wanted: Wanted, seen: Seen) -> None:
    layout, state = wanted.layout, wanted.layout.state
    if not state.formed:
        _form(plan, wanted, seen)
        return
    _check_identity(plan, wanted, seen)
    members = [broker for broker in layout.brokers if _is_member(wanted, broker)]
    for broker in members:
        view = seen.nodes[broker.service]
        if view.condition == "locked-out":
            plan.steps.append(Step("unlock", "mqdeploy's own login", f"{broker.service} turns it down"))
            return
        if view.condition == "unmanageable":
            plan.refusals.append(f"{view.detail}. The broker runs, so check the firewall and the management plugin.")
    if _must_stop_together(wanted, seen):
        if layout.leaving or any(layout.state.members[it.service].version != _version(wanted, it) for it in members):
            plan.refusals.append(
                "A full stop can't also remove or upgrade brokers; make one change, run up, then the other."
            )
        services = tuple(broker.service for broker in members)
        reason = "the cookie, TLS or the ports change, and brokers that differ in those can't run side by side"
        plan.steps.append(Step("restart", "all brokers at once", reason, "restart", "full-stop", services=services))
        return
    for broker in members:
        _refresh(plan, wanted, seen, broker)
    # One that the cluster has forgotten must not start again.
    anyone = any(seen.nodes[broker.service].condition == "serving" for broker in members)
    _repair(plan, wanted, seen, members + [it for it in layout.leaving if not anyone or it.node in seen.members])
    for broker in layout.brokers:
        if broker not in members:
            plan.steps.append(Step("join", broker.service, "it is new to the cluster", services=(broker.service,)))


def _version(wanted: Wanted, broker: Broker) -> str:
    return wanted.layout.state.sites[broker.host].images["rabbitmq"].version


def _is_member(wanted: Wanted, broker: Broker) -> bool:
    member = wanted.layout.state.members.get(broker.service)
    return member is not None and not member.left


def _form(plan: Plan, wanted: Wanted, seen: Seen) -> None:
    """No client has been let in yet, so there is nothing to be careful of."""
    if wanted.layout.leaving:
        plan.steps.append(Step("start-over", "all brokers", "they changed before the cluster had formed", "restart"))
        return
    due = [
        broker.service
        for broker in wanted.layout.brokers
        if seen.nodes[broker.service].condition != "serving"
        or needs_new_container(wanted.services[broker.service], seen)
        or needs_new_files(wanted.services[broker.service], seen)
    ]
    if due:
        plan.steps.append(Step("boot", ", ".join(due), "the cluster is new", services=tuple(due)))
    plan.steps.append(Step("admit", "clients", "once every broker lists the same members"))


def _check_identity(plan: Plan, wanted: Wanted, seen: Seen) -> None:
    layout = wanted.layout
    for broker in layout.brokers:
        member = layout.state.members.get(broker.service)
        if member and not member.left and member.data_dir != layout.project.spec.rabbitmq.data_dir:
            plan.refusals.append(
                f"{broker.service} keeps its data in {member.data_dir or 'a volume'}, and would start blank elsewhere; "
                "put rabbitmq.data_dir back."
            )
        for name, box in seen.hosts[broker.host].containers.items():
            if box.role == "rabbitmq" and name != broker.service and not layout.local:
                plan.refusals.append(
                    f"{broker.host} holds the broker {name}, and a broker can't be renamed: its data is filed under "
                    "its name. Give the host its old name in the inventory."
                )
    views = {view.members for view in seen.nodes.values() if view.condition == "serving"}
    if any(one.isdisjoint(other) for one in views for other in views):
        plan.refusals.append(
            f"The brokers form separate clusters ({'; '.join(sorted(some(sorted(view)) for view in views))}). Remove "
            "the container and the data volume of each broker whose data you can spare, then run up again."
        )


def _must_stop_together(wanted: Wanted, seen: Seen) -> bool:
    boxes = [seen.container(broker.host, broker.service) for broker in wanted.layout.brokers]
    return any(box.running and box.labels["mqdeploy.trust"] != trust_of(wanted.layout) for box in boxes if box)


def _refresh(plan: Plan, wanted: Wanted, seen: Seen, broker: Broker) -> None:
    service = wanted.services[broker.service]
    if (condition := seen.nodes[broker.service].condition) not in ("serving", "drained", "starting"):
        return
    if not needs_new_container(service, seen) and condition != "starting":
        if needs_new_files(service, seen):
            plan.steps.append(Step("refresh", service.name, difference(service, seen), services=(service.name,)))
    elif "hosts" in changed_files(service, seen):  # the rest comes with its restart
        plan.steps.append(Step("introduce", service.name, "its peers changed", services=(service.name,)))


def _repair(plan: Plan, wanted: Wanted, seen: Seen, members: list[Broker]) -> None:
    layout, state = wanted.layout, wanted.layout.state
    views = {broker.service: seen.nodes[broker.service] for broker in members}
    anyone = any(view.condition in AT_WORK for view in views.values())
    down = {
        name: view
        for name, view in views.items()
        if view.condition not in (*AT_WORK, "unreachable") and not (anyone and layout.is_drained(name))
    }
    blank = [name for name, view in down.items() if view.blank]
    hosts = {broker.service: seen.hosts[broker.host] for broker in members}
    startable = [name for name in down if name in wanted.services or DEFINITION in hosts[name].folder(name)]
    intact = tuple(name for name in startable if name not in blank)
    # A survivor that was told to stand alone no longer needs the votes of those that lost their data.
    voting = [it for it in members if not (it.service in blank and seen.has_forgotten(it.node))]
    voters = [it.service for it in voting if state.members[it.service].joined or it.node in seen.members]
    lost = [name for name in voters if name in blank or views[name].condition == "unreachable"]
    if len(blank) == len(members):
        plan.notices.append("No broker has its data any more, so the cluster starts empty.")
        intact, blank, lost = tuple(name for name in blank if name in wanted.services), [], []
    if lost and len(voters) - len(lost) <= len(voters) // 2 and (state.khepri or lost == voters):
        plan.refusals.append(
            f"A majority is lost: {some(lost)} of {len(voters)} brokers have no data or can't be reached. Bring "
            "them back, or follow 'A majority lost for good' in docs/day-two.md."
        )
    elif lost and intact and not anyone and not state.khepri:
        reason = f"Mnesia waits for {some(lost)}, which won't come back; changes that only they saw are lost"
        plan.steps.append(Step("force-boot", ", ".join(intact), reason, "destructive", "force-boot", services=intact))
    elif intact:
        reason = ", ".join(sorted({down[name].condition for name in intact}))
        plan.steps.append(Step("boot", ", ".join(intact), f"found {reason}", services=intact))
    for name in blank:
        if name in wanted.services:
            plan.steps.append(Step("join", name, "it has lost its data, and gets new replicas", services=(name,)))
    for name, view in views.items():
        if view.stopped_vhosts:
            plan.steps.append(Step("resume", name, f"its vhost {some(view.stopped_vhosts)} has stopped"))
        if layout.is_drained(name) and view.condition == "serving":
            plan.steps.append(Step("drain", name, "it is marked as drained", "restart", services=(name,)))


def remove_leaving(plan: Plan, wanted: Wanted, seen: Seen) -> None:
    layout = wanted.layout
    if not layout.state.formed:
        return
    for broker in layout.leaving:
        reason, services = "not in the spec; its volume is kept", (broker.service,)
        if alone := only_copies(seen, broker.node):
            reason = f"it holds the only copy of {some(alone)}; `mqdeploy migrate` replicates classic queues"
            plan.steps.append(Step("retire", broker.service, reason, "destructive", "delete-queue", services=services))
        else:
            plan.steps.append(Step("retire", broker.service, reason, "restart", services=services))


def roll(plan: Plan, wanted: Wanted, seen: Seen) -> None:
    layout = wanted.layout
    if not layout.state.formed or _must_stop_together(wanted, seen):
        return
    due = [
        wanted.services[broker.service]
        for broker in layout.brokers
        if seen.nodes[broker.service].condition == "serving"
        and needs_new_container(wanted.services[broker.service], seen)
    ]
    alarms = [alarm for view in seen.nodes.values() for alarm in view.alarms]
    # A new limit is how an alarm is often ended, and then the roll is the repair.
    if due and alarms and not any(word in difference(due[0], seen) for word in ("memory", "disk_free")):
        plan.refusals.append(f"The cluster is degraded ({some(alarms)}); end the alarm before restarting brokers.")
    if due and (drained := [broker.service for broker in layout.brokers if layout.is_drained(broker.service)]):
        plan.refusals.append(f"The cluster is degraded while {some(drained)} is drained; run `mqdeploy revive` first.")
    for service in due:
        upgrade = layout.state.members[service.name].version != service.definition["labels"]["version"]
        reason = difference(service, seen)
        plan.steps.append(Step("roll", service.name, reason, "restart", irreversible=upgrade, services=(service.name,)))
    if due or layout.state.rebalance_due:
        plan.steps.append(Step("rebalance", "queue leaders", "brokers have restarted or joined"))
