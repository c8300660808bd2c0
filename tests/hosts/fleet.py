"""Test hosts: containers with an sshd and a Docker engine of their own.

`python -m tests.hosts.fleet up|down` is what `make hosts` and `make hosts-down` run.
"""

import hashlib
import ipaddress
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from deployer.images import build, names
from deployer.waiting import each, until_clear

HERE = Path(__file__).parent
RECIPE = hashlib.sha256((HERE / "Dockerfile").read_bytes() + (HERE / "boot.sh").read_bytes()).hexdigest()[:12]
IMAGE = f"localhost/mqdeploy/test-host:{RECIPE}"


def docker(*args, check=True):
    done = subprocess.run(["docker", *args], capture_output=True, text=True, timeout=900, check=False)
    if check and done.returncode:
        raise RuntimeError(f"docker {' '.join(args)}: {done.stderr}")
    return done.stdout.strip()


def build_images():
    build.build_all([])
    if not docker("images", "--quiet", IMAGE):
        docker("build", "--force-rm", "--tag", IMAGE, str(HERE))


class Fleet:
    def __init__(self, name, folder):
        self.name, self.folder = name, Path(folder).absolute()
        self.label = f"mqdeploy.fleet={name}"
        self.key, self.known_hosts = self.folder / "id_ed25519", self.folder / "known_hosts"

    def start(self, hosts=("mq1", "mq2", "mq3")):
        build_images()
        self.remove()
        self.folder.mkdir(parents=True)
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key], check=True)
        for self.subnet in ipaddress.ip_network("10.214.0.0/16").subnets(new_prefix=24):
            if docker("network", "create", f"--subnet={self.subnet}", f"--label={self.label}", self.name, check=False):
                break
        self.vip = str(self.subnet[100])
        each(self.add, hosts)
        return self

    def address(self, host):
        return str(self.subnet[10 + int(host.removeprefix("mq"))])

    def container(self, host):
        return f"{self.name}-{host}"

    def add(self, host):
        docker(
            *["run", "--detach", f"--name={self.container(host)}", f"--hostname={host}", f"--label={self.label}"],
            *[f"--network={self.name}", f"--ip={self.address(host)}", "--dns=127.0.0.1"],
            *["--cap-add=SYS_ADMIN", "--cap-add=NET_ADMIN", "--cap-add=SYS_PTRACE", "--cgroupns=private"],
            *[f"--security-opt={name}=unconfined" for name in ("seccomp", "apparmor", "systempaths")],
            *["--volume=/var/lib/docker", "--tmpfs=/run:exec", "--tmpfs=/tmp"],
            *[f"--env=AUTHORIZED_KEY={self.key.with_suffix('.pub').read_text().strip()}", IMAGE],
        )
        self.await_boot(host)
        with self.known_hosts.open("a") as file:
            file.write(f"{self.address(host)} {self.run(host, 'cat /etc/ssh/ssh_host_ed25519_key.pub')}\n")

    def await_boot(self, host):
        def booting():
            return [] if self.run(host, "docker version --format '{{.Server.Version}}'", check=False) else [host]

        if until_clear(booting, 60, 0.2):
            raise RuntimeError(f"{host} did not boot:\n{docker('logs', '--tail=20', self.container(host))}")

    def run(self, host, script, check=True):
        return docker("exec", self.container(host), "sh", "-c", script, check=check)

    def inventory(self, brokers=("mq1", "mq2", "mq3"), balancers=("mq1", "mq2"), **ssh):
        login = {"user": "root", "key": str(self.key), "known_hosts": str(self.known_hosts), "config": "/dev/null"}
        hosts = {
            host: {
                "address": self.address(host),
                "ssh": self.address(host),
                "roles": ["rabbitmq"] * (host in brokers) + ["balancer"] * (host in balancers),
            }
            for host in sorted({*brokers, *balancers})
        }
        return {"ssh": login | ssh, "hosts": hosts}

    def spec(self, name="hosts"):
        return {
            "name": name,
            "inventory": "hosts.yaml",
            "rabbitmq": {"version": "4.2", "image": names.built_rabbitmq("4.2")},
            "balancer": {"vip": f"{self.vip}/24", "image": names.BUILT_HAPROXY},
        }

    def write(self):
        for name, data in (("hosts.yaml", self.inventory()), ("cluster.yaml", self.spec())):
            (self.folder / name).write_text(yaml.safe_dump(data, sort_keys=False))
        return self.folder / "cluster.yaml"

    def remove(self):
        if containers := docker("ps", "--all", "--quiet", f"--filter=label={self.label}").split():
            docker("rm", "--force", "--volumes", *containers)
        if networks := docker("network", "ls", "--quiet", f"--filter=label={self.label}").split():
            docker("network", "rm", *networks)
        shutil.rmtree(self.folder, ignore_errors=True)


if __name__ == "__main__":
    fleet = Fleet("mqdeploy-hosts", ".hosts")
    if sys.argv[1:] == ["up"]:
        fleet.start().write()
        print("Three hosts are up. Next: .venv/bin/mqdeploy up .hosts/cluster.yaml")
    else:
        fleet.remove()
