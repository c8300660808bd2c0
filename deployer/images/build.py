"""Builds images from distribution packages, with no container registry."""

import hashlib
import logging
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from deployer.broker.versions import DEFAULT, SERIES, series_name
from deployer.errors import BadInput, Failure
from deployer.hosts.base import pack
from deployer.hosts.docker import Docker
from deployer.hosts.local import LocalShell
from deployer.images import names
from deployer.templating import fill

log = logging.getLogger("mqdeploy")
PATIENCE = 1800


def build_all(versions: Sequence[str]) -> list[str]:
    """On the local engine. What is there already is kept."""
    for version in versions:
        if not re.fullmatch(r"[0-9.]+", version) or series_name(version) not in SERIES:
            raise BadInput(f"--rabbitmq {version}: not a supported version; use 3.13, 4.0, 4.1 or 4.2.")
    docker = Docker(LocalShell())
    brokers = [build_rabbitmq(docker, version) for version in versions or [DEFAULT]]
    return [*brokers, build_haproxy(docker), build_keepalived(docker)]


def build_base(docker: Docker) -> str:
    """A minimal Debian, bootstrapped on this machine."""
    if not docker.image(names.BASE):
        _need("mmdebstrap", "install it (Debian, Ubuntu: `apt-get install mmdebstrap uidmap`)")
        log.info("Building %s", names.BASE)
        with tempfile.TemporaryDirectory() as folder:
            archive = f"{folder}/base.tar"
            bootstrap = ["mmdebstrap", "--variant=apt", "--include=passwd", "trixie", archive]
            docker.shell.run(bootstrap, timeout=PATIENCE)
            docker("import", archive, names.BASE, timeout=PATIENCE)
    return names.BASE


def build_keepalived(docker: Docker, base: str | None = None) -> str:
    if not _current(docker, "keepalived", names.KEEPALIVED):
        dockerfile = fill("images/keepalived.Dockerfile", base=base or build_base(docker))
        _build(docker, "keepalived", names.KEEPALIVED, "-", pack({"Dockerfile": dockerfile.encode()}))
    return names.KEEPALIVED


def build_haproxy(docker: Docker) -> str:
    if not _current(docker, "haproxy", names.BUILT_HAPROXY):
        context = _context("haproxy", base=build_base(docker))
        _build(docker, "haproxy", names.BUILT_HAPROXY, "-", pack(context))
    return names.BUILT_HAPROXY


def build_rabbitmq(docker: Docker, version: str) -> str:
    release, name = names.packaged_release(version), names.built_rabbitmq(version)
    if not release:
        raise Failure(f"No distribution packages RabbitMQ {version}; load an image and name it in rabbitmq.image.")
    if _current(docker, "rabbitmq", name):
        return name
    from_debian = series_name(release) == "4.0"
    context = _context("rabbitmq", base=build_base(docker), version=release, from_debian=from_debian)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "context")
        folder.mkdir()
        for path, content in context.items():
            (folder / path).write_bytes(content)
        if not from_debian:
            _need("micromamba", f"install it (RabbitMQ {release} comes from conda-forge), or use version 4.0")
            log.info("Fetching RabbitMQ %s from conda-forge", release)
            # The package is Erlang bytecode, so this platform's build runs on every processor.
            source = ["--platform=linux-64", "--no-deps", "--override-channels", "--channel=conda-forge"]
            target = [f"--root-prefix={scratch}/cache", f"--prefix={scratch}/conda"]
            create = ["micromamba", "create", "--yes", "--quiet", *source, *target, f"rabbitmq-server=={release}"]
            docker.shell.run(create, timeout=PATIENCE)
            Path(scratch, "conda/lib/rabbitmq").rename(folder / "rabbitmq")
            docker.shell.run(["chmod", "-R", "a+rX", str(folder)])  # whatever the umask
        _build(docker, "rabbitmq", name, str(folder))
    return name


def _context(role: str, **values: object) -> dict[str, bytes]:
    return {
        "Dockerfile": fill(f"images/{role}.Dockerfile", **values).encode(),
        "docker-entrypoint.sh": fill(f"images/{role}.entrypoint").encode(),
    }


def _recipe(role: str) -> str:
    dockerfile = fill(f"images/{role}.Dockerfile", base="", version="", from_debian=True)
    return hashlib.sha256(dockerfile.encode()).hexdigest()[:16]


def _current(docker: Docker, role: str, name: str) -> bool:
    image = docker.image(name)
    return image is not None and image.recipe == _recipe(role)


def _build(docker: Docker, role: str, name: str, context: str, stdin: bytes = b"") -> None:
    log.info("Building %s on %s", name, docker.shell.name)
    label = f"--label=mqdeploy.recipe={_recipe(role)}"
    docker("build", "--force-rm", label, f"--tag={name}", context, stdin=stdin, timeout=PATIENCE)


def _need(program: str, remedy: str) -> None:
    if not shutil.which(program):
        raise Failure(f"Building images without a registry needs {program}; {remedy}.")
