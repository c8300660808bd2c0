"""Creates and removes containers, and keeps their stored files in step."""

import json
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from deployer.broker.versions import numbers
from deployer.converge.session import Session
from deployer.hosts.base import Files, pack, unpack
from deployer.render.services import APPLIED, DEFINITION, Service, compose_file
from deployer.secrets.state import Member
from deployer.waiting import each, together

# For operators: what plain Compose needs in order to run this host's part.
COMPOSE_FILE = "docker-compose.yml"
# In a broker's folder while a change is unproven, so that a later run can take it back too.
LAST_GOOD = "last-good.tar"


def in_folder(service: str, files: Files) -> dict[str, bytes]:
    return {f"{service}/{name}": content for name, content in files.items()}


def host_of(session: Session, service: str) -> str:
    return next(name for name, view in session.views.items() if service in view.containers)


def store(session: Session, services: Sequence[Service], *, proven: bool = False) -> None:
    """Write the files of services that are about to be created, and with them the state.

    `proven` says that the files which they replace are known to work.
    """
    state = session.state
    files: dict[str, dict[str, bytes]] = {}
    for service in services:
        own, old = service.files | {APPLIED: service.stamp}, session.views[service.host].folder(service.name)
        if service.role == "rabbitmq":
            known = state.members.get(service.name)
            known = known if known and not known.left else None
            versions = [service.definition["labels"]["version"], *([known.version] if known and state.formed else [])]
            state.members[service.name] = Member(
                host=service.host,
                version=max(versions, key=numbers),
                data_dir=service.definition["data_dir"],
                joined=bool(known and known.joined),
            )
            earlier = old.pop(LAST_GOOD, b"")
            if state.formed and DEFINITION in old and (proven or not earlier) and old != own:
                own[LAST_GOOD], state.rebalance_due = pack(old), True
        files.setdefault(service.host, {}).update(in_folder(service.name, own))
    session.save({host: with_compose_file(session, host, new) for host, new in files.items()})


def last_good(session: Session, host: str, service: str) -> dict[str, bytes]:
    packed = session.views[host].folder(service).get(LAST_GOOD)
    return unpack(packed) if packed else {}


def forget_last_good(session: Session) -> dict[str, Files]:
    """What to write on each host, once all brokers serve with their new files."""
    return {
        host: {path: b"" for path in session.views[host].files if path.endswith(f"/{LAST_GOOD}")}
        for host in session.project.hosts
    }


def with_compose_file(session: Session, host: str, new: Files) -> Files:
    if session.layout.local:
        return new
    definitions = _definitions(session.views[host].files | dict(new))
    return {**new, COMPOSE_FILE: compose_file(session.layout, list(definitions.values()))}


def _definitions(files: Files) -> dict[str, dict[str, Any]]:
    return {path.split("/")[0]: json.loads(files[path]) for path in sorted(files) if path.endswith(f"/{DEFINITION}")}


def create(session: Session, services: Mapping[str, str]) -> None:
    """Start new containers from the stored files. `services` gives each one's host."""

    def on(host: str) -> None:
        docker, stored = session.dockers[host], _definitions(session.views[host].files)
        definitions = [stored[name] for name, where in services.items() if where == host]
        images = {(definition["image"], definition["image_id"]) for definition in definitions}
        # A tag that has moved must not slip another version under a node.
        moved = each(lambda pair: None if (it := docker.image(pair[0])) and it.id == pair[1] else pair[1], images)
        definitions = [it | {"image": it["image_id"]} if it["image_id"] in moved else it for it in definitions]
        names = [definition["name"] for definition in definitions]
        docker.compose_up(compose_file(session.layout, definitions), names, session.hosts[host].directory)
        session.look_at_containers(host)

    each(on, set(services.values()))


def remove(session: Session, services: Iterable[str]) -> None:
    """Stop containers cleanly and remove them. Their volumes stay."""

    def one(service: str) -> None:
        host = host_of(session, service)
        stop(session, service)
        session.dockers[host]("rm", "--force", session.views[host].containers[service].name)

    present = [name for name in services if any(name in view.containers for view in session.views.values())]
    each(one, present)
    for name in present:
        del session.views[host_of(session, name)].containers[name]


def stop(session: Session, service: str) -> None:
    host = host_of(session, service)
    container, docker = session.views[host].containers[service], session.dockers[host]
    if container.status == "paused":
        docker("unpause", container.name)
    seconds = session.project.spec.rabbitmq.stop_timeout // 1000 if container.role == "rabbitmq" else 10
    stopped = threading.Event()

    def insist() -> None:
        """Early in its boot a broker misses the signal, and would run on until the time is up."""
        while not stopped.wait(3):
            docker.attempt("kill", "--signal=TERM", container.name)

    def wait() -> None:
        try:
            docker("stop", "-t", str(seconds), container.name, timeout=seconds + 60)
        finally:
            stopped.set()

    together(wait, insist)


def discard(session: Session, host: str, service: str) -> None:
    """Remove a service for good, with its files."""
    remove(session, [service])
    session.hosts[host].remove_files([service])
    view = session.views[host]
    view.files = {path: content for path, content in view.files.items() if not path.startswith(f"{service}/")}
    if not session.layout.local:
        session.write(host, with_compose_file(session, host, {}))
