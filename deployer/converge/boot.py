"""Starts brokers, waits for them, and says at once why one failed."""

import json
import logging
import re
import time
from collections.abc import Sequence

from deployer.broker.management import Rejected, mask
from deployer.converge import containers
from deployer.converge.observe import list_queues, live_apis
from deployer.converge.session import Session
from deployer.errors import Failure, Unreachable
from deployer.plan.changes import needs_new_container, needs_new_files
from deployer.plan.observed import Seen
from deployer.plan.steps import Wanted
from deployer.render.layout import Broker
from deployer.render.services import DEFINITION, Service
from deployer.waiting import each, until_clear

log = logging.getLogger("mqdeploy")
BOOT_PATIENCE = 1800


class BootFailed(Failure):
    def __init__(self, broker: Broker, message: str) -> None:
        super().__init__(message)
        self.broker = broker


def boot(session: Session, wanted: Wanted, seen: Seen, names: Sequence[str], extra: Sequence[Service] = ()) -> None:
    """Start brokers together, as each may wait for the others, and `extra` services with them."""
    brokers = [session.broker(name) for name in names]
    outdated = [wanted.services[it.service] for it in brokers if _is_outdated(session, wanted, seen, it)]
    # One that runs may only be slow to answer. Once it does, it gets a rolling restart, with its gate.
    renew = [it for it in outdated if not (session.state.formed and _may_be_serving(seen, it))]
    containers.remove(session, [service.name for service in (*extra, *renew)])
    if renew or extra:
        containers.store(session, [*renew, *extra])
    each(lambda broker: _wake(session, seen, broker), brokers)
    try:
        start_and_await(session, brokers, extra)
    except BootFailed as error:
        if error.broker.service not in {it.name for it in outdated} - {it.name for it in renew}:
            raise roll_back(session, error, brokers) from None
        containers.stop(session, error.broker.service)  # the next plan gives it the spec's files
        session.look_at_containers(error.broker.host)


def start_and_await(session: Session, brokers: Sequence[Broker], extra: Sequence[Service] = ()) -> None:
    missing = [it for it in brokers if it.service not in session.views[it.host].containers]
    try:
        containers.create(session, {it.service: it.host for it in missing} | {it.name: it.host for it in extra})
    except Failure as error:
        if isinstance(error, Unreachable) or extra or not missing:
            raise
        raise BootFailed(missing[0], str(error)) from None
    await_serving(session, brokers)


def _may_be_serving(seen: Seen, service: Service) -> bool:
    container = seen.container(service.host, service.name)
    return container is not None and container.running and seen.nodes[service.name].condition == "starting"


def _is_outdated(session: Session, wanted: Wanted, seen: Seen, broker: Broker) -> bool:
    """A leaving broker starts as it was. So does one that is due for an upgrade, whose checks need it running."""
    service, member = wanted.services.get(broker.service), session.state.members.get(broker.service)
    if not service:
        return False
    has_files = DEFINITION in session.views[broker.host].folder(broker.service)
    upgrading = member and not member.left and member.version != service.definition["labels"]["version"]
    if session.state.formed and has_files and upgrading:
        return False
    return needs_new_container(service, seen) or needs_new_files(service, seen)


def _wake(session: Session, seen: Seen, broker: Broker) -> None:
    container, docker = session.views[broker.host].containers.get(broker.service), session.dockers[broker.host]
    if not container:
        return
    if not container.running:
        docker("unpause" if container.status == "paused" else "start", container.name)
    elif seen.nodes[broker.service].condition == "drained":
        session.ctl(broker, "rabbitmq-upgrade", "revive")
    elif seen.nodes[broker.service].condition == "idle":
        session.ctl(broker, "rabbitmqctl", "start_app", timeout=BOOT_PATIENCE)


def roll_back(session: Session, error: BootFailed, brokers: Sequence[Broker]) -> Failure:
    """Give brokers the files that they last served with, where those are safe for the data."""
    session.look_at_containers(*(it.host for it in brokers))
    if error.broker.service in session.views[error.broker.host].containers:
        containers.stop(session, error.broker.service)  # or it would restart for ever
    before = {it: files for it in brokers if (files := containers.last_good(session, it.host, it.service))}
    if error.broker not in before:
        return error
    for broker, files in before.items():
        old, newest = json.loads(files[DEFINITION])["labels"]["version"], session.state.members[broker.service].version
        if old != newest:
            return Failure(
                f"{error}\nIt stays stopped: RabbitMQ {newest} may have opened its data, and {old} must never start "
                "on that. The other brokers were left as they are. Correct the spec and run up again."
            )
    log.info("Giving %s the old configuration back", ", ".join(it.service for it in before))
    containers.remove(session, [it.service for it in before])
    for broker, files in before.items():
        restored = containers.in_folder(broker.service, files | {containers.LAST_GOOD: b""})
        session.write(broker.host, containers.with_compose_file(session, broker.host, restored))
    start_and_await(session, brokers)
    late = until_clear(lambda: _lagging_replicas(session, error.broker), 60, 0.3)
    return Failure(
        f"{error}\nIt runs with its old configuration again, and the change stopped there. Correct the spec."
        + (f"\nNot all its replicas are back yet ({late[0]}); see `mqdeploy status`." if late else "")
    )


def _lagging_replicas(session: Session, broker: Broker) -> list[str]:
    """A stream's replica starts some seconds after its broker, which at first still remembers it as running."""
    try:
        queues = [it for api in live_apis(session) for it in list_queues(api, thorough=True)]
    except Failure as error:
        return [str(error)]
    return [str(it) for it in queues if broker.node in it.members and broker.node not in it.online]


def await_serving(session: Session, brokers: Sequence[Broker]) -> None:
    hosts = {broker.host for broker in brokers}
    session.look_at_containers(*hosts)
    restarts = {it: session.views[it.host].containers[it.service].restarts for it in brokers}
    waiting, started = list(brokers), time.monotonic()
    next_look, next_word = started + 1.5, started + 15
    while waiting := [
        it for it, up in zip(waiting, each(lambda it: _serves(session, it), waiting), strict=True) if not up
    ]:
        time.sleep(0.1)
        if (now := time.monotonic()) > next_look:
            next_look = now + 1.5
            session.look_at_containers(*hosts)
            for broker in waiting:
                container = session.views[broker.host].containers.get(broker.service)
                if not container or not container.running or container.restarts > restarts[broker]:
                    if container and container.restarts <= restarts[broker] + 2 and _lost_a_race(session, broker):
                        continue
                    raise BootFailed(broker, f"{broker.node} failed to boot:\n{_failure_lines(session, broker)}")
        if now > next_word:
            next_word = now + 15
            for broker in waiting:
                last = session.dockers[broker.host].logs(broker.container, "--tail=5")
                log.info("%s is still booting: %s", broker.node, _clean(session, last).strip().split("\n")[-1][:160])
        if now > started + BOOT_PATIENCE:
            raise Failure(f"{waiting[0].node} is still booting, and is left to it; see `mqdeploy logs`.")


def _serves(session: Session, broker: Broker) -> bool:
    try:
        api = session.api(broker)
        listeners = api.failing("protocol-listener/amqp", 5)
        return (not listeners or "amqp/ssl" in listeners.get("protocols", ())) and not api.failing("is-in-service", 5)
    except Rejected as error:
        # The second check came with 4.1. A login that is turned down is for the next plan to repair.
        return error.status == 404 or (error.status == 401 and session.state.formed)
    except Failure:
        return False


def _lost_a_race(session: Session, broker: Broker) -> bool:
    """A peer that boots at the same moment can crash a broker's first look at Mnesia. The engine restarts it."""
    container = session.views[broker.host].containers[broker.service]
    logs = session.dockers[broker.host].logs(broker.container, "--tail=2000")
    return container.status != "exited" and "check_mnesia_consistency" in logs


def _failure_lines(session: Session, broker: Broker) -> str:
    lines = _clean(session, session.dockers[broker.host].logs(broker.container, "--tail=300")).splitlines()
    errors = [line.partition("] ")[2] for line in lines if re.match(r"\[(error|critical)\]", line)]
    telling = [line for line in errors or lines[-12:] if line.strip(" =") and not line.startswith("    ")]
    return "\n".join(f"  {line[:240]}" for line in list(dict.fromkeys(telling))[:12])


def _clean(session: Session, text: str) -> str:
    """Without colours, times, process ids and secrets."""
    text = re.sub(r"\x1b\[[0-9;]*m|[0-9-]{10} [0-9:.+-]+Z? |(?<=\] )<[0-9.]+> ?", "", text)
    return hide_secrets(session, text)


def hide_secrets(session: Session, text: str) -> str:
    state = session.state
    for secret in (state.cookie, state.deployer_password, state.stats_password, *state.passwords.values()):
        text = text.replace(secret, "***")
    return mask(text)
