"""Follows a vhost's messages live."""

import shlex
import time
from collections.abc import Generator
from typing import Any

from deployer.broker import amqp
from deployer.converge.session import Session
from deployer.proof.drill.faults import Fault, injected


def trace(session: Session, vhost: str, seconds: float) -> Generator[dict[str, Any], None, None]:
    """Tracing slows a broker, so it is switched on like a fault: it ends with this process, however that ends."""
    switches = []
    for broker in session.layout.brokers:
        if (container := session.views[broker.host].containers.get(broker.service)) and container.running:
            on, off = (
                shlex.join(
                    ["docker", "exec", "--user=rabbitmq", broker.container, "rabbitmqctl", verb, f"--vhost={vhost}"]
                )
                for verb in ("trace_on", "trace_off")
            )
            switches.append(Fault(session.hosts[broker.host], on, off, "true"))
    with amqp.connected(session.amqp(vhost), None) as connection:
        channel = connection.channel()
        # A slow terminal must not fill the broker.
        limits = {"x-max-length": 10_000, "x-max-length-bytes": 64 << 20, "x-overflow": "drop-head"}
        queue = channel.queue_declare("", exclusive=True, arguments=limits).method.queue
        channel.queue_bind(queue, "amq.rabbitmq.trace", "#")
        channel.basic_qos(prefetch_count=100)
        with injected(switches, int(seconds) + 30):
            yield {"event": "started"}
            deadline = time.monotonic() + seconds
            for method, properties, body in channel.consume(queue, inactivity_timeout=0.2):
                if method:
                    channel.basic_ack(method.delivery_tag)
                    yield _event(method.routing_key, properties.headers, body)
                if time.monotonic() > deadline:
                    return


def _event(key: str, headers: dict[str, Any], body: bytes) -> dict[str, Any]:
    event, _, place = key.partition(".")
    return {
        "event": event,
        "exchange": str(headers.get("exchange_name", "")),
        "key": str(next(iter(headers.get("routing_keys", ())), "")),
        "queues": [place] if event == "deliver" else [str(name) for name in headers.get("routed_queues", ())],
        "user": str(headers.get("user", "")),
        "bytes": len(body),
        "body": body[:200].decode(errors="replace"),
    }
