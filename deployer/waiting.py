"""Doing things side by side, and waiting for conditions."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def each(work: Callable[[T], R], items: Iterable[T], *, limit: int = 32) -> list[R]:
    """Run `work` on every item in parallel. After an error no new item starts, and the first is raised."""
    pending = list(enumerate(items))
    if len(pending) == 1:
        return [work(pending[0][1])]
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    queue = iter(pending)

    def worker() -> None:
        for index, item in queue:
            if errors:
                return
            try:
                results[index] = work(item)
            except BaseException as error:
                errors.append(error)

    # Daemon threads, so that Ctrl-C doesn't wait for a hung host.
    threads = [threading.Thread(target=worker, daemon=True) for _ in pending[:limit]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index, _ in pending]


def together(*jobs: Callable[[], Any]) -> list[Any]:
    return each(lambda job: job(), jobs)


def until_clear(obstacles: Callable[[], list[str]], timeout: float, interval: float = 0.1) -> list[str]:
    """Poll until nothing is in the way. Returns what still is when the time is up."""
    deadline = time.monotonic() + timeout
    while (found := obstacles()) and time.monotonic() < deadline:
        time.sleep(interval)
    return found


def telling(what: str, obstacles: Callable[[], list[str]], every: float = 5) -> Callable[[], list[str]]:
    """The same check, which now and then says what a long wait is for."""
    told = time.monotonic()

    def check() -> list[str]:
        nonlocal told
        if (found := obstacles()) and time.monotonic() > told + every:
            told = time.monotonic()
            logging.getLogger("mqdeploy").info("%s: %s", what, "; ".join(found))
        return found

    return check
