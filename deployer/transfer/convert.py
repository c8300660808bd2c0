"""Turns a definitions export into a spec, and lists all that it changes or leaves out. It does no I/O."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from deployer.broker import queues
from deployer.broker.definitions import ORDER, Body, Key
from deployer.broker.patterns import matcher
from deployer.broker.versions import DEFAULT
from deployer.errors import BadInput
from deployer.render.policies import FALLBACK, PREFIX
from deployer.secrets.passwords import ALGORITHM_PREFIX, Login
from deployer.spec.model import DEPLOYER_USER
from deployer.spec.references import twins, winners
from deployer.spec.topology import Policy
from deployer.transfer.objects import objects_of, reading, with_vhosts

_OURS = {"overflow": "reject-publish", "dead-letter-strategy": "at-least-once", "delivery-limit": -1}
_DEFAULT_POLICIES = (FALLBACK, f"{PREFIX}quorum", f"{PREFIX}classic", f"{PREFIX}stream")
_QUEUE_KEYS = queues.MIRROR_KEYS | queues.KNOWN_POLICY_KEYS - {"alternate-exchange"}
_PART = re.compile(r" \((quorum|classic|stream|exchange)\)$")


@dataclass
class Conversion:
    spec: dict[str, Any]
    secrets: dict[str, str] = field(default_factory=dict)  # by path, relative to the spec
    notes: list[str] = field(default_factory=list)


def convert(export: dict[str, Any], name: str, secrets_folder: str, vhost: str | None = None) -> Conversion:
    return _Converter(export, name, secrets_folder, vhost).run()


def _without(values: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """A spec is readable when it says only what differs from the default."""
    return {key: value for key, value in values.items() if value != defaults.get(key) and (key in defaults or value)}


class _Converter:
    def __init__(self, export: dict[str, Any], name: str, folder: str, vhost: str | None) -> None:
        self.folder, self.result = folder, Conversion({"name": name})
        self.note = self.result.notes.append
        self.export = with_vhosts(export, vhost, self.note)
        self.objects = objects_of(self.export, self.note)
        self.raw = {(part, it["name"]): it for part in ("vhosts", "users") for it in self.export[part]}
        self.queues: defaultdict[tuple[str, str], list[str]] = defaultdict(list)  # by vhost and type
        for key, body in self.objects.items():
            if key.kind == "queue":
                self.queues[key.vhost, body["arguments"]["x-queue-type"]].append(key.name)
        self.taken: set[str] = set()  # in lower case, as some file systems see names
        self.users: dict[str, dict[str, Any]] = {}
        self.vhosts: dict[str, dict[str, Any]] = {}
        self.rabbitmq: dict[str, Any] = {"version": DEFAULT}
        self.mirrors = [body["definition"] for key, body in self.objects.items() if key.kind == "policy"]
        self.mirrors = [keys for keys in self.mirrors if "ha-mode" in keys]
        self.from_us = any(key.name.startswith(PREFIX) for key in self.objects if key.kind == "policy")

    def run(self) -> Conversion:
        spec = self.result.spec | {"rabbitmq": self.rabbitmq}
        if self.mirrors:
            spec["replication"] = self._replication()
        for key, body in sorted(self.objects.items(), key=lambda item: ORDER[item[0].kind]):
            if _is_generated(key):
                if key.vhost and not key.vhost.startswith(PREFIX) and key.name not in _DEFAULT_POLICIES:
                    self.note(f"Left out the {key}, which mqdeploy made; declare its topic or link again.")
            elif not (key.name == DEPLOYER_USER and key.kind in ("user", "permission")):
                with reading(f"the {key}"):
                    getattr(self, f"_{key.kind}")(key, body)
        for name, vhost in self.vhosts.items():
            self._finish(name, vhost)
        self.result.spec = spec | _without({"users": self.users, "vhosts": self.vhosts})
        return self.result

    def _replication(self) -> dict[str, Any]:
        counts = [it.get("ha-params") if it["ha-mode"] != "all" else 3 for it in self.mirrors]
        replicas = max(max(len(it) if isinstance(it, list) else int(it or 2) for it in counts), 2)
        self.rabbitmq |= {"version": "3.13"} | ({"nodes": replicas | 1} if replicas > 3 else {})
        self.note(
            f"The mirror policies became `replication`: all classic queues get {replicas} synchronised copies, on "
            "3.13. For RabbitMQ 4, set the mode to quorum before the first `up`, or later with `mqdeploy migrate`."
        )
        return {"mode": "mirror", "replicas": replicas}

    def _secret(self, name: str, text: str) -> str:
        stem = f"{self.folder}/{re.sub(r'[^A-Za-z0-9._-]', '_', name)[:80].lstrip('.')}"
        numbered = (f"{stem}-{number}" for number in itertools.count())
        path = next(it for it in itertools.chain([stem], numbered) if it.lower() not in self.taken)
        self.taken.add(path.lower())
        self.result.secrets[path] = text
        return path

    def _in(self, vhost: str, section: str | None = None) -> dict[str, Any]:
        if vhost not in self.vhosts and vhost != "/":
            self.note(f"Added the vhost {vhost}, which the export uses but does not define.")
        contents = self.vhosts.setdefault(vhost, {})
        return contents.setdefault(section, {}) if section else contents

    def _vhost(self, key: Key, body: Body) -> None:
        raw = self.raw["vhosts", key.name]
        limits = raw.get("limits") if isinstance(raw.get("limits"), dict) else {}
        self.vhosts[key.name] = _without(body["metadata"] | {"limits": limits})
        if (raw | (raw.get("metadata") or {})).get("protected_from_deletion"):
            self.note(f"Left out protected_from_deletion of the vhost {key.name}.")

    def _vhost_limits(self, key: Key, body: Body) -> None:
        self._in(key.vhost)["limits"] = dict(body["value"])

    def _user(self, key: Key, body: Body) -> None:
        raw = self.raw["users", key.name]
        algorithm = body["hashing_algorithm"].removeprefix(ALGORITHM_PREFIX)
        if "hashing_algorithm" not in raw and re.match(r"3\.[0-5]\.", str(self.export.get("rabbit_version"))):
            algorithm = "md5"
        if key.name == "guest" and (
            raw.get("password") == "guest" or Login("guest").accepted_by(body["password_hash"], algorithm)
        ):
            self.note("Left out the user guest, whose password everybody knows.")
            return
        if key.name == "guest":
            self.rabbitmq["config"] = {"loopback_users.guest": False}
            self.note("Let guest, which has a password of its own, log in through the balancers.")
        user: dict[str, Any] = {"passwordless": True}
        if isinstance(raw.get("password"), float):
            raise BadInput(f"The password of {key.name} is a JSON number, whose spelling is lost; put it in quotes.")
        if raw.get("password"):
            user = {"password": {"file": self._secret(f"{key.name}.password", str(raw["password"]))}}
        elif body["password_hash"]:
            source = {"hash_file": self._secret(f"{key.name}.hash", body["password_hash"]), "algorithm": algorithm}
            user = {"password": _without(source, algorithm="sha256")}
        # Left unsaid, `admin` would be given all rights.
        stated = {"tags": body["tags"], "permissions": {}} if key.name == "admin" else {}
        self.users[key.name] = user | _without({"tags": body["tags"], "limits": body["limits"]}) | stated

    def _owner(self, key: Key, section: str) -> dict[str, Any]:
        if key.name not in self.users:
            self.note(f"Left out the {key}: there is no such user.")
            return {}
        self._in(key.vhost)
        rights: dict[str, Any] = self.users[key.name].setdefault(section, {})
        return rights

    def _permission(self, key: Key, body: Body) -> None:
        rights = {name: body[name] for name in ("configure", "write", "read")}
        self._owner(key, "permissions")[key.vhost] = "all" if set(rights.values()) == {".*"} else rights

    def _topic_permission(self, key: Key, body: Body) -> None:
        self._owner(key, "topic_permissions").setdefault(key.vhost, {})[key.detail] = {
            "write": body["write"],
            "read": body["read"],
        }

    def _policy(self, key: Key, body: Body, section: str = "policies") -> None:
        try:
            matcher(body["pattern"])
        except ValueError as error:
            raise BadInput(f"The pattern of the {key} is {error}; correct it in the definitions.") from None
        body = body | {"apply-to": body["apply-to"].lower()}
        known = queues.OPERATOR_KEYS if section != "policies" else queues.KNOWN_POLICY_KEYS
        usable = known & frozenset().union(*(queues.POLICY_KEYS[kind] for kind in queues.kinds_of(body["apply-to"])))
        definition = {name: value for name, value in body["definition"].items() if name in usable}
        if dropped := sorted(body["definition"].keys() - definition.keys() - queues.MIRROR_KEYS):
            self.note(f"Left out {', '.join(dropped)} from the {key}: not for {body['apply-to']} on this broker.")
        if self.from_us:  # take our defaults out again
            generated = ("target-group-size", "initial-cluster-size")
            definition = {k: v for k, v in definition.items() if _OURS.get(k) != v and k not in generated}
        lower = (
            it
            for other, it in self.objects.items()
            if (other.kind, other.vhost) == (key.kind, key.vhost) and not _is_generated(other)
        )
        if (
            not definition
            and body["apply-to"] != "exchanges"
            and any(it.get("value", it)["priority"] < body["priority"] for it in lower)
        ):
            definition = {"overflow": "reject-publish"}
            self.note(f"Kept the {key} with our default overflow alone, as it shields its queues from other policies.")
        if not definition:
            self.note(f"Left out the {key}: nothing remains of it besides replication.")
            return
        name, policy = _PART.sub(r"-\1", key.name), {"pattern": body["pattern"], "priority": body["priority"]}
        parts = {name: (body["apply-to"], definition)}
        if spared := self._kinds_spared(key, body, definition):
            self.note(f"Kept the {key} from {' and '.join(spared)} queues, for which the broker skipped it.")
            parts = {
                f"{name}-{kind}": (queues.APPLY_TO[kind], own)
                for kind in queues.kinds_of(body["apply-to"])
                if kind not in spared
                and (own := {k: v for k, v in definition.items() if k in queues.POLICY_KEYS[kind]})
            }
        for title, (apply_to, keys) in parts.items():
            part = policy | {"definition": keys, "apply_to": apply_to}
            self._in(key.vhost, section)[title] = _without(part, pattern=None, apply_to="all")

    def _kinds_spared(self, key: Key, policy: Body, kept: dict[str, Any]) -> list[str]:
        """The types of the queues that would come under this policy only now, and might lose messages to it."""
        return [
            kind
            for kind in queues.kinds_of(policy["apply-to"])
            if kind in ("quorum", "stream")
            and policy["definition"].keys() & (_QUEUE_KEYS - queues.POLICY_KEYS[kind])
            and kept.keys() & queues.POLICY_KEYS[kind]
            and any(map(matcher(policy["pattern"]), self.queues[key.vhost, kind]))
        ]

    def _operator_policy(self, key: Key, body: Body) -> None:
        self._policy(key, body["value"], "operator_policies")

    def _exchange(self, key: Key, body: Body) -> None:
        if key.name and not key.name.startswith("amq."):
            fields = {name: body[name] for name in ("type", "durable", "auto_delete", "internal", "arguments")}
            self._in(key.vhost, "exchanges")[key.name] = _without(fields, durable=True)

    def _queue(self, key: Key, body: Body) -> None:
        if key.name.startswith("amq."):
            self.note(f"Left out the {key}: the broker named it, for one client.")
            return
        arguments = dict(body["arguments"])
        fields = {"type": arguments.pop("x-queue-type"), "durable": body["durable"], "auto_delete": body["auto_delete"]}
        self._in(key.vhost, "queues")[key.name] = _without(fields | {"arguments": arguments}, durable=True)

    def _binding(self, key: Key, body: Body) -> None:
        vhost, source = self._in(key.vhost), body["source"]
        target = vhost.get(f"{body['destination_type']}s", {}).get(key.name)
        if target is None or (source not in vhost.get("exchanges", {}) and source not in queues.BUILT_IN_EXCHANGES):
            self.note(f"Left out the {key}: one of its ends is not in the spec.")
            return
        binding = {"exchange": source, "key": body["routing_key"], "arguments": body["arguments"]}
        target.setdefault("bindings", []).append(_without(binding))

    def _parameter(self, key: Key, body: Body) -> None:
        value = dict(body["value"]) if key.detail in ("shovel", "federation-upstream") else {}

        def end(field: str) -> dict[str, Any]:
            uris = value.pop(field)
            return {
                "uri": {"file": self._secret(f"{key.name}.{field}", uris if isinstance(uris, str) else " ".join(uris))}
            }

        if "uri" in value:
            self._in(key.vhost, "federation")[key.name] = end("uri") | _without({"options": value})
        elif "src-queue" in value and value.keys() & {"dest-queue", "dest-exchange"}:
            source = end("src-uri") | {"queue": value.pop("src-queue")}
            names = {"queue": "dest-queue", "exchange": "dest-exchange", "key": "dest-exchange-key"}
            target = end("dest-uri") | {ours: value.pop(theirs) for ours, theirs in names.items() if theirs in value}
            self._in(key.vhost, "shovels")[key.name] = {"from": source, "to": target} | _without({"options": value})
        else:
            self.note(
                f"Left out the {key}: the spec has no place for it in this form, so what relies on it does nothing."
            )

    def _finish(self, name: str, vhost: dict[str, Any]) -> None:
        usual, own = "classic" if self.mirrors else "quorum", vhost.get("queues", {})
        classic = [title for title, queue in own.items() if queue["type"] == "classic"]
        if classic and usual != "classic":
            # Clients that declare these without a type would be refused under another default.
            vhost.setdefault("default_queue_type", "classic")
            self.note(
                f"These stay classic queues in {name}, with one copy; for replicas, make them quorum: {', '.join(classic)}."
            )
        elif usual != "classic" and "default_queue_type" not in vhost:
            self.note(f"In {name}, a queue that is declared without a type is now a quorum queue.")
        if vhost.get("default_queue_type") == usual:
            del vhost["default_queue_type"]
        for queue in own.values():
            if queue["type"] == vhost.get("default_queue_type", usual):
                del queue["type"]
        self._refer(name, vhost)
        limited = [
            title
            for section in ("queues", "policies", "operator_policies")
            for title, item in vhost.get(section, {}).items()
            for keys in [{key.removeprefix("x-") for key in item.get("arguments") or item.get("definition") or ()}]
            if keys & {"max-length", "max-length-bytes"} and "overflow" not in keys
        ]
        if limited and not self.from_us:
            self.note(
                f"At the length limits of {', '.join(limited)} in {name}, new messages are now refused; to drop the "
                "oldest as before, set overflow to drop-head."
            )
        for section in ("policies", "operator_policies"):
            self._break_ties(name, vhost.get(section, {}))
        order = ("description", "tags", "default_queue_type", "limits", "exchanges", "queues")
        self.vhosts[name] = {key: vhost[key] for key in (*order, *vhost) if key in vhost}

    def _refer(self, name: str, vhost: dict[str, Any]) -> None:
        items = [item for section in ("queues", "exchanges", "policies") for item in vhost.get(section, {}).values()]
        for values in (item.get("arguments") or item.get("definition") or {} for item in items):
            for key in ("x-dead-letter-exchange", "dead-letter-exchange", "alternate-exchange"):
                if (target := values.get(key)) and target not in {
                    *vhost.get("exchanges", ()),
                    *queues.BUILT_IN_EXCHANGES,
                }:
                    vhost.setdefault("exchanges", {})[target] = {"external": True}
                    self.note(
                        f"Marked the exchange {target} in {name} as external: it is referred to, but not defined."
                    )

    def _break_ties(self, name: str, policies: dict[str, Any]) -> None:
        """Where the broker had to pick one at random."""
        objects = [
            (body["arguments"].get("x-queue-type", "exchange"), key.name)
            for key, body in self.objects.items()
            if key.vhost == name and key.kind in ("queue", "exchange") and len(policies) > 1
        ]
        while True:
            models = {title: Policy.model_construct(**policy) for title, policy in policies.items()}
            ties = itertools.chain(twins(models), (winners(models, *item) for item in objects))
            if not (tied := next((names for names in ties if len(names) > 1), None)):
                return
            policies[tied[0]]["priority"] = models[tied[0]].priority + 1
            self.note(f"Raised the priority of the policy {tied[0]} in {name}, which tied with {tied[1]}.")


def _is_generated(key: Key) -> bool:
    named_by_us = key.name.startswith(PREFIX) and key.kind not in ("queue", "exchange", "binding")
    return named_by_us or key.vhost.startswith(PREFIX)
