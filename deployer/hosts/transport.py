"""paramiko's transport, with a channel's close as its last word.

paramiko checks that a channel is open and sends afterwards, so its own thread can answer the server's close in between.
sshd takes the late packet for a protocol error, and ends the whole connection.
"""

import threading
from typing import Any

import paramiko
from paramiko.common import MSG_CHANNEL_CLOSE


class Transport(paramiko.Transport):
    def open_channel(self, *args: Any, **options: Any) -> paramiko.Channel:
        channel: Any = super().open_channel(*args, **options)
        channel.transport = _UntilClosed(self)
        return channel  # type: ignore[no-any-return]


class _UntilClosed:
    """The transport as one channel sees it."""

    def __init__(self, transport: Any) -> None:
        self._transport, self._sending, self._closed = transport, threading.RLock(), False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def _send_user_message(self, message: paramiko.Message) -> None:
        with self._sending:
            if not self._closed:
                self._closed = message.asbytes()[0] == MSG_CHANNEL_CLOSE
                self._transport._send_user_message(message)
