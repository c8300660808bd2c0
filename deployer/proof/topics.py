"""Proves what the topics declare, on scratch copies whose delays are cut short."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from deployer.broker import amqp
from deployer.client import REJECT, RETRY, ClientError, Message, Publisher, Subscriber
from deployer.errors import Failure
from deployer.proof.patterns import expect
from deployer.spec.model import Spec
from deployer.spec.topics import Retry, Subscription, Topic
from deployer.topic_names import name

_SHORT = 150
_PATIENCE = 10


def copies(spec: Spec) -> dict[str, dict[str, Topic]]:
    """By behaviour, a scratch topic for each different way in which the spec uses it."""
    found: dict[str, dict[str, Topic]] = {}

    def add(behaviour: str, subscription: Subscription | None = None, **settings: Any) -> None:
        own = {"own": subscription or Subscription(), "other": Subscription()}
        topic = Topic.model_construct(subscriptions=own if behaviour == "retry" else {"own": own["own"]}, **settings)
        if topic not in (known := found.setdefault(behaviour, {})).values():
            known[f"{behaviour}-{len(known)}"] = topic

    for topic in (topic for vhost in spec.vhosts.values() for topic in vhost.topics.values()):
        if topic.delays:
            add("delays", delays=[2 * _SHORT])
        if topic.retention:
            add("retention", retention=60_000)
        for it in topic.subscriptions.values():
            add("subscription")
            if it.retry:
                add(
                    "retry",
                    Subscription.model_construct(retry=Retry.model_construct(attempts=it.retry.attempts, delay=_SHORT)),
                )
            for behaviour in ("filter", "ordered", "at_most_once", "broadcast"):
                if setting := getattr(it, behaviour):
                    add(behaviour, Subscription.model_construct(None, **{behaviour: setting}))
    return found


def prove(target: amqp.Target, behaviour: str, topics: dict[str, Topic]) -> None:
    try:
        for title, topic in topics.items():
            with contextlib.ExitStack() as stack:
                publisher = stack.enter_context(Publisher(target.parameters(), patience=_PATIENCE))
                proof: Callable[[], None] = getattr(_Trial(target, title, topic, publisher, stack), behaviour)
                proof()
    except ClientError as error:
        raise Failure(str(error)) from None


@dataclass
class _Trial:
    target: amqp.Target
    title: str
    topic: Topic
    publisher: Publisher
    stack: contextlib.ExitStack

    def _subscriber(self, subscription: str | None = "own", **options: Any) -> Subscriber:
        return self.stack.enter_context(Subscriber(self.target.parameters(), self.title, subscription, **options))

    def _send(self, *bodies: str) -> None:
        self.publisher.publish_batch(self.title, bodies)

    def _ready(self, *parts: object) -> int:
        with amqp.connected(self.target) as connection:
            count: int = connection.channel().queue_declare(name(self.title, *parts), passive=True).method.message_count
        return count

    def _dead(self) -> Iterator[bytes]:
        with amqp.connected(self.target) as connection:
            for _, _, body in connection.channel().consume(
                name(self.title, "own", "dead"), inactivity_timeout=_PATIENCE
            ):
                yield body

    def subscription(self) -> None:
        """It keeps a backlog before its first consumer, and keeps what is rejected."""
        self._send("good", "bad")
        subscriber = self._subscriber()
        messages = subscriber.pull(2, _PATIENCE)
        expect(_texts(messages), ["good", "bad"], "the backlog")
        subscriber.settle(messages[1], REJECT)
        expect(next(self._dead()), b"bad", "the dead letter")

    def retry(self) -> None:
        self._send("failing")
        subscriber, retry = self._subscriber(), self.topic.subscriptions["own"].retry
        assert retry
        started = time.monotonic()
        for attempt in range(1, retry.attempts + 1):
            messages = subscriber.pull(1, _PATIENCE)
            expect([message.attempt for message in messages], [attempt], "the attempt")
            subscriber.settle(messages, RETRY)
        expect(time.monotonic() - started >= (retry.attempts - 1) * _SHORT / 1000, True, "the delays were kept")
        expect(next(self._dead()), b"failing", "the dead letter")
        expect(self._ready("other"), 1, "the copies that another subscription got")

    def filter(self) -> None:
        wanted = {
            key: it[-1] if isinstance(it, list) else it for key, it in self.topic.subscriptions["own"].filter.items()
        }
        others = [Message.of("unwanted", headers=wanted | {key: "mqdeploy-other"}) for key in wanted]
        self.publisher.publish_batch(self.title, [*others, Message.of("wanted", headers=wanted)])
        expect(_texts(self._subscriber().pull(1, _PATIENCE)), ["wanted"], "the first message")

    def ordered(self) -> None:
        sent = [Message.of(str(number), key=f"key-{number % 8}") for number in range(48)]
        self.publisher.publish_batch(self.title, sent)
        got = self._subscriber().pull(len(sent), _PATIENCE)
        expect(
            _texts(sorted(got, key=lambda it: it.key)), _texts(sorted(sent, key=lambda it: it.key)), "the order per key"
        )

    def at_most_once(self) -> None:
        self._send("first")
        with amqp.connected(self.target) as connection:
            channel = connection.channel()
            method, _, body = channel.basic_get(name(self.title, "own"))
            expect(body, b"first", "the delivery")
            channel.basic_reject(method.delivery_tag, requeue=True)
            channel.confirm_delivery()
            channel.basic_publish(self.title, "", b"second")
        expect(_texts(self._subscriber().pull(1, _PATIENCE)), ["second"], "the message after one that was given back")

    def broadcast(self) -> None:
        self._send("a", "b")
        expect([_texts(self._subscriber().pull(2, _PATIENCE)) for _ in range(2)], [["a", "b"]] * 2, "the two instances")

    def delays(self) -> None:
        subscriber, seconds = self._subscriber(), self.topic.delays[0] / 1000
        subscriber.pull(1, 0)
        started = time.monotonic()
        self.publisher.publish(self.title, "later", delay=seconds)
        expect(_texts(subscriber.pull(1, _PATIENCE)), ["later"], "the delayed message")
        expect(time.monotonic() - started >= seconds, True, "the delay was kept")

    def retention(self) -> None:
        self._send("a", "b", "c")
        expect(_texts(self._subscriber(None).pull(3, _PATIENCE)), ["a", "b", "c"], "the replay from the first")
        expect(_texts(self._subscriber(None, start=2).pull(1, _PATIENCE)), ["c"], "the replay from an offset")


def _texts(messages: list[Message]) -> list[str]:
    return [message.text for message in messages]
