"""One test run's claim on a cluster: shared by its xdist workers, and seen to be dead by later runs."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

_PREFIX = "mqdeploy-pytest-"


class Run:
    """Locks end with their process, so they tell the truth after any kill."""

    _descriptors: ClassVar[dict[Path, int]] = {}

    def __init__(self, key: str) -> None:
        self.cluster_name = f"pytest-{key}"
        self.folder = Path(tempfile.gettempdir(), f"{_PREFIX}{key}")

    def _lock(self, name: str, mode: int) -> None:
        if (path := self.folder / name) not in self._descriptors:
            self.folder.mkdir(exist_ok=True)
            self._descriptors[path] = os.open(path, os.O_CREAT | os.O_RDONLY, 0o600)
        fcntl.flock(self._descriptors[path], mode)

    @contextlib.contextmanager
    def _holding(self, name: str) -> Iterator[None]:
        self._lock(name, fcntl.LOCK_EX)
        try:
            yield
        finally:
            self._lock(name, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def starting(self) -> Iterator[bool]:
        """One worker at a time; tells the first that it is."""
        with self._holding("start"):
            first = not (self.folder / "started").exists()
            (self.folder / "started").touch()
            yield first

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        self._lock("alive", fcntl.LOCK_SH)
        with self._holding("turnstile"):  # or a stream of short tests would starve a fault
            self._lock("use", fcntl.LOCK_SH)
        try:
            yield
        finally:
            self._lock("use", fcntl.LOCK_UN)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """No other worker's test meets this one's fault."""
        self._lock("use", fcntl.LOCK_UN)
        with self._holding("turnstile"):
            self._lock("use", fcntl.LOCK_EX)
            try:
                yield
            finally:
                self._lock("use", fcntl.LOCK_SH)

    def finish(self) -> None:
        if (self.folder / "started").exists():
            from deployer.api import Cluster
            from deployer.spec.model import Spec
            from deployer.spec.project import Project

            Cluster(Project(Path(), Spec(name=self.cluster_name))).down(destroy=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def sweep(self) -> None:
        """Remove the clusters of this user's runs that were killed."""
        for folder in self.folder.parent.glob(f"{_PREFIX}????????"):
            if folder != self.folder and (folder / "started").exists() and folder.stat().st_uid == os.getuid():
                other = Run(folder.name.removeprefix(_PREFIX))
                with contextlib.suppress(BlockingIOError):
                    other._lock("alive", fcntl.LOCK_EX | fcntl.LOCK_NB)
                    other.finish()
