"""What an engine reports, as plain data."""

from dataclasses import dataclass, field
from typing import Any

CLUSTER_LABEL = "mqdeploy.cluster"


def volume_name(cluster: str, folder: str, purpose: str) -> str:
    # Neither name may hold an underscore, so no two clusters can arrive at the same volume.
    return f"mqdeploy_{cluster}_{folder}_{purpose}"


def network_name(cluster: str) -> str:
    return f"mqdeploy_{cluster}"


@dataclass(frozen=True)
class Container:
    name: str
    service: str
    role: str
    status: str  # running, paused, restarting, exited, created
    labels: dict[str, str] = field(default_factory=dict)
    published: dict[int, int] = field(default_factory=dict)
    restarts: int = 0
    started: str = ""

    @property
    def running(self) -> bool:
        return self.status == "running"

    @property
    def digest(self) -> str:
        return self.labels.get("mqdeploy.digest", "")

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> "Container":
        labels = raw["Config"]["Labels"] or {}
        ports = raw["NetworkSettings"]["Ports"] or {}
        return cls(
            name=raw["Name"].lstrip("/"),
            service=labels.get("mqdeploy.service", ""),
            role=labels.get("mqdeploy.role", ""),
            status=raw["State"]["Status"],
            labels=labels,
            published={int(port.split("/")[0]): int(to[0]["HostPort"]) for port, to in ports.items() if to},
            restarts=raw["RestartCount"],
            started=raw["State"]["StartedAt"],
        )


@dataclass(frozen=True)
class Image:
    id: str
    version: str  # of RabbitMQ, where the image says
    recipe: str  # of an image that we built
    size: int

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> "Image":
        config = raw["Config"] or {}
        environment = dict(entry.partition("=")[::2] for entry in config.get("Env") or [])
        recipe = (config.get("Labels") or {}).get("mqdeploy.recipe", "")
        return cls(raw["Id"], environment.get("RABBITMQ_VERSION", ""), recipe, raw["Size"])
