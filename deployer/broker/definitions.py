"""The broker's definitions as one flat table, in a form in which equal things compare equal."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

Body = dict[str, Any]


class Key(NamedTuple):
    kind: str
    vhost: str
    name: str
    detail: str = ""  # what else tells it from its siblings

    def __str__(self) -> str:
        kind = self.kind.replace("_", " ")
        if self.kind == "binding":
            source, into, key, _ = json.loads(self.detail)
            return f"binding {source} -> {into} {self.name}{f' ({key})' if key else ''} in {self.vhost}"
        if self.kind == "vhost_limits":
            return f"limits of {self.vhost}"
        kind = self.detail if self.kind == "parameter" else kind
        on = f" on {self.detail}" if self.kind == "topic_permission" else ""
        return f"{kind} {self.name}{on}" + (f" in {self.vhost}" if self.vhost else "")


Definitions = dict[Key, Body]

# In the order in which they can be created, each with its section of an export.
SECTIONS = {
    "vhost": "vhosts",
    "vhost_limits": "parameters",
    "policy": "policies",
    "operator_policy": "parameters",
    "exchange": "exchanges",
    "queue": "queues",
    "binding": "bindings",
    "parameter": "parameters",
    "user": "users",
    "permission": "permissions",
    "topic_permission": "topic_permissions",
}
ORDER = {kind: rank for rank, kind in enumerate(SECTIONS)}


def _tags(tags: Any) -> list[str]:
    return sorted({tag.strip() for tag in (tags.split(",") if isinstance(tags, str) else tags or ())} - {""})


def _pick(raw: Body, **defaults: Any) -> Body:
    """Old exports write an empty mapping as a list, and hand-written ones leave keys out."""
    return {key: default if raw.get(key) in (None, []) else raw[key] for key, default in defaults.items()}


def _vhost(raw: Body) -> tuple[Key, Body]:
    known = raw | (raw.get("metadata") or {})
    queue_type = str(known.get("default_queue_type") or "undefined")
    metadata = {"description": known.get("description") or "", "tags": _tags(known.get("tags"))}
    metadata |= {} if queue_type == "undefined" else {"default_queue_type": queue_type}
    return Key("vhost", "", raw["name"]), {"name": raw["name"], "metadata": metadata}


def _user(raw: Body) -> tuple[Key, Body]:
    body = _pick(raw, name="", password_hash="", hashing_algorithm="rabbit_password_hashing_sha256", limits={})
    return Key("user", "", raw["name"]), body | {"tags": _tags(raw.get("tags"))}


def _permission(raw: Body) -> tuple[Key, Body]:
    return Key("permission", raw["vhost"], raw["user"]), _pick(raw, user="", vhost="", configure="", write="", read="")


def _topic_permission(raw: Body) -> tuple[Key, Body]:
    body = _pick(raw, user="", vhost="", exchange="", write="", read="")
    return Key("topic_permission", raw["vhost"], raw["user"], body["exchange"]), body


def _policy_fields(raw: Body) -> Body:
    return _pick(raw, pattern="", definition={}, priority=0, **{"apply-to": "all"})


def _policy(raw: Body) -> tuple[Key, Body]:
    return Key("policy", raw["vhost"], raw["name"]), _pick(raw, vhost="", name="") | _policy_fields(raw)


def _parameter(raw: Body) -> tuple[Key, Body]:
    body = _pick(raw, vhost="", component="", name="", value={})
    if raw["component"] == "operator_policy":
        fields = dict(body["value"])  # some exports hold it as a list of pairs
        fields["definition"] = dict(fields.get("definition") or {})
        return Key("operator_policy", raw["vhost"], raw["name"]), body | {"value": _policy_fields(fields)}
    if raw["component"] == "vhost-limits":
        return Key("vhost_limits", raw["vhost"], "limits"), body
    return Key("parameter", raw["vhost"], raw["name"], raw["component"]), body


def _exchange(raw: Body) -> tuple[Key, Body]:
    body = _pick(raw, vhost="", name="", type="direct", durable=True, auto_delete=False, internal=False, arguments={})
    return Key("exchange", raw["vhost"], raw["name"]), body


def _queue(raw: Body) -> tuple[Key, Body]:
    body = _pick(raw, vhost="", name="", durable=True, auto_delete=False, arguments={})
    body["arguments"] = body["arguments"] | {"x-queue-type": queue_type(raw)}
    return Key("queue", raw["vhost"], raw["name"]), body


def _binding(raw: Body) -> tuple[Key, Body]:
    body = _pick(raw, vhost="", source="", destination="", destination_type="queue", routing_key="", arguments={})
    detail = [body["source"], body["destination_type"], body["routing_key"], body["arguments"]]
    return Key("binding", raw["vhost"], raw["destination"], json.dumps(detail, sort_keys=True)), body


_READERS: dict[str, Callable[[Body], tuple[Key, Body]]] = {
    "vhosts": _vhost,
    "users": _user,
    "permissions": _permission,
    "topic_permissions": _topic_permission,
    "policies": _policy,
    "parameters": _parameter,
    "exchanges": _exchange,
    "queues": _queue,
    "bindings": _binding,
}


def queue_type(queue: Body) -> str:
    named = queue.get("type") or (queue.get("arguments") or {}).get("x-queue-type")
    return "classic" if named in (None, "undefined") else str(named).removeprefix("rabbit_").removesuffix("_queue")


def flatten(export: Mapping[str, Any]) -> Definitions:
    return dict(read(raw) for section, read in _READERS.items() for raw in export.get(section) or ())


def as_export(objects: Iterable[tuple[Key, Body]]) -> dict[str, list[Body]]:
    export: dict[str, list[Body]] = {}
    for key, body in objects:
        export.setdefault(SECTIONS[key.kind], []).append(body)
    return export
