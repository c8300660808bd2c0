"""The names of the default images and of those that we build."""

from deployer.broker.versions import series_of

# `localhost` is no registry that a stranger could publish to.
OURS = "localhost/mqdeploy"
BASE = f"{OURS}/base:trixie"
OFFICIAL_BASE = "debian:trixie-slim"
KEEPALIVED = f"{OURS}/keepalived:2.3"  # hosts keep what they have by this name, so a new Dockerfile needs a new tag
BUILT_HAPROXY = f"{OURS}/haproxy:3.0"
OFFICIAL_HAPROXY = "haproxy:3.0.25"


def is_exact(version: str) -> bool:
    return version.count(".") == 2


def official_rabbitmq(version: str) -> str:
    return f"rabbitmq:{version if is_exact(version) else series_of(version).official}-management"


def packaged_release(version: str) -> str | None:
    return version if is_exact(version) else series_of(version).packaged


def built_rabbitmq(version: str) -> str:
    return f"{OURS}/rabbitmq:{packaged_release(version) or version}"
