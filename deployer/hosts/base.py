"""What mqdeploy needs from a machine. The local engine and an SSH host each provide it."""

import io
import tarfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from deployer.errors import Failure

Files = Mapping[str, bytes]
Sink = Callable[[bytes], object]
Address = tuple[str, int]


@dataclass(frozen=True)
class Result:
    code: int
    out: bytes
    err: str

    @property
    def text(self) -> str:
        return self.out.decode(errors="replace")


class Shell(ABC):
    """Runs commands. Secrets travel on standard input, never in `argv`."""

    name: str

    @abstractmethod
    def attempt(
        self, argv: Sequence[str], stdin: bytes = b"", timeout: float | None = 60, sink: Sink | None = None
    ) -> Result:
        """Run a command whatever its exit code. With `sink`, both output streams go there as they come."""

    @abstractmethod
    def spawn(self, argv: Sequence[str]) -> AbstractContextManager[Callable[[], str]]:
        """Run a command beside the block, which can read its lines. It outlives this process, but its input ends when
        either does; the block then waits for it."""

    def run(self, argv: Sequence[str], stdin: bytes = b"", timeout: float = 60) -> Result:
        result = self.attempt(argv, stdin, timeout)
        if result.code:
            detail = "\n".join((result.err.strip() or result.text.strip()).splitlines()[-12:])
            raise Failure(f"{self.name}: `{brief(argv)}` failed: {detail}")
        return result


class Host(Shell):
    """A machine with a Docker engine, and one cluster's files on it."""

    directory: str  # that the Compose file's paths start from

    @abstractmethod
    def connect(self) -> None: ...

    @abstractmethod
    def own_name(self) -> str:
        """The name or address by which it was reached."""

    @abstractmethod
    def read_files(self) -> dict[str, bytes]:
        """Every stored file by its relative path. Raises Unreachable rather than answer "none" in doubt."""

    @abstractmethod
    def write_files(self, files: Files) -> None:
        """Store files for their owner alone."""

    @abstractmethod
    def remove_files(self, folders: Iterable[str] | None = None) -> None:
        """Remove some folders, or all."""

    @abstractmethod
    def lock(self, holder: str) -> AbstractContextManager[None]:
        """Keep other runs out. The lock ends with the process that holds it."""

    @abstractmethod
    def reach(self, address: str, port: int, published: int | None) -> Address:
        """Where this process connects to get to a service on the host."""

    @abstractmethod
    def close(self) -> None: ...


def brief(argv: Sequence[str]) -> str:
    text = " ".join(argv).splitlines()[0]
    return text if len(text) < 90 else f"{text[:87]}..."


def pack(files: Files) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, content in files.items():
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode, entry.mtime = len(content), 0o600, int(time.time())
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def unpack(data: bytes) -> dict[str, bytes]:
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return {
            entry.name.removeprefix("./"): content.read()
            for entry in archive
            if entry.isfile() and (content := archive.extractfile(entry))
        }
