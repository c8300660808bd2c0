"""AMQP connections for checks, which must end in bounded time whatever the broker does."""

import contextlib
import socket
import ssl
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pika

from deployer.errors import Failure

# pika has no type annotations.
Connection = Any
Channel = Any
ERRORS = (pika.exceptions.AMQPError, pika.adapters.utils.connection_workflow.AMQPConnectorException, OSError)


@dataclass(frozen=True)
class Target:
    address: tuple[str, int]
    username: str
    password: str = field(repr=False)
    vhost: str = "/"
    tls: ssl.SSLContext | None = None
    server_name: str | None = None

    def parameters(self, **options: Any) -> Any:
        return pika.ConnectionParameters(
            *self.address,
            virtual_host=self.vhost,
            credentials=pika.PlainCredentials(self.username, self.password),
            ssl_options=pika.SSLOptions(self.tls, self.server_name) if self.tls else None,
            **options,
        )


def sever(connection: Connection) -> None:
    """Wake a thread that is stuck in a call on this connection; pika has no timeout for calls."""
    with contextlib.suppress(OSError, AttributeError):
        socket.socket.shutdown(connection._impl._transport._sock, socket.SHUT_RDWR)


def explain(error: BaseException) -> str:
    return str(getattr(error, "reply_text", "") or error) or repr(error)


@contextlib.contextmanager
def connected(target: Target, timeout: float | None = 15) -> Iterator[Connection]:
    """A connection that is cut after `timeout`."""
    options = {"socket_timeout": 5, "stack_timeout": 8, "blocked_connection_timeout": 0.1 if timeout else 60}
    try:
        connection = pika.BlockingConnection(target.parameters(**options))
        watchdog = threading.Timer(timeout or threading.TIMEOUT_MAX, sever, [connection])
        watchdog.daemon = True
        watchdog.start()
        try:
            yield connection
        finally:
            with contextlib.suppress(*ERRORS):
                connection.close()
            watchdog.cancel()
    except pika.exceptions.ConnectionBlockedTimeout:
        raise Failure("the broker blocks publishers: a memory or disk alarm is on") from None
    except ERRORS as error:
        raise Failure(f"AMQP as {target.username}: {explain(error)}") from None


def pass_message(connection: Connection) -> str:
    """Publish one confirmed message and get it back. Returns the queue, which lives on the connection's node."""
    channel = connection.channel()
    channel.confirm_delivery()
    queue: str = channel.queue_declare("", exclusive=True).method.queue
    channel.basic_publish("", queue, b"mqdeploy", mandatory=True)
    if channel.basic_get(queue, auto_ack=True)[2] != b"mqdeploy":
        raise Failure("a confirmed message did not come back")
    return queue
