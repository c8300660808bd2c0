"""How quickly failures are noticed. docs/failover.md gives the reason for each figure."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timings:
    """In milliseconds."""

    check_every: int
    connect: int
    answer: int
    hold: int
    hold_silent: int
    next_candidate: int
    advert: int
    raft_silence: int
    raft_poll: int
    peer_silence: int
    peer_setup: int
    net_tick: int


TIMINGS = {
    "fast": Timings(
        check_every=200,
        connect=120,
        answer=500,
        hold=100,
        hold_silent=850,
        next_candidate=50,
        advert=120,
        raft_silence=400,
        raft_poll=200,
        peer_silence=1000,
        peer_setup=1000,
        net_tick=8000,
    ),
    "relaxed": Timings(
        check_every=1500,
        connect=1500,
        answer=2000,
        hold=1500,
        hold_silent=3000,
        next_candidate=1000,
        advert=1000,
        raft_silence=3000,
        raft_poll=1000,
        peer_silence=8000,
        peer_setup=5000,
        net_tick=20000,
    ),
}
