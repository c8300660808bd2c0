"""Observe, plan, apply, and again until nothing is left; then verify."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from deployer.converge import balancers, brokers, flags, links, replicas, topology
from deployer.converge.boot import boot
from deployer.converge.observe import count_messages, observe, serving_brokers
from deployer.converge.preflight import check_hosts, check_network
from deployer.converge.prepare import prepare
from deployer.converge.run import Run
from deployer.converge.session import Session
from deployer.converge.status import Status, status_of
from deployer.errors import Failure
from deployer.images import supply
from deployer.plan import health
from deployer.plan.observed import SCRATCH_PREFIX, Seen, some
from deployer.plan.planner import make_plan
from deployer.plan.steps import Plan, Step, Wanted
from deployer.plan.topology import queues_at_stake
from deployer.plan.upgrade import KHEPRI
from deployer.render.services import render_services
from deployer.waiting import each, together, until_clear

log = logging.getLogger("mqdeploy")
SETTLE = 30

_ACTIONS: dict[str, Callable[[Run, Step], None]] = {
    "admit": brokers.admit,
    "drain": brokers.drain,
    "force-boot": brokers.force_boot,
    "grant": links.grant,
    "introduce": brokers.introduce,
    "join": brokers.join,
    "rebalance": brokers.rebalance,
    "refresh": brokers.refresh,
    "restart": brokers.restart_all,
    "resume": brokers.resume,
    "retire": brokers.retire,
    "roll": brokers.roll,
    "start-over": brokers.start_over,
    "unlock": brokers.unlock,
    "recreate": balancers.start,
    "reload": balancers.reload,
    "remove": balancers.remove,
    "start": balancers.start,
}
# After these, what was seen no longer holds, and the rest is planned afresh.
_LOOK_AGAIN = {"fetch", "boot", "force-boot", "restart", "start-over", "unlock", "join", "retire", "roll", "replicate"}


def look_and_plan(session: Session, wanted: Wanted, prune: bool, allow: frozenset[str]) -> tuple[Seen, Plan]:
    seen = observe(session, definitions=True)
    if seen.definitions is not None and (queues := queues_at_stake(wanted, seen.definitions, prune)):
        counts = count_messages(session, serving_brokers(session, seen)[0], queues)
        seen.messages = dict(zip(queues, counts, strict=True))
    return seen, make_plan(wanted, seen, prune=prune, allow=allow)


def up(session: Session, *, prune: bool = False, allow: frozenset[str] = frozenset()) -> Status:
    """The session must be locked."""
    wanted = prepare(session, for_real=True)
    attempts: Counter[tuple[Step, ...]] = Counter()
    unchecked = [
        name for name in session.project.hosts if session.project.inventory and not session.views[name].containers
    ]
    check_hosts(session, unchecked)
    moved = False
    while True:
        seen, plan = look_and_plan(session, wanted, prune, allow)
        if objections := plan.objections(allow):
            raise Failure("\n".join(["Refused:" if attempts else "Refused, and nothing was changed:", *objections]))
        if not plan.steps:
            break
        attempts[tuple(plan.steps)] += 1
        if attempts[tuple(plan.steps)] > 3:
            step = plan.steps[0]
            raise Failure(f"`{step.action} {step.target}` keeps being needed ({step.reason}); see `mqdeploy logs`.")
        if unchecked and plan.steps[0].action != "fetch":
            check_network(session, unchecked)
            unchecked = []
        session.record()
        moved = moved or any(step.services for step in plan.steps)
        _apply(Run(session, wanted, seen, allow), plan.steps)
        if plan.steps[0].action == "fetch":
            wanted = prepare(session, for_real=True)
        else:  # the members may have changed
            wanted = replace(wanted, layout=session.layout, services=render_services(session.layout))
    _tidy(session, seen)
    if attempts:
        links.await_running(session, seen)
    status = _verify(session, wanted, seen, changed=bool(attempts), moved=moved)
    unmanaged = [f"Not in the spec, and left alone: {some(plan.unmanaged)}."] * bool(plan.unmanaged)
    return replace(status, notices=[*status.notices, *plan.notices, *unmanaged], changed=bool(attempts))


def _apply(run: Run, steps: list[Step]) -> None:
    """Runs of like steps go together."""
    for action, group in itertools.groupby(steps, lambda step: "topology" if step.key else step.action):
        batch = list(group)
        if action == "topology" and run.seen.definitions is None:
            return
        for step in batch if action not in _ACTIONS and len(batch) < 12 else ():
            _announce(step)
        if action == "fetch":
            _fetch(run.session, batch)
        elif action == "store":
            if run.session.deployed:  # else the first boot stores it, in the same trip as its files
                run.session.save()
        elif action == "enable":
            flags.enable(run, batch)
        elif action == "boot":
            # Balancers that are not running start beside the brokers, and cost no time of their own.
            extra = [name for step in steps if step.action == "start" for name in step.services]
            extra = extra if not serving_brokers(run.session, run.seen) else []
            boot(run.session, run.wanted, run.seen, batch[0].services, [run.wanted.services[name] for name in extra])
        elif action in ("topology", "replicate"):
            if len(batch) >= 12:
                log.info("Applying %d changes to %s", len(batch), "the topology" if batch[0].key else "replicas")
            (topology.apply if batch[0].key else replicas.apply)(run, batch)
        else:
            for step in batch[:1] if action == "retire" else batch:
                _announce(step)
                _ACTIONS[action](run, step)
        if action in _LOOK_AGAIN:
            return


def _announce(step: Step) -> None:
    log.info("%s %s%s", step.action.capitalize(), step.target, "" if step.key else f": {step.reason}")


def _fetch(session: Session, steps: list[Step]) -> None:
    def on(host: str) -> None:
        for pin in session.state.sites[host].images.values():
            if not pin.id and any(step.target == pin.name for step in steps):
                supply.fetch(session.project, session.dockers[host], pin.name)

    each(on, session.project.hosts)


def _tidy(session: Session, seen: Seen) -> None:
    """Keep the state true to the cluster, and take the secrets off hosts that have left it."""
    state = session.state
    for key in seen.definitions or ():  # a drill holds the lock, so this one was killed
        if key.kind == "vhost" and key.name.startswith(f"{SCRATCH_PREFIX}drill-"):
            topology.delete(session.api(serving_brokers(session, seen)[0]), key)
    former = [name for name in state.sites if name not in session.project.hosts]
    khepri = state.khepri if seen.definitions is None else KHEPRI not in seen.disabled_flags
    for name in former:
        if name in session.reachable:
            session.hosts[name].remove_files()
        del state.sites[name]
    newcomers = [member for member in state.members.values() if not member.left and not member.joined]
    for member in newcomers:
        member.joined = True
    ours = [*(it.service for it in session.layout.brokers), *(it.haproxy for it in session.layout.balancers)]
    drained = [name for name in state.drained if name in ours]
    if former or newcomers or (khepri, drained) != (state.khepri, state.drained):
        state.khepri, state.drained = khepri, drained
        session.save()


def _verify(session: Session, wanted: Wanted, seen: Seen, *, changed: bool, moved: bool) -> Status:
    status = None

    def problems() -> list[str]:
        nonlocal seen, status
        if status:
            session.look_at_containers()
            seen = observe(session)
        status = status_of(session, seen)
        found = [*status.problems, *health.skipped_policies(wanted.definitions, seen)]
        if any("alarm" in problem for problem in found):  # no use waiting
            raise _unhealthy(session, found)
        return found

    if changed:
        log.info("Verifying")
    found, second_opinion = together(
        lambda: until_clear(problems, SETTLE if changed else 8, 0.05),
        lambda: brokers.check_cluster_status(session) if moved else [],
    )
    if found or second_opinion:
        raise _unhealthy(session, found or second_opinion)
    assert status
    return status


def _unhealthy(session: Session, problems: list[str]) -> Failure:
    return Failure("\n".join([f"{session.project.name} is not healthy:", *problems]))
