"""What was seen of a cluster, as plain data."""

from dataclasses import dataclass, field
from typing import Any, Literal

from deployer.broker.definitions import Definitions
from deployer.hosts.records import Container

SCRATCH_PREFIX = "mqdeploy-"

Condition = Literal[
    "unreachable",  # its host is
    "absent",  # no container
    "stopped",
    "frozen",  # the container is paused
    "starting",  # or hung, or paused in a minority
    "idle",  # after `rabbitmqctl stop_app`
    "drained",
    "locked-out",  # it serves, but turns mqdeploy's login down
    "unmanageable",  # it serves, but its management API can't be reached
    "serving",
]
AT_WORK: tuple[Condition, ...] = ("serving", "locked-out", "unmanageable")


@dataclass
class HostView:
    error: str | None = None
    containers: dict[str, Container] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict, repr=False)

    def folder(self, service: str) -> dict[str, bytes]:
        prefix = f"{service}/"
        return {path.removeprefix(prefix): data for path, data in self.files.items() if path.startswith(prefix)}


@dataclass(frozen=True)
class NodeView:
    """A broker's own view."""

    condition: Condition
    members: frozenset[str] = frozenset()
    running: frozenset[str] = frozenset()
    partitions: tuple[str, ...] = ()
    alarms: tuple[str, ...] = ()
    stopped_vhosts: tuple[str, ...] = ()
    version: str = ""
    blank: bool = False  # it has never served with the data that it has now
    detail: str = ""


@dataclass(frozen=True)
class QueueView:
    vhost: str
    name: str
    type: str
    leader: str
    members: tuple[str, ...]  # the nodes with a copy
    online: tuple[str, ...]  # of those, the ones that run and are in step
    mirrored: bool = False
    policy: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # the effective policy
    arguments: dict[str, Any] = field(default_factory=dict)
    durable: bool = True
    exclusive: bool = False

    def __str__(self) -> str:
        return f"{self.name} in {self.vhost}"


@dataclass
class Seen:
    hosts: dict[str, HostView]
    nodes: dict[str, NodeView] = field(default_factory=dict)  # by service name
    holders: list[str] = field(default_factory=list)  # of the VIP
    backends: dict[str, frozenset[str] | None] = field(default_factory=dict)  # each balancer's healthy brokers
    queues: list[QueueView] | None = None  # None: no broker could tell
    definitions: Definitions | None = field(default=None, repr=False)
    disabled_flags: dict[str, str] = field(default_factory=dict)  # name: stability
    messages: dict[tuple[str, str], int | None] = field(default_factory=dict)  # exact, for the queues at stake

    def container(self, host: str, service: str) -> Container | None:
        return self.hosts[host].containers.get(service)

    @property
    def members(self) -> frozenset[str]:
        return frozenset().union(*(view.members for view in self.nodes.values()))

    def has_forgotten(self, node: str) -> bool:
        """Some broker serves, and none of them counts this node as a member."""
        return bool(self.members) and node not in self.members


def some(names: Any, most: int = 8) -> str:
    """A readable list, however long."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")
