"""Checks that what the users and vhosts refer to exists, and that the broker will take it."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from deployer.broker import queues
from deployer.broker.patterns import matcher
from deployer.spec.document import Place
from deployer.spec.links import Upstream
from deployer.spec.model import DEPLOYER_USER, Spec
from deployer.spec.problems import Problem, suggestion
from deployer.spec.project import Project
from deployer.spec.topology import Policy, Queue, Routed, Vhost

MAX_OBJECTS = 200_000
TAGS = ("administrator", "monitoring", "policymaker", "management", "impersonator")


def check(project: Project) -> Iterator[Problem]:
    spec = project.spec
    routed = [item for vhost in spec.vhosts.values() for item in (*vhost.queues.values(), *vhost.exchanges.values())]
    if len(spec.users) + len(routed) + sum(len(item.bindings) for item in routed) > MAX_OBJECTS:
        yield Problem(("vhosts",), f"over the limit of {MAX_OBJECTS:,} objects; split the cluster")
        return
    yield from _users(spec)
    for name, vhost in spec.vhosts.items():
        if name.startswith("mqdeploy-"):
            yield Problem(("vhosts", name), "names that start with mqdeploy- are for scratch vhosts; choose another")
        yield from _VhostCheck(spec, vhost, ("vhosts", name)).problems()
        yield from _links(project, name, vhost)


def winners(policies: Mapping[str, Policy], kind: str, name: str) -> list[str]:
    """The policies of the highest priority among those that have something for this object."""
    matching = {
        title: policy.priority
        for title, policy in policies.items()
        if keys_for(policy, kind) and matcher(policy.pattern)(name)
    }
    return [title for title, priority in matching.items() if priority == max(matching.values())]


def twins(policies: Mapping[str, Policy]) -> Iterator[list[str]]:
    """Pairs that tie for whatever they match."""
    seen: dict[tuple[str, int, str], str] = {}
    for name, policy in policies.items():
        slots = [(policy.pattern, policy.priority, kind) for kind in queues.APPLY_TO if keys_for(policy, kind)]
        for other in {seen.setdefault(slot, name) for slot in slots} - {name}:
            yield [other, name]


def keys_for(policy: Policy, kind: str) -> dict[str, Any]:
    """The part of a policy that this kind of object can take. A plugin's keys are passed on."""
    if kind not in queues.kinds_of(policy.apply_to):
        return {}
    return {
        key: queues.overflow_for(kind, value) if key == "overflow" else value
        for key, value in policy.definition.items()
        if key in queues.POLICY_KEYS[kind] or key not in queues.KNOWN_POLICY_KEYS
    }


@cache
def _misspelt(argument: str) -> str:
    """Plugins and applications have arguments of their own, so only a near miss counts."""
    return suggestion(f"x-{argument.lower().removeprefix('x-')}", queues.ARGUMENTS, "", likeness=0.9)


def _users(spec: Spec) -> Iterator[Problem]:
    vhosts = spec.all_vhosts
    for name, user in spec.users.items():
        if name == DEPLOYER_USER or name.startswith("mqdeploy-"):
            yield Problem(("users", name), "mqdeploy keeps this name for its own logins; choose another")
        if user.passwordless and user.password:
            yield Problem(("users", name, "passwordless"), "the user has a password; remove one of the two keys")
        for index, tag in enumerate(user.tags):
            # Other tags are legal, and some plugins use them.
            if tag not in TAGS and (close := suggestion(TAGS[0] if tag.lower() == "admin" else tag, TAGS, "")):
                yield Problem(("users", name, "tags", index), f"this tag grants nothing; {close}")
        for key in ("permissions", "topic_permissions"):
            for vhost in getattr(user, key).keys() - vhosts.keys():
                remedy = suggestion(vhost, vhosts, "declare it under vhosts")
                yield Problem(("users", name, key, vhost), f"no such vhost; {remedy}")


def _links(project: Project, name: str, vhost: Vhost) -> Iterator[Problem]:
    for where, end in vhost.ends().items():
        place, far = ("vhosts", name, *where), project.fars.get(end.cluster) if end.cluster else None
        if far and far.name == project.name:
            yield Problem((*place, "cluster"), "that spec has this cluster's name; give each cluster its own")
        if far and project.inventory and not far.inventory:
            yield Problem((*place, "cluster"), "hosts can't reach a local engine's cluster; declare the link there")
        if far and far.spec.tls and far.spec.tls.client_certificates == "required":
            yield Problem((*place, "cluster"), "links show no client certificate; make them optional there")
        home = far.spec if far else None if end.cluster or end.uri else project.spec
        if home and (end.vhost or name) not in home.all_vhosts:
            yield Problem(place, f"{home.name} has no vhost {end.vhost or name}; declare it there, or set vhost")
            continue
        # A shovel's objects are at its ends; an upstream's are named here.
        owner = vhost if isinstance(end, Upstream) else home.all_vhosts[end.vhost or name] if home and not far else None
        for key in ("queue", "exchange", "queues", "exchanges") * bool(owner):
            assert owner
            if not (named := getattr(end, key, None)):
                continue
            known = set(owner.queues) if key.startswith("q") else {*owner.exchanges, *queues.BUILT_IN_EXCHANGES}
            for title, topic in owner.topics.items():
                known.update(topic.queues(title) if key.startswith("q") else topic.exchanges(title))
            for title in [named] if isinstance(named, str) else named:
                if title not in known:
                    yield Problem(
                        (*place, key), f"{title} is not declared; {suggestion(title, known, 'declare it in the vhost')}"
                    )


class _VhostCheck:
    def __init__(self, spec: Spec, vhost: Vhost, place: Place) -> None:
        self.spec, self.vhost, self.place = spec, vhost, place
        self.exchanges = queues.BUILT_IN_EXCHANGES | vhost.exchanges.keys() | vhost.topics.keys()
        self.suggestions = 0

    def problems(self) -> Iterator[Problem]:
        for name, exchange in self.vhost.exchanges.items():
            place = (*self.place, "exchanges", name)
            if exchange.type not in queues.EXCHANGE_PLUGINS and not exchange.type.startswith("x-"):
                remedy = suggestion(exchange.type, queues.EXCHANGE_PLUGINS, "use direct, fanout, topic or headers")
                yield Problem((*place, "type"), f"no such type; {remedy}")
            if exchange.external and exchange.bindings:
                yield Problem((*place, "bindings"), "an external exchange is left alone; remove one of the two keys")
            yield from self._routed(name, exchange, "exchange", place)
        for name, queue in self.vhost.queues.items():
            place, kind = (*self.place, "queues", name), self.spec.queue_type(self.vhost, queue)
            if queue.arguments.get("x-queue-type", kind) != kind:
                yield Problem((*place, "arguments", "x-queue-type"), "contradicts the queue's type; use type alone")
                continue
            yield from self._queue(queue, kind, place)
            yield from self._routed(name, queue, kind, place)
        for name in self.vhost.topics:
            if name in self.vhost.exchanges or name.startswith("amq."):
                yield Problem((*self.place, "topics", name), "an exchange has this name; rename one of the two")
        for section in ("policies", "operator_policies"):
            for name, policy in getattr(self.vhost, section).items():
                yield from self._policy(name, policy, section)
            for first, second in twins(getattr(self.vhost, section)):
                yield Problem(
                    (*self.place, section, second), f"ties with {first}; merge the two, or give one a higher priority"
                )

    def _exchange(self, name: Any, place: Place) -> Iterator[Problem]:
        if name and name not in self.exchanges:
            self.suggestions += 1  # each one reads every name
            candidates = self.exchanges if self.suggestions < 10 else ()
            yield Problem(place, f"no such exchange; {suggestion(name, candidates, 'declare it under exchanges')}")

    def _targets(self, values: Mapping[str, Any], place: Place) -> Iterator[Problem]:
        for key in ("x-dead-letter-exchange", "dead-letter-exchange", "alternate-exchange"):
            yield from self._exchange(values.get(key), (*place, key))

    def _routed(self, name: str, item: Routed, kind: str, place: Place) -> Iterator[Problem]:
        if name.startswith("amq."):
            yield Problem(place, "the broker keeps names that start with amq.; choose another, or bind to it as it is")
        if ":" in name and name.partition(":")[0] in self.vhost.topics:
            yield Problem(place, "such names belong to the topic before the colon; choose another")
        yield from self._targets(item.arguments, (*place, "arguments"))
        for index, binding in enumerate(item.bindings):
            yield from self._exchange(binding.exchange, (*place, "bindings", index, "exchange"))
        for policies in filter(None, (self.vhost.policies, self.vhost.operator_policies)):
            if len(tied := winners(policies, kind, name)) > 1:
                yield Problem(place, f"the policies {' and '.join(tied)} tie for it; give one a higher priority")

    def _queue(self, queue: Queue, kind: str, place: Place) -> Iterator[Problem]:
        for key in queue.arguments.keys() - queues.ARGUMENTS:
            if close := _misspelt(key):
                yield Problem((*place, "arguments", key), f"the broker would ignore this; {close}")
        if kind == "classic":
            return
        if not queue.durable or queue.auto_delete:
            yield Problem(place, f"a {kind} queue is always durable and never auto-delete; use type: classic")
        if (overflow := queue.arguments.get("x-overflow")) != (nearest := queues.overflow_for(kind, overflow)):
            yield Problem((*place, "arguments", "x-overflow"), f"a {kind} queue would drop its oldest; use {nearest}")
        for key in queue.arguments.keys() & queues.CLASSIC_ONLY_ARGUMENTS:
            yield Problem((*place, "arguments", key), f"a {kind} queue can't take this; remove it or use type: classic")

    def _policy(self, name: str, policy: Policy, section: str) -> Iterator[Problem]:
        place = (*self.place, section, name)
        if name.startswith("mqdeploy-") or re.search(r" \((quorum|classic|stream|exchange)\)$", name):
            yield Problem(place, "mqdeploy gives such names to the policies that it generates; choose another")
        yield from self._targets(policy.definition, (*place, "definition"))
        kinds = queues.kinds_of(policy.apply_to)
        for key in policy.definition:
            where = (*place, "definition", key)
            if key in queues.MIRROR_KEYS:
                yield Problem(where, "mirroring is set for all queues at once; use the replication key")
            elif section == "operator_policies" and key not in queues.OPERATOR_KEYS:
                yield Problem(where, f"not for operator policies; use one of {', '.join(sorted(queues.OPERATOR_KEYS))}")
            elif key not in queues.KNOWN_POLICY_KEYS:
                if (close := suggestion(key, queues.KNOWN_POLICY_KEYS, "")) or not self.spec.rabbitmq.plugins:
                    yield Problem(where, f"not a policy key; {close or 'remove it, or list the plugin that adds it'}")
            elif not any(key in queues.POLICY_KEYS[kind] for kind in kinds):
                yield Problem(where, f"does nothing for {policy.apply_to}; remove it or change apply_to")
