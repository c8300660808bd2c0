"""Compiles topics into ordinary exchanges, queues and bindings. docs/topics.md draws the result."""

import itertools
from typing import Any

from deployer.render.policies import Extras
from deployer.spec.topics import Subscription, Topic
from deployer.spec.topology import Binding, Exchange, Queue, Vhost
from deployer.topic_names import DEAD_KEY, delayed, name, retry_key, span

BROADCAST_RETENTION = 86_400_000
_UNMATCHED_KEPT = 1000


def with_topics(vhost: Vhost, extras: Extras) -> Vhost:
    if not vhost.topics:
        return vhost
    parts = _Parts(extras)
    for title, topic in vhost.topics.items():
        parts.topic(title, topic)
    return vhost.model_copy(
        update={"exchanges": vhost.exchanges | parts.exchanges, "queues": vhost.queues | parts.queues}
    )


def _bind(exchange: str, key: str = "", arguments: dict[str, Any] | None = None) -> Binding:
    return Binding.model_construct(exchange=exchange, key=key, arguments=arguments or {})


class _Parts:
    def __init__(self, extras: Extras) -> None:
        self.extras = extras
        self.exchanges: dict[str, Exchange] = {}
        self.queues: dict[str, Queue] = {}

    def _exchange(self, title: str, kind: str, *bindings: Binding, **arguments: Any) -> str:
        arguments = {key.replace("_", "-"): value for key, value in arguments.items()}
        self.exchanges[title] = Exchange.model_construct(type=kind, bindings=list(bindings), arguments=arguments)
        return title

    def _queue(self, title: str, *bindings: Binding, **arguments: Any) -> None:
        arguments = {f"x-{key.replace('_', '-')}": value for key, value in arguments.items()}
        self.queues[title] = Queue.model_construct(type="quorum", bindings=list(bindings), arguments=arguments)

    def _stream(self, title: str, retention: int, *bindings: Binding) -> None:
        self.queues[title] = Queue.model_construct(type="stream", bindings=list(bindings))
        # In a policy, so that it can be changed. Only whole segments expire.
        self.extras["stream", title] |= {
            "max-age": f"{retention // 1000}s",
            "stream-max-segment-size-bytes": 50_000_000,
        }

    def topic(self, title: str, topic: Topic) -> None:
        self._exchange(title, "headers")
        for delay in topic.delays:
            waiting = self._exchange(delayed(title, delay / 1000), "fanout")
            self._queue(waiting, _bind(waiting), message_ttl=delay, dead_letter_exchange=title)
        if topic.retention:
            self._stream(name(title, "history"), topic.retention, _bind(title))
        elif (topic.subscriptions or topic.delays) and all(it.filter for it in topic.subscriptions.values()):
            # What no filter wants would be returned to its publisher, or block a delay queue for ever.
            rest = self._exchange(name(title, "unmatched"), "fanout")
            self._queue(rest, _bind(rest), max_length=_UNMATCHED_KEPT, overflow="drop-head")
            self.extras["exchange", title] |= {"alternate-exchange": rest}
        for own, subscription in topic.subscriptions.items():
            self._subscription(name(title, own), subscription, _selectors(title, subscription), topic)

    def _subscription(self, own: str, it: Subscription, selectors: list[Binding], topic: Topic) -> None:
        if it.broadcast:
            self._stream(name(own, "broadcast"), topic.retention or BROADCAST_RETENTION, *selectors)
        elif it.at_most_once:
            self._queue(own, *selectors, delivery_limit=0)
        elif it.ordered:
            failed, shards = self._failures(own, it), self._exchange(own, "x-consistent-hash", *selectors)
            for shard in range(it.ordered.shards):
                # With no limit at all, a message that is given back would go to the end of the queue.
                options = {"single_active_consumer": True, "delivery_limit": 2**31 - 1}
                self._queue(name(own, shard), _bind(shards, "1"), dead_letter_exchange=failed, **options)
        else:
            back = self._exchange(name(own, "return"), "fanout")
            self._queue(own, *selectors, _bind(back), dead_letter_exchange=self._failures(own, it))

    def _failures(self, own: str, it: Subscription) -> str:
        """The routing key counts the failures, so a plain reject does the right thing in any client."""
        first = self._exchange(name(own, "failed", "first"), "fanout")
        failed = self._exchange(name(own, "failed"), "direct", alternate_exchange=first)
        after = [
            _bind(first),
            *(_bind(failed, retry_key(count)) for count in range(1, it.retry.attempts if it.retry else 1)),
        ]
        for count, binding in enumerate(after[:-1], 1):
            assert it.retry
            back = {"dead_letter_exchange": name(own, "return"), "dead_letter_routing_key": retry_key(count)}
            self._queue(name(own, "retry", count, span(it.retry.delay)), binding, message_ttl=it.retry.delay, **back)
        self._queue(name(own, "dead"), after[-1], _bind(failed, DEAD_KEY))
        return failed


def _selectors(topic: str, subscription: Subscription) -> list[Binding]:
    if not subscription.filter:
        return [_bind(topic)]
    choices = [value if isinstance(value, list) else [value] for value in subscription.filter.values()]
    return [
        _bind(topic, "", dict(zip(subscription.filter, values, strict=True)) | {"x-match": "all"})
        for values in itertools.product(*choices)
    ]
