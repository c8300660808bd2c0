"""The models of everything inside the broker."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from deployer.broker.queues import CHOICES, NUMBER_KEYS, QueueType
from deployer.spec.document import natural
from deployer.spec.links import FarEnd, Shovel, Upstream
from deployer.spec.password import PasswordOrText
from deployer.spec.topics import Topic, TopicName
from deployer.spec.values import AnyCase, Free, Model, Name, Pattern, Several, ShortText, lower, size, switch


def _typed(key: str, value: Any) -> Any:
    """The broker is strict about the types of the keys that it knows, and YAML's quotes are easily misplaced."""
    known = key.removeprefix("x-")
    if known in ("dead-letter-exchange", "dead-letter-routing-key", "alternate-exchange"):
        if isinstance(value, list | dict):
            raise ValueError(f"{key} takes one name; put it in quotes")
        return "" if value is None else str(value)
    if value is None:
        raise ValueError(f"{key} has no value; give it one or remove it")
    if known in NUMBER_KEYS:
        if known.endswith("-bytes"):
            return size(value)
        sign = "-?" * (known == "delivery-limit")
        if not re.fullmatch(rf"{sign}[0-9]{{1,18}}(\.0+)?", str(value)):
            raise ValueError(f"{key} must be a whole number; write digits alone, without a unit")
        return int(str(value).partition(".")[0])
    if known == "single-active-consumer":
        if (on := switch(value)) is None:
            raise ValueError(f"{key} must be true or false")
        return on
    if known in CHOICES:
        if lower(value) not in CHOICES[known]:
            raise ValueError(f"{key} is not one of the choices; use {', '.join(CHOICES[known])}")
        return lower(value)
    return natural(value)


Arguments = Annotated[
    dict[ShortText, Any], AfterValidator(lambda values: {key: _typed(key, it) for key, it in values.items()})
]


class Permission(Model):
    """Regular expressions for the names that a user may use. `all` is short for `.*` three times."""

    configure: Pattern = ""
    """What it may declare and delete."""
    write: Pattern = ""
    """What it may publish to."""
    read: Pattern = ""
    """What it may consume from."""


ALL = Permission.model_construct(configure=".*", write=".*", read=".*")


def _all(value: Any) -> Any:
    if isinstance(value, str) and value.lower() != "all":
        raise ValueError("write `all`, or {configure: RE, write: RE, read: RE}")
    return ALL if isinstance(value, str) else value


class TopicPermission(Model):
    """Regular expressions for routing keys on one topic exchange."""

    write: Pattern = ""
    """The keys that it may publish with."""
    read: Pattern = ""
    """The keys that it may bind with."""


class User(Model):
    """A login."""

    password: PasswordOrText | None = None
    """Generated when left out."""
    passwordless: bool = False
    """The user logs in by certificate alone."""
    tags: Several[str] = Field(default_factory=list)
    """administrator, monitoring, policymaker, management or impersonator."""
    permissions: dict[
        Name, Annotated[Permission, BeforeValidator(_all, json_schema_input_type=Literal["all"] | Permission)]
    ] = Field(default_factory=dict)
    """By vhost."""
    topic_permissions: dict[Name, dict[ShortText, TopicPermission]] = Field(default_factory=dict)
    """By vhost, then by exchange."""
    limits: dict[Literal["max-connections", "max-channels"], int] = Field(default_factory=dict)
    """max-connections and max-channels."""


class Binding(Model):
    """A route from an exchange to the queue or exchange under which it is listed."""

    exchange: Name
    """Where the messages come from."""
    key: ShortText = ""
    """The binding key."""
    arguments: dict[ShortText, Free] = Field(default_factory=dict)
    """For a headers exchange, `x-match` and the headers."""


class Routed(Model):
    durable: bool = True
    """Whether it survives a restart."""
    auto_delete: bool = False
    """Whether it goes when its last user does."""
    arguments: Arguments = Field(default_factory=dict)
    """Fixed once it exists; a policy can be changed later."""
    bindings: Several[Binding] = Field(default_factory=list)
    """Where its messages come from."""


class Exchange(Routed):
    """An exchange."""

    type: AnyCase[str] = "direct"
    """direct, fanout, topic, headers, or a plugin's type such as x-consistent-hash."""
    internal: bool = False
    """Whether only other exchanges may publish to it."""
    external: bool = False
    """Something else declares it. It may be referred to, and is neither created nor compared."""


class Queue(Routed):
    """A queue or stream."""

    type: AnyCase[QueueType] | None = None
    """By default the vhost's, or classic if it is transient or auto-delete."""


class Policy(Model):
    """Settings for the queues or exchanges whose names match. mqdeploy merges in replication and its defaults."""

    pattern: Pattern
    """A regular expression for the names."""
    definition: Arguments = Field(min_length=1)
    """The policy's keys."""
    priority: int = Field(0, gt=-1000, lt=1_000_000_000)
    """Only the matching policy with the highest priority applies."""
    apply_to: AnyCase[Literal["all", "exchanges", "queues", "quorum_queues", "classic_queues", "streams"]] = Field(
        "all", validation_alias=AliasChoices("apply_to", "apply-to")
    )
    """The kinds of object."""


class Vhost(Model):
    """A virtual host and what is in it."""

    description: str = ""
    """Shown in the management UI."""
    tags: Several[str] = Field(default_factory=list)
    """Shown in the management UI."""
    default_queue_type: AnyCase[QueueType] | None = None
    """By default quorum, or classic in mirror mode."""
    limits: dict[Literal["max-connections", "max-queues"], int] = Field(default_factory=dict)
    """max-connections and max-queues."""
    exchanges: dict[Name, Exchange] = Field(default_factory=dict)
    """By name."""
    queues: dict[Name, Queue] = Field(default_factory=dict)
    """By name."""
    policies: dict[Name, Policy] = Field(default_factory=dict)
    """By name."""
    operator_policies: dict[Name, Policy] = Field(default_factory=dict)
    """Caps that apply on top of the policies, by name."""
    topics: dict[TopicName, Topic] = Field(default_factory=dict)
    """By name."""
    shovels: dict[Name, Shovel] = Field(default_factory=dict)
    """By name."""
    federation: dict[Name, Upstream] = Field(default_factory=dict)
    """The upstreams, by name."""

    def ends(self) -> dict[tuple[str, ...], FarEnd]:
        """The ends of all links, by their place in the vhost."""
        ends: dict[tuple[str, ...], FarEnd] = {("federation", name): it for name, it in self.federation.items()}
        for name, shovel in self.shovels.items():
            ends |= {("shovels", name, "from"): shovel.source, ("shovels", name, "to"): shovel.destination}
        return ends
