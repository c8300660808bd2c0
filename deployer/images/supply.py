"""Chooses each host's images, and gets those that it lacks."""

import base64
import json
import logging
import re
import subprocess
import zlib
from collections.abc import Iterator

from deployer.broker.versions import series_name
from deployer.errors import Failure, Unreachable
from deployer.hosts.docker import Docker
from deployer.hosts.local import LocalShell
from deployer.hosts.records import Image
from deployer.images import build, names
from deployer.secrets.passwords import secret_text
from deployer.secrets.state import Pin
from deployer.spec.model import Spec
from deployer.spec.project import Project

log = logging.getLogger("mqdeploy")
_PULL_WITH_LOGIN = """
set -e; umask 077; folder=$(mktemp -d); trap 'rm -rf "$folder"' EXIT
cat > "$folder/config.json"; docker --config "$folder" pull --quiet "$1"
"""


def roles_on(project: Project, host: str) -> list[str]:
    balancer = host in project.balancer_hosts
    # Locally, a plugin's port or a link is carried by an HAProxy even where there is no balancer.
    gateway = not project.inventory and bool(project.spec.rabbitmq.plugins or project.fars)
    wanted = {"rabbitmq": host in project.broker_hosts, "haproxy": balancer or gateway}
    return [role for role, needed in (wanted | {"keepalived": balancer and project.has_vip}).items() if needed]


def _named(spec: Spec, role: str) -> str | None:
    return {"rabbitmq": spec.rabbitmq.image, "haproxy": spec.balancer.image}.get(role, spec.balancer.keepalived_image)


def candidates(project: Project, role: str) -> list[str]:
    """The best first. Only a local engine falls back on a broker or HAProxy that we built."""
    version = project.spec.rabbitmq.version
    if named := _named(project.spec, role):
        return [named]
    if role == "keepalived":
        return [names.KEEPALIVED]
    official, built = names.OFFICIAL_HAPROXY, names.BUILT_HAPROXY
    if role == "rabbitmq":
        official, built = names.official_rabbitmq(version), names.built_rabbitmq(version)
    return [official] if project.inventory else [official, built]


def choose(project: Project, docker: Docker | None, role: str, before: Pin | None) -> Pin:
    """A running cluster keeps the image that it has until the spec asks for another."""
    spec = project.spec
    version = spec.rabbitmq.version if role == "rabbitmq" else ""
    asked = f"{_named(spec, role) or 'default'} {version}".strip()
    if docker and before and before.asked == asked and before.id and docker.image(before.id):
        return before
    options = candidates(project, role)
    # Spelling the version more or less exactly is no reason for another image.
    if before and before.asked.split()[0] == asked.split()[0] and f"{before.version}.".startswith(f"{version}."):
        options = [before.name, *options]
    for name in options:
        if docker and (image := docker.image(name)):
            return Pin(asked=asked, name=name, id=image.id, version=version and _version_of(name, image, version))
    return Pin(asked=asked, name=options[0], version=version)


def _version_of(name: str, image: Image, wanted: str) -> str:
    if not re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9]+", image.version):
        return wanted
    if not f"{image.version}.".startswith(f"{wanted}."):
        raise Failure(
            f"{name} holds RabbitMQ {image.version}, but the spec's version is {wanted}; "
            f'set rabbitmq.version to "{series_name(image.version)}", or name another image.'
        )
    return image.version


def fetch(project: Project, docker: Docker, name: str) -> None:
    host = docker.shell.name
    if name == names.KEEPALIVED:
        reason = _build_keepalived(project, docker)
    elif name.startswith(names.OURS):
        reason = "it is one that `mqdeploy images build` makes"
    else:
        log.info("Pulling %s on %s", name, host)
        reason = _pull(project.spec, docker, name)
    if not reason:
        return
    if project.inventory:
        _ship(docker, name, reason)
    elif name in (names.OFFICIAL_HAPROXY, names.BUILT_HAPROXY):
        log.warning("%s can't be pulled (%s), so HAProxy is built from Debian's package.", name, reason)
        build.build_haproxy(docker)
    elif not project.spec.rabbitmq.image and name in candidates(project, "rabbitmq"):
        log.warning("%s can't be pulled (%s), so RabbitMQ is built from packages.", name, reason)
        build.build_rabbitmq(docker, project.spec.rabbitmq.version)
    else:
        raise Failure(f"{name} is not on this engine and can't be pulled ({reason}); check the name, or load it.")


def _build_keepalived(project: Project, docker: Docker) -> str | None:
    if project.inventory and _on_controller(names.KEEPALIVED):
        return "it is built here already"
    base = names.BASE if docker.image(names.BASE) else names.OFFICIAL_BASE
    if reason := None if docker.image(base) else _pull(project.spec, docker, base):
        if project.inventory:
            return f"its base can't be pulled: {reason}"
        base = build.build_base(docker)
    build.build_keepalived(docker, base)
    return None


def _pull(spec: Spec, docker: Docker, name: str) -> str | None:
    """Why it failed, if it did."""
    command, stdin = ["docker", "pull", "--quiet", name], b""
    if (registry := spec.registry) and name.startswith(f"{registry.server}/"):
        login = f"{registry.username}:{secret_text(registry.password, 'registry.password')}"
        stdin = json.dumps({"auths": {registry.server: {"auth": base64.b64encode(login.encode()).decode()}}}).encode()
        command = ["sh", "-c", _PULL_WITH_LOGIN, "pull", name]
    result = docker.shell.attempt(command, stdin, build.PATIENCE)
    return (result.err.strip().rpartition(": ")[2] or "no reason given") if result.code else None


def _on_controller(name: str) -> Image | None:
    try:
        return Docker(LocalShell()).image(name)
    except Unreachable:  # the controller needs no Docker
        return None


def _ship(docker: Docker, name: str, reason: str) -> None:
    from deployer.hosts.ssh import SshHost  # paramiko is slow to import

    host = docker.shell
    assert isinstance(host, SshHost)
    if not (image := _on_controller(name)):
        raise Failure(
            f"{host.name} can't pull {name} ({reason}), and this machine doesn't have it to send. Pull it here, or run "
            "`mqdeploy images build` and name the images that it prints in rabbitmq.image and balancer.image."
        )

    def chunks() -> Iterator[bytes]:
        packer, sent, shown = zlib.compressobj(1, wbits=31), 0, -1
        with subprocess.Popen(["docker", "save", name], stdout=subprocess.PIPE) as save:
            while save.stdout and (chunk := save.stdout.read(1 << 20)):
                if (quarter := min(4 * sent // image.size, 3)) > shown:
                    log.info("Sending %s to %s: %d%% of %d MB", name, host.name, 25 * quarter, image.size >> 20)
                    shown = quarter
                sent += len(chunk)
                yield packer.compress(chunk)
        yield packer.flush()

    if (result := host.feed(["docker", "load", "--quiet"], chunks(), build.PATIENCE)).code:
        raise Failure(f"{host.name} could not load {name}: {result.err.strip()}")
