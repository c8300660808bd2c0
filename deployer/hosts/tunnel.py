"""A loopback port that leads through SSH to an address as the host sees it."""

import contextlib
import select
import socket
import threading
from collections.abc import Callable

import paramiko

from deployer.errors import Unreachable
from deployer.hosts.base import Address
from deployer.hosts.login import TIMEOUT


class Tunnel:
    def __init__(self, transport: Callable[[], paramiko.Transport], far_end: Address) -> None:
        self._transport, self._far_end = transport, far_end
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address: Address = self._server.getsockname()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=(self._server.accept()[0],), daemon=True).start()

    def _carry(self, near: socket.socket) -> None:
        # Whatever goes wrong, the client sees what it would on a real network: a closed connection.
        with near, contextlib.suppress(OSError, EOFError, paramiko.SSHException, Unreachable):
            near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._transport().open_channel("direct-tcpip", self._far_end, self.address, timeout=TIMEOUT) as far:
                ends: list[socket.socket | paramiko.Channel] = [near, far]
                while True:
                    for source in select.select(ends, [], [])[0]:
                        if not (data := source.recv(1 << 16)):
                            return
                        (far if source is near else near).sendall(data)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
