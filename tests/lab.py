"""A spec in a folder, driven as a user would: through the command line, AMQP and the management API."""

import contextlib
import json
import os
import re
import secrets
import signal
import ssl
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pika
import yaml

from deployer import api
from deployer.broker.management import Management
from deployer.converge.session import Session
from deployer.proof.drill import faults
from deployer.proof.drill.judge import judge
from deployer.proof.drill.runner import loaded, settle
from deployer.proof.drill.scenarios import Blow
from deployer.proof.scratch import scratch_vhost
from deployer.waiting import until_clear

MQDEPLOY = str(Path(sys.executable).with_name("mqdeploy"))
ROOT = Path(__file__).parent.parent
ONE_BROKER = {"rabbitmq": {"nodes": 1}, "balancer": {"count": 0}}
PERSISTENT = pika.BasicProperties(delivery_mode=2)


def sh(*argv, code=0, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, timeout=600, check=False, **options)
    done.said = done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.said
    assert code is None or done.returncode == code, f"exit {done.returncode}: {done.said}"
    return done


def docker(*args, code=0):
    return sh("docker", *args, code=code).stdout.strip()


def eventually(condition, timeout=60):
    assert not until_clear(lambda: [] if condition() else ["not yet"], timeout), f"still false after {timeout} s"


def labelled(name, kind="container", *filters):
    options = ["--all"] * (kind == "container") + [
        f"--filter=label={it}" for it in (f"mqdeploy.cluster={name}", *filters)
    ]
    return docker(kind, "ls", "--quiet", *options).split()


def merged(base, changes):
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict) and key not in ("vhosts", "users", "config")
        result[key] = merged(base[key], value) if both else value
    return result


class Lab:
    def __init__(self, folder, **spec):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.path, self.spec, self.env = self.folder / "cluster.yaml", {"name": f"t{secrets.token_hex(3)}"}, {}
        self.write(**spec)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.path.write_text(
            yaml.safe_dump({k: v for k, v in self.spec.items() if k in ("name", "inventory", "accept", "balancer")})
        )
        self.cli("down", "--destroy", "--yes")

    @property
    def name(self):
        return self.spec["name"]

    def write(self, **changes):
        self.spec = merged(self.spec, changes)
        self.path.write_text(yaml.safe_dump(self.spec, allow_unicode=True), encoding="utf-8")
        return self

    def argv(self, command, *args):
        return [MQDEPLOY, command, str(self.path), *map(str, args)]

    def cli(self, *args, code=0, **options):
        return sh(*self.argv(*args), code=code, env=os.environ | self.env, stdin=subprocess.DEVNULL, **options)

    def json(self, *args, code=0):
        return json.loads(self.cli(*args, "--json", code=code).stdout)

    def up(self, *args, code=0, **changes):
        return self.write(**changes).cli("up", *args, code=code)

    def start(self, *args, until, **options):
        """Run a command, and return once it has printed `until`."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(
            self.argv(*args), env=os.environ | self.env, start_new_session=True, **pipes, **options
        )
        said = []
        for line in process.stderr:
            said.append(line)
            if until in line:
                return process
        raise AssertionError(f"it ended without saying {until}: {said}")

    def kill(self, *args, at, then=lambda: True):
        process = self.start(*args, until=at)
        eventually(then)
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()

    def complaints(self):
        lines = self.cli("logs", "--tail=3000", code=None).said.splitlines()
        return "\n".join([line[:240] for line in lines if re.search(r"\[(warning|error|critical)\]", line)][-150:])

    def container(self, service):
        return f"{self.name}-{service}"

    def started(self, role="rabbitmq"):
        return docker(
            "inspect",
            "-f",
            "{{.Name}} {{.State.StartedAt}}",
            *sorted(labelled(self.name, "container", f"mqdeploy.role={role}")),
        )

    def login(self, user=None, vhost=None):
        with contextlib.ExitStack() as stack:
            stack.callback(os.environ.update, os.environ.copy())
            os.environ.update(self.env)
            return api.load(self.path).credentials(user, vhost=vhost)

    def parameters(self, vhost=None, user=None):
        login = self.login(user, vhost)
        parameters = pika.URLParameters(login.amqp_url)
        if login.ca_file:
            context = ssl.create_default_context(cafile=login.ca_file)
            if login.client_cert_file:
                context.load_cert_chain(login.client_cert_file)
            parameters.ssl_options = pika.SSLOptions(context, parameters.host)
        return parameters

    @contextlib.contextmanager
    def channel(self, vhost=None, user=None):
        with pika.BlockingConnection(self.parameters(vhost, user)) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            yield channel

    def management(self):
        login = self.login()
        url, context = (
            urlsplit(login.management_url),
            login.ca_file and ssl.create_default_context(cafile=login.ca_file),
        )
        return Management("test", (url.hostname, url.port), (login.username, login.password), context, url.hostname)

    def fill(self, queue, count, vhost=None, **arguments):
        with self.channel(vhost) as channel:
            channel.queue_declare(queue, durable=True, arguments=arguments)
            publish(channel, queue, count)

    def take(self, queue, vhost=None):
        """The numbers in a queue, which is emptied."""
        with self.channel(vhost) as channel:
            return [int(body) for body in iter(lambda: channel.basic_get(queue, auto_ack=True)[2], None)]

    def queue(self, name, vhost="/"):
        return next(it for it in self.management().get("queues/{}", vhost, disable_stats="true") if it["name"] == name)

    @contextlib.contextmanager
    def under_load(self, avoiding=None):
        """The drill's clients run beside the block, and its judge must pass what they saw."""
        with Session(api.load(self.path).project) as session:
            doomed = avoiding and Blow("", [faults.kill(session.hosts[avoiding])])  # no tunnel goes through it
            with scratch_vhost(session.read(), "load") as scratch, loaded(scratch, "load", doomed) as load:
                yield load
                assert settle(load, 60, 0.5) == []
                if not avoiding:
                    session.project = api.load(self.path).project
                    session.read()
            found = judge(load.history)
            assert (found.verdict, found.lost) == ("pass", 0), found


def publish(channel, queue, count):
    for number in range(count):
        channel.basic_publish("", queue, b"%d" % number, PERSISTENT, mandatory=True)
