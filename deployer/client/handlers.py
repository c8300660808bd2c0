"""Filters around a handler, and dispatch by header."""

import collections
import threading
from collections.abc import Callable

from deployer.client.message import ACCEPT, REJECT, Message, Outcome

Handler = Callable[[Message], Outcome | None]  # None counts as ACCEPT


class Filter:
    def before(self, message: Message) -> Outcome | None:
        """An outcome settles the message without the handler."""
        return None

    def after(self, message: Message, outcome: Outcome) -> Outcome | None:
        """An outcome replaces the handler's."""
        return None

    def settled(self, message: Message, outcome: Outcome) -> None:
        """Hears the outcome that all filters have left standing."""


class DropDuplicates(Filter):
    """Skips the ids that this process has accepted lately."""

    def __init__(self, remember: int = 100_000) -> None:
        self._remember, self._lock = remember, threading.Lock()
        self._seen: collections.OrderedDict[str, None] = collections.OrderedDict()

    def before(self, message: Message) -> Outcome | None:
        return ACCEPT if message.id in self._seen else None

    def settled(self, message: Message, outcome: Outcome) -> None:
        if outcome is ACCEPT and message.id:
            with self._lock:
                self._seen[message.id] = None
                if len(self._seen) > self._remember:
                    self._seen.popitem(last=False)


class AllowApps(Filter):
    """Rejects what other applications sent. A publisher states its app id freely, so this is no access control."""

    def __init__(self, *app_ids: str) -> None:
        self._app_ids = frozenset(app_ids)

    def before(self, message: Message) -> Outcome | None:
        return None if message.app_id in self._app_ids else REJECT


class Dispatcher:
    """A handler that picks one of those registered by a header's value, and rejects all other messages."""

    def __init__(self, header: str = "tag") -> None:
        self._header = header
        self._handlers: dict[str, Handler] = {}

    def on(self, value: str) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self._handlers[value] = handler
            return handler

        return register

    def __call__(self, message: Message) -> Outcome | None:
        value = message.headers.get(self._header)
        return self._handlers[value](message) if isinstance(value, str) and value in self._handlers else REJECT
