"""What happened in a drill. Times are seconds since its load began."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Publish(NamedTuple):
    client: str
    message: str
    sent: float
    confirmed: float | None


class Receipt(NamedTuple):
    client: str
    message: str
    at: float


class Event(NamedTuple):
    at: float
    kind: str  # fault, vip, heal or whole
    text: str


@dataclass
class History:
    publishers: list[str] = field(default_factory=list)
    consumers: list[str] = field(default_factory=list)
    publishes: list[Publish] = field(default_factory=list)
    receipts: list[Receipt] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    errors: list[Event] = field(default_factory=list)  # each cost a client its connection
    end: float = 0  # when the publishers were told to stop
    drained: bool = False  # nothing is left in the queue
    doubts: list[str] = field(default_factory=list)  # why the run may prove nothing
