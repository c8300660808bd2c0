"""Consumes one subscription of a topic, through failovers."""

import collections
import contextlib
import logging
import queue
import random
import threading
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple, Self

import pika

from deployer.client.handlers import Filter, Handler
from deployer.client.message import (
    ACCEPT,
    LOST,
    RECONNECT_AFTER,
    REJECT,
    RETRY,
    ClientError,
    Message,
    Outcome,
    is_final,
    parameters,
)
from deployer.client.source import Source, find_source
from deployer.topic_names import DEAD_KEY, KEY_HEADER, name

log = logging.getLogger("mqdeploy.client")
_PAUSE = 1  # between tries of a message that those behind it must wait for


class _Delivery(NamedTuple):
    message: Message
    channel: Any
    tag: int
    properties: Any
    lane: int  # its shard


class Subscriber:
    """Without `subscription`, it replays the topic's history from `start`: first, last, next, an offset or a time."""

    def __init__(
        self,
        url: Any,
        topic: str,
        subscription: str | None = None,
        *,
        workers: int = 1,
        prefetch: int = 200,
        filters: Sequence[Filter] = (),
        rate: float | None = None,
        start: str | int | datetime = "first",
        ca_file: str | None = None,
    ) -> None:
        self._parameters, self._name = parameters(url, ca_file), name(topic, subscription or "history")
        self._workers, self._prefetch, self._filters, self._start = workers, prefetch, filters, start
        self._spacing, self._next_turn, self._turns = 1 / rate if rate else 0, 0.0, threading.Lock()
        self._kind, self._queues = Source("plain" if subscription else "stream")  # until the first connection
        self._consumers = 0
        self._connection: Any = None
        self._arrived: collections.deque[_Delivery] = collections.deque()
        self._unsettled: dict[int, None] = {}
        self._pulled: dict[int, _Delivery] = {}
        self._closing, self._running = threading.Event(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """From any thread, or a handler. `run` then finishes the messages in hand, and gives the rest back."""
        self._closing.set()
        if not self._running:
            self._disconnect()

    def run(self, handler: Handler) -> None:
        """Handle messages in a pool of threads until closed. An exception counts as RETRY."""
        self._running = True
        done: collections.deque[tuple[_Delivery, Outcome]] = collections.deque()
        threads: list[threading.Thread] = []
        lanes: list[queue.SimpleQueue[_Delivery | None]] = []
        try:
            if self._kind == "once":  # after a `pull`, which has no consumer
                self._disconnect()
            self._poll(0)
            shared: queue.SimpleQueue[_Delivery | None] = queue.SimpleQueue()
            lanes = [queue.SimpleQueue() if self._kind == "ordered" else shared for _ in range(self._workers)]
            threads = [threading.Thread(target=self._work, args=(lane, handler, done), daemon=True) for lane in lanes]
            for thread in threads:
                thread.start()
            while not self._closing.is_set():
                self._hand_out(lanes)
                self._poll(0.05)
                self._settle([done.popleft() for _ in range(len(done))])
        finally:
            self._closing.set()
            if self._kind == "once" and lanes:
                self._cancel()
                self._hand_out(lanes)
            for lane in lanes:
                lane.put(None)
            while any(thread.is_alive() for thread in threads):
                self._poll(0.01)  # heartbeats
            self._settle(list(done))
            self._running = False
            self._disconnect()

    def pull(self, most: int = 100, timeout: float = 1) -> list[Message]:
        """Up to `most` messages, or those that came in time. Each must be settled."""
        deadline, self._prefetch = time.monotonic() + timeout, max(self._prefetch, min(most, 65535))
        messages: list[Message] = []
        self._poll(0)
        while len(messages) < most and (self._arrived or time.monotonic() < deadline):
            if not self._arrived:
                self._poll(max(deadline - time.monotonic(), 0))
            elif verdict := self._screen((delivery := self._arrived.popleft()).message):
                self._settle([(delivery, verdict)])
            else:
                self._pulled[id(delivery.message)] = delivery
                messages.append(delivery.message)
        return messages

    def settle(self, messages: Message | Sequence[Message], outcome: Outcome = ACCEPT) -> None:
        batch = [messages] if isinstance(messages, Message) else messages
        results = [(self._pulled.pop(id(message)), self._review(message, outcome)) for message in batch]
        for delivery, result in reversed(results):
            if self._kind == "stream" and result is RETRY:  # a stream takes nothing back
                delivery.message.attempt += 1
                self._arrived.appendleft(delivery)
        self._settle([pair for pair in results if not (self._kind == "stream" and pair[1] is RETRY)])

    # In the workers

    def _work(self, lane: "queue.SimpleQueue[_Delivery | None]", handler: Handler, done: Any) -> None:
        while (delivery := lane.get()) and not self._gives_back():
            # After a failover, the broker delivers it again.
            while (self._kind == "stream" or delivery.channel.is_open) and not self._gives_back():
                outcome = self._handle(delivery.message, handler)
                if outcome is not RETRY or self._kind not in ("ordered", "stream"):
                    done.append((delivery, outcome))
                    break
                delivery.message.attempt += 1
                self._closing.wait(_PAUSE)
            if lane.empty():
                with contextlib.suppress(*LOST):
                    delivery.channel.connection.add_callback_threadsafe(lambda: None)

    def _gives_back(self) -> bool:
        """An at-most-once queue drops what it is given back, so there all that has arrived is handled."""
        return self._closing.is_set() and self._kind != "once"

    def _handle(self, message: Message, handler: Handler) -> Outcome:
        try:
            if outcome := self._screen(message):
                return outcome
            result = handler(message)
            return self._review(message, ACCEPT if result is None else Outcome(result))  # False is no ACCEPT
        except Exception:
            log.exception("Handling message %s of %s failed", message.id, self._name)
            return RETRY

    def _screen(self, message: Message) -> Outcome | None:
        for screen in self._filters:
            if outcome := screen.before(message):
                return outcome
        if self._spacing:
            with self._turns:
                time.sleep(max(self._next_turn - time.monotonic(), 0))
                self._next_turn = max(self._next_turn, time.monotonic() - self._spacing) + self._spacing
        return None

    def _review(self, message: Message, outcome: Outcome) -> Outcome:
        for screen in reversed(self._filters):
            outcome = screen.after(message, outcome) or outcome
        for screen in self._filters:
            screen.settled(message, outcome)
        return outcome

    # In the thread that owns the connection

    def _hand_out(self, lanes: "list[queue.SimpleQueue[_Delivery | None]]") -> None:
        while self._arrived:
            lanes[self._arrived[0].lane % len(lanes)].put(self._arrived.popleft())

    def _cancel(self) -> None:
        """What is on its way at this moment is dropped, so first the broker gets time to fill the prefetch."""
        self._consumers, deadline = 0, time.monotonic() + 1
        while len(self._unsettled) < self._prefetch and time.monotonic() < deadline:
            self._poll(0.01)
        with contextlib.suppress(*LOST):
            for tag in self._channel.consumer_tags if self._connection else ():
                self._channel.basic_cancel(tag)

    def _poll(self, seconds: float) -> None:
        try:
            if not self._connection and not self._closing.is_set():
                self._connect()
            if not self._connection:
                time.sleep(seconds)
                return
            if self._kind == "once" and not self._running:  # whatever `pull` fetched ahead would be lost with `close`
                if (got := self._channel.basic_get(self._name))[0]:
                    self._receiver(0)(self._channel, *got)
                seconds = 0 if got[0] else min(seconds, 0.1)
            self._connection.process_data_events(seconds)
            if len(self._channel.consumer_tags) < self._consumers or not self._channel.is_open:
                raise pika.exceptions.ConsumerCancelled
        except LOST as error:
            self._disconnect()
            if is_final(error):
                raise ClientError(f"Can't consume {self._name}: {error!r}") from error
            log.warning("Reconnecting to %s: %r", self._name, error)
            time.sleep(RECONNECT_AFTER)

    def _connect(self) -> None:
        if not self._queues:
            # On a connection of its own, as pika raises a closed channel's error once more later.
            with pika.BlockingConnection(self._parameters) as self._connection:
                self._kind, self._queues = find_source(self._connection, self._name, history=self._kind == "stream")
        self._connection = pika.BlockingConnection(self._parameters)
        self._channel = self._connection.channel()
        self._channel.basic_qos(prefetch_count=self._prefetch)
        self._consumers = 0 if self._kind == "once" and not self._running else len(self._queues)
        for shard, source in enumerate(self._queues[: self._consumers]):
            # A shard goes to the consumer with the highest priority, so random ones spread the shards.
            arguments = (
                {"x-stream-offset": self._start} if self._kind == "stream" else {"x-priority": random.randrange(1000)}
            )
            self._channel.basic_consume(
                source, self._receiver(shard), arguments=arguments if self._kind in ("ordered", "stream") else None
            )

    def _receiver(self, shard: int) -> Callable[..., None]:
        def receive(channel: Any, method: Any, it: Any, body: bytes) -> None:
            headers, key, attempt = it.headers or {}, method.routing_key, 1
            if key.startswith("mqdeploy-retry-"):
                key, attempt = "", int(key.rpartition("-")[2]) + 1
            if self._kind == "stream":
                self._start = headers["x-stream-offset"] + 1
            key = headers.get(KEY_HEADER, key)
            message = Message(
                body, it.message_id or "", key, headers, it.content_type, it.app_id, it.correlation_id, attempt
            )
            self._unsettled[method.delivery_tag] = None
            self._arrived.append(_Delivery(message, channel, method.delivery_tag, it, shard))

        return receive

    def _settle(self, results: list[tuple[_Delivery, Outcome]]) -> None:
        accepted = []
        try:
            for delivery, outcome in results:
                if not delivery.channel.is_open:
                    continue
                del self._unsettled[delivery.tag]
                if outcome is ACCEPT or self._kind == "stream" or (outcome is REJECT and self._bury(delivery)):
                    accepted.append(delivery.tag)
                else:  # the queue's own dead-lettering does the retry
                    self._channel.basic_reject(delivery.tag, requeue=self._kind == "ordered")
            # One frame acknowledges all up to the oldest that is still in hand.
            oldest = next(iter(self._unsettled), float("inf"))
            if last := max((tag for tag in accepted if tag < oldest), default=0):
                self._channel.basic_ack(last, multiple=True)
            for tag in accepted:
                if tag > oldest:
                    self._channel.basic_ack(tag)
        except LOST:
            self._disconnect()

    def _bury(self, delivery: _Delivery) -> bool:
        if has_dead_letters := self._kind in ("plain", "ordered"):
            with self._connection.channel() as channel:
                channel.confirm_delivery()
                delivery.properties.user_id = None  # the broker would take it for our own claim
                delivery.properties.expiration = None
                if delivery.message.key:  # other clients give it as the routing key, which is about to be replaced
                    delivery.properties.headers = (delivery.properties.headers or {}) | {
                        KEY_HEADER: delivery.message.key
                    }
                channel.basic_publish(
                    name(self._name, "failed"), DEAD_KEY, delivery.message.body, delivery.properties, True
                )
        return has_dead_letters

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        self._unsettled.clear()
        if self._kind != "stream":
            self._arrived.clear()
        with contextlib.suppress(*LOST):
            if connection:
                connection.close()
