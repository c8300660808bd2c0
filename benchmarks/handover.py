"""Dials the VIP all through its handover. A dial that gets no answer at all costs its client a second."""

import argparse
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common import deployed
from deployer.converge.observe import holds_vip
from deployer.proof.drill import faults
from deployer.proof.drill.runner import await_whole
from deployer.proof.drill.scenarios import Stage
from deployer.waiting import until_clear

CLOSED_PORT = 9  # any holder's kernel answers this, so HAProxy has no load from it


def dial(vip, seconds):
    """How many dials were made, and how many of them got no answer."""
    waiting, made, end = [], 0, time.monotonic() + seconds
    while (now := time.monotonic()) < end + 0.2:  # which ends long before the first retransmission
        if now < end:
            waiting.append(socket.socket())
            waiting[-1].setblocking(False)
            waiting[-1].connect_ex((vip, CLOSED_PORT))
            made += 1
        for answered in select.select([], waiting, [], 0)[1]:
            waiting.remove(answered)
            answered.close()
        time.sleep(0.0004)
    for ignored in waiting:
        ignored.close()
    return made, len(waiting)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30)
    counts = []
    with deployed() as (_, session), ThreadPoolExecutor(1) as pool:
        stage = Stage(session)
        for _ in range(parser.parse_args().trials):
            holder = stage.front_balancer()
            dialling = pool.submit(dial, session.layout.vip, 0.7)
            with faults.injected(stage.kill_haproxy(holder).faults):
                moved = not until_clear(lambda: ["held"] * holds_vip(session, holder), 5)  # noqa: B023
                assert moved and not dialling.done(), "the dials missed the handover"
                counts.append(dialling.result())
            assert not await_whole(session)
    made, ignored = map(sum, zip(*counts, strict=True))
    print(f"{len(counts)} handovers: {ignored} of {made:,} dials got no answer (aim: 0)")


if __name__ == "__main__":
    main()
