"""The Docker engine of this machine.

A cluster's files live in volumes, one per folder, and not under anyone's home: every user of the engine finds them,
and they work where the engine can't see this file system.
"""

import contextlib
import fcntl
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from deployer.errors import Failure, Unreachable
from deployer.hosts.base import Address, Files, Host, Result, Shell, Sink, brief, pack, unpack
from deployer.hosts.docker import Docker
from deployer.hosts.records import CLUSTER_LABEL, volume_name
from deployer.waiting import until_clear

EMPTY_IMAGE = "localhost/mqdeploy/empty:1"


class LocalShell(Shell):
    name = "local"
    _inherited: tuple[int, ...] = ()

    def attempt(
        self, argv: Sequence[str], stdin: bytes = b"", timeout: float | None = 60, sink: Sink | None = None
    ) -> Result:
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen(
                argv, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT if sink else pipe, pass_fds=self._inherited
            )
        except FileNotFoundError:
            return Result(127, b"", f"{argv[0]}: command not found")
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        timer = threading.Timer(timeout or threading.TIMEOUT_MAX, expire)
        timer.daemon = True
        timer.start()
        with process:
            try:
                if sink and process.stdin and process.stdout:
                    process.stdin.write(stdin)
                    process.stdin.close()
                    while chunk := os.read(process.stdout.fileno(), 1 << 20):
                        sink(chunk)
                    out, err = b"", b""
                    process.wait()
                else:
                    out, err = process.communicate(stdin, timeout and timeout + 1)
            except subprocess.TimeoutExpired:  # killed, but a child of its own holds the pipes
                out, err = b"", b""
            finally:
                timer.cancel()
                process.kill()
        if expired.is_set():
            raise Unreachable(f"{self.name}: `{brief(argv)}` hung for {timeout:.0f} s; check the Docker engine.")
        return Result(process.returncode, out, err.decode(errors="replace"))

    @contextlib.contextmanager
    def spawn(self, argv: Sequence[str]) -> Iterator[Callable[[], str]]:
        pipe = subprocess.PIPE
        with subprocess.Popen(
            argv, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True, start_new_session=True
        ) as process:
            assert process.stdin and process.stdout
            try:
                yield process.stdout.readline
            finally:
                process.stdin.close()
                process.wait()


class LocalHost(LocalShell, Host):
    directory = "/"

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._docker = Docker(self, cluster)
        self._chores: list[threading.Thread] = []

    def connect(self) -> None:
        pass

    def own_name(self) -> str:
        return "localhost"

    def _folders(self) -> list[str]:
        return [name.split("_")[2] for name in self._docker.ours("volume") if name.endswith("_files")]

    @contextlib.contextmanager
    def _mounted(self, folders: Iterable[str]) -> Iterator[str]:
        """`docker cp` reaches volumes only through a container. This one is never started."""
        label = f"{CLUSTER_LABEL}={self._cluster}"
        mounts = [
            f"--mount=src={volume_name(self._cluster, folder, 'files')},dst=/files/{folder},volume-label={label}"
            for folder in folders
        ]
        labels = [f"--label={label}", "--label=mqdeploy.role=files"]
        create = ["create", "--pull=never", "--network=none", *labels, *mounts, EMPTY_IMAGE, "none"]
        result = self._docker.attempt(*create)
        if result.code:
            if not self._docker.image(EMPTY_IMAGE):
                self._docker("import", "-", EMPTY_IMAGE, stdin=pack({"empty": b""}))
            result = self._docker(*create)
        container = result.text.strip()
        try:
            yield container
        finally:
            self._chores.append(threading.Thread(target=self._docker.attempt, args=("rm", container)))
            self._chores[-1].start()

    def read_files(self) -> dict[str, bytes]:
        if not (folders := self._folders()):
            return {}
        with self._mounted(folders) as container:
            return unpack(self._docker("cp", f"{container}:/files/.", "-").out)

    def write_files(self, files: Files) -> None:
        with self._mounted({path.split("/")[0] for path in files}) as container:
            self._docker("cp", "-", f"{container}:/files", stdin=pack(files))

    def remove_files(self, folders: Iterable[str] | None = None) -> None:
        self.close()
        if leftovers := self._docker.ours("container", "mqdeploy.role=files"):  # of runs that were killed
            self._docker.attempt("rm", *leftovers)
        if names := [volume_name(self._cluster, name, "files") for name in folders or self._folders()]:
            self._docker("volume", "rm", "--force", *names)

    @contextlib.contextmanager
    def lock(self, holder: str) -> Iterator[None]:
        folder = Path(tempfile.gettempdir(), f"mqdeploy-{self._cluster}.lock")
        folder.mkdir(exist_ok=True)
        with contextlib.suppress(PermissionError):  # made by another user of the engine
            folder.chmod(0o755)
        note = folder / "holder"
        with locked(folder, 5) as descriptor:
            if descriptor is None:
                other = note.read_text() if note.exists() else "another run"
                raise Failure(f"{self._cluster} is locked by {other}; wait for it to end. The lock ends with it.")
            if folder.stat().st_uid == os.getuid():
                note.write_text(holder)
                note.chmod(0o644)
            # A Compose that outlives a killed run keeps the lock until it too has ended.
            self._inherited = (descriptor,)
            try:
                yield
            finally:
                self.close()
                self._inherited = ()

    def reach(self, address: str, port: int, published: int | None) -> Address:
        return ("127.0.0.1", published) if published else (address, port)

    def close(self) -> None:
        while self._chores:
            self._chores.pop().join()


@contextlib.contextmanager
def locked(folder: Path, patience: float) -> Iterator[int | None]:
    """Lock a folder, which any user may open. Yields None if it stays taken."""
    descriptor = os.open(folder, os.O_RDONLY)

    def taken() -> list[str]:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return ["taken"]
        return []

    try:
        yield None if until_clear(taken, patience, 0.05) else descriptor
    finally:
        os.close(descriptor)
