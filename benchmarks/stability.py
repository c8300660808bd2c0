"""Speed that is bought with flapping does not count: puts a healthy cluster under strain, and counts false failovers."""

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
import time
from dataclasses import replace

import pika

from benchmarks.common import deployed, report, run, timed
from benchmarks.delay import delayed
from deployer.broker import amqp
from deployer.client import Publisher
from deployer.proof.drill.judge import judge
from deployer.proof.drill.runner import await_whole, client_target, loaded
from deployer.proof.scratch import scratch_vhost
from deployer.waiting import together

_SIGNS = {
    "haproxy": r"Server (slow_)?brokers/\S+ is DOWN",
    "keepalived": r"Entering (MASTER|FAULT|BACKUP)",
    "rabbitmq": r"-> leader in term: ([2-9]|\d\d)|node '\S+' down",
}
_SPIN = """
import sys, time
end = time.monotonic() + float(sys.argv[1])
while time.monotonic() < end: pass
"""
_FLOOD = """
import sys, time
from deployer.client import Publisher
end = time.monotonic() + float(sys.argv[2])
with Publisher(sys.argv[1]) as publisher:
    while time.monotonic() < end:
        publisher.publish_batch("amq.fanout", [b"x" * 1000] * 1000)
"""


@contextlib.contextmanager
def processes(count, *argv):
    started = [subprocess.Popen([sys.executable, "-c", *map(str, argv)]) for _ in range(count)]
    try:
        yield
    finally:
        for process in started:
            process.kill()
            process.wait()


def watch(name, scratch, seconds, strain):
    session = scratch.session
    with loaded(scratch, re.sub(r"\W", "-", name)) as load:
        since = time.time()
        with strain:
            time.sleep(seconds)
        until = time.time()
    signs = {
        role: sum(
            len(re.findall(pattern, session.dockers["local"].logs(box.name, f"--since={since}", f"--until={until}")))
            for box in session.views["local"].containers.values()
            if box.role == role
        )
        for role, pattern in _SIGNS.items()
    }
    found = judge(load.history)
    confirm = statistics.median(it.confirmed - it.sent for it in load.history.publishes if it.confirmed)
    print(
        f"{name}, {seconds:.0f} s: {signs['haproxy']} marked down, {signs['keepalived']} VIP changes, "
        f"{signs['rabbitmq']} elections or lost peers, {found.reconnects} dropped clients, {found.lost} lost; "
        f"a confirm took {confirm * 1000:.0f} ms",
        flush=True,
    )


def watch_delayed(name, scratch, seconds, milliseconds, jitter):
    with delayed(scratch.session, milliseconds, jitter):
        assert not await_whole(scratch.session)  # rewiring is a real cut
        watch(name, scratch, seconds, contextlib.nullcontext())


@contextlib.contextmanager
def memory_alarm(session):
    broker = session.layout.brokers[0]
    session.ctl(broker, "rabbitmqctl", "set_vm_memory_high_watermark", "absolute", "1")
    try:
        yield
    finally:
        session.ctl(broker, "rabbitmqctl", "set_vm_memory_high_watermark", "absolute", "1GiB")


def bound_queue(scratch, name, **arguments):
    with amqp.connected(scratch.target) as connection:
        channel = connection.channel()
        channel.queue_declare(name, durable=True, arguments=arguments)
        channel.queue_bind(name, "amq.fanout")


def processor_share(session, seconds):
    """Of one core, per broker."""

    def ticks():
        stats = [run("docker", "exec", it.container, "cat", "/proc/1/stat").split() for it in session.layout.brokers]
        return sum(int(fields[13]) + int(fields[14]) for fields in stats) / len(stats)

    before = ticks()
    time.sleep(seconds)
    return (ticks() - before) / os.sysconf("SC_CLK_TCK") / seconds


def cost_of_checks(session):
    since, names = time.time(), [session.layout.container(it.haproxy) for it in session.layout.balancers]
    checked = processor_share(session, 12)
    lines = sum(
        len(session.dockers["local"].logs(it.container, f"--since={since}").splitlines())
        for it in session.layout.brokers
    )
    run("docker", "pause", *names)
    unchecked = processor_share(session, 12)
    run("docker", "unpause", *names)
    print(f"health checks: {checked - unchecked:.1%} of a core per broker, {lines} log lines", flush=True)


def throughput(scratch):
    """The queue's leader sees the same work either way, as both take turns over the brokers."""
    session, vip = scratch.session, client_target(scratch)
    port = vip.address[1]

    def publish(target):
        with Publisher(target.parameters()) as publisher:
            return timed(publisher.publish_batch, "amq.fanout", [b"x" * 100] * 8000)

    pairs = [(publish(vip), publish(replace(vip, address=(it.address, port)))) for it in session.layout.brokers * 2]
    report("confirmed publishing, VIP against direct", *map(sum, zip(*pairs, strict=True)), ">=0.85")


def oversubscribed(scratch, seconds):
    """Two idle connections sit it out too."""
    idle = [pika.BlockingConnection(client_target(scratch).parameters(heartbeat=beat)) for beat in (None, 0)]
    began, busy = time.monotonic(), processes(4 * os.cpu_count(), _SPIN, seconds)
    together(lambda: watch("processors oversubscribed 4x", scratch, seconds, busy), lambda: idle[0].sleep(seconds))
    for connection in idle:
        amqp.pass_message(connection)
        connection.close()
    print(f"idle connections, heartbeats on and off: alive after {time.monotonic() - began:.0f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["busy", "costs", "flood", "alarm", "delay", "relaxed"])
    parser.add_argument("--minutes", type=float, default=10, help="with the processors oversubscribed")
    parser.add_argument("--others", type=float, default=60, help="seconds under each other strain")
    options = parser.parse_args()
    parts, seconds = set(options.parts), options.others
    if parts - {"relaxed"}:
        with deployed() as (cluster, session), scratch_vhost(session, "drill", users=("admin",)) as scratch:
            bound_queue(scratch, "sink", **{"x-message-ttl": 0})
            if "busy" in parts:
                oversubscribed(scratch, options.minutes * 60)
            if "costs" in parts:
                cost_of_checks(session)
                assert not await_whole(session)
                throughput(scratch)
            if "flood" in parts:
                flood = processes(3, _FLOOD, cluster.credentials(vhost=scratch.name).amqp_url, seconds)
                watch("saturating publishers", scratch, seconds, flood)
            if "alarm" in parts:
                watch("memory alarm", scratch, seconds, memory_alarm(session))
            if "delay" in parts:
                watch_delayed("delay 20 ms +- 10", scratch, seconds, 20, 10)
    if "relaxed" in parts:
        with deployed(failover="relaxed") as (_, session), scratch_vhost(session, "drill") as scratch:
            watch_delayed("relaxed, delay 100 ms +- 50", scratch, seconds, 100, 50)


if __name__ == "__main__":
    main()
