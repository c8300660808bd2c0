"""Publishes with confirms, and resends through a failover."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Self

import pika

from deployer import topic_names
from deployer.client.message import LOST, RECONNECT_AFTER, ClientError, Message, is_final, parameters

_WINDOW = 1000
_SILENCE = 5  # without a confirm, before the connection is taken for dead


class Publisher:
    """When a call returns, the cluster has confirmed every message. Safe to share between threads."""

    def __init__(
        self, url: Any, *, app_id: str | None = None, ca_file: str | None = None, patience: float = 60
    ) -> None:
        self._parameters, self._app_id, self._patience = parameters(url, ca_file), app_id, patience
        self._lock = threading.Lock()
        self._link: _Link | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def publish(self, topic: str, body: Any, *, delay: str | float | None = None, **fields: Any) -> str:
        """Returns the message's id. `fields` are key, tag, headers, correlation_id and message_id."""
        return self.publish_batch(topic, [Message.of(body, **fields)], delay=delay)[0]

    def publish_batch(self, topic: str, bodies: Iterable[Any], *, delay: str | float | None = None) -> list[str]:
        """Each item is a body, or a Message for one with fields of its own."""
        messages = [body if isinstance(body, Message) else Message.of(body) for body in bodies]
        exchange = topic_names.delayed(topic, delay) if delay else topic
        with self._lock:
            for start in range(0, len(messages), _WINDOW):
                self._deliver(exchange, messages[start : start + _WINDOW])
        return [message.id for message in messages]

    def close(self) -> None:
        with self._lock:
            self._drop(politely=True)

    def _drop(self, *, politely: bool = False) -> None:
        link, self._link = self._link, None
        if link:
            link.close(politely)

    def _deliver(self, exchange: str, pending: list[Message]) -> None:
        deadline = time.monotonic() + self._patience
        while pending:
            trouble: object = "the broker refused it; a queue may be full"
            try:
                self._link = self._link or _Link(self._parameters)
                self._link.send(exchange, pending, self._app_id, deadline)
            except BaseException as error:
                self._drop()
                if not isinstance(error, LOST):
                    raise
                if is_final(error):
                    raise ClientError(f"Can't publish to {exchange}: {error!r}") from error
                trouble = repr(error)
            if pending and time.monotonic() > deadline:
                raise ClientError(
                    f"{len(pending)} messages to {exchange} are unconfirmed, and may have arrived: {trouble}"
                )
            if pending:
                time.sleep(RECONNECT_AFTER)


class _Link:
    """One connection. Its event loop runs in the caller's thread, which lets confirms be pipelined."""

    def __init__(self, where: Any) -> None:
        self._error: BaseException | None = None
        self._ready = self._blocked = self._returned = False
        self._unconfirmed: dict[int, Message] = {}
        self._confirmed: set[int] = set()
        self._tag = 0
        self._connection = pika.SelectConnection(where, self._opened, self._failed, self._failed)
        try:
            self._wait(lambda: self._ready, 0)
        except BaseException:
            self.close(False)
            raise

    def _opened(self, connection: Any) -> None:
        connection.add_on_connection_blocked_callback(lambda *_: self._set(_blocked=True))
        connection.add_on_connection_unblocked_callback(lambda *_: self._set(_blocked=False))
        self._channel = connection.channel(on_open_callback=self._channel_opened)

    def _channel_opened(self, channel: Any) -> None:
        channel.add_on_close_callback(self._failed)
        channel.add_on_return_callback(lambda *_: self._set(_returned=True))
        channel.confirm_delivery(self._answered, lambda _: self._set(_ready=True))

    def _failed(self, _: object, error: BaseException) -> None:
        self._set(_error=self._error or error)

    def _set(self, **values: object) -> None:
        vars(self).update(values)
        self._connection.ioloop.stop()

    def _answered(self, frame: Any) -> None:
        method = frame.method
        tags = (
            [tag for tag in self._unconfirmed if tag <= method.delivery_tag]
            if method.multiple
            else [method.delivery_tag]
        )
        answered = [id(self._unconfirmed.pop(tag)) for tag in tags if tag in self._unconfirmed]
        if isinstance(method, pika.spec.Basic.Ack):
            self._confirmed.update(answered)
        self._connection.ioloop.stop()

    def _wait(self, done: Callable[[], bool], deadline: float) -> None:
        loop = self._connection.ioloop
        while not done():
            if self._error:
                raise self._error
            started = time.monotonic()
            timer = loop.call_later(_SILENCE, loop.stop)
            loop.start()
            loop.remove_timeout(timer)
            if (now := time.monotonic()) >= started + _SILENCE and not (self._blocked and now < deadline):
                raise TimeoutError("a memory or disk alarm blocks publishers" if self._blocked else "no answer")

    def send(self, exchange: str, pending: list[Message], app_id: str | None, deadline: float) -> None:
        """Leaves in `pending` what was not confirmed."""
        try:
            for message in pending:
                properties = pika.BasicProperties(
                    delivery_mode=2,
                    message_id=message.id,
                    content_type=message.content_type,
                    app_id=message.app_id or app_id,
                    correlation_id=message.correlation_id,
                    headers=(
                        message.headers | {topic_names.KEY_HEADER: message.key} if message.key else message.headers
                    )
                    or None,
                )
                self._channel.basic_publish(exchange, message.key, message.body, properties, mandatory=True)
                self._tag += 1
                self._unconfirmed[self._tag] = message
            self._wait(lambda: not self._unconfirmed, deadline)
        finally:
            if self._returned:
                raise ClientError(f"No queue is bound to {exchange}; declare a subscription, and run `mqdeploy up`.")
            pending[:] = [message for message in pending if id(message) not in self._confirmed]
            self._confirmed.clear()

    def close(self, politely: bool) -> None:
        with contextlib.suppress(*LOST):
            self._connection.close()
            self._error = None
            while politely and not self._connection.is_closed:
                self._wait(lambda: self._error is not None, 0)
                self._error = None
        with contextlib.suppress(AttributeError, OSError):
            self._connection._transport._sock.close()  # pika leaves a silent peer's socket open
        self._connection.ioloop.close()
