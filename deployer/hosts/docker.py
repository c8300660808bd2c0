"""Docker and Compose on a host, through their own command-line tools."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from deployer.errors import Failure, Unreachable
from deployer.hosts.base import Result, Shell, Sink
from deployer.hosts.records import CLUSTER_LABEL, Container, Image


@dataclass
class Docker:
    shell: Shell
    cluster: str = ""
    _label: str = field(init=False)

    def __post_init__(self) -> None:
        self._label = f"{CLUSTER_LABEL}={self.cluster}"

    def __call__(self, *args: str, stdin: bytes = b"", timeout: float = 60) -> Result:
        return self.shell.run(["docker", *args], stdin, timeout)

    def attempt(self, *args: str, stdin: bytes = b"", timeout: float | None = 60, sink: Sink | None = None) -> Result:
        return self.shell.attempt(["docker", *args], stdin, timeout, sink)

    def ours(self, kind: str, *filters: str) -> list[str]:
        """The names of the cluster's containers, volumes or networks."""
        options = ["--all", "--format={{.Names}}"] if kind == "container" else ["--format={{.Name}}"]
        labels = [f"--filter=label={label}" for label in (self._label, *filters)]
        result = self.attempt(kind, "ls", *options, *labels, timeout=20)
        if result.code:
            raise Unreachable(f"{self.shell.name}: {engine_trouble(result)}")
        return result.text.split()

    def inspect(self, kind: str, names: Sequence[str]) -> list[dict[str, Any]]:
        """Details of those of `names` that exist."""
        if not names:
            return []
        result = self.attempt(kind, "inspect", "--", *names, timeout=20)
        if result.code and not re.search("no such|not found", result.err, re.IGNORECASE):
            raise Unreachable(f"{self.shell.name}: {engine_trouble(result)}")
        found: list[dict[str, Any]] = json.loads(result.out)
        return found

    def containers(self, names: Sequence[str] | None = None) -> dict[str, Container]:
        """The cluster's containers by service name."""
        names = self.ours("container", "mqdeploy.service") if names is None else names
        found = map(Container.parse, self.inspect("container", names))
        return {box.service: box for box in found if box.labels.get(CLUSTER_LABEL) == self.cluster}

    def image(self, name: str) -> Image | None:
        return next(map(Image.parse, self.inspect("image", [name])), None)

    def tool(self, image: str, script: str, *options: str, timeout: float = 60) -> Result:
        """Run a script as root in a throwaway container."""
        labels = [f"--label={self._label}", "--label=mqdeploy.role=tool"]
        fixed = ["--rm", "--pull=never", "--user=0:0", "--entrypoint=bash"]
        return self("run", *labels, *fixed, *options, image, "-c", script, timeout=timeout)

    def logs(self, container: str, *options: str) -> str:
        chunks: list[bytes] = []
        self.attempt("logs", *options, container, sink=chunks.append)
        return b"".join(chunks).decode(errors="replace")

    @cached_property
    def compose_command(self) -> list[str]:
        script = (
            "if docker compose version >/dev/null 2>&1; then echo docker compose; else command -v docker-compose; fi"
        )
        found = self.shell.attempt(["sh", "-c", script]).text.strip()
        if not found:
            raise Failure(f"{self.shell.name}: Docker Compose is not installed; install its plugin or docker-compose.")
        return found.split() if found == "docker compose" else [found]

    def compose_up(self, compose_file: bytes, services: Sequence[str], directory: str) -> None:
        project = ["-p", f"mqdeploy-{self.cluster}", "--project-directory", directory, "-f", "-"]
        up = ["up", "-d", "--no-deps", "--no-recreate", *services]
        self.shell.run([*self.compose_command, *project, *up], compose_file, timeout=180)


def engine_trouble(result: Result) -> str:
    said = result.err.strip()
    if result.code == 127:
        return "Docker is not installed; install Docker Engine (Debian, Ubuntu: `apt-get install docker.io`)."
    if said.startswith("sudo:"):
        return f"sudo refused ({said}); allow this user sudo without a password, or set `ssh.sudo: false`."
    if "permission denied" in said.lower():
        return "this user may not use the Docker engine; run `sudo usermod -aG docker $USER` and log in again."
    return f"the Docker engine is not running; start it (`sudo systemctl start docker`). Docker said: {said}"
