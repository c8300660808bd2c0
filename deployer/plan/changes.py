"""How a container differs from what is wanted."""

import json

from deployer.plan.observed import Seen
from deployer.render.services import APPLIED, DEFINITION, Service

_WORDS = {"image_id": "image", "publish": "ports", "labels": "", "image": "", "inside": "network"}


def needs_new_container(service: Service, seen: Seen) -> bool:
    container = seen.container(service.host, service.name)
    return container is None or container.digest != service.digest


def changed_files(service: Service, seen: Seen) -> list[str]:
    stored = seen.hosts[service.host].folder(service.name)
    return [name for name, content in service.files.items() if stored.get(name) != content]


def needs_new_files(service: Service, seen: Seen) -> bool:
    return (
        bool(changed_files(service, seen))
        or seen.hosts[service.host].folder(service.name).get(APPLIED) != service.stamp
    )


def difference(service: Service, seen: Seen) -> str:
    """Names what changed, and never shows a value: the files hold secrets."""
    stored = seen.hosts[service.host].folder(service.name)
    parts = []
    for name in changed_files(service, seen):
        if name == DEFINITION:
            old, new = json.loads(stored.get(name, "{}")), json.loads(service.files[name])
            parts += [_WORDS.get(key, key) for key in new if old.get(key) != new[key]]
        elif name == "rabbitmq.conf":
            lines = set(stored.get(name, b"").decode().splitlines()) ^ set(service.files[name].decode().splitlines())
            keys = sorted({line.partition(" =")[0] for line in lines if " = " in line})
            parts.append(f"{name} ({', '.join(keys[:6])}{', ...' * (len(keys) > 6)})")
        else:
            parts.append(name)
    changed = ", ".join(filter(None, parts))
    return f"{changed} changed" if changed else "it does not run with its current files yet"
