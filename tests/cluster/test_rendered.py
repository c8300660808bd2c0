"""The rendered files, judged by the programs that read them."""

import socket
import subprocess

import bcrypt
import pika
import pytest
import yaml

from deployer.errors import Failure
from deployer.hosts.base import pack
from deployer.hosts.docker import Docker
from deployer.hosts.local import LocalShell
from deployer.images import names, supply
from deployer.secrets.state import State
from tests.lab import MQDEPLOY, ROOT, Lab, docker, eventually, sh
from tests.unit.support import project

EXAMPLES = sorted((ROOT / "inventories").glob("*/*.yaml"))


def compose(folder, *args):
    return sh(*Docker(LocalShell()).compose_command, "-f", folder / "docker-compose.yml", *args)


@pytest.mark.parametrize(
    "example", [it for it in EXAMPLES if it.name != "hosts.yaml"], ids=lambda it: f"{it.parent.name}/{it.stem}"
)
def test_each_example_renders_files_that_their_programs_accept(example, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_PASSWORD", "p")
    sh(MQDEPLOY, "render", example, "--out", tmp_path)
    compose(next(tmp_path.glob("**/docker-compose.yml")).parent, "config", "--quiet")
    for config in list(tmp_path.glob("**/haproxy-*/haproxy.cfg"))[:1]:
        mount = f"--volume={config.parent}:/mqdeploy:ro"
        said = sh(
            "docker",
            "run",
            "--rm",
            "--network=none",
            "--user=0",
            mount,
            names.BUILT_HAPROXY,
            "haproxy",
            "-c",
            "-f",
            "/mqdeploy/haproxy.cfg",
        ).said
        assert "WARNING" not in said
    for config in list(tmp_path.glob("**/keepalived.conf"))[:1]:
        assert "unicast_peer" in config.read_text()
        docker(
            "run",
            "--rm",
            f"--volume={config.parent}:/mqdeploy:ro",
            names.KEEPALIVED,
            "keepalived",
            "--config-test",
            "-f",
            "/mqdeploy/keepalived.conf",
        )


def test_the_files_run_with_plain_compose(tmp_path):
    with Lab(tmp_path, vhosts={"/": {"queues": {"orders": None}}}) as lab:
        lab.cli("render", "--out", out := tmp_path / "out")
        assert (out / ".gitignore").read_text() == "*\n"
        cookie = (out / "rabbit-1/.erlang.cookie").read_text()
        lab.cli("render", "--out", out)
        assert (out / "rabbit-2/.erlang.cookie").read_text() == cookie
        assert not [path for path in out.rglob("*") if path.is_file() and path.stat().st_mode & 0o077]
        state = yaml.safe_load(next((out / "state").iterdir()).read_text())
        compose(out, "-p", lab.name, "up", "-d")

        def has_the_queue():
            try:
                url = f"amqp://admin:{state['passwords']['admin']}@127.0.0.1:{state['ports']['amqp']}/%2F"
                with pika.BlockingConnection(pika.URLParameters(url)) as connection:
                    return connection.channel().queue_declare("orders", passive=True)
            except pika.exceptions.AMQPError:
                return False

        eventually(has_the_queue, 90)
        assert "secrets are on none of its hosts" in lab.cli("up", code=1).stderr


def test_a_folder_rendered_before_up_can_be_rendered_again(shared, tmp_path):
    (tmp_path / "state").mkdir()
    for revision in (0, 1):  # so that either is the one that is left over
        for stale in (tmp_path / "state").iterdir():
            stale.unlink()
        [(name, content)] = State(revision=revision).as_file().items()
        (tmp_path / name).write_bytes(content)
        shared.cli("render", "--out", tmp_path)
        shared.cli("render", "--out", tmp_path)
        assert [path.read_bytes() != content for path in (tmp_path / "state").iterdir()] == [True]


def test_built_images_keep_the_official_contract():
    broker = names.built_rabbitmq("4.2")
    assert docker("run", "--rm", broker, "id", "rabbitmq").startswith("uid=999(rabbitmq) gid=999")
    assert "loopback_users.guest = false" in docker(
        "run", "--rm", broker, "cat", "/etc/rabbitmq/conf.d/10-defaults.conf"
    )
    assert docker("run", "--rm", names.BUILT_HAPROXY, "id").startswith("uid=99(haproxy) gid=99")
    assert docker("inspect", "-f", "{{.Config.StopSignal}}", names.BUILT_HAPROXY) == "SIGUSR1"


@pytest.mark.long
def test_a_private_registrys_login_is_used_for_the_pull(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = f"127.0.0.1:{free.getsockname()[1]}"
    (tmp_path / "htpasswd").write_bytes(b"ops:" + bcrypt.hashpw(b"pa:ss", bcrypt.gensalt(4)))
    settings = {"version": 0.1, "storage": {"inmemory": {}}, "http": {"addr": server}}
    settings["auth"] = {"htpasswd": {"realm": "test", "path": str(tmp_path / "htpasswd")}}
    (tmp_path / "registry.yml").write_text(yaml.safe_dump(settings))
    image, engine, own = f"{server}/private:1", Docker(LocalShell()), ["docker", "--config", tmp_path]
    with subprocess.Popen(
        ["docker-registry", "serve", tmp_path / "registry.yml"], stderr=subprocess.DEVNULL
    ) as registry:
        try:
            eventually(lambda: sh(*own, "login", "-u", "ops", "-p", "pa:ss", server, code=None).returncode == 0)
            engine("import", "-", image, stdin=pack({"file": b"private"}))
            sh(*own, "push", image)
            docker("rmi", image)
            with pytest.raises(Failure, match="can't be pulled"):
                supply.fetch(project({"name": "a"}), engine, image)
            login = {"server": server, "username": "ops", "password": "pa:ss"}
            supply.fetch(project({"name": "a", "registry": login}), engine, image)
            docker("rmi", image)
        finally:
            registry.terminate()
