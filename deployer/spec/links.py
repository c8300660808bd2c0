"""The models of shovels and federation."""

from typing import Self

from pydantic import Field, model_validator

from deployer.spec.password import PasswordOrText
from deployer.spec.values import File, Free, Model, Name, Several, ShortText


class FarEnd(Model):
    cluster: File | None = None
    """Another cluster's spec. mqdeploy makes a user there that may do only what the link needs, and trusts its CA."""
    vhost: Name | None = None
    """The vhost at that end; by default one of the same name."""
    uri: PasswordOrText | None = None
    """Any broker's AMQP URI. It holds a password, so it may be given as {env: NAME} or {file: PATH}."""
    ca: File | None = None
    """The CA for an amqps URI, unless the system trusts it."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.uri and (self.cluster or self.vhost):
            raise ValueError("a uri says it all; remove cluster and vhost, or the uri")
        return self


class Source(FarEnd):
    """Where a shovel takes messages. Without `cluster` or `uri`, it is in this cluster."""

    queue: Name
    """The queue, which buffers while the other end is away."""


class Destination(FarEnd):
    """Where a shovel puts messages. Without `cluster` or `uri`, it is in this cluster."""

    queue: Name | None = None
    """A queue."""
    exchange: Name | None = None
    """Or an exchange."""
    key: ShortText | None = None
    """For an exchange; by default each message's own."""

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if bool(self.queue) == bool(self.exchange):
            raise ValueError("give either queue or exchange")
        return self


class Shovel(Model):
    """Moves messages, and acknowledges each only when the destination has confirmed it."""

    source: Source = Field(alias="from")
    """Where from."""
    destination: Destination = Field(alias="to")
    """Where to."""
    options: dict[str, Free] = Field(default_factory=dict)
    """More of RabbitMQ's shovel keys, such as src-prefetch-count."""


class Upstream(FarEnd):
    """Another site, from which this one draws messages."""

    exchanges: Several[Name] = Field(default_factory=list)
    """These get a copy of what is published to their namesakes there."""
    queues: Several[Name] = Field(default_factory=list)
    """These take from their namesakes there whenever consumers here are idle."""
    options: dict[str, Free] = Field(default_factory=dict)
    """More of RabbitMQ's upstream keys, such as max-hops."""

    @model_validator(mode="after")
    def _somewhere(self) -> Self:
        if not self.cluster and not self.uri:
            raise ValueError("say where it is; give cluster or uri")
        return self
