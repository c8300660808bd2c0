"""Speed that is bought with flapping does not count: puts a healthy cluster under strain, and counts false failovers."""

import argparse
import contextlib
import os
import re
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
from deployer.waiting import each

_SIGNS = {
    "haproxy": r"Server (slow_)?brokers/\S+ is DOWN",
    "keepalived": r"Entering (MASTER|FAULT|BACKUP)",
    "rabbitmq": r"-> leader in term: ([2-9]|\d\d)|node '\S+' down",
}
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
    print(
        f"{name}, {seconds:.0f} s: {signs['haproxy']} marked down, {signs['keepalived']} VIP changes, "
        f"{signs['rabbitmq']} elections or lost peers, {found.reconnects} dropped clients, {found.lost} lost",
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
    bound_queue(scratch, "throughput", **{"x-message-ttl": 0})
    port = vip.address[1]

    def publish(target):
        with Publisher(target.parameters()) as publisher:
            return timed(publisher.publish_batch, "amq.fanout", [b"x" * 100] * 8000)

    pairs = [(publish(vip), publish(replace(vip, address=(it.address, port)))) for it in session.layout.brokers * 2]
    report("confirmed publishing, VIP against direct", *map(sum, zip(*pairs, strict=True)), ">=0.85")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="with the processors oversubscribed")
    parser.add_argument("--others", type=float, default=60, help="seconds under each other strain")
    options = parser.parse_args()
    with deployed() as (cluster, session), scratch_vhost(session, "drill", users=("admin",)) as scratch:
        target = client_target(scratch)
        idle = [pika.BlockingConnection(target.parameters(heartbeat=beat)) for beat in (None, 0)]
        began, seconds = time.monotonic(), options.minutes * 60
        busy = processes(
            4 * os.cpu_count(),
            "import time, sys\nend = time.time() + float(sys.argv[1])\nwhile time.time() < end: pass",
            seconds,
        )
        jobs = [lambda: watch("processors oversubscribed 4x", scratch, seconds, busy), lambda: idle[0].sleep(seconds)]
        each(lambda job: job(), jobs)
        for connection in idle:
            amqp.pass_message(connection)
            connection.close()
        print(f"idle connections, heartbeats on and off: alive after {time.monotonic() - began:.0f} s", flush=True)
        throughput(scratch)
        flood = processes(3, _FLOOD, cluster.credentials(vhost=scratch.name).amqp_url, options.others)
        watch("saturating publishers", scratch, options.others, flood)
        watch("memory alarm", scratch, options.others, memory_alarm(session))
        cost_of_checks(session)
        watch_delayed("delay 20 ms +- 10", scratch, options.others, 20, 10)
    with deployed(failover="relaxed") as (_, session), scratch_vhost(session, "drill") as scratch:
        watch_delayed("relaxed, delay 100 ms +- 50", scratch, options.others, 100, 50)


if __name__ == "__main__":
    main()
