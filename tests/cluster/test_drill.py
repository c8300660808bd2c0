"""Drills pass on a sound cluster, fail when they should, and clean up after themselves."""

import re
import signal
import subprocess
from dataclasses import replace

import pika
import pytest

from deployer import api
from deployer.converge.observe import holds_vip
from deployer.converge.session import Session
from deployer.proof.drill import faults
from deployer.proof.drill.judge import judge
from deployer.proof.drill.runner import await_whole, client_target, loaded, strike
from deployer.proof.drill.scenarios import Blow, Stage
from deployer.proof.scratch import scratch_vhost
from deployer.waiting import each
from tests.lab import docker, eventually, sh


def drill_vhosts(lab):
    return [it["name"] for it in lab.management().get("vhosts") if it["name"].startswith("mqdeploy-drill")]


@pytest.fixture
def scratch(shared):
    with (
        Session(api.load(shared.path).project) as session,
        scratch_vhost(session.read(), "drill", users=("admin",)) as it,
    ):
        yield it


def test_the_default_set_loses_nothing(shared, tmp_path):
    result = shared.json("drill", "--report", tmp_path / "drill.html", "--junit", tmp_path / "drill.xml")
    assert [it["name"] for it in result["scenarios"]] == [
        "kill-leader",
        "isolate-leader",
        "partition",
        "kill-haproxy",
        "isolate-balancer",
    ]
    for it in result["scenarios"]:
        assert (it["verdict"], it["lost"], it["unexpected"]) == ("pass", 0, 0)
        assert it["confirmed"] > 100 and it["reconnects"] >= 4 and it["redundancy_s"] > 0
        # Once for a balancer's fault, and never back again.
        assert [event["kind"] for event in it["events"]].count("vip") == (
            "haproxy" in it["name"] or "balancer" in it["name"]
        )
    page = (tmp_path / "drill.html").read_text()
    assert page.count("<svg") == 5 and "http" not in page
    assert 'failures="0"' in (tmp_path / "drill.xml").read_text()
    assert drill_vhosts(shared) == []
    # After the cuts, no broker's global registry is left out of step, which would hang its next stop.
    in_step = "rpc:multicall(rabbit_nodes:list_members(), global, sync, [], 20000)."
    assert shared.cli("ctl", "eval", in_step).stdout.strip() == "{[ok,ok,ok],[]}"


def test_an_outage_over_the_limit_fails(shared):
    [it] = shared.json("drill", "--scenario", "freeze-leader", "--max-outage", "0.05", code=1)["scenarios"]
    assert (it["verdict"], it["lost"]) == ("fail", 0)
    assert "over the limit" in it["reasons"][0]


def test_connections_from_before_a_reload_are_taken_off_a_frozen_broker(shared, scratch):
    session = scratch.session
    with loaded(scratch, "old") as load:
        for balancer in session.layout.balancers:
            name = shared.container(balancer.haproxy)
            loads = sh("docker", "logs", name).said.count("Loading success")
            docker("exec", name, "sh", "-c", "kill -USR2 1")
            eventually(lambda name=name, loads=loads: sh("docker", "logs", name).said.count("Loading success") > loads)
        strike(session, scratch.name, load, Stage(session).blow("freeze-leader", scratch.name, "old"))
    heal = next(event.at for event in load.history.events if event.kind == "heal")
    assert judge(load.history).verdict == "pass"
    assert len([error for error in load.history.errors if error.at < heal]) >= 4
    assert all("heartbeat" not in error.text.lower() for error in load.history.errors)


def test_an_idle_client_is_told_before_the_vip_leaves(scratch):
    session = scratch.session
    holder = session.layout.container(Stage(session).front_balancer().haproxy)
    idle = pika.BlockingConnection(client_target(scratch).parameters(heartbeat=0))
    with faults.injected([faults.freeze(session.hosts["local"], holder)]), pytest.raises(pika.exceptions.AMQPError):
        idle.sleep(60)
    assert await_whole(session) == []
    keepalived = holder.replace("haproxy", "keepalived")
    eventually(lambda: "handover" not in docker("exec", keepalived, "nft", "list", "tables"))


def test_an_idle_client_behind_a_firewall_is_told_when_the_holder_vanishes(shared, scratch):
    stage = Stage(scratch.session)
    cut = stage.isolate_balancer(stage.front_balancer())
    # As strict as address translation, which passes only what it can match to a connection.
    firewall = "table ip strict { chain in { type filter hook input priority 0; ct state invalid drop; }; }"
    script = f"nft '{firewall}' && exec 3<>/dev/tcp/{stage.session.layout.vip}/5672 && echo idle && timeout 60 cat <&3"
    options = ["--rm", "--pull=never", "--cap-add=NET_ADMIN", f"--network=mqdeploy_{shared.name}"]
    argv = ["docker", "run", *options, stage.toolbox, "bash", "-c", script]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as client:
        assert client.stdout.readline() == "idle\n"
        with faults.injected(cut.faults):
            assert "reset by peer" in client.stdout.read()
    assert await_whole(scratch.session) == []


def test_the_standby_knows_the_open_connections_and_waking_a_live_one_does_no_harm(shared, scratch):
    layout, holder = scratch.session.layout, Stage(scratch.session).front_balancer()
    standby = next(it for it in layout.balancers if it != holder)

    def python(balancer, code):
        door = shared.container(balancer.haproxy)
        return docker(
            "exec",
            "-w",
            "/mqdeploy",
            shared.container(balancer.keepalived),
            "python3",
            "-c",
            f"import wake; door = {door!r}; {code}",
        )

    def listed():
        return f"{client}, 5672)" in python(standby, "print(wake.open_connections(door))")

    with pika.BlockingConnection(client_target(scratch).parameters()) as connection:
        client = repr(connection._impl._transport._sock.getsockname()).rstrip(")")
        eventually(listed)
        assert python(standby, "wake.QUESTION = 'show table clients'; print(wake.open_connections(door))") == "[]"
        python(holder, f"wake.wake({layout.vip!r}, door)")
        assert connection.channel().is_open
    eventually(lambda: not listed())


def test_the_survivors_call_the_election_themselves(shared, scratch):
    session = scratch.session
    scratch.api.call("PUT", "queues/{}/vote", scratch.name, body={"durable": True})
    leader = Stage(session).queue(scratch.name, "vote").leader
    survivors = [it for it in session.layout.brokers if it.node != leader]
    called = re.compile(f"'vote' in vhost '{scratch.name}': election triggered by")
    each(lambda it: session.ctl(it, "rabbitmqctl", "set_log_level", "debug"), survivors)
    with faults.injected(Stage(session).blow("kill-leader", scratch.name, "vote").faults):
        eventually(lambda: any(called.search(session.dockers["local"].logs(it.container)) for it in survivors), 20)
        each(lambda it: session.ctl(it, "rabbitmqctl", "set_log_level", "info"), survivors)
    assert await_whole(session) == []


def test_a_holder_that_wins_the_vip_back_announces_it(shared, scratch):
    session, layout = scratch.session, scratch.session.layout
    first, second = (shared.container(it.keepalived) for it in layout.balancers)
    stage = Stage(session)

    def heard_by_clients():
        table = docker("exec", shared.container("gateway"), "cat", "/proc/net/arp")
        return next(line.split()[3] for line in table.splitlines() if line.startswith(f"{layout.vip} "))

    def address_of(container):
        return docker("exec", container, "cat", "/sys/class/net/eth0/address")

    def deaf(container):
        return faults.silence(
            session.hosts["local"], stage.toolbox, shared.name, f"container:{container}", ["ip protocol 112"]
        )

    with faults.injected([deaf(first)]):  # whoever held it, now both do
        eventually(lambda: all(holds_vip(session, it) for it in layout.balancers))
    eventually(lambda: not holds_vip(session, layout.balancers[1]))
    with faults.injected([deaf(second)]):
        eventually(lambda: heard_by_clients() == address_of(second))
    eventually(lambda: not holds_vip(session, layout.balancers[1]))
    assert heard_by_clients() == address_of(first)


def test_a_consumer_that_steals_messages_fails_it(shared, scratch):
    with loaded(scratch, "robbed") as load, shared.channel(scratch.name) as channel:
        stolen = channel.consume("robbed", auto_ack=True, inactivity_timeout=10)
        assert all(next(stolen)[0] for _ in range(5))
    found = judge(load.history)
    assert found.verdict == "fail" and found.lost >= 5


def test_an_unreplicated_queue_that_loses_its_data_fails_it(shared, scratch):
    session = scratch.session
    with shared.channel(scratch.name) as channel:
        channel.queue_declare("lonely", durable=True, arguments={"x-queue-type": "classic"})
    node = shared.queue("lonely", scratch.name)["node"]
    broker = next(it for it in session.layout.brokers if it.node == node)
    kill = faults.kill(session.hosts["local"], broker.container)
    wipe = f"docker run --rm --volumes-from {broker.container} --entrypoint sh $(docker inspect -f '{{{{.Image}}}}' {broker.container}) -c 'rm -r /var/lib/rabbitmq/mnesia/*/msg_stores/vhosts/*/queues/*'"
    with loaded(scratch, "lonely", arguments={"x-queue-type": "classic"}) as load:
        # A consumer that never acknowledges, on the same broker, so that the queue holds something to lose.
        direct = replace(scratch.target, address=(broker.address, 5672))
        hoarder = pika.BlockingConnection(direct.parameters())
        hoarder.channel().basic_consume("lonely", print)
        eventually(lambda: load.outstanding() > 20)
        loss = faults.Fault(kill.host, f"{kill.inject} && {wipe}", kill.heal, kill.evidence)
        strike(session, scratch.name, load, Blow("lost a disk", [loss], survivable=False), 0.1)
    found = judge(load.history)
    assert found.verdict == "fail" and found.lost > 10


def test_a_fault_without_effect_is_no_pass(scratch):
    session = scratch.session
    nothing = faults.silence(
        session.hosts["local"],
        Stage(session).toolbox,
        session.project.name,
        f"container:{session.layout.brokers[0].container}",
        ["tcp dport 9"],
    )
    with loaded(scratch, "calm") as load:
        strike(session, scratch.name, load, Blow("cut nothing", [nothing]), 0.2)
    assert judge(load.history).verdict == "unknown"


def test_ctrl_c_heals_and_removes_the_vhost(shared):
    process = shared.start("drill", "--scenario", "isolate-leader", until="Fault:")
    process.send_signal(signal.SIGINT)
    assert "Interrupted" in process.communicate()[1]
    eventually(lambda: shared.json("status", code=None)["healthy"])
    assert drill_vhosts(shared) == []


def test_a_fault_ends_with_a_controller_that_is_killed(shared):
    shared.kill("drill", "--scenario", "freeze-leader", at="Fault:")
    eventually(lambda: shared.json("status", code=None)["healthy"])
    assert len(drill_vhosts(shared)) == 1
    shared.up()
    assert drill_vhosts(shared) == []


def test_a_fault_expires_under_a_controller_that_hangs(scratch):
    session = scratch.session
    freeze = faults.freeze(session.hosts["local"], session.layout.container("gateway-mqtt"))
    with faults.injected([freeze], expiry=2):
        assert freeze.took_effect()
        eventually(lambda: not freeze.took_effect(), 20)


@pytest.mark.long
def test_the_other_scenarios_and_chaos(shared):
    names = ["kill-follower", "stop-leader", "host-loss", "blackout", "chaos"]
    result = shared.json("drill", *(f"--scenario={name}" for name in names), "--duration=30", "--seed=3")
    assert [(it["name"], it["verdict"], it["lost"]) for it in result["scenarios"]] == [
        (name, "pass", 0) for name in names
    ]
