"""Judges a history. It looks at nothing else."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from deployer.proof.drill.history import History


@dataclass(frozen=True)
class Judgement:
    verdict: Literal["pass", "fail", "unknown"]
    reasons: list[str]
    outage_s: float
    publisher_gap_s: float
    consumer_gap_s: float
    delivery_delay_s: float
    redundancy_s: float | None
    confirmed: int
    lost: int
    unexpected: int
    duplicated: int
    unconfirmed_received: int
    reconnects: int


def longest_gap(clients: Iterable[str], successes: Iterable[tuple[str, float]], end: float) -> float:
    """Of the worst client. One that never comes back is out until the end."""
    times = {client: [0.0, end] for client in clients}
    for client, at in successes:
        times[client].append(min(at, end))
    return max((later - sooner for own in times.values() for sooner, later in pairwise(sorted(own))), default=0)


def judge(history: History, max_outage: float | None = None) -> Judgement:
    sent = {publish.message: publish.sent for publish in history.publishes}
    confirms = [(it.client, it.confirmed) for it in history.publishes if it.confirmed is not None]
    confirmed = {it.message for it in history.publishes if it.confirmed is not None}
    copies = Counter(receipt.message for receipt in history.receipts)
    first = {receipt.message: receipt.at for receipt in sorted(history.receipts, key=lambda it: -it.at)}
    missing, unexpected = len(confirmed - copies.keys()), len(copies.keys() - sent.keys())
    publisher_gap = longest_gap(history.publishers, confirms, history.end)
    consumer_gap = longest_gap(history.consumers, ((it.client, it.at) for it in history.receipts), history.end)
    outage = max(publisher_gap, consumer_gap)

    failures, doubts = [], list(history.doubts)
    if missing and history.drained:
        failures.append(f"{missing} confirmed messages were lost")
    elif missing:
        doubts.append(f"{missing} confirmed messages had not arrived when the time was up, and may still be queued")
    if unexpected:
        failures.append(f"{unexpected} messages arrived that nobody sent")
    if max_outage is not None and outage > max_outage:
        failures.append(f"the outage of {outage:.2f} s is over the limit of {max_outage:g} s")
    if not confirmed:
        doubts.append("no message was confirmed")
    return Judgement(
        verdict="fail" if failures else "unknown" if doubts else "pass",
        reasons=failures + doubts,
        outage_s=round(outage, 3),
        publisher_gap_s=round(publisher_gap, 3),
        consumer_gap_s=round(consumer_gap, 3),
        delivery_delay_s=round(max((at - sent[it] for it, at in first.items() if it in sent), default=0), 3),
        redundancy_s=_redundancy(history),
        confirmed=len(confirmed),
        lost=missing if history.drained else 0,
        unexpected=unexpected,
        duplicated=sum(copies.values()) - len(copies),
        unconfirmed_received=len((copies.keys() & sent.keys()) - confirmed),
        reconnects=len(history.errors),
    )


def _redundancy(history: History) -> float | None:
    """The longest time from a fault until all replicas ran again; None if they never did."""
    events = sorted(event for event in history.events if event.kind in ("fault", "whole"))
    if not events or events[-1].kind != "whole":
        return None
    return round(max((b.at - a.at for a, b in pairwise(events) if a.kind == "fault"), default=0), 3)
