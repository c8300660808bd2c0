"""mqdeploy in other people's CI: installed, as a pytest plugin, and around any command."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.lab import ONE_BROKER, ROOT, Lab, eventually, labelled, sh

APPLICATION = """
import os, pika, pytest

@pytest.mark.parametrize("number", range(4))
def test_its_vhost_is_clean(mq_cluster, mq_vhost, number):
    print(mq_cluster.cluster.name, file=open("used", "a"))
    channel = pika.BlockingConnection(pika.URLParameters(mq_vhost.amqp_url)).channel()
    assert channel.queue_declare("q", durable=True).method.message_count == 0
    channel.basic_publish("", "q", b"left behind")

def test_fails(mq_cluster):
    assert False

def test_dies(mq_cluster):
    print(mq_cluster.cluster.name, file=open("died", "w"), flush=True)
    os.kill(os.getpid(), 9)
"""


def test_the_plugin_shares_one_cluster_saves_logs_and_leaves_nothing(tmp_path, shared):
    (tmp_path / "test_app.py").write_text(APPLICATION)
    pytest_ = [sys.executable, "-m", "pytest", f"--mq-spec={Lab(tmp_path, **ONE_BROKER).path}"]
    sh(*pytest_, "-k", "dies", cwd=tmp_path, code=-9)
    leftover = (tmp_path / "died").read_text().strip()
    assert labelled(leftover)
    assert "1 failed, 4 passed" in sh(*pytest_, "-k", "not dies", "-n", "2", cwd=tmp_path, code=1).stdout
    [used] = set((tmp_path / "used").read_text().split())
    assert "rabbit-1 | " in next((tmp_path / "mq-logs").iterdir()).read_text()
    assert not any(labelled(name, kind) for name in (used, leftover) for kind in ("container", "volume", "network"))
    assert shared.json("status")["healthy"]


def test_the_plugins_other_faults(shared, mq_cluster, mq_vhost):
    shared.fill("orders", 3, mq_vhost.name)
    for fault in (mq_cluster.freeze_leader, mq_cluster.partition_leader):
        with fault("orders"):
            shared.fill("orders", 1, mq_vhost.name)
            assert [len(it["backends"]) for it in shared.json("status", code=1)["balancers"]] == [2, 2]
    assert shared.take("orders", mq_vhost.name) == [0, 1, 2, 0, 0]


def test_run_returns_the_commands_code_and_keeps_a_cluster_that_was_there(shared):
    script = "import os, pika, sys; pika.BlockingConnection(pika.URLParameters(os.environ['AMQP_URL'])); sys.exit(7)"
    shared.cli("run", "--", sys.executable, "-c", script, code=7)
    assert shared.json("status")["healthy"]


def test_run_removes_its_own_cluster_even_when_killed(tmp_path):
    with Lab(tmp_path, **ONE_BROKER) as lab:
        lab.kill("run", "--", "sh", "-c", "echo ready >&2; exec sleep 300", at="ready")
        eventually(lambda: not any(labelled(lab.name, kind) for kind in ("container", "volume", "network")))


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_copy_serves_a_user_who_is_only_in_the_docker_group(source):
    folder = Path(tempfile.mkdtemp())
    try:
        folder.chmod(0o755)
        package = f"git+file://{ROOT}"
        if source == "wheel":
            sh(sys.executable, "-m", "pip", "wheel", "--no-deps", "--quiet", "--wheel-dir", folder, ROOT)
            package = next(folder.glob("*.whl"))
        # The system's Python, which any user may run.
        python = next(
            it
            for it in ("/usr/bin/python3", sys.executable)
            if sh(it, "-c", "import tomllib", code=None).returncode == 0
        )
        sh(python, "-m", "venv", "--without-pip", folder / "venv", umask=0o022)
        sh(sys.executable, "-m", "pip", "--python", folder / "venv", "install", "--quiet", package, umask=0o022)
        (home := folder / "home").mkdir()
        user = {}
        if os.getuid() == 0:
            os.chown(home, 4242, 4242)
            user = {"user": 4242, "group": 4242, "extra_groups": [os.stat("/var/run/docker.sock").st_gid]}
        options = {
            "cwd": home,
            "umask": 0o077,
            "env": {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": str(home)},
        } | user
        mqdeploy, name = [folder / "venv/bin/mqdeploy"], f"t{os.urandom(3).hex()}"
        sh(*mqdeploy, "init", "--name", name, **options)
        (home / "cluster.yaml").write_text((home / "cluster.yaml").read_text().replace("# nodes: 3", "nodes: 1"))
        owner = f"docker exec {name}-rabbit-1 stat -c '%U %a' /var/lib/rabbitmq/.erlang.cookie"
        assert sh(*mqdeploy, "run", "--", "sh", "-c", owner, **options).stdout == "rabbitmq 400\n"
        assert labelled(name, "volume") == []
    finally:
        shutil.rmtree(folder)
