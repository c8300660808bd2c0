"""The models of everything inside the broker."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, model_validator

from deployer.broker.queues import NUMBER_KEYS
from deployer.spec.values import AnyCase, File, Free, Model, Name, Pattern, Several, ShortText

QueueType = AnyCase[Literal["quorum", "classic", "stream"]]


def _typed(values: dict[str, Any]) -> dict[str, Any]:
    """The broker is strict about the types of the keys that it knows, and YAML's quotes are easily misplaced."""
    typed = {}
    for key, value in values.items():
        known = key.removeprefix("x-")
        if known in NUMBER_KEYS and type(value) is not int:
            if not re.fullmatch(r"-?[0-9]{1,18}", str(value)):
                raise ValueError(f"{key} must be a whole number; write digits alone, without a unit")
            value = int(value)
        elif known == "single-active-consumer":
            value = str(value).lower() in ("true", "yes", "on")
        elif known in ("dead-letter-exchange", "dead-letter-routing-key", "alternate-exchange"):
            value = "" if value is None else str(value)
        elif value is None:
            raise ValueError(f"{key} has no value; give it one or remove it")
        typed[key] = value
    return typed


Arguments = Annotated[dict[ShortText, Free], AfterValidator(_typed)]


class Password(Model):
    """One source for a password."""

    value: str | None = Field(None, min_length=1, repr=False)
    """The password itself; `password: TEXT` is short for this."""
    env: str | None = None
    """An environment variable that holds it."""
    file: File | None = None
    """A file that holds it; a final line break is not part of it."""
    hash: str | None = Field(None, repr=False)
    """A RabbitMQ password hash."""
    hash_file: File | None = None
    """A file that holds such a hash."""
    algorithm: AnyCase[Literal["sha256", "sha512", "md5"]] = "sha256"
    """How the hash was made."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if len(self.model_fields_set - {"algorithm"}) != 1:
            raise ValueError("give exactly one of value, env, file, hash and hash_file")
        return self

    @property
    def is_hash(self) -> bool:
        return self.hash is not None or self.hash_file is not None


PasswordOrText = Annotated[
    Password,
    BeforeValidator(lambda v: {"value": v} if isinstance(v, str) else v, json_schema_input_type=str | int | Password),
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
    bindings: list[Binding] = Field(default_factory=list)
    """Where its messages come from."""


class Exchange(Routed):
    """An exchange."""

    type: AnyCase[str] = "direct"
    """direct, fanout, topic, headers, or a plugin's type such as x-consistent-hash."""
    internal: bool = False
    """Whether only other exchanges may publish to it."""


class Queue(Routed):
    """A queue or stream."""

    type: QueueType | None = None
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
    default_queue_type: QueueType | None = None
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
