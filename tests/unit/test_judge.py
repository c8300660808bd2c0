"""The judge, on histories whose answer is known."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployer.proof.drill.history import Event, History, Publish, Receipt
from deployer.proof.drill.judge import judge


def history(confirmed, received, unconfirmed=(), **fields):
    publishes = [Publish("p", str(number), number, number + 0.1) for number in confirmed]
    publishes += [Publish("p", str(number), number, None) for number in unconfirmed]
    receipts = [Receipt("c", str(number), number + 0.5) for number in received]
    return History(["p"], ["c"], publishes, receipts, **{"end": 4, "drained": True} | fields)


@pytest.mark.parametrize(
    ("given_", "verdict", "counts"),
    [
        (history([0, 1, 2], [0, 1, 2]), "pass", (0, 0, 0, 0)),
        (history([0, 1, 2], [0, 2]), "fail", (1, 0, 0, 0)),
        (history([0, 1, 2], [0, 2], drained=False), "unknown", (0, 0, 0, 0)),
        (history([0], [0, 3]), "fail", (0, 1, 0, 0)),
        (history([0, 1], [0, 1, 1, 1]), "pass", (0, 0, 2, 0)),
        (history([0], [0, 1], unconfirmed=[1, 2]), "pass", (0, 0, 0, 1)),
        (history([], []), "unknown", (0, 0, 0, 0)),
        (history([0], [0], doubts=["no effect"]), "unknown", (0, 0, 0, 0)),
    ],
)
def test_verdicts(given_, verdict, counts):
    it = judge(given_)
    assert (it.verdict, (it.lost, it.unexpected, it.duplicated, it.unconfirmed_received)) == (verdict, counts)


def test_times():
    events = [Event(1, "fault", ""), Event(2, "heal", ""), Event(3.5, "whole", "")]
    it = judge(history([0, 3], [0, 3], events=events), max_outage=2)
    assert (it.outage_s, it.delivery_delay_s, it.redundancy_s, it.verdict) == (3, 0.5, 2.5, "fail")
    assert judge(history([0], [0], events=events[:2])).redundancy_s is None


def test_a_client_that_never_returns_is_out_until_the_end():
    silent = history([0, 1, 2, 3], [0, 1, 2, 3])
    silent.consumers.append("stuck")
    assert judge(silent).consumer_gap_s == 4


@given(st.sets(st.integers(0, 30), min_size=1), st.lists(st.integers(0, 30)))
def test_it_passes_exactly_when_what_arrived_is_what_was_confirmed(confirmed, received):
    it = judge(history(confirmed, received, end=40))
    assert (it.verdict == "pass") == (confirmed == set(received))
    assert it.lost == len(confirmed - set(received))
