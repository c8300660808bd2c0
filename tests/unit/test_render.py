"""Decisions about addresses, timeouts, images and definitions."""

import re
from types import SimpleNamespace

import pytest

from deployer.broker.definitions import Key
from deployer.errors import Failure
from deployer.hosts.base import Result
from deployer.hosts.records import Image
from deployer.images import build, names, supply
from deployer.plan.migration import plan_migration
from tests.unit.support import project, wanted


@pytest.mark.parametrize(("vip", "expected"), [("10.9.0.7/24", 7), ("10.9.0.0/8", 255), ("10.9.0.11/24", 11)])
def test_the_router_id_follows_the_vip_which_no_container_shares(vip, expected):
    layout = wanted({"balancer": {"vip": vip}}).layout
    assert layout.router_id == expected
    assert layout.vip not in [it.address for it in (*layout.brokers, *layout.balancers, *layout.gateways)]


def test_no_idle_timeout_comes_near_the_longest_heartbeat_and_connections_fit_the_file_limit():
    for name in ("haproxy-1", "gateway"):
        service = wanted({}).services[name]
        defaults = service.files["haproxy.cfg"].decode().split("\nbackend")[0]
        assert [
            int(days) * 86400 > 2 * 65535 for days in re.findall(r"timeout (?:client|server) (\d+)d", defaults)
        ] == [True] * 2
        assert 2 * int(re.search(r"maxconn (\d+)", defaults)[1]) < service.definition["file_limit"]


def engine(**images):
    """One that can pull nothing."""
    shell = SimpleNamespace(name="local", attempt=lambda *_: Result(1, b"", "no such host"))
    found = {name: Image(key, "4.2.5", "", 1) for key, name in images.items()}
    return SimpleNamespace(
        shell=shell, image=lambda name: found.get(name) or next((it for it in found.values() if it.id == name), None)
    )


def test_a_cluster_keeps_its_image_until_the_spec_asks_for_another():
    official, built = names.official_rabbitmq("4.2"), names.built_rabbitmq("4.2")
    first = supply.choose(project("name: a"), engine(old=built), "rabbitmq", None)
    assert (first.name, first.version) == (built, "4.2.5")
    later = engine(old="untagged", moved=built, pulled=official)
    assert supply.choose(project("name: a"), later, "rabbitmq", first) == first
    assert supply.choose(project("name: a"), later, "rabbitmq", None).name == official
    with pytest.raises(Failure, match=r"holds RabbitMQ 4\.2\.5"):
        supply.choose(project(f"name: a\nrabbitmq: {{version: '4.1', image: '{built}'}}"), later, "rabbitmq", first)


def test_only_a_local_engine_builds_what_it_cannot_pull(monkeypatch, caplog, tmp_path):
    built = []
    monkeypatch.setattr(build, "build_rabbitmq", lambda _, version: built.append(version))
    supply.fetch(project("name: a"), engine(), names.official_rabbitmq("4.2"))
    assert built == ["4.2"] and "can't be pulled" in caplog.text
    (tmp_path / "hosts.yaml").write_text("hosts: {a: , b: , c: }")
    assert supply.candidates(project("name: a\ninventory: hosts.yaml", tmp_path), "rabbitmq") == [
        names.official_rabbitmq("4.2")
    ]


def test_a_quorum_queue_never_gets_the_overflow_that_it_takes_for_drop_head():
    policy = {"pattern": ".*", "definition": {"overflow": "reject-publish-dlx"}}
    definitions = wanted({"vhosts": {"v": {"policies": {"p": policy}}}}).definitions
    assert [definitions[Key("policy", "v", name)]["definition"]["overflow"] for name in ("p", "p (classic)")] == [
        "reject-publish",
        "reject-publish-dlx",
    ]


def test_all_of_a_topic_that_a_link_may_name_exists():
    kinds = {"a": {}, "b": {"ordered": {"shards": 2}}, "c": {"at_most_once": True}, "d": {"broadcast": True}}
    it = wanted({"vhosts": {"v": {"topics": {"t": {"delays": "90s", "retention": "1d", "subscriptions": kinds}}}}})
    topic = it.layout.project.spec.vhosts["v"].topics["t"]
    named = {Key("queue", "v", it) for it in topic.queues("t")} | {
        Key("exchange", "v", it) for it in topic.exchanges("t")
    }
    assert len(named) == 10 and named <= it.definitions.keys()


def test_a_migration_leaves_a_queue_that_is_classic_by_its_argument():
    it = wanted({"vhosts": {"v": {"queues": {"q": {"arguments": {"x-queue-type": "classic"}}}}}})
    assert plan_migration(it.layout.project.spec, it.definitions, None).left == {
        Key("queue", "v", "q"): "the spec asks for a classic queue"
    }
