"""`up` finishes what was cut short, and recovers from full stops and lost disks. The tests share one story."""

import shlex

import pytest

from deployer.hosts.records import volume_name
from tests.lab import ROOT, Lab, docker, eventually, labelled


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("repair")) as lab:
        yield lab
    assert [labelled(lab.name, kind) for kind in ("container", "volume", "network")] == [[], [], []]


def wipe(lab, service):
    docker("rm", "--force", lab.container(service))
    docker("volume", "rm", volume_name(lab.name, service, "data"))


def test_a_failed_first_boot_names_the_node_and_the_cause(lab):
    said = lab.up(code=1, rabbitmq={"config": {"no_such_key": "1"}}).stderr
    assert f"rabbit@{lab.name}-rabbit-" in said and "failed to boot" in said and "no_such_key" in said


def test_a_late_broker_joins_and_nobody_gets_in_before(lab, shared):
    late = lab.container("rabbit-1")
    lab.write(rabbitmq={"config": {}})
    before = docker("inspect", "-f", "{{.Id}}", late)
    lab.kill(
        "up",
        at="Boot",
        then=lambda: (
            docker("inspect", "-f", "{{.State.Running}} {{.Id}}", late, code=None)
            not in ("", f"true {before}", f"false {before}")
            and docker("pause", late, code=None)
        ),
    )
    eventually(
        lambda: (
            "serving" in lab.cli("status", code=1).stdout
            or not labelled(lab.name, "container", "mqdeploy.service=rabbit-3")
        ),
        90,
    )
    assert "admin\t" not in lab.cli("ctl", "--node", "rabbit-2", "list_users", code=None).stdout
    status = lab.json("up")
    assert status["healthy"]
    # Beside the shared cluster, nothing clashes.
    other = shared.json("status")
    assert status["vip"]["address"] != other["vip"]["address"] and not set(status["urls"].values()) & set(
        other["urls"].values()
    )


def test_messages_survive_removed_containers_and_a_moved_folder(lab, tmp_path):
    lab.fill("kept", 20)
    # For the next test: RabbitMQ forgets a Raft group that was made in the last half second before a power loss.
    lab.fill("log", 3, **{"x-queue-type": "stream"})
    url = lab.login().amqp_url
    docker("restart", lab.container("rabbit-3"))  # so early in its boot, it misses a first signal
    lab.cli("down")
    assert labelled(lab.name) == []
    assert not lab.json("status", code=1)["healthy"]
    Lab(tmp_path, **lab.spec).up()
    assert lab.login().amqp_url == url
    assert lab.take("kept") == list(range(20))


def test_a_power_loss_that_takes_the_first_disk_needs_no_help(lab):
    lab.fill("kept", 20)
    docker("kill", *labelled(lab.name))
    wipe(lab, "rabbit-1")
    assert lab.json("up")["healthy"]
    assert [len(lab.queue(name)["members"]) for name in ("kept", "log")] == [3, 3]
    assert lab.take("kept") == list(range(20))


def test_a_queue_short_of_replicas_gets_them(lab):
    lab.cli("ctl", "rabbitmq-queues", "delete_member", "kept", f"rabbit@{lab.container('rabbit-2')}")
    assert "Short of replicas: kept in /." in lab.json("status", code=1)["problems"]
    lab.up()
    assert len(lab.queue("kept")["members"]) == 3


def test_a_lost_majority_is_diagnosed_and_nothing_is_reset(lab):
    lab.fill("kept", 20)
    # A confirm needs only two replicas, so wait for the one that is to survive.
    held = "ra:local_query({'%2F_kept', node()}, fun rabbit_fifo:query_messages_total/1)."
    eventually(lambda: "},20}" in lab.cli("ctl", "--node", "rabbit-3", "eval", held).stdout)
    wipe(lab, "rabbit-1")
    wipe(lab, "rabbit-2")
    assert "majority is lost" in " ".join(lab.json("status", code=1)["problems"])
    assert "majority is lost" in lab.cli("up", code=1).stderr
    assert len(labelled(lab.name, "container", "mqdeploy.role=rabbitmq")) == 1


def test_the_manuals_way_out_of_a_lost_majority(lab):
    section = (ROOT / "docs/day-two.md").read_text().partition("### A majority lost for good")[2]
    for line in section.split("```")[1].splitlines()[1:]:
        lab.cli(*shlex.split(line)[1:])
    assert [len(lab.queue(name)["members"]) for name in ("kept", "log")] == [3, 3]
    assert lab.take("kept") == list(range(20))
    with lab.channel() as channel:
        channel.basic_qos(prefetch_count=3)
        log = channel.consume("log", arguments={"x-stream-offset": "first"}, inactivity_timeout=30)
        assert [next(log)[2] for _ in range(3)] == [b"0", b"1", b"2"]
