"""Ordinary clients: they reconnect 50 ms after an error, take the server's heartbeat and have no timeouts."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import pika

from deployer.broker import amqp
from deployer.proof.drill.history import Event, History, Publish, Receipt

RECONNECT_AFTER = 0.05
PUBLISH_EVERY = 0.04
PREFETCH = 20
_PERSISTENT = pika.BasicProperties(delivery_mode=2)


def connect(target: amqp.Target) -> amqp.Connection:
    return pika.BlockingConnection(target.parameters(socket_timeout=None, stack_timeout=None))


class Load:
    """Publishes numbered messages and consumes them, and keeps the history. Every second client declares its queue."""

    def __init__(self, queue: str, arguments: dict[str, Any] | None = None) -> None:
        self.queue, self._arguments = queue, arguments
        self.history = History()
        self._origin = time.monotonic()
        self._last: dict[str, float] = {}
        self._connections: dict[str, amqp.Connection] = {}
        self._threads: dict[str, threading.Thread] = {}
        self._enough, self._done = threading.Event(), threading.Event()

    def __enter__(self) -> "Load":
        return self

    def __exit__(self, *_: object) -> None:
        self._enough.set()
        self._done.set()
        self._join([*self.history.publishers, *self.history.consumers], 0.5)

    def now(self) -> float:
        return time.monotonic() - self._origin

    def note(self, kind: str, text: str, at: float | None = None) -> None:
        self.history.events.append(Event(self.now() if at is None else at, kind, text))

    def declare(self, channel: amqp.Channel) -> None:
        channel.queue_declare(self.queue, durable=True, arguments=self._arguments)

    def start(
        self,
        publishers: Sequence[amqp.Connection],
        consumers: Sequence[amqp.Connection],
        target: amqp.Target,
        source: tuple[amqp.Target, str, str] | None = None,
    ) -> None:
        """Each client begins on the connection given. With `source`, publishers use that target, exchange and key."""
        into, *self._route = source or (target, "", self.queue)
        self._origin = time.monotonic()
        for number, connection in enumerate(consumers):
            self._spawn(self.history.consumers, "consumer", self._consume, connection, target, number % 2 == 1)
        for number, connection in enumerate(publishers):
            declares = number % 2 == 1 and not source
            self._spawn(self.history.publishers, "publisher", self._publish, connection, into, declares)

    def stalled(self, since: float) -> list[str]:
        """The clients that have had no success after that moment."""
        return [name for name in self._threads if self._last.get(name, -1) < since]

    def outstanding(self) -> int:
        confirmed = {it.message for it in self.history.publishes[:] if it.confirmed is not None}
        return len(confirmed - {it.message for it in self.history.receipts[:]})

    def interrupt(self, names: Sequence[str]) -> None:
        for name in names:
            amqp.sever(self._connections.get(name))

    def stop_publishing(self) -> None:
        self.history.end = self.history.end or self.now()
        self._enough.set()
        self._join(self.history.publishers, 2)

    def _join(self, names: list[str], grace: float) -> None:
        deadline = time.monotonic() + grace
        for name in names:
            self._threads[name].join(max(deadline - time.monotonic(), 0))
            if self._threads[name].is_alive():
                self.interrupt([name])
                self._threads[name].join(0.2)

    def _spawn(
        self,
        names: list[str],
        kind: str,
        work: Callable[[str, amqp.Channel], None],
        first: amqp.Connection,
        target: amqp.Target,
        declares: bool,
    ) -> None:
        name = f"{kind}-{len(names) + 1}"
        names.append(name)
        stop = self._enough if kind == "publisher" else self._done

        def run() -> None:
            connection = first
            while not stop.is_set():
                try:
                    connection = self._connections[name] = connection or connect(target)
                    channel = connection.channel()
                    if declares:
                        self.declare(channel)
                    work(name, channel)
                except amqp.ERRORS as error:
                    if not stop.is_set():
                        self.history.errors.append(Event(self.now(), name, amqp.explain(error)))
                    amqp.sever(connection)
                    time.sleep(RECONNECT_AFTER)
                if connection:
                    with contextlib.suppress(*amqp.ERRORS):
                        connection.close()
                connection = None

        self._threads[name] = threading.Thread(target=run, name=name, daemon=True)
        self._threads[name].start()

    _numbers = itertools.count()

    def _publish(self, name: str, channel: amqp.Channel) -> None:
        channel.confirm_delivery()
        while not self._enough.is_set():
            message, sent, confirmed = f"{name}/{next(self._numbers)}", self.now(), None
            try:
                channel.basic_publish(*self._route, message.encode(), _PERSISTENT, mandatory=True)
                confirmed = self._last[name] = self.now()
            finally:
                self.history.publishes.append(Publish(name, message, sent, confirmed))
            channel.connection.sleep(max(sent + PUBLISH_EVERY - self.now(), 0))

    def _consume(self, name: str, channel: amqp.Channel) -> None:
        channel.basic_qos(prefetch_count=PREFETCH)
        # The timeout only lets it see that the drill is over.
        for method, _, body in channel.consume(self.queue, inactivity_timeout=0.2):
            if method:
                self._last[name] = self.now()
                self.history.receipts.append(Receipt(name, body.decode(errors="replace"), self._last[name]))
                channel.basic_ack(method.delivery_tag)
            if self._done.is_set():
                return
        raise pika.exceptions.ConsumerCancelled
