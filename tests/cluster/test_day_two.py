"""Changes to a live cluster, under the drill's load and with a backlog. The tests share one story."""

import ssl
from urllib.parse import urlsplit

import pika
import pytest

from tests.lab import Lab, docker, labelled

BACKLOG = list(range(200))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("day-two"), rabbitmq={"nodes": 1}, balancer={"count": 1}, tls="auto") as lab:
        lab.up()
        lab.fill("backlog", len(BACKLOG))
        lab.fill("log", 3, **{"x-queue-type": "stream"})
        yield lab
        assert lab.take("backlog") == BACKLOG


def replicas(lab):
    return [len(lab.queue(name)["members"]) for name in ("backlog", "log")]


def served(lab):
    url = urlsplit(lab.login().amqp_url)
    return {ssl.get_server_certificate((url.hostname, url.port)) for _ in range(3)}


def test_growing_restarts_no_broker_and_replicas_follow(lab):
    first = lab.started()
    lab.up(balancer={"count": 2})
    with lab.under_load():
        lab.write(rabbitmq={"nodes": 3}).kill("up", at="Join rabbit-3")
        lab.up()
    assert first in lab.started().splitlines()
    assert replicas(lab) == [3, 3]
    lab.fill("fresh", 0)
    assert len(lab.queue("fresh")["members"]) == 3


def test_a_setting_rolls_through_even_if_mqdeploy_is_killed(lab):
    before = lab.started()
    lab.write(rabbitmq={"config": {"consumer_timeout": 7200000}, "memory": "1g"})
    steps = lab.json("plan", "--check", code=3)["steps"]
    assert [step["impact"] for step in steps if step["action"] == "roll"] == ["restart"] * 3
    with lab.under_load():
        second = lab.container("rabbit-2")
        lab.kill("up", at="Roll rabbit-2", then=lambda: "(drain) mode" in docker("logs", second, code=None))
        lab.up()
    assert not set(before.splitlines()) & set(lab.started().splitlines())
    for node in ("rabbit-1", "rabbit-2", "rabbit-3"):
        assert (
            "7200000" in lab.cli("ctl", "--node", node, "eval", "application:get_env(rabbit, consumer_timeout).").stdout
        )


def test_a_setting_that_stops_the_boot_is_taken_back_at_the_first_node(lab):
    before, good = lab.started().splitlines(), lab.spec["rabbitmq"]["config"]
    with lab.under_load():
        said = lab.up(code=1, rabbitmq={"config": {"heartbeet": 5}}).stderr
    assert "heartbeet" in said and "old configuration" in said
    assert len(set(before) & set(lab.started().splitlines())) == 2
    assert lab.json("status")["healthy"]
    lab.up(rabbitmq={"config": good})
    assert len(set(before) & set(lab.started().splitlines())) == 2


def test_a_drained_broker_stays_out_until_revived_and_blocks_a_roll(lab):
    with lab.under_load():
        lab.cli("drain", "rabbit-2", "balancer-1")
        status = lab.json("up")
        assert (status["healthy"], status["nodes"][1]["state"], status["vip"]["holder"]) == (
            True,
            "drained",
            "balancer-2",
        )
        assert status["balancers"][1]["backends"] == ["rabbit-1", "rabbit-3"]
        assert "can't serve without" in lab.cli("drain", "rabbit-3", code=1).stderr
        assert "degraded" in lab.up(code=1, failover="relaxed").stderr
        lab.write(failover="fast").cli("revive")
    assert [it["state"] for it in lab.json("status")["nodes"]] == ["serving"] * 3


def test_a_third_balancer_comes_and_goes_unnoticed(lab):
    with lab.under_load() as load:
        holder = lab.json("status")["vip"]["holder"]
        assert [lab.write(balancer={"count": count}).json("up")["vip"]["holder"] for count in (3, 2)] == [holder] * 2
    assert load.history.errors == []


def test_certificates_and_the_ca_rotate_with_no_outage(lab):
    before, old, trusting_the_old = lab.started(), served(lab), lab.parameters()
    with lab.under_load() as load:
        lab.cli("rotate", "certificates")
        assert len(renewed := served(lab)) == 1 and renewed != old
        lab.kill("rotate", "ca", at="Refresh rabbit-2")
        lab.cli("rotate", "ca")
        assert served(lab) != renewed
        pika.BlockingConnection(trusting_the_old).close()
        lab.cli("rotate", "old-ca")
    assert load.history.errors == [] and lab.started() == before
    with pytest.raises(ssl.SSLCertVerificationError):
        pika.BlockingConnection(trusting_the_old)
    # A broker that restarts now must be trusted by those that don't.
    docker("restart", lab.container("rabbit-3"))
    assert lab.json("up")["healthy"]


def test_passwords_and_the_cookie_rotate_and_a_restart_keeps_them(lab):
    def cookie():
        return docker("exec", lab.container("rabbit-1"), "cat", "/var/lib/rabbitmq/.erlang.cookie")

    old_login, old_cookie = lab.parameters(), cookie()
    with lab.channel() as channel:
        lab.cli("rotate", "passwords")
        channel.queue_declare("backlog", passive=True)
    assert "full stop" in lab.cli("rotate", "cookie", code=1).stderr
    lab.cli("rotate", "cookie", "--yes")
    assert cookie() != old_cookie
    with pytest.raises(pika.exceptions.ProbableAuthenticationError):
        pika.BlockingConnection(old_login)
    assert lab.json("smoke")["passed"]


@pytest.mark.long
def test_three_to_five_and_back(tmp_path):
    with Lab(tmp_path) as lab:
        lab.up()
        lab.fill("backlog", len(BACKLOG))
        lab.fill("log", 3, **{"x-queue-type": "stream"})
        with lab.under_load():
            lab.up(rabbitmq={"nodes": 5}, balancer={"count": 3})
            assert replicas(lab) == [5, 5]
            lab.up(rabbitmq={"nodes": 3}, balancer={"count": 2})
            assert replicas(lab) == [3, 3]
            lab.up(rabbitmq={"nodes": 4})  # over the volume that it left behind
        assert lab.take("backlog") == BACKLOG


def test_shrinking_stops_for_an_only_copy_and_keeps_the_volumes(lab):
    with lab.channel() as channel:
        for number in range(6):
            channel.queue_declare(f"lonely-{number}", durable=True, arguments={"x-queue-type": "classic"})
    said = lab.up(code=1, rabbitmq={"nodes": 1}).stderr
    assert "only copy of lonely-" in said and "--allow delete-queue" in said
    assert len(labelled(lab.name, "container", "mqdeploy.role=rabbitmq")) == 3
    lab.write(rabbitmq={"nodes": 3})
    with lab.under_load():
        lab.write(rabbitmq={"nodes": 1}).kill("up", "--allow", "delete-queue", at="Retire rabbit-3")
        lab.up("--allow", "delete-queue")
    assert replicas(lab) == [1, 1]
    assert [node["name"] for node in lab.management().get("nodes")] == [f"rabbit@{lab.container('rabbit-1')}"]
    assert len([name for name in labelled(lab.name, "volume") if name.endswith("_data")]) == 3


def test_a_drained_balancer_that_leaves_is_forgotten(lab):
    assert "name a broker, a balancer or a host" in lab.cli("drain", "keepalived-2", code=2).stderr
    lab.cli("drain", "balancer-2")
    assert "drained" in " ".join(lab.json("status")["notices"])
    lab.up(balancer={"count": 1})
    assert "drained" not in " ".join(lab.json("status")["notices"])
