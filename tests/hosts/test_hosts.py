"""A cluster on hosts with their own sshd and dockerd. The tests share one story."""

import contextlib
import json
import os
import signal
import socket
import ssl
import subprocess

import paramiko
import pika
import pytest
import testinfra

from deployer import api
from deployer.converge.session import Session
from deployer.secrets import certificates
from deployer.secrets.state import State
from deployer.waiting import each
from tests.hosts.conftest import HostsLab
from tests.lab import docker, eventually, sh

HOSTS = ("mq1", "mq2", "mq3")
FOLDER = "/opt/mqdeploy/hosts"


def host(fleet, name):
    return testinfra.get_host(f"docker://{fleet.container(name)}")


def holders(fleet, hosts=HOSTS):
    return [name for name in hosts if f"inet {fleet.vip}/" in host(fleet, name).check_output("ip -4 address")]


@contextlib.contextmanager
def firewall(fleet, name, rule):
    fleet.run(name, f"nft 'table ip test {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}'")
    try:
        yield
    finally:
        fleet.run(name, "nft delete table ip test")


def test_an_unknown_or_changed_host_key_stops_everything(fleet, tmp_path):
    (known := tmp_path / "known_hosts").write_text("@cert-authority *.other ssh-ed25519 AAAA\n")
    lab = HostsLab(tmp_path, fleet, known_hosts=str(known))
    assert "ssh-keyscan" in lab.cli("up", code=1).stderr
    known.write_text(f"{fleet.address('mq1')} {fleet.key.with_suffix('.pub').read_text()}")
    assert "mq1: its host key has changed" in lab.cli("plan", code=1).stderr
    assert not host(fleet, "mq1").file("/opt/mqdeploy").exists


def test_preflight_reports_all_findings_at_once(fleet, tmp_path):
    fleet.run("mq2", "/usr/sbin/sshd -p 5671 -o PidFile=/run/squatter")
    lab = HostsLab(tmp_path, fleet)
    said = lab.up(
        code=1, rabbitmq={"memory": "4000g", "data_dir": "/no/disk"}, balancer={"vip": "198.51.100.9/24"}
    ).stderr
    fleet.run("mq2", "kill $(cat /run/squatter)")
    for finding in (
        "mq2: port 5671 is in use",
        "mq3: it has",
        "mq1: /no/disk does not exist",
        "on none of its subnets",
    ):
        assert finding in said


def test_a_default_image_is_never_swapped_for_a_built_one(fleet, tmp_path):
    lab = HostsLab(tmp_path, fleet).write(rabbitmq={"image": None})
    assert "fetch rabbitmq:4.2.8-management" in lab.cli("plan").stdout


def test_images_are_sent_once_and_the_network_is_checked(fleet, lab, tmp_path):
    taken = HostsLab(tmp_path, fleet).write(balancer={"vip": f"{fleet.address('mq4')}/24"})
    drop = f"ip saddr {fleet.address('mq1')} tcp dport %d drop"
    with firewall(fleet, "mq3", drop % 25672), firewall(fleet, "mq2", drop % 8406):
        said = taken.cli("up", code=1).stderr
    assert "Sending" in said and "is in use by another machine" in said
    assert f"mq1 can't reach mq3 at {fleet.address('mq3')} port 25672" in said and "mq2 can't" not in said
    assert f"mq1 can't reach mq2 at {fleet.address('mq2')} port 8406" in said
    assert fleet.run("mq1", "docker ps --all --quiet") == ""


def test_up_through_a_jump_host_with_sudo_an_agent_and_no_docker_here(fleet, lab, tmp_path):
    (config := tmp_path / "config").write_text(f"Include {tmp_path}/more\n")
    aliases = "".join(f"Host alias-{name}\n HostName {fleet.address(name)}\n ProxyJump gate\n" for name in HOSTS)
    (tmp_path / "more").write_text(
        f"{aliases}Host gate\n HostName {fleet.address('mq4')}\nHost *\n User deploy\n UserKnownHostsFile {fleet.known_hosts}\n"
    )
    hosts = {name: {"ssh": f"alias-{name}", "roles": it["roles"]} for name, it in fleet.inventory()["hosts"].items()}
    jumping = HostsLab(tmp_path, fleet).hosts({"ssh": {"config": str(config)}, "hosts": hosts})
    # As after a cluster that was destroyed: only the ARP cache still knows the VIP.
    fleet.run("mq1", f"ip neighbour replace {fleet.vip} lladdr 02:00:00:00:00:01 nud stale dev eth0")
    jumping.env = {"SSH_AUTH_SOCK": str(tmp_path / "agent"), "DOCKER_HOST": f"unix://{tmp_path}/none"}
    with subprocess.Popen(["ssh-agent", "-D", "-a", tmp_path / "agent"], stdout=subprocess.DEVNULL) as agent:
        try:
            eventually(lambda: sh("ssh-add", fleet.key, code=None, env=os.environ | jumping.env).returncode == 0)
            assert "Sending" not in jumping.up().stderr
            assert jumping.json("smoke")["passed"]
        finally:
            agent.terminate()
    assert fleet.run("mq1", f"cat {FOLDER}/state/audit.log").endswith(" up")


def test_a_fresh_clone_with_an_empty_home_reuses_the_secrets(fleet, lab, tmp_path):
    lab.up()
    started = [fleet.run(name, "docker ps --quiet") for name in HOSTS]
    fleet.run("mq1", f"rm -r {FOLDER}/state")
    inventory = fleet.inventory()
    clone = HostsLab(tmp_path, fleet).hosts(inventory | {"hosts": dict(reversed(inventory["hosts"].items()))})
    clone.env = {"HOME": str(tmp_path)}
    assert [step["action"] for step in clone.json("plan")["steps"]] == ["store"]
    clone.up()
    assert clone.json("credentials")["password"] == lab.login().password
    assert [fleet.run(name, "docker ps --quiet") for name in HOSTS] == started


@pytest.mark.parametrize("name", HOSTS)
def test_files_and_listeners(fleet, name):
    it = host(fleet, name)
    assert (it.file(FOLDER).user, it.file(FOLDER).mode) == ("root", 0o700)
    assert it.check_output(f"find {FOLDER} -perm /077 -o ! -user root") == ""
    assert not it.exists("python3")
    state = json.loads(it.check_output(f"cat {FOLDER}/state/state-0.json"))
    ca_key = state["authorities"][0]["key"].splitlines()[1]
    assert set(it.check_output("grep -rlF -- %s %s", ca_key, FOLDER).split()) <= {
        f"{FOLDER}/state/state-{slot}.json" for slot in (0, 1)
    }
    assert "/state" not in it.check_output("docker inspect -f '{{.Mounts}}' $(docker ps -q)")
    listening = [
        address
        for address in it.socket.get_listening_sockets()
        if address.startswith("tcp") and "127.0.0.11" not in address
    ]
    assert {address.rpartition(":")[2] for address in listening if "0.0.0.0" in address or "//:::" in address} == {"22"}
    assert not {"5672", "15672"} & {address.rpartition(":")[2] for address in listening}
    assert it.socket(f"tcp://{fleet.address(name)}:25672").is_listening
    assert it.run(f"cd {FOLDER} && docker compose config --quiet").succeeded


def test_clients_reach_the_vip_directly_with_tls(fleet, lab):
    assert len(holders(fleet)) == 1
    assert f"@{fleet.vip}:5671/" in lab.login().amqp_url
    lab.fill("kept", 50)
    context = ssl.create_default_context(cafile=lab.login().ca_file)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    for port in (5671, 15671, 8404):
        context.wrap_socket(socket.create_connection((fleet.vip, port)), server_hostname=fleet.vip).close()
    assert "inet_tls" in lab.cli("ctl", "eval", "init:get_argument(proto_dist).").stdout
    assert "rabbit-mq2 | " in lab.cli("logs", "mq2").stdout


def test_the_lock_names_its_holder_and_ends_with_it(lab):
    process = lab.start("drill", "--yes", "--scenario", "freeze-leader", until="Fault:")
    try:
        assert f"`mqdeploy drill freeze-leader`, pid {process.pid}" in lab.cli("up", code=1).stderr
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
    eventually(lambda: lab.json("status", code=None)["healthy"])
    lab.up()


def test_a_packet_that_its_channels_close_overtook_does_not_end_the_connection(fleet, lab):
    with Session(api.load(lab.path).project) as session:
        remote = session.hosts["mq2"]
        with remote._channel(["true"]) as channel:
            eventually(lambda: channel.closed)
            remote.run(["true"])  # by its end, sshd has freed the channel
            late = paramiko.Message(paramiko.common.cMSG_CHANNEL_EOF + channel.remote_chanid.to_bytes(4))
            channel.transport._send_user_message(late)
            with channel.transport.open_session(timeout=10) as another:
                another.exec_command("true")
                assert another.recv_exit_status() == 0


def test_ssh_that_drops_in_mid_step_is_named_and_the_next_run_finishes(fleet, lab):
    process = lab.write(rabbitmq={"plugins": ["rabbitmq_top"]}).start("up", until="Refresh rabbit-mq2")
    fleet.run("mq2", "ss --kill sport = :22")
    said = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "mq2: " in said and "SSH" in said and "Traceback" not in said
    assert lab.json("up")["healthy"]
    assert "rabbitmq_top" in lab.cli("ctl", "--node", "mq2", "eval", "rabbit_plugins:active().").stdout


def test_drills_ask_first_and_lose_nothing(fleet, lab):
    assert "--yes" in lab.cli("drill", code=1).stderr
    assert "--allow blackout" in lab.cli("drill", "--yes", "--scenario", "blackout", code=1).stderr
    assert lab.json("drill", "--yes", "--scenario", "partition", "--scenario", "kill-haproxy")["passed"]
    assert fleet.run("mq3", f"cat {FOLDER}/state/audit.log").endswith(" drill partition kill-haproxy")


def test_one_holder_remains_after_a_paused_one_resumes(fleet, lab):
    [holder] = holders(fleet)
    fleet.run(holder, f"docker pause hosts-keepalived-{holder}")
    eventually(lambda: len(holders(fleet)) == 2)
    assert "all hold the VIP" in " ".join(lab.json("status", code=1)["problems"])
    fleet.run(holder, f"docker unpause hosts-keepalived-{holder}")
    eventually(lambda: len(holders(fleet)) == 1 and lab.json("status", code=None)["healthy"])


def test_a_renamed_host_is_refused(fleet, tmp_path):
    inventory = fleet.inventory()
    inventory["hosts"]["other"] = inventory["hosts"].pop("mq3")
    assert "can't be renamed" in HostsLab(tmp_path, fleet).hosts(inventory).cli("up", code=1).stderr


def test_the_cluster_returns_by_itself_after_all_hosts_lose_power(fleet, lab):
    docker("kill", *map(fleet.container, HOSTS))
    docker("start", *map(fleet.container, HOSTS))
    each(fleet.await_boot, HOSTS)
    eventually(lambda: lab.json("status", code=None)["healthy"], 120)
    assert len(holders(fleet)) == 1


def test_an_unreachable_host_stops_a_change_and_can_be_replaced(fleet, lab):
    with lab.under_load(avoiding="mq3"):
        docker("kill", fleet.container("mq3"))
        status = lab.json("status", code=1)
        assert "mq3: unreachable" in status["problems"][0]
        assert [node["running"] for node in status["nodes"]] == [True, True, False]
        assert "Nothing is changed" in lab.cli("up", code=1).stderr
        lab.hosts(fleet.inventory(brokers=("mq1", "mq2", "mq4")))
        assert [node["host"] for node in lab.json("up")["nodes"]] == ["mq1", "mq2", "mq4"]
    assert len(lab.queue("kept")["members"]) == 3 and lab.take("kept") == list(range(50))


def test_destroy_leaves_nothing(fleet, lab):
    lab.cli("down", "--destroy", "--yes")
    assert holders(fleet, ("mq1", "mq2")) == []
    for name in ("mq1", "mq2", "mq4"):
        assert fleet.run(name, "docker ps --all --quiet; docker volume ls --quiet; ls /opt/mqdeploy") == ""


@pytest.mark.long
def test_own_certificates_and_a_setting_roll_through_under_load(fleet, tmp_path):
    def issue():
        state.certificates.clear()
        certificates.ensure_certificates("theirs", state, {"server": [fleet.vip]})
        pair = state.certificates["server"]
        for name, text in {"cert": pair.cert, "key": pair.key, "ca": state.authorities[0].cert}.items():
            (lab.folder / "new").write_text(text)
            (lab.folder / "new").replace(lab.folder / name)
        return pair.cert

    hosts = ("mq1", "mq2", "mq4")
    lab, state = HostsLab(tmp_path, fleet).hosts(fleet.inventory(hosts)), State()
    lab.up()
    issue()
    lab.up(tls={"cert": "cert", "key": "key", "ca": "ca"})
    with lab.under_load():
        newer = issue()
        lab.up()
        assert {ssl.get_server_certificate((fleet.address(name), 5671)) for name in hosts} == {newer}
        lab.up(tls={"client_certificates": "optional"})
    assert lab.login().client_cert_file and lab.json("smoke")["passed"]
    lab.cli("down", "--destroy", "--yes")


@pytest.mark.long
def test_the_other_drills(fleet, tmp_path):
    lab = HostsLab(tmp_path, fleet).hosts(fleet.inventory(("mq1", "mq2", "mq4")))
    lab.up()
    scenarios = ["kill-leader", "isolate-leader", "isolate-balancer", "host-loss", "blackout"]
    assert lab.json("drill", "--yes", "--allow=blackout", *(f"--scenario={name}" for name in scenarios))["passed"]
    lab.cli("down", "--destroy", "--yes")


@pytest.mark.long
def test_no_vip_a_data_disk_required_client_certificates_and_a_full_disk(fleet, tmp_path):
    lab = HostsLab(tmp_path, fleet).hosts(fleet.inventory(("mq1", "mq2", "mq4"), directory="/srv/small"))
    for name in ("mq1", "mq2", "mq4"):
        fleet.run(name, "mkdir -p /var/lib/docker/disk /srv/small && mount -t tmpfs -o size=1m none /srv/small")
    lab.up(
        balancer={"vip": None}, rabbitmq={"data_dir": "/var/lib/docker/disk"}, tls={"client_certificates": "required"}
    )
    assert [url.split("@")[1] for url in lab.login().amqp_urls] == [
        f"{fleet.address(name)}:5671/%2F" for name in ("mq1", "mq2")
    ]
    assert (
        lab.json("smoke")["passed"]
        and host(fleet, "mq4").file("/var/lib/docker/disk/hosts-rabbit-mq4/mnesia").is_directory
    )
    parameters = lab.parameters()
    parameters.ssl_options = pika.SSLOptions(ssl.create_default_context(cafile=lab.login().ca_file), parameters.host)
    with pytest.raises((pika.exceptions.AMQPError, ssl.SSLError)):
        pika.BlockingConnection(parameters)
    fleet.run("mq2", "cat /dev/zero > /srv/small/filler", check=False)
    assert "No space left" in lab.up(code=1, users={"app": None}).stderr
    fleet.run("mq2", "rm /srv/small/filler")
    assert lab.json("up")["healthy"] and lab.json("smoke")["passed"]
