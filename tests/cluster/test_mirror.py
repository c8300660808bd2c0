"""Mirrored queues on 3.13, and the way from there to 4.2. The tests share one story."""

import pika
import pytest
import yaml

from deployer.hosts.records import volume_name
from deployer.images.build import build_all
from tests.lab import ROOT, Lab, docker, labelled, publish

VHOST = {
    "exchanges": {"events": {"type": "topic"}},
    "queues": {
        "orders": {"arguments": {"x-max-length": 50000}, "bindings": [{"exchange": "events", "key": "order.*"}]}
    },
    "policies": {"ttl": {"pattern": "^orders$", "definition": {"message-ttl": 86400000}, "priority": 5}},
}

# What a node that is late in the move to Khepri does to the others, made certain: the vhosts look themselves up just then.
MOMENT_WITHOUT_TABLES = """
spawn(fun Wait() -> case catch mnesia_to_khepri:is_migration_finished(rabbitmq_metadata, <<"rabbitmq_metadata">>) of
    true ->
        {ok, _} = khepri_adv:unregister_projections(rabbitmq_metadata, [rabbit_khepri_vhost]),
        [element(5, Vhost) ! check_vhost || Node <- rabbit_nodes:list_members(), Vhost <- erpc:call(Node, ets, tab2list, [rabbit_vhost_sup_sup])],
        timer:sleep(50), rabbit_khepri:init(false), persistent_term:put(moment, came);
    _ -> timer:sleep(1), Wait() end end).
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    spec = {"rabbitmq": {"version": "3.13"}, "replication": {"mode": "mirror"}, "vhosts": {"/": VHOST}}
    with Lab(tmp_path_factory.mktemp("mirror"), **spec) as lab:
        lab.up()
        with lab.channel() as channel:
            publish(channel, "orders", 300)
        yield lab


def test_a_users_policy_keeps_the_mirrors(lab):
    queue = lab.queue("orders")
    assert (queue["policy"], len(queue["synchronised_slave_nodes"])) == ("ttl", 1)
    policy = lab.management().get("policies/%2F/ttl")["definition"]
    assert (policy["message-ttl"], policy["ha-promote-on-failure"]) == (86400000, "when-synced")
    assert "pause_minority" in lab.cli("ctl", "eval", "application:get_env(rabbit, cluster_partition_handling).").stdout
    assert lab.json("smoke")["passed"]


def test_a_mirror_leader_that_is_cut_off_loses_nothing(lab):
    [it] = lab.json("drill", "--scenario", "isolate-leader")["scenarios"]
    assert (it["verdict"], it["lost"]) == ("pass", 0)


@pytest.mark.long
def test_an_upgrade_that_would_drop_mirrors_or_skip_a_series_is_refused(lab):
    before = lab.started()
    said = lab.up(code=1, rabbitmq={"version": "4.2"}, replication={"mode": "quorum"}).stderr
    assert "one copy: orders in /" in said and "mqdeploy migrate" in said
    assert "3.13 -> 4.2 -> 4.3" in lab.up(code=1, rabbitmq={"version": "4.3"}).stderr
    assert lab.started() == before


@pytest.mark.long
def test_migrate_keeps_messages_order_and_bindings_through_kills(lab):
    lab.write(rabbitmq={"version": "4.2"})
    lab.fill("lazy", 5, **{"x-queue-mode": "lazy"})
    lab.fill("urgent", 1, **{"x-max-priority": 5})
    with lab.channel() as channel:
        channel.queue_bind("lazy", "events", "lazy.*")
        done = lab.cli("migrate", code=1)
    assert "Stop these clients first" in done.stderr
    assert "can't convert queue urgent" in done.stdout and "time to live starts again" in done.stdout
    lab.kill("migrate", at="Emptying")
    with pytest.raises(pika.exceptions.ProbableAccessDeniedError), lab.channel():
        pass
    assert "mqdeploy migrate" in lab.cli("up", code=1).stderr
    lab.kill("migrate", at="Filling")
    lab.cli("migrate")
    with lab.channel() as channel:
        channel.basic_publish("events", "order.new", b"300", mandatory=True)
        channel.basic_publish("events", "lazy.new", b"5", mandatory=True)
        channel.queue_delete("urgent")
    assert lab.queue("orders")["arguments"] == {"x-max-length": 50000, "x-queue-type": "quorum"}
    assert lab.take("lazy") == list(range(6))
    assert sorted(it["name"] for it in lab.management().get("queues")) == ["lazy", "orders"]


@pytest.mark.long
def test_the_upgrade_loses_nothing_and_khepri_needs_consent(lab):
    def flag():
        return next(it["state"] for it in lab.management().get("feature-flags") if it["name"] == "khepri_db")

    plan = lab.json("plan")
    assert all(step["irreversible"] for step in plan["steps"] if step["action"] == "roll")
    assert "20 deliveries" in " ".join(plan["notices"])
    with lab.under_load():
        lab.kill("up", at="Roll rabbit-2")
        status = lab.json("up")
    assert [node["version"] for node in status["nodes"]] == ["4.2.5"] * 3
    assert flag() == "disabled"
    assert "downgrade" in lab.up(code=1, rabbitmq={"version": "3.13"}).stderr
    lab.write(rabbitmq={"version": "4.2"}).fill("plain", 5, **{"x-queue-type": "classic"})
    lab.cli("ctl", "eval", MOMENT_WITHOUT_TABLES)
    with lab.under_load():
        lab.up("--allow", "khepri")
    assert lab.cli("ctl", "eval", "persistent_term:get(moment).").stdout == "came\n"
    assert lab.take("plain") == list(range(5))
    assert flag() == "enabled"
    assert lab.take("orders") == list(range(301))


@pytest.mark.long
def test_four_zero_to_four_two_hop_by_hop(tmp_path):
    build_all(["4.0", "4.1"])
    with Lab(tmp_path, rabbitmq={"version": "4.0"}) as lab:
        lab.up()
        lab.fill("backlog", 100)
        for version in ("4.1", "4.2"):
            assert lab.json("smoke")["passed"]
            assert lab.json("drill", "--scenario", "freeze-leader")["passed"]
            with lab.under_load():
                assert lab.write(rabbitmq={"version": version}).json("up")["nodes"][2]["version"].startswith(version)
        assert lab.take("backlog") == list(range(100))


@pytest.mark.long
def test_mirrors_roll_and_mnesia_boots_by_force_only_with_consent(tmp_path):
    with Lab(tmp_path, rabbitmq={"version": "3.13"}, replication={"mode": "mirror", "replicas": 3}) as lab:
        lab.up()
        lab.fill("backlog", 100)
        with lab.under_load():
            lab.up(rabbitmq={"memory": "1g"})
        docker("kill", *labelled(lab.name, "container", "mqdeploy.role=rabbitmq"))
        docker("rm", lab.container("rabbit-3"))
        docker("volume", "rm", volume_name(lab.name, "rabbit-3", "data"))
        assert "--allow force-boot" in lab.cli("up", code=1).stderr
        assert lab.json("up", "--allow", "force-boot")["healthy"]


@pytest.mark.long
def test_the_two_node_example_and_a_lone_mirrored_broker(tmp_path):
    example = yaml.safe_load((ROOT / "inventories/mirror/cluster.yaml").read_text())
    with Lab(tmp_path, **{key: value for key, value in example.items() if key != "name"}) as lab:
        lab.up()
        lab.fill("backlog", 10)
        assert len(labelled(lab.name, "container", "mqdeploy.role=haproxy")) == 1
        assert lab.json("drill", "--scenario", "kill-leader")["passed"]
        lab.up(rabbitmq={"nodes": 1, "memory": "1g"})
        assert lab.take("backlog") == list(range(10))
