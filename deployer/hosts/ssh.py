"""A host reached over SSH. It needs Docker, Compose and a POSIX shell, and no Python."""

import contextlib
import secrets
import select
import shlex
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import paramiko

from deployer.errors import Failure, Unreachable
from deployer.hosts.base import Address, Files, Host, Result, Sink, brief, pack, unpack
from deployer.hosts.login import TIMEOUT, Link, log_in
from deployer.hosts.tunnel import Tunnel
from deployer.spec.inventory import Ssh

SESSIONS = 8  # sshd allows ten on a connection, and the lock takes one
LOCK_LEASE = 30
_SSH_ERRORS = (paramiko.SSHException, OSError, EOFError)

# flock holds on while the controller keeps writing. So a crash ends the lock at once, and a cut cable within the lease.
_LOCK = f"""
mkdir -p "$1" && cd "$1" && exec 9>>"$2.lock" || exit 1
flock -w 2 9 || {{ echo "taken $(cat "$2.lock")"; exit; }}
echo "$3" > "$2.lock" || exit 1
echo held
while [ -n "$(timeout {LOCK_LEASE} head -c1 9>&-)" ]; do :; done
"""
# Each file arrives whole or not at all.
_WRITE = """
set -e; umask 077; mkdir -p "$1/$2"; cd "$1/$2"; trap 'rm -rf "$1/$2"' EXIT
tar -xmof -; sync -f .
find . -type f | while read -r file; do mkdir -p "../${file%/*}"; mv -f "$file" "../$file"; done
"""
_READ = """
[ -d "$1" ] || { [ -x "${1%/*}" ] || [ ! -e "${1%/*}" ]; exit; }
cd "$1" && tar -cf - --exclude='.new-*' .
"""


class SshHost(Host):
    def __init__(self, name: str, cluster: str, login: Ssh) -> None:
        self.name, self._cluster, self._login = name, cluster, login
        self.directory = f"{login.directory}/{cluster}"
        self._link: Link | None = None
        self._failure: Unreachable | None = None
        self._connecting = threading.Lock()
        self._sessions = threading.Semaphore(SESSIONS)
        self._tunnels: dict[Address, Tunnel] = {}
        self._lock: paramiko.Channel | None = None

    def connect(self) -> None:
        self._connected()

    def own_name(self) -> str:
        return self._connected().host

    def _connected(self) -> Link:
        with self._connecting:
            if self._link and not self._link.transport.is_active():
                if self._lock:
                    raise Unreachable(f"{self.name}: the SSH connection was lost; run the command again to finish.")
                self._link = None
            if self._failure:  # one timeout is enough for one command
                raise self._failure
            try:
                self._link = self._link or log_in(self.name, self._login)
            except Unreachable as error:
                self._failure = error
                raise
            return self._link

    @contextlib.contextmanager
    def _channel(self, argv: Sequence[str]) -> Iterator[paramiko.Channel]:
        link = self._connected()
        sudo = ["sudo", "-n", "--"] if self._login.sudo and link.user != "root" else []
        try:
            with self._sessions, link.transport.open_session(timeout=TIMEOUT) as channel:
                channel.settimeout(4 * TIMEOUT)
                # exec_command waits for the server's word without any timeout.
                watchdog = threading.Timer(TIMEOUT, link.close)
                watchdog.daemon = True
                watchdog.start()
                try:
                    channel.exec_command(shlex.join([*sudo, *argv]))
                finally:
                    watchdog.cancel()
                yield channel
        except _SSH_ERRORS as error:
            raise Unreachable(
                f"{self.name}: SSH failed during `{brief(argv)}` ({error or 'timed out'}); run the command again."
            ) from None

    def attempt(
        self, argv: Sequence[str], stdin: bytes = b"", timeout: float | None = 60, sink: Sink | None = None
    ) -> Result:
        return self.feed(argv, [stdin], timeout, sink)

    def feed(
        self, argv: Sequence[str], chunks: Iterable[bytes], timeout: float | None, sink: Sink | None = None
    ) -> Result:
        out, err = bytearray(), bytearray()
        with self._channel(argv) as channel:
            with contextlib.suppress(OSError):  # it may end without reading, and then its own words say more
                for chunk in chunks:
                    channel.sendall(chunk)
            channel.shutdown_write()
            deadline = time.monotonic() + (timeout or float("inf"))
            while True:
                ended = channel.eof_received or channel.closed
                while channel.recv_ready():
                    (sink or out.extend)(channel.recv(1 << 20))
                while channel.recv_stderr_ready():
                    (sink or err.extend)(channel.recv_stderr(1 << 20))
                if ended:
                    break
                if time.monotonic() > deadline:
                    raise Unreachable(f"{self.name}: `{brief(argv)}` hung for {timeout:.0f} s; check the host.")
                select.select([channel], [], [], 1)
            if not channel.status_event.wait(TIMEOUT) or channel.exit_status < 0:
                raise EOFError("the connection was lost")
            return Result(channel.exit_status, bytes(out), err.decode(errors="replace"))

    def read_files(self) -> dict[str, bytes]:
        result = self.attempt(["sh", "-c", _READ, "read", self.directory])
        if result.code:
            raise Unreachable(f"{self.name}: {self._no_access(result)}")
        return unpack(result.out) if result.out else {}

    def write_files(self, files: Files) -> None:
        if self._lock and self._lock.eof_received:
            raise Failure(f"{self.name}: the lock ran out while this run stood still; run the command again.")
        result = self.attempt(
            ["sh", "-c", _WRITE, "write", self.directory, f".new-{secrets.token_hex(4)}"], pack(files)
        )
        if result.code:
            raise Failure(f"{self.name}: can't write to {self.directory}: {result.err.strip()[-300:]}")

    def remove_files(self, folders: Iterable[str] | None = None) -> None:
        everything = [self.directory, f"{self.directory}.lock"]
        self.run(["rm", "-rf", "--", *([f"{self.directory}/{name}" for name in folders] if folders else everything)])

    def _no_access(self, result: Result) -> str:
        said = result.err.strip()
        if "sudo" in said:
            return f"sudo refused ({said}); allow this user sudo without a password, or set `ssh.sudo: false`."
        return f"can't use {self.directory} ({said}); log in with sudo, or set `ssh.directory` to a folder of yours."

    @contextlib.contextmanager
    def lock(self, holder: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            channel = stack.enter_context(
                self._channel(["sh", "-c", _LOCK, "lock", self._login.directory, self._cluster, holder])
            )
            word, _, other = channel.makefile("r").readline().strip().partition(" ")
            if word == "taken":
                raise Failure(
                    f"{self._cluster} is locked on {self.name} by {other}; wait for it to end. If that run has died, "
                    f"its lock ends by itself within {LOCK_LEASE} s."
                )
            if word != "held":
                said = channel.makefile_stderr("r").read().decode(errors="replace")
                raise Failure(f"{self.name}: {self._no_access(Result(1, b'', said))}")
            held = stack.pop_all()
        done = threading.Event()

        def renew() -> None:
            with contextlib.suppress(*_SSH_ERRORS):
                while not done.wait(LOCK_LEASE / 6):
                    channel.sendall(b".")

        self._lock = channel
        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            self._lock = None
            with contextlib.suppress(Unreachable):
                held.close()

    @contextlib.contextmanager
    def spawn(self, argv: Sequence[str]) -> Iterator[Callable[[], str]]:
        with contextlib.ExitStack() as stack:
            channel = stack.enter_context(self._channel(argv))
            channel.set_combine_stderr(True)
            channel.settimeout(None)
            held = stack.pop_all()
        try:
            yield channel.makefile("r").readline
        finally:
            with held:
                channel.shutdown_write()
                channel.status_event.wait(120)

    def reach(self, address: str, port: int, published: int | None) -> Address:
        with self._connecting:
            if (address, port) not in self._tunnels:
                self._tunnels[address, port] = Tunnel(lambda: self._connected().transport, (address, port))
            return self._tunnels[address, port].address

    def close(self) -> None:
        for tunnel in self._tunnels.values():
            tunnel.close()
        if self._link:
            self._link.close()
