"""Starts brokers, waits for them, and says at once why one failed."""

import json
import logging
import re
import time
from collections.abc import Sequence

from deployer.broker.management import Rejected, mask
from deployer.converge import containers
from deployer.converge.session import Session
from deployer.errors import Failure
from deployer.plan.changes import needs_new_container, needs_new_files
from deployer.plan.observed import Seen
from deployer.plan.steps import Wanted
from deployer.render.layout import Broker
from deployer.render.services import DEFINITION, Service
from deployer.waiting import each

log = logging.getLogger("mqdeploy")
BOOT_PATIENCE = 1800


class BootFailed(Failure):
    def __init__(self, broker: Broker, message: str) -> None:
        super().__init__(message)
        self.broker = broker


def boot(session: Session, wanted: Wanted, seen: Seen, names: Sequence[str], extra: Sequence[Service] = ()) -> None:
    """Start brokers together, as each may wait for the others, and `extra` services with them."""
    brokers = [session.broker(name) for name in names]
    renew = [wanted.services[it.service] for it in brokers if _takes_new_files(session, wanted, seen, it)]
    before = {service.name: session.views[service.host].folder(service.name) for service in renew}
    containers.remove(session, [service.name for service in (*extra, *renew)])
    if renew or extra:
        containers.store(session, [*renew, *extra])
    each(lambda broker: _wake(session, seen, broker), brokers)
    missing = {it.service: it.host for it in brokers if it.service not in session.views[it.host].containers}
    containers.create(session, missing | {service.name: service.host for service in extra})
    try:
        await_serving(session, brokers)
    except BootFailed as error:
        raise roll_back(session, error, before) from None


def _takes_new_files(session: Session, wanted: Wanted, seen: Seen, broker: Broker) -> bool:
    """A leaving broker starts as it was. So does one that is due for an upgrade, whose checks need it running."""
    service, member = wanted.services.get(broker.service), session.state.members.get(broker.service)
    if not service:
        return False
    stored = session.views[broker.host].folder(broker.service)
    if session.state.formed and member and not member.left and DEFINITION in stored:
        labels = json.loads(stored[DEFINITION])["labels"]
        if (
            member.version != service.definition["labels"]["version"]
            and labels["trust"] == service.definition["labels"]["trust"]
        ):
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


def roll_back(session: Session, error: BootFailed, before: dict[str, dict[str, bytes]]) -> Failure:
    """Give brokers their old files again, where those are known to be safe for the data."""
    broker, old = error.broker, before.get(error.broker.service, {})
    containers.stop(session, broker.service)  # or it would restart for ever
    current = session.views[broker.host].folder(broker.service)
    if (
        not session.state.formed
        or DEFINITION not in old
        or all(old.get(name) == data for name, data in current.items())
    ):
        return error
    version, newest = json.loads(old[DEFINITION])["labels"]["version"], session.state.members[broker.service].version
    if version != newest:
        return Failure(
            f"{error}\nIt stays stopped: RabbitMQ {newest} may have opened its data, and {version} must never start on "
            "that. The other brokers were left as they are. Correct the spec and run up again."
        )
    log.info("Giving %s its old configuration back", ", ".join(before))
    brokers = [session.broker(name) for name, files in before.items() if DEFINITION in files]
    containers.remove(session, [it.service for it in brokers])
    for it in brokers:
        files = containers.in_folder(it.service, before[it.service])
        session.write(it.host, containers.with_compose_file(session, it.host, files))
    containers.create(session, {it.service: it.host for it in brokers})
    await_serving(session, brokers)
    return Failure(
        f"{error}\nIt runs with its old configuration again, and the change stopped there. Correct the spec."
    )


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
                    raise BootFailed(broker, f"{broker.node} failed to boot:\n{_failure_lines(session, broker)}")
        if now > next_word:
            next_word = now + 15
            for broker in waiting:
                last = session.dockers[broker.host].logs(broker.container, "--tail=1").strip()
                log.info("%s is still booting: %s", broker.node, _clean(session, last)[:160])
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
