"""A spec with its inventory, and the numbers that follow from the two."""

from dataclasses import dataclass, field
from pathlib import Path

from deployer.spec.inventory import Inventory
from deployer.spec.model import Spec

LOCAL = "local"


@dataclass(frozen=True)
class Project:
    path: Path
    spec: Spec
    inventory: Inventory | None = None
    fars: "dict[Path, Project]" = field(default_factory=dict)  # the clusters that links lead to
    notices: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def broker_hosts(self) -> list[str]:
        """The host of each broker."""
        return self.inventory.with_role("rabbitmq") if self.inventory else [LOCAL] * (self.spec.rabbitmq.nodes or 3)

    @property
    def balancer_hosts(self) -> list[str]:
        count = self.spec.balancer.count
        if self.inventory:
            return self.inventory.with_role("balancer") if count != 0 else []
        return [LOCAL] * (2 if count is None else count)

    @property
    def takes_from_elsewhere(self) -> bool:
        """Whether a link empties another broker's queues into this one."""
        return any(
            any(it.source.cluster or it.source.uri for it in vhost.shovels.values())
            or any(it.queues or not it.exchanges for it in vhost.federation.values())
            for vhost in self.spec.vhosts.values()
        )

    @property
    def hosts(self) -> list[str]:
        return sorted({*self.broker_hosts, *self.balancer_hosts})

    @property
    def nodes(self) -> int:
        return len(self.broker_hosts)

    @property
    def has_vip(self) -> bool:
        balancers = len(self.balancer_hosts)
        return balancers > 0 if self.spec.balancer.vip else balancers > 1 and not self.inventory

    @property
    def replicas(self) -> int:
        """Copies of a queue of the default type."""
        return self.spec.replication.replicas or (self.nodes // 2 + 1 if self.spec.mirrored else self.quorum_replicas)

    @property
    def quorum_replicas(self) -> int:
        chosen = None if self.spec.mirrored else self.spec.replication.replicas
        # A fourth replica tolerates no more than three do.
        return chosen or (3 if self.nodes == 4 else min(self.nodes, 5))

    @property
    def lone_broker_serves(self) -> bool:
        """One of two brokers can't tell a dead peer from a partition, and carries on all the same."""
        return self.nodes == 2 and self.spec.mirrored and "split-brain" in self.spec.accept

    @property
    def brokers_needed(self) -> int:
        return 1 if self.lone_broker_serves else self.nodes // 2 + 1

    @property
    def broker_failures_tolerated(self) -> int:
        copies = self.replicas - 1 if self.spec.mirrored else (self.replicas - 1) // 2
        return min(copies, self.nodes - self.brokers_needed)

    @property
    def host_failures_tolerated(self) -> int:
        if not self.inventory:
            return 0
        balancers = len(self.balancer_hosts) or self.nodes
        return min(self.broker_failures_tolerated, balancers - 1)
