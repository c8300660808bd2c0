"""The rules for changing the RabbitMQ version, all checked before anything stops."""

from deployer.broker.queues import MIRROR_KEYS
from deployer.broker.versions import SERIES, numbers, series_name, series_of
from deployer.plan.observed import Seen, some
from deployer.plan.steps import Plan, Step, Wanted

KHEPRI = "khepri_db"
_PERMIT_TRANSIENT = "deprecated_features.permit.transient_nonexcl_queues"


def legal_path(start: str, goal: str) -> list[str]:
    """The fewest series to pass through, the goal included."""
    path = [start]
    while path[-1] != goal:
        path.append(max((hop for hop in SERIES[path[-1]].upgrades_to if numbers(hop) <= numbers(goal)), key=numbers))
    return path[1:]


def _versions(wanted: Wanted) -> tuple[list[str], str]:
    """Those that the members' data has met, oldest first, and the wanted one."""
    layout = wanted.layout
    have = {member.version for member in layout.state.members.values() if not member.left}
    return sorted(have, key=numbers), layout.state.sites[layout.brokers[0].host].images["rabbitmq"].version


def check(plan: Plan, wanted: Wanted, seen: Seen, allow: frozenset[str]) -> None:
    layout, spec = wanted.layout, wanted.layout.project.spec
    have, goal = _versions(wanted)
    pins = {broker.host: layout.state.sites[broker.host].images["rabbitmq"] for broker in layout.brokers}
    if len({pin.version for pin in pins.values() if pin.id}) > 1:
        found = ", ".join(f"{pin.version} on {host}" for host, pin in pins.items() if pin.id)
        plan.refusals.append(
            f"The image's tag means different versions ({found}); name an exact one in rabbitmq.image."
        )
    if not have or not layout.state.formed:
        return
    # Until an image is there, only its series is known.
    if numbers(goal) < numbers(have[-1])[: len(numbers(goal))]:
        plan.refusals.append(
            f"RabbitMQ {goal} can't start on data that {have[-1]} has opened: a downgrade is never supported. Stay on "
            f"{have[-1]} or later, or restore a backup into a new cluster."
        )
        return
    if len(path := legal_path(series_name(have[0]), series_name(goal))) > 1:
        plan.refusals.append(
            f"RabbitMQ {have[0]} can't upgrade straight to {goal}. The legal path is "
            f"{' -> '.join([series_name(have[0]), *path])}; run up with each version in turn."
        )
    mirrored = [queue for queue in seen.queues or () if queue.mirrored]
    if mirrored and not spec.mirrored and "unmirror" not in allow:
        plan.refusals.append(
            f"These mirrored queues would be left with one copy: {some(mirrored, 50)}. Run `mqdeploy migrate` first, "
            "which turns them into quorum queues; for those that it can't convert, add --allow unmirror."
        )
    if series_of(have[0]).mirroring and not spec.mirrored and seen.queues is None and seen.members:
        plan.refusals.append("No broker could list the queues, so mirrored ones can't be ruled out; run up again.")
    if len(path) != 1:
        return
    staying = {broker.service for broker in layout.brokers}
    if staying != {name for name, member in layout.state.members.items() if not member.left}:
        plan.refusals.append("This changes both the version and the brokers; make one change, run up, then the other.")
    if layout.state.khepri and series_name(have[0]) == "3.13":
        plan.refusals.append("3.13 with Khepri can't be upgraded; restore a backup into a new cluster.")
    _check_defaults(plan, wanted, seen, have[0], goal)


def _check_defaults(plan: Plan, wanted: Wanted, seen: Seen, start: str, goal: str) -> None:
    queues = seen.queues or []
    if series_of(goal).delivery_limit and not series_of(start).delivery_limit:
        bare = [
            queue
            for queue in queues
            if queue.type == "quorum"
            and "dead-letter-exchange" not in queue.settings
            and "x-dead-letter-exchange" not in queue.arguments
        ]
        if bare:
            plan.notices.append(
                f"RabbitMQ 4 drops a message after 20 deliveries from a quorum queue with no dead-letter exchange: "
                f"{some(bare)}. mqdeploy's policies keep that limit off."
            )
    if transient := [queue for queue in queues if not queue.durable and not queue.exclusive]:
        stored = [seen.hosts[it.host].folder(it.service).get("rabbitmq.conf", b"") for it in wanted.layout.brokers]
        permitted = all(f"{_PERMIT_TRANSIENT} = true".encode() in conf for conf in stored)
        finding = f"RabbitMQ 4.3 won't boot while there are non-durable shared queues: {some(transient)}."
        if series_of(goal).strict and not (
            permitted and _PERMIT_TRANSIENT in wanted.layout.project.spec.rabbitmq.config
        ):
            plan.refusals.append(f"{finding} Remove them, or first run up on {start} with `{_PERMIT_TRANSIENT}: true`.")
        else:
            plan.notices.append(finding)


def end_mirroring(plan: Plan, wanted: Wanted, seen: Seen) -> None:
    """RabbitMQ 4 refuses to boot while any policy asks for mirrors, even one that matches no queue."""
    if wanted.layout.project.spec.series.mirroring:
        return
    for key, body in (seen.definitions or {}).items():
        policy = body["value"] if key.kind == "operator_policy" else body
        if key.kind in ("policy", "operator_policy") and policy["definition"].keys() & MIRROR_KEYS:
            rest = policy | {"definition": {k: v for k, v in policy["definition"].items() if k not in MIRROR_KEYS}}
            new = body | {"value": rest} if key.kind == "operator_policy" else rest
            action, reason = "update" if rest["definition"] else "delete", "RabbitMQ 4 won't boot beside its ha- keys"
            plan.steps.append(Step(action, str(key), reason, key=key, body=new if rest["definition"] else None))


def enable_flags(plan: Plan, wanted: Wanted, seen: Seen, allow: frozenset[str]) -> None:
    """A version needs the stable flags of the one before, so they go on both before and after an upgrade."""
    have, goal = _versions(wanted)
    if len(have) != 1 or any(seen.nodes[it.service].condition != "serving" for it in wanted.layout.brokers):
        return
    for name, stability in sorted(seen.disabled_flags.items()):
        if stability == "stable" and name != KHEPRI:
            reason = "a stable feature flag, which later versions need"
            plan.steps.append(Step("enable", name, reason, irreversible=True))
    if KHEPRI in seen.disabled_flags and series_of(have[0]).stable_khepri:
        if "khepri" in allow or series_of(goal).strict:
            reason = (
                "this moves the metadata from Mnesia to Khepri for good, as 4.3 requires; clients are out meanwhile"
            )
            plan.steps.append(Step("enable", KHEPRI, reason, "restart", "khepri", irreversible=True))
        else:
            plan.notices.append("The metadata is still in Mnesia; `up --allow khepri` moves it to Khepri, for good.")
