"""Messages, outcomes, and how to reach the broker."""

import copy
import enum
import json
import os
import re
import ssl
from dataclasses import dataclass, field
from typing import Any

import pika

LOST = (pika.exceptions.AMQPError, pika.adapters.utils.connection_workflow.AMQPConnectorException, OSError)
RECONNECT_AFTER = 0.05


class ClientError(Exception):
    """Trying again has not helped, or would not."""


class Outcome(enum.Enum):
    ACCEPT = "accept"
    REJECT = "reject"  # to the dead letters
    RETRY = "retry"


ACCEPT, REJECT, RETRY = Outcome


@dataclass(slots=True)
class Message:
    body: bytes
    id: str = ""  # the same in every copy
    key: str = ""
    headers: dict[str, Any] = field(default_factory=dict)
    content_type: str | None = None
    app_id: str | None = None
    correlation_id: str | None = None
    attempt: int = 1

    @classmethod
    def of(cls, body: Any, *, tag: str | None = None, message_id: str | None = None, **fields: Any) -> "Message":
        """From bytes, text, or anything that JSON can hold."""
        if isinstance(body, bytes):
            content_type = "application/octet-stream"
        elif isinstance(body, str):
            body, content_type = body.encode(), "text/plain; charset=utf-8"
        else:
            body, content_type = json.dumps(body).encode(), "application/json"
        headers = (fields.pop("headers", None) or {}) | ({"tag": tag} if tag else {})
        return cls(body, message_id or os.urandom(16).hex(), headers=headers, content_type=content_type, **fields)

    @property
    def text(self) -> str:
        return self.body.decode()

    def json(self) -> Any:
        return json.loads(self.body)


def parameters(url: Any, ca_file: str | None) -> Any:
    """`url` is an AMQP URL, or pika's own parameters."""
    found = pika.URLParameters(url) if isinstance(url, str) else copy.copy(url)
    if ca_file:
        found.ssl_options = pika.SSLOptions(ssl.create_default_context(cafile=ca_file), found.host)
    found.socket_timeout = 1  # a connection that is opened just as the VIP moves gets no answer
    # For an idle one that the VIP's new holder fails to reach, or whose balancer vanishes where there is no VIP.
    found.tcp_options = found.tcp_options or {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 10}
    return found


def is_final(error: BaseException) -> bool:
    """A wrong login or a missing topic, as against a failover."""
    refused = (pika.exceptions.ProbableAuthenticationError, pika.exceptions.ProbableAccessDeniedError)
    if isinstance(error, refused):
        return "(403)" in repr(error) or "(530)" in repr(error)
    closed = isinstance(error, pika.exceptions.ChannelClosedByBroker)
    return isinstance(error, ssl.SSLCertVerificationError) or (closed and not _node_is_down(error))


def _node_is_down(error: BaseException) -> bool:
    words = re.sub(r"(queue|exchange|vhost|user) '.*?'", "", str(error))  # a name may hold anything
    return bool(re.search("is down|due to timeout|timed out", words))
