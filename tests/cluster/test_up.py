"""What `up` builds, and its safe defaults."""

import json
import os
import socket
from urllib.parse import urlsplit

import pytest

from deployer import api
from deployer.broker.management import Http, Rejected
from deployer.converge.session import Session
from tests.lab import PERSISTENT, Lab, docker, eventually, labelled, publish, sh


def backends(lab):
    return [it["backends"] for it in lab.json("status", code=None)["balancers"]]


def inspected(lab):
    return json.loads(docker("inspect", *labelled(lab.name, "container", "mqdeploy.service")))


def test_three_brokers_two_balancers_one_vip(shared):
    status = shared.json("status")
    assert (status["healthy"], status["problems"]) == (True, [])
    assert [(it["running"], it["version"]) for it in status["nodes"]] == [(True, "4.2.5")] * 3
    assert status["vip"]["holder"] in [it["name"] for it in status["balancers"] if it["running"]]
    roles = [it["Config"]["Labels"]["mqdeploy.role"] for it in inspected(shared)]
    assert [roles.count(role) for role in ("rabbitmq", "haproxy", "keepalived")] == [3, 2, 2]
    for node in status["nodes"]:
        view = json.loads(shared.cli("ctl", "--node", node["name"], "--", "cluster_status", "--formatter=json").stdout)
        assert sorted(view["running_nodes"]) == [it["name"] for it in status["nodes"]]


def test_a_second_run_changes_nothing_even_from_an_empty_home(shared, tmp_path):
    before = [it["State"]["StartedAt"] for it in inspected(shared)]
    elsewhere = Lab(tmp_path / "clone", **shared.spec)
    elsewhere.env = {"HOME": str(tmp_path)}
    with shared.channel() as channel:
        assert elsewhere.json("up")["changed"] is False
        assert elsewhere.json("plan", "--check")["steps"] == []
        channel.queue_declare("", exclusive=True)
    assert elsewhere.json("credentials")["password"] == shared.login().password
    assert [it["State"]["StartedAt"] for it in inspected(shared)] == before


def test_containers_have_safe_settings(shared):
    for box in inspected(shared):
        host = box["HostConfig"]
        assert host["RestartPolicy"]["Name"] == "unless-stopped"
        assert host["LogConfig"]["Config"]["max-size"]
        assert 1024 < host["Ulimits"][0]["Hard"] <= 65536
        assert {to["HostIp"] for port in (host["PortBindings"] or {}).values() for to in port} <= {"127.0.0.1"}
        assert "Healthcheck" not in box["Config"]
    broker = shared.container("rabbit-1")
    assert docker("exec", broker, "stat", "-c", "%U %a", "/var/lib/rabbitmq/.erlang.cookie") == "rabbitmq 400"
    assert docker("exec", broker, "stat", "-c", "%U", "/proc/1") == "rabbitmq"
    assert docker("inspect", "-f", "{{.Config.StopTimeout}} {{.HostConfig.Memory}}", broker) == f"600 {2 << 30}"
    node = json.loads(shared.cli("ctl", "status", "--formatter=json").stdout)
    assert node["vm_memory_high_watermark_limit"] == 1 << 30
    assert node["disk_free_limit"] > 512 << 20
    assert "guest" not in [user["name"] for user in shared.management().get("users")]


def test_no_secret_is_in_any_output_argument_or_environment(shared):
    with Session(api.load(shared.path).project) as session:
        state = session.read().state
        haproxy = session.views["local"].files["haproxy-1/haproxy.cfg"].decode()
    commands = [
        ("plan",),
        ("plan", "--json"),
        ("up",),
        ("status", "--json"),
        ("smoke",),
        ("validate",),
        ("logs", "--tail=5000"),
    ]
    texts = [shared.cli(*command).said for command in commands] + [json.dumps(inspected(shared))]
    texts += [
        docker("top", name, "-o", "pid,args") + sh("docker", "logs", name).said
        for name in labelled(shared.name, "container", "mqdeploy.service")
    ]
    for secret in (state.cookie, state.deployer_password, state.stats_password, *state.passwords.values()):
        assert not any(secret in text for text in texts)
        assert secret == state.stats_password or secret not in haproxy


def test_smoke_reaches_each_node_and_leaves_nothing(shared, tmp_path):
    result = shared.json("smoke", "--junit", tmp_path / "smoke.xml")
    checks = {check["name"]: check for check in result["checks"]}
    assert result["passed"] and checks["every-node"]["detail"].count("rabbit@") == 3
    assert {
        "rpc",
        "login app",
        "stats-page",
        "retry",
        "ordered",
        "filter",
        "broadcast",
        "delays",
        "retention",
    } <= checks.keys()
    assert (tmp_path / "smoke.xml").read_text().count("<testcase") == len(checks)
    assert not [it for it in shared.management().get("vhosts") if "smoke" in it["name"]]


def test_the_stats_page_needs_its_password(shared):
    url = urlsplit(shared.login().stats_url)
    with pytest.raises(Rejected, match="Unauthorized"):
        Http("stats", (url.hostname, url.port), ("stats", "wrong")).fetch("GET", "/")


def test_management_is_balanced(shared):
    assert len({shared.management().get("overview")["node"] for _ in range(4)}) == 3


@pytest.mark.parametrize("declared", [True, False], ids=["in the spec", "outside it"])
def test_a_message_outlives_twenty_deliveries(shared, mq_vhost, declared):
    vhost, client = mq_vhost.name if declared else "by-hand", shared.management()
    client.call("PUT", "vhosts/{}", "by-hand", body={})
    with shared.channel(vhost) as channel:
        channel.queue_declare("poison", durable=True)
        publish(channel, "poison", 1)
        deliveries = channel.consume("poison", inactivity_timeout=5)
        for _ in range(30):
            method, _, body = next(deliveries)
            assert body == b"0"
            channel.basic_reject(method.delivery_tag)
    assert len(shared.queue("poison", vhost)["members"]) == 3
    client.delete("vhosts/{}", "by-hand")


def test_dead_lettering_waits_for_a_target_that_is_not_there_yet(shared, mq_vhost):
    with shared.channel(mq_vhost.name) as channel:
        channel.queue_declare(
            "work", durable=True, arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "later"}
        )
        channel.basic_publish("", "work", b"0", PERSISTENT)
        channel.basic_reject(channel.basic_get("work")[0].delivery_tag, requeue=False)
    eventually(lambda: shared.management().get("queues/{}/work", mq_vhost.name).get("messages_dlx") == 1)


@pytest.mark.parametrize(
    ("limit", "alarm", "usual"),
    [
        (["set_disk_free_limit", "900000GB"], "disk", "2GB"),
        (["set_vm_memory_high_watermark", "absolute", "1"], "memory", "1GiB"),
    ],
)
def test_an_alarm_fails_status_and_smoke_by_name_and_ejects_nobody(shared, limit, alarm, usual):
    shared.cli("ctl", *limit)
    try:
        eventually(lambda: alarm in " ".join(shared.json("status", code=None)["problems"]))
        [check] = shared.json("smoke", code=1)["checks"]
        assert alarm in check["detail"]
        assert [len(names) for names in backends(shared)] == [3, 3]
        assert "degraded" in shared.cli("drill", code=1).stderr
    finally:
        shared.cli("ctl", *limit[:-1], usual)
        eventually(lambda: shared.json("status", code=None)["healthy"])


@pytest.mark.parametrize("how", [["rabbitmq-upgrade", "drain"], ["stop_app"]], ids=["drained", "stopped"])
def test_the_check_fails_a_broker_that_does_not_serve_and_up_revives_it(shared, how):
    before = shared.started()
    shared.cli("ctl", "--node", "rabbit-2", *how)
    eventually(lambda: backends(shared) == [["rabbit-1", "rabbit-3"]] * 2)
    shared.up()
    assert backends(shared) == [["rabbit-1", "rabbit-2", "rabbit-3"]] * 2
    assert shared.started() == before


def test_a_vhost_that_has_stopped_on_one_broker_is_named_and_started(shared):
    stop = 'supervisor:terminate_child(rabbit_vhost_sup_sup, element(4, hd(ets:lookup(rabbit_vhost_sup_sup, <<"/">>))))'
    # For its first minutes, a broker would start the vhost again by itself.
    quiet = "erpc:multicall(rabbit_nodes:list_running(), rabbit_vhosts, disable_reconciliation, [])"

    def named_and_started():
        shared.cli("ctl", "--node", "rabbit-2", "eval", f"{quiet}, ok = {stop}.")
        status, said = shared.cli("status", "--json", code=None), shared.up().stderr
        named = "rabbit-2 turns clients away from the vhost /" in " ".join(json.loads(status.stdout)["problems"])
        return status.returncode == 1 and named and "Resume rabbit-2" in said

    # So does a timer that can't be cancelled, once, ten seconds after an earlier test has restarted a broker.
    eventually(named_and_started)


def test_the_vip_follows_haproxy_and_does_not_move_back(shared):
    status = shared.json("status")
    holder = next(it for it in status["balancers"] if it["name"] == status["vip"]["holder"])
    docker("stop", holder["container"])
    eventually(lambda: shared.json("status", code=1)["vip"]["holder"] not in (None, holder["name"]))
    assert shared.json("up")["vip"]["holder"] != holder["name"]


def test_haproxy_gets_its_network_back_after_keepalived_restarts(shared):
    docker("restart", shared.container("keepalived-1"))
    assert "lost its network" in " ".join(shared.json("status", code=1)["problems"])
    assert shared.json("up")["healthy"]


def test_mqdeploy_repairs_its_own_login(shared):
    shared.cli("ctl", "change_password", "mqdeploy", "someone-else-set-this")
    assert "login" in " ".join(shared.json("status", code=1)["problems"])
    assert shared.json("up")["healthy"]


def test_a_second_up_names_the_holder_of_the_lock(shared):
    with Session(api.load(shared.path).project) as session, session.locked("up"):
        assert f"pid {os.getpid()}" in shared.cli("up", code=1).stderr


def test_a_stopped_engine_gets_one_message_with_the_remedy(tmp_path):
    lab = Lab(tmp_path)
    lab.env = {"DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    [line] = lab.cli("up", code=1).stderr.splitlines()
    assert "systemctl start docker" in line
    lab.env = {"PATH": str(tmp_path)}
    assert "Docker is not installed" in lab.cli("status", code=1).stderr


def test_a_hung_engine_is_given_up_on(tmp_path):
    with socket.socket(socket.AF_UNIX) as mute:
        mute.bind(str(tmp_path / "s"))
        mute.listen()
        lab = Lab(tmp_path)
        lab.env = {"DOCKER_HOST": f"unix://{tmp_path}/s"}
        assert "hung" in lab.cli("status", code=1).stderr
