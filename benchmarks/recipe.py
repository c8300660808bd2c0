"""The baseline: the cluster that people build by hand, from the same images.

Brokers with default settings, each joined by stop_app, join_cluster and start_app. Two HAProxy with TCP checks every
5 s and 10 s timeouts. Keepalived with 1 s adverts, which looks at HAProxy every 2 s. One rabbitmqctl call per object.
"""

import contextlib
import socket
import tempfile
from pathlib import Path

import pika

from benchmarks.common import run
from deployer.broker import amqp
from deployer.images import names
from deployer.waiting import each, until_clear

LABEL = "--label=mqdeploy.cluster=recipe"
NET = "10.215.0"
VIP = f"{NET}.100"
BROKERS = {f"recipe-rabbit-{number}": f"{NET}.{10 + number}" for number in range(1, 8)}
BALANCERS = {number: f"{NET}.{100 + number}" for number in (1, 2)}

HAPROXY = """defaults
    mode tcp
    timeout connect 1s
    timeout client 10s
    timeout server 10s
listen amqp
    bind :5672
    balance roundrobin
{servers}
"""
KEEPALIVED = """global_defs {{
    script_user root
}}
vrrp_script haproxy {{
    script "/usr/bin/bash -c 'exec 3<>/dev/tcp/127.0.0.1/5672'"
    interval 2
}}
vrrp_instance one {{
    interface eth0
    virtual_router_id 51
    priority {priority}
    advert_int 1
    unicast_peer {{
        {peer}
    }}
    virtual_ipaddress {{
        {vip}
    }}
    track_script {{
        haproxy
    }}
}}
"""


def await_true(condition, what, timeout=180):
    assert not until_clear(lambda: [] if condition() else [what], timeout, 0.05), what


def listens(address):
    with contextlib.suppress(OSError), socket.create_connection((address, 5672), 0.3):
        return True
    return False


def target(address=VIP):
    return amqp.Target((address, 5672), "app", "app")


def answers(address=VIP):
    with contextlib.suppress(*amqp.ERRORS), pika.BlockingConnection(target(address).parameters(socket_timeout=0.3)):
        return True
    return False


def ctl(container, *args, check=True):
    return run("docker", "exec", "--user=rabbitmq", container, "rabbitmqctl", *args, check=check)


@contextlib.contextmanager
def network():
    run("docker", "network", "create", f"--subnet={NET}.0/24", LABEL, "recipe")
    try:
        yield
    finally:
        if containers := run("docker", "ps", "--all", "--quiet", "--filter=label=mqdeploy.cluster=recipe").split():
            run("docker", "rm", "--force", "--volumes", *containers)
        run("docker", "network", "rm", "recipe")


def boot(count=3, version="4.2"):
    """Unclustered brokers, all at once. By itself, this is the floor."""

    def one(name):
        place = ["--network=recipe", f"--ip={BROKERS[name]}", f"--name={name}", f"--hostname={name}"]
        run(
            "docker",
            "run",
            "--detach",
            LABEL,
            *place,
            "--env=RABBITMQ_ERLANG_COOKIE=recipe",
            names.built_rabbitmq(version),
        )
        await_true(lambda: listens(BROKERS[name]), name)

    each(one, brokers := list(BROKERS)[:count])
    return brokers


def build(folder, count=3, version="4.2"):
    first, *others = brokers = boot(count, version)
    for name in others:
        for command in (["stop_app"], ["join_cluster", f"rabbit@{first}"], ["start_app"]):
            ctl(name, *command)
    ctl(first, "add_user", "app", "app")
    ctl(first, "set_user_tags", "app", "administrator")
    ctl(first, "set_permissions", "app", ".*", ".*", ".*")
    policy = '{"ha-mode":"all","ha-sync-mode":"automatic"}' if version == "3.13" else '{"delivery-limit":-1}'
    ctl(first, "set_policy", "all", ".*", policy)
    servers = "".join(f"    server {name} {BROKERS[name]}:5672 check inter 5s rise 2 fall 3\n" for name in brokers)
    (folder / "haproxy.cfg").write_text(HAPROXY.format(servers=servers))

    def balancer(number):
        conf = KEEPALIVED.format(priority=102 - number, peer=BALANCERS[3 - number], vip=VIP)
        (folder / f"{number}.conf").write_text(conf)
        start, owner = (
            ["docker", "run", "--detach", LABEL, f"--volume={folder}:/conf:ro"],
            f"recipe-keepalived-{number}",
        )
        place = ["--network=recipe", f"--ip={BALANCERS[number]}", "--cap-add=NET_ADMIN", "--tmpfs=/run"]
        run(*start, f"--name={owner}", *place, names.KEEPALIVED, "keepalived", "-nlf", f"/conf/{number}.conf")
        run(
            *start,
            f"--name=recipe-haproxy-{number}",
            f"--network=container:{owner}",
            names.BUILT_HAPROXY,
            "-f",
            "/conf/haproxy.cfg",
        )

    each(balancer, BALANCERS)
    await_true(answers, "the VIP")


@contextlib.contextmanager
def workspace():
    with tempfile.TemporaryDirectory() as folder, network():
        Path(folder).chmod(0o755)
        yield Path(folder)
