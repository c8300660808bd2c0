"""The models of topics."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from deployer.spec.values import Duration, Free, Model, Several, ShortText, matching, switch
from deployer.topic_names import delayed, name

Delay = Annotated[Duration, Field(gt=0, lt=2**32)]
TopicName = Annotated[str, matching(r"[^:\0-\x1f]{1,100}", "use up to 100 characters, and no colon")]
SubscriptionName = Annotated[
    str,
    matching(
        r"(?!(history|delay|unmatched)$)[^:\0-\x1f]{1,100}", "use no colon, and none of history, delay, unmatched"
    ),
]


class Retry(Model):
    """What happens to a message that its handler fails on."""

    attempts: int = Field(3, ge=1, le=20)
    """Deliveries in all, the first included. Then it goes to the dead-letter queue."""
    delay: Delay = 5000
    """Between two of them."""


class Ordered(Model):
    """Messages with the same key are handled one after another."""

    shards: int = Field(1, ge=1, le=64)
    """How many keys can be in hand at once; 1 gives total order."""


class Subscription(Model):
    """A consumer of a topic. Its instances share the messages."""

    filter: dict[ShortText, Free] = Field(default_factory=dict)
    """Headers that a message must have, `tag` among them. A list means any of its values."""
    retry: Retry | None = None
    """Without it, a failed message goes straight to the dead-letter queue."""
    ordered: Ordered | None = None
    """Keep the order per key."""
    at_most_once: bool = False
    """Never deliver a message twice, at the price of losing what a consumer has fetched when it fails."""
    broadcast: bool = False
    """Every instance gets every message."""

    @property
    def has_dead_letters(self) -> bool:
        return not self.broadcast and not self.at_most_once

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        """`retry:` alone asks for retries. `at_most_once:` alone could mean either, and stays an error."""
        if not isinstance(data, dict):
            return {} if data is None else data
        data = dict(data)
        for key in data.keys() & {"retry", "ordered", "filter"}:
            if data[key] is None or switch(data[key]):
                data[key] = {}
            elif switch(data[key]) is False:
                del data[key]
        return data

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (
            len(kinds := [kind for kind in ("retry", "ordered", "at_most_once", "broadcast") if getattr(self, kind)])
            > 1
        ):
            raise ValueError(f"{' and '.join(kinds)} contradict each other; keep one")
        combinations = 1
        for header, value in self.filter.items():
            values = value if isinstance(value, list) else [value]
            combinations *= len(values)
            if (
                header.startswith("x-")
                or not all(isinstance(it, str | int) for it in values)
                or not 0 < combinations <= 1000
            ):
                raise ValueError(
                    f"the filter on {header} needs text or whole numbers, up to 1000 combinations, and no x- header"
                )
        return self


class Topic(Model):
    """Publish and subscribe, built from plain exchanges and queues."""

    delays: Several[Delay] = Field(default_factory=list)
    """The delays that a publisher may ask for."""
    retention: Annotated[Duration, Field(ge=1000)] | None = None
    """Keep all messages for so long, to be replayed."""
    subscriptions: dict[SubscriptionName, Subscription] = Field(default_factory=dict)
    """By name."""

    def exchanges(self, title: str) -> list[str]:
        """Those that are there to be published to."""
        return [title, *(delayed(title, delay / 1000) for delay in self.delays)]

    def queues(self, title: str) -> Iterator[str]:
        """Those that are there to be consumed."""
        if self.retention:
            yield name(title, "history")
        for own, it in self.subscriptions.items():
            if it.ordered:
                yield from (name(title, own, shard) for shard in range(it.ordered.shards))
            else:
                yield name(title, own, "broadcast") if it.broadcast else name(title, own)
            if it.has_dead_letters:
                yield name(title, own, "dead")
