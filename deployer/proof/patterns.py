"""The messaging patterns that `smoke` tries. Each gets a channel with confirms, and a name of its own."""

from collections.abc import Callable
from typing import Any

import pika

from deployer.broker.amqp import Channel
from deployer.errors import Failure

PERSISTENT = 2


def expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        raise Failure(f"{what}: expected {wanted!r}, got {found!r}")


def _queue(channel: Channel, name: str, *bodies: bytes) -> str:
    """Of the cluster's default type, and so replicated."""
    channel.queue_declare(name, durable=True)
    for body in bodies:
        channel.basic_publish("", name, body, pika.BasicProperties(delivery_mode=PERSISTENT), mandatory=True)
    return name


def _next(channel: Channel, queue: str) -> tuple[Any, Any, bytes]:
    delivery: tuple[Any, Any, bytes] = next(channel.consume(queue, inactivity_timeout=5))
    if delivery[0] is None:
        raise Failure(f"nothing arrived from {queue} in 5 s")
    return delivery


def _all(channel: Channel, queue: str) -> list[bytes]:
    """Every publish was confirmed, so what isn't there by now never comes."""
    return list(iter(lambda: channel.basic_get(queue, auto_ack=True)[2], None))


def _routed(channel: Channel, name: str, kind: str, bindings: list[Any], messages: list[Any]) -> list[list[bytes]]:
    """What each binding gets. Bindings and messages are keys, or for a headers exchange tables."""
    channel.exchange_declare(name, kind)
    queues = [channel.queue_declare("", exclusive=True).method.queue for _ in bindings]
    for queue, binding in zip(queues, bindings, strict=True):
        channel.queue_bind(queue, name, *(("", binding) if kind == "headers" else (binding,)))
    for number, message in enumerate(messages):
        key, headers = ("", message) if kind == "headers" else (message, None)
        channel.basic_publish(name, key, b"%d" % number, pika.BasicProperties(headers=headers))
    return [_all(channel, queue) for queue in queues]


def simple_queue(channel: Channel, name: str) -> None:
    _queue(channel, name, b"first", b"second")
    expect([_next(channel, name)[2] for _ in range(2)], [b"first", b"second"], "the messages")


def work_queue(channel: Channel, name: str) -> None:
    """A busy worker gets nothing more."""
    _queue(channel, name, b"0", b"1", b"2", b"3")
    busy = channel.connection.channel()
    for worker in (busy, channel):
        worker.basic_qos(prefetch_count=1)
    expect(_next(busy, name)[2], b"0", "the busy worker")
    for body in (b"1", b"2", b"3"):
        method, _, got = _next(channel, name)
        expect(got, body, "the free worker")
        channel.basic_ack(method.delivery_tag)


def fanout(channel: Channel, name: str) -> None:
    expect(_routed(channel, name, "fanout", ["a", "b"], ["c"]), [[b"0"], [b"0"]], "the queues")


def direct_routing(channel: Channel, name: str) -> None:
    expect(_routed(channel, name, "direct", ["a", "b"], ["b", "a", "c"]), [[b"1"], [b"0"]], "the queues")


def topic_wildcards(channel: Channel, name: str) -> None:
    got = _routed(channel, name, "topic", ["a.*", "a.#"], ["a.b", "a.b.c", "b.a"])
    expect(got, [[b"0"], [b"0", b"1"]], "the queues")


def headers(channel: Channel, name: str) -> None:
    bindings = [{"x-match": match, "a": 1, "b": 2} for match in ("all", "any")]
    got = _routed(channel, name, "headers", bindings, [{"a": 1, "b": 2}, {"a": 1}, {"a": 2}])
    expect(got, [[b"0"], [b"0", b"1"]], "the queues")


def rpc(channel: Channel, name: str) -> None:
    server = channel.connection.channel()
    replies = channel.queue_declare("", exclusive=True).method.queue
    channel.basic_publish(
        "", _queue(channel, name), b"ping", pika.BasicProperties(reply_to=replies, correlation_id="7")
    )
    _, request, body = _next(server, name)
    server.basic_publish("", request.reply_to, body[::-1], pika.BasicProperties(correlation_id=request.correlation_id))
    _, reply, body = _next(channel, replies)
    expect((reply.correlation_id, body), ("7", b"gnip"), "the reply")


def confirms(channel: Channel, name: str) -> None:
    """What was confirmed is there, and a full queue refuses rather than drops."""
    channel.queue_declare(name, durable=True, arguments={"x-max-length": 2})
    confirmed = []
    try:
        for body in (b"%d" % number for number in range(20)):
            channel.basic_publish("", name, body, pika.BasicProperties(delivery_mode=PERSISTENT))
            confirmed.append(body)
    except pika.exceptions.NackError:
        expect(_all(channel, name)[: len(confirmed)], confirmed, "the confirmed messages")
    else:
        raise Failure("a queue at its length limit confirmed more messages, and so drops its oldest")


def mandatory_return(channel: Channel, name: str) -> None:
    try:
        channel.basic_publish("", f"{name}-nowhere", b"lost", mandatory=True)
    except pika.exceptions.UnroutableError:
        return
    raise Failure("an unroutable message was confirmed and not returned")


def redelivery_after_nack(channel: Channel, name: str) -> None:
    channel.basic_nack(_next(channel, _queue(channel, name, b"again"))[0].delivery_tag)
    method, _, body = _next(channel, name)
    expect((body, method.redelivered), (b"again", True), "the redelivery")


def redelivery_after_lost_consumer(channel: Channel, name: str) -> None:
    _queue(channel, name, b"again")
    with channel.connection.channel() as lost:
        expect(lost.basic_get(name)[2], b"again", "the first delivery")
    method, _, body = _next(channel, name)
    expect((body, method.redelivered), (b"again", True), "the redelivery")


PATTERNS: tuple[Callable[[Channel, str], None], ...] = (
    simple_queue,
    work_queue,
    fanout,
    direct_routing,
    topic_wildcards,
    headers,
    rpc,
    confirms,
    mandatory_return,
    redelivery_after_nack,
    redelivery_after_lost_consumer,
)
