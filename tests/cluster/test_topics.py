"""Topics, and the client for them."""

import contextlib
import json
import signal
import sqlite3
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from deployer.client import (
    ACCEPT,
    REJECT,
    RETRY,
    AllowApps,
    ClientError,
    Dispatcher,
    DropDuplicates,
    Message,
    Outbox,
    Publisher,
    Subscriber,
)
from tests.lab import eventually


@pytest.fixture
def url(shared):
    client = shared.management()
    for queue in client.get("queues/trade", disable_stats="true"):
        if queue["type"] == "quorum":
            client.delete("queues/trade/{}/contents", queue["name"])
    return shared.login("app", "trade").amqp_url


@pytest.fixture
def publisher(url):
    with Publisher(url, app_id="tests") as publisher:
        yield publisher


@contextlib.contextmanager
def running(subscriber, handler):
    thread = threading.Thread(target=subscriber.run, args=(handler,))
    thread.start()
    try:
        yield
    finally:
        subscriber.close()
        thread.join(20)
        assert not thread.is_alive()


def test_bodies_and_fields_arrive_as_sent(url, publisher):
    sent = publisher.publish("jobs", {"n": 1}, key="k", tag="t", headers={"h": "v"}, correlation_id="c")
    publisher.publish_batch("jobs", ["tëxt", b"\xff"])
    with Subscriber(url, "jobs", "worker") as subscriber:
        data, text, raw = subscriber.pull(3, 10)
        subscriber.settle([data, text, raw])
    assert (data.json(), data.id, data.key, data.app_id, data.correlation_id) == ({"n": 1}, sent, "k", "tests", "c")
    assert (data.headers["tag"], data.headers["h"], text.text, raw.body) == ("t", "v", "tëxt", b"\xff")


def test_what_can_never_work_is_an_error_at_once(url, publisher):
    with pytest.raises(ClientError, match="nonesuch"):
        publisher.publish("nonesuch", "x")
    with pytest.raises(ClientError, match="No queue is bound"):
        publisher.publish("amq.headers", "x")
    with pytest.raises(ClientError, match="jobs:nobody"):
        Subscriber(url, "jobs", "nobody").pull()
    with pytest.raises(ClientError, match="403"):
        Publisher(url.replace("app:", "app:wrong")).publish("jobs", "x")
    assert publisher.publish("picky", "wanted by no filter")


def test_a_failing_handler_retries_alone_then_dead_letters_and_is_redriven(shared, url, publisher):
    attempts, sent = [], publisher.publish("created", "boom", key="k", headers={"region": "eu"})

    def fail(message):
        attempts.append((message.attempt, message.id, message.key))
        raise ValueError

    with running(Subscriber(url, "created", "billing"), fail):
        eventually(lambda: shared.json("dead-letters", "billing")["dead_letters"])
    assert attempts == [(number, sent, "k") for number in (1, 2, 3)]
    assert shared.json("dead-letters", "created", "billing")["dead_letters"][0]["id"] == sent
    eventually(
        lambda: (
            {"vhost": "trade", "name": "created:billing", "backlog": 0, "dead_letters": 1}
            in shared.json("status")["subscriptions"]
        )
    )
    assert len(shared.json("dead-letters", "--redrive")["redriven"]) == 1
    with Subscriber(url, "created", "billing") as billing, Subscriber(url, "created", "search") as search:
        assert [(it.id, it.attempt) for it in billing.pull(1, 10)] == [(sent, 1)]
        assert len(search.pull(2, 0.3)) == 1


def test_a_rejected_message_of_another_client_keeps_its_key(shared, url):
    with shared.channel("trade") as channel:
        channel.basic_publish("created", "their-key", b"bad")
    with running(Subscriber(url, "created", "billing"), lambda message: REJECT if message.text == "bad" else None):
        eventually(lambda: shared.json("dead-letters", "billing")["dead_letters"])
    shared.cli("dead-letters", "--redrive")
    with Subscriber(url, "created", "billing") as billing:
        assert [it.key for it in settled(billing)] == ["their-key"]


def test_order_per_key_holds_with_two_instances_workers_and_a_failure(url, publisher):
    got, failed = [], []

    def handle(message):
        if message.text == "10" and not failed:
            failed.append(message)
            raise ValueError
        got.append((message.key, int(message.text)))

    with (
        running(Subscriber(url, "created", "ledger", workers=3), handle),
        running(Subscriber(url, "created", "ledger"), handle),
    ):
        publisher.publish_batch("created", [Message.of(str(number), key=f"k{number % 7}") for number in range(300)])
        eventually(lambda: len(got) >= 300)
    assert sorted(got, key=lambda pair: pair[0]) == sorted(got) and len(got) == 300


def test_history_replays_from_a_time(url, publisher):
    publisher.publish("created", "seen in the replay")
    with Subscriber(url, "created", start=datetime.now(UTC) - timedelta(minutes=30)) as subscriber:
        eventually(lambda: "seen in the replay" in [it.text for it in settled(subscriber)])
    with Subscriber(url, "created", start=datetime.now(UTC) + timedelta(minutes=30)) as subscriber:
        assert subscriber.pull(1, 0.3) == []


def test_a_pulled_message_of_a_stream_can_be_retried(url, publisher):
    publisher.publish_batch("created", ["a", "b"])
    with Subscriber(url, "created") as subscriber:
        subscriber.settle(first := subscriber.pull(2, 10), RETRY)
        assert [(it.id, it.attempt) for it in subscriber.pull(2, 10)] == [(it.id, 2) for it in first] != []


def test_a_clean_close_loses_no_at_most_once_message(url, publisher):
    sent = publisher.publish_batch("created", ["x"] * 100)
    with Subscriber(url, "created", "metrics") as subscriber:
        subscriber.settle(got := subscriber.pull(3, 10))
    subscriber = Subscriber(url, "created", "metrics", prefetch=10)

    def close_midway(message):
        got.append(message)
        if len(got) == 25:
            subscriber.close()

    subscriber.run(close_midway)
    assert 25 <= len(got) < 100
    with Subscriber(url, "created", "metrics") as subscriber:
        assert [it.id for it in got + subscriber.pull(100 - len(got), 30)] == sent


def settled(subscriber):
    subscriber.settle(messages := subscriber.pull(1000, 0.1))
    return messages


def test_filters_dispatch_and_the_rate_limit(shared, url, publisher):
    got, dispatch = [], Dispatcher()
    dispatch.on("known")(lambda message: got.append((message.text, time.monotonic())) or ACCEPT)
    with Publisher(url, app_id="stranger") as stranger:
        stranger.publish("jobs", "from a stranger", tag="known")
    publisher.publish("jobs", "unregistered", tag="__init__")
    publisher.publish_batch("jobs", [Message.of(text, tag="known", message_id=text) for text in "aabc"])
    with running(Subscriber(url, "jobs", "worker", filters=[AllowApps("tests"), DropDuplicates()], rate=10), dispatch):
        eventually(lambda: len(got) == 3)
    assert [text for text, _ in got] == ["a", "b", "c"] and got[2][1] - got[0][1] > 0.1
    assert [it["body"] for it in shared.json("dead-letters", "jobs")["dead_letters"]] == [
        "from a stranger",
        "unregistered",
    ]


def test_the_outbox_publishes_only_what_was_committed(url, publisher):
    outbox = Outbox(database := sqlite3.connect(":memory:"))
    outbox.create_table()
    kept = [outbox.add("jobs", {"n": number}, key="k") for number in range(3)]
    database.commit()
    outbox.add("jobs", "rolled back")
    with pytest.raises(ClientError, match="transaction"):
        outbox.relay(publisher)
    database.rollback()
    assert (outbox.relay(publisher), outbox.relay(publisher)) == (3, 0)
    with Subscriber(url, "jobs", "worker") as subscriber:
        assert [it.id for it in subscriber.pull(4, 0.5)] == kept


def test_a_failover_under_the_client_loses_no_message_retry_or_delay(mq_cluster, url, publisher):
    got, slow, sent, enough = set(), [], [], threading.Event()

    def keep_publishing():
        while not enough.wait(0.01) and len(sent) < 100_000:
            sent.extend(publisher.publish_batch("jobs", ["x"] * 5))

    def fail_once(message):
        slow.append((message.text, message.attempt))
        return ACCEPT if message.text == "delayed" or message.attempt == 2 else 1 / 0

    with (
        running(Subscriber(url, "jobs", "worker", workers=4), lambda it: got.add(it.id)),
        running(Subscriber(url, "slow", "worker"), fail_once),
    ):
        (thread := threading.Thread(target=keep_publishing)).start()
        publisher.publish("slow", "retried")
        publisher.publish("slow", "delayed", delay="3s")
        eventually(lambda: slow)
        with mq_cluster.kill_leader("slow:delay:3s"), mq_cluster.move_vip():
            eventually(lambda: {("retried", 2), ("delayed", 1)} <= set(slow))
        enough.set()
        thread.join()
        eventually(lambda: got >= set(sent))
    assert len(sent) > 100


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_trace_shows_messages_and_always_switches_off(shared, publisher, ending):
    def tracing():
        return (
            "trade" in shared.cli("ctl", "eval", "rpc:multicall(application, get_env, [rabbit, trace_vhosts]).").stdout
        )

    process = shared.start("trace", "--json", until="Tracing trade")
    publisher.publish("jobs", "watched")
    event = json.loads(process.stdout.readline())
    assert (event["event"], event["body"], event["queues"]) == ("publish", "watched", ["jobs:worker"]) and tracing()
    process.send_signal(ending)
    process.communicate()
    eventually(lambda: not tracing())
