"""Runs scenarios under load: break, watch, heal, drain, judge."""

import contextlib
import logging
import random
import re
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from deployer.broker import amqp
from deployer.converge.observe import count_messages, list_queues, live_apis, observe
from deployer.converge.session import Session
from deployer.converge.status import status_of
from deployer.errors import BadInput, Failure
from deployer.plan import health
from deployer.proof import links
from deployer.proof.drill.faults import injected
from deployer.proof.drill.history import History
from deployer.proof.drill.judge import judge
from deployer.proof.drill.load import Load, connect
from deployer.proof.drill.names import DEFAULT_SET, SINGLE_FAULTS
from deployer.proof.drill.result import DrillResult, Outcome
from deployer.proof.drill.scenarios import Blow, Stage, unfit
from deployer.proof.scratch import Scratch, scratch_vhost
from deployer.waiting import each, telling, until_clear

log = logging.getLogger("mqdeploy")
CALM = 1.5  # of steady traffic: before a fault, after the failover and after the healing
LINK_CUT = 15  # past the links' heartbeats, so that they must reconnect
PATIENCE = 150  # past two missed heartbeats, which is the slowest way for a client to notice


def drill(
    session: Session, scenarios: Sequence[str], max_outage: float | None, duration: float, seed: int
) -> DrillResult:
    """The session must be locked."""
    project = session.project
    for name in scenarios:
        if reason := unfit(project, name):
            raise BadInput(f"{name} can't run on {project.name}: {reason}.")
    status = status_of(session.require_deployed())
    if problems := status.problems + [f"{name} is drained." for name in session.state.drained]:
        raise Failure("\n".join([f"Refused: {project.name} is degraded, and a fault could take it down.", *problems]))
    session.record()
    outcomes: list[Outcome] = []
    with scratch_vhost(session, "drill") as scratch:
        for number, name in enumerate(scenarios or [it for it in DEFAULT_SET if not unfit(project, it)], 1):
            log.info("Scenario %s", name)
            history = _run(scratch, name, f"drill-{number}", duration, seed)
            outcomes.append(Outcome(name, judge(history, max_outage), history))
            log.info("%s: %s", name, outcomes[-1].summary)
            if outcomes[-1].judgement.redundancy_s is None:
                break  # another fault would come on top
    return DrillResult(project.name, outcomes, seed if "chaos" in scenarios else None)


def _run(scratch: Scratch, name: str, queue: str, duration: float, seed: int) -> History:
    stage = Stage(scratch.session)
    if name == "cut-link":
        return _cut_link(stage)
    if name == "host-loss":  # the worst case is a leader beside the VIP
        _declare_beside(scratch, stage, queue)
    first = stage.blow(name, scratch.name, _declared(scratch, queue)) if name != "chaos" else None
    with loaded(scratch, queue, first) as load:
        if first:
            strike(scratch.session, scratch.name, load, first)
        else:
            chance = random.Random(seed)
            choices = [it for it in SINGLE_FAULTS if not unfit(scratch.session.project, it)]
            while load.now() < duration and not load.history.doubts:
                blow = stage.blow(chance.choice(choices), scratch.name, queue)
                strike(scratch.session, scratch.name, load, blow, chance.uniform(CALM, 3 * CALM))
    return load.history


def _cut_link(stage: Stage) -> History:
    """Publishers at one site and consumers at the other, on a copy of the first link that leads to another spec."""
    session = stage.session
    link = next(link for link in links.links_of(session) if link.end.cluster)
    with links.copy_of(session, link, "drill") as copy, Load(links.NAME) as load:
        blow = stage.cut_from(session.layout.way_to(copy.far))
        source, target = client_target(copy.source), client_target(copy.target)
        load.start(place(copy.source, source), place(copy.target, target), target, (source, links.NAME, ""))
        if stalled := settle(load, PATIENCE):
            raise Failure(f"Even with no fault, {', '.join(stalled)} got nothing through the {link}.")
        strike(session, None, load, blow, LINK_CUT)
        # The buffer is the link's own, so only time can tell that nothing more will come.
        finish(load, lambda: load.now() > load.history.end + 60 and _is_empty(copy.target, links.NAME))
    return load.history


def _declared(scratch: Scratch, queue: str, arguments: dict[str, str] | None = None) -> str:
    scratch.session.look_at_containers()
    live_apis(scratch.session)[0].call(
        "PUT", "queues/{}/{}", scratch.name, queue, body={"durable": True, "arguments": arguments or {}}
    )
    return queue


def _declare_beside(scratch: Scratch, stage: Stage, queue: str) -> None:
    """Leaders are spread evenly, so of a few queues one leads in the right place."""
    layout = scratch.session.layout
    if layout.local or not layout.balancers:
        return
    host = stage.front_balancer().host
    near = {broker.node for broker in layout.brokers if broker.host == host}
    for attempt in range(3 * len(layout.brokers) * bool(near)):
        if stage.queue(scratch.name, _declared(scratch, queue)).leader in near:
            return
        live_apis(scratch.session)[0].delete("queues/{}/{}", scratch.name, queue)
        _declared(scratch, f"{queue}-filler-{attempt}")


def client_target(scratch: Scratch, blow: Blow | None = None) -> amqp.Target:
    """As near to a real client's way in as this machine gets."""
    session, layout = scratch.session, scratch.session.layout
    if layout.local:
        # The loopback gateway notices a moved VIP sooner than a client on the network would.
        direct = (layout.entrances[0], layout.listeners["amqp"].front)
        with contextlib.suppress(OSError), socket.create_connection(direct, 0.3) as probe:
            if probe.getsockname()[0].rpartition(".")[0] == direct[0].rpartition(".")[0]:
                return replace(scratch.target, address=direct)
        return scratch.target
    hit = {fault.host.name for fault in blow.faults} if blow else set()
    via = min(session.project.hosts, key=lambda host: (host in hit, host in session.project.balancer_hosts))
    return session.amqp(scratch.name, via=via)


def place(scratch: Scratch, target: amqp.Target) -> list[amqp.Connection]:
    """Two connections on every broker that takes clients."""
    layout = scratch.session.layout
    spread = layout.balancers and scratch.session.project.spec.balancer.strategy != "standby"
    wanted = 2 * len(layout.brokers) if spread else 2
    by_node: dict[str, list[amqp.Connection]] = {}
    try:
        for _ in range(10 * wanted):
            connection = connect(target)
            own = by_node.setdefault(scratch.node_of(connection), [])
            if len(own) < 2:
                own.append(connection)
            else:
                connection.close()
            if sum(map(len, by_node.values())) >= wanted:
                return [connection for own in by_node.values() for connection in own]
    except amqp.ERRORS as error:
        raise Failure(f"The drill's clients can't connect: {amqp.explain(error)}") from None
    raise Failure(f"The drill's clients reach only {', '.join(by_node)}; see `mqdeploy status`.")


@contextlib.contextmanager
def loaded(
    scratch: Scratch, queue: str, blow: Blow | None = None, arguments: dict[str, str] | None = None
) -> Iterator[Load]:
    """Clients on every broker for as long as the block runs. Afterwards the queue is drained."""
    _declared(scratch, queue, arguments)
    scratch = replace(scratch, api=live_apis(scratch.session)[0])
    target = client_target(scratch, blow)
    with Load(queue, arguments) as load:
        load.start(place(scratch, target), place(scratch, target), target)
        if stalled := settle(load, PATIENCE):
            raise Failure(f"Even with no fault, {', '.join(stalled)} got nothing through; see `mqdeploy status`.")
        yield load
        finish(load, lambda: _is_empty(scratch, queue))


def settle(load: Load, patience: float, calm: float = CALM) -> list[str]:
    """Wait until all clients work, and then for a calm while. Returns those that don't."""
    deadline, began = load.now() + patience, load.now()

    def stalled(since: float) -> list[str]:
        late, clients = load.stalled(since), len(load.history.publishers) + len(load.history.consumers)
        log.debug(
            "%d published, %d of %d clients flowing",
            len(load.history.publishes),
            clients - len(load.stalled(load.now() - 0.5)),
            clients,
        )
        return late

    if late := until_clear(lambda: stalled(began + 0.25), patience):
        return late
    flowing = load.now()
    return until_clear(lambda: stalled(flowing + calm), max(deadline - flowing, 2 * calm))


def strike(session: Session, vhost: str | None, load: Load, blow: Blow, hold: float = CALM) -> None:
    doubts, wall = load.history.doubts, time.time() - load.now()
    began = load.now()
    with injected(blow.faults):
        load.note("fault", blow.text)
        log.info("Fault: %s", blow.text)
        if not blow.survivable:
            time.sleep(hold)
        elif stalled := settle(load, PATIENCE, hold):
            doubts.append(f"{', '.join(stalled)} had not recovered after {PATIENCE} s")
        if not (any if blow.one_suffices else all)(each(lambda fault: fault.took_effect(), blow.faults)):
            doubts.append(f"the fault did not take effect ({blow.text})")
        load.note("heal", "healed")
    if problems := await_whole(session, vhost):
        doubts.append(f"the cluster did not become whole again: {problems[0]}")
        return
    load.note("whole", "redundancy whole")
    if stalled := settle(load, PATIENCE):
        doubts.append(f"{', '.join(stalled)} did not recover after the healing")
    for at, name in _takeovers(session, wall + began):
        load.note("vip", f"VIP to {name}", at - wall)


def await_whole(session: Session, vhost: str | None = None) -> list[str]:
    def problems() -> list[str]:
        session.look_at_containers()
        layout = session.layout
        try:
            # Asking a booting broker in any other way would take the processor from it.
            each(lambda broker: session.api(broker).get("whoami", timeout=2), layout.brokers)
            seen = observe(session)
            if vhost:
                seen.queues = [*(seen.queues or ()), *list_queues(session.api(layout.brokers[0]), vhost)]
        except Failure as error:
            return [str(error)]
        return health.problems(layout, seen)

    return until_clear(telling("Waiting for redundancy", problems, 15), 2 * PATIENCE, 0.3)


def _takeovers(session: Session, since: float) -> Iterator[tuple[float, str]]:
    for balancer in session.layout.balancers:
        if balancer.keepalived:
            container = session.layout.container(balancer.keepalived)
            text = session.dockers[balancer.host].logs(container, "--timestamps", f"--since={since:.3f}")
            for stamp in re.findall(r"^(\S+) .*Entering MASTER", text, re.MULTILINE):
                yield datetime.fromisoformat(stamp).timestamp(), balancer.name


def finish(load: Load, is_empty: Callable[[], bool]) -> None:
    """A missing message counts as lost only once the broker says that it holds none."""
    load.stop_publishing()
    deadline = load.now() + PATIENCE
    while not load.history.drained and load.now() < deadline:
        load.history.drained = not until_clear(lambda: ["more"] * bool(load.outstanding()), 2) or is_empty()


def _is_empty(scratch: Scratch, queue: str) -> bool:
    session = scratch.session
    with contextlib.suppress(Failure):
        if queue not in [view.name for view in list_queues(live_apis(session)[0], scratch.name)]:
            return True
        return count_messages(session, session.layout.brokers[0], [(scratch.name, queue)]) == [0]
    return False
