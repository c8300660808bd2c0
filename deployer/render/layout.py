"""Who runs where, under which name, address and port."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Network

from deployer.broker.ports import PROTOCOLS
from deployer.secrets.state import State
from deployer.spec.project import LOCAL, Project

STATS_PORT = 8404
SELF_CHECK_PORT = 8405
PEERS_PORT = 8406
# Without a VIP, a balancer and a broker on one host would need the same address and port.
SHARED_HOST_SHIFT = 100

# Addresses in a local cluster's /24.
_BROKERS_AT, _GATEWAYS_AT, _LINKS_AT, _SPARE_AT, _VIP_AT, _BALANCERS_AT = 10, 50, 60, 99, 100, 100


@dataclass(frozen=True)
class Broker:
    service: str
    host: str
    address: str
    container: str

    @property
    def node(self) -> str:
        return f"rabbit@{self.container}"


@dataclass(frozen=True)
class Balancer:
    name: str
    host: str
    address: str
    haproxy: str
    keepalived: str | None


@dataclass(frozen=True)
class Port:
    name: str
    front: int  # on the client address
    back: int  # on each broker


@dataclass(frozen=True)
class Gateway:
    """On a local engine: carries loopback ports to the client address."""

    service: str
    address: str
    ports: tuple[Port, ...]
    far: str | None = None  # instead, it leads from our network to this other cluster's


@dataclass(frozen=True)
class Layout:
    project: Project
    state: State

    @property
    def local(self) -> bool:
        return self.project.inventory is None

    def container(self, service: str) -> str:
        return f"{self.project.name}-{service}"

    def broker(self, service: str, host: str) -> Broker:
        """A broker of the layout, or one that is leaving it."""
        number = int(service.rpartition("-")[2]) if self.local else 0
        return Broker(service, host, self._address(host, _BROKERS_AT + number), self.container(service))

    @cached_property
    def brokers(self) -> list[Broker]:
        return [
            self.broker(f"rabbit-{self._suffix(host, number)}", host)
            for number, host in enumerate(self.project.broker_hosts, 1)
        ]

    @cached_property
    def leaving(self) -> list[Broker]:
        staying = {broker.service for broker in self.brokers}
        members = sorted(self.state.members.items())
        return [self.broker(name, it.host) for name, it in members if name not in staying and not it.left]

    @cached_property
    def balancers(self) -> list[Balancer]:
        return [
            Balancer(
                name=f"balancer-{number}" if self.local else host,
                host=host,
                address=self._address(host, _BALANCERS_AT + number),
                haproxy=f"haproxy-{self._suffix(host, number)}",
                keepalived=f"keepalived-{self._suffix(host, number)}" if self.project.has_vip else None,
            )
            for number, host in enumerate(self.project.balancer_hosts, 1)
        ]

    @cached_property
    def vip(self) -> str | None:
        if not self.project.has_vip:
            return None
        chosen = self.project.spec.balancer.vip
        return str(chosen.ip if chosen else IPv4Network(self.state.subnet)[_VIP_AT])

    @property
    def vip_can_move(self) -> bool:
        return self.project.has_vip and len(self.project.balancer_hosts) > 1

    @property
    def balancers_share_tables(self) -> bool:
        return self.vip_can_move or self.project.spec.balancer.strategy == "standby"

    @property
    def router_id(self) -> int:
        # No two VIPs of one /24 share their last byte.
        return self.project.spec.balancer.router_id or int(str(self.vip).rpartition(".")[2]) or 255

    @cached_property
    def listeners(self) -> dict[str, Port]:
        """Every protocol, enabled or not, so that switching a plugin on needs no restart."""
        shared = not self.local and not self.vip and set(self.project.broker_hosts) & set(self.project.balancer_hosts)
        fronts = {it.name: it.secure if self.project.spec.tls else it.plain for it in PROTOCOLS}
        return {name: Port(name, port, port + SHARED_HOST_SHIFT * bool(shared)) for name, port in fronts.items()}

    @cached_property
    def balanced(self) -> list[Port]:
        plugins = (None, *self.project.spec.plugins)
        return [self.listeners[protocol.name] for protocol in PROTOCOLS if protocol.plugin in plugins]

    @property
    def client_ports(self) -> list[Port]:
        return self.balanced + [Port("stats", STATS_PORT, STATS_PORT)] * bool(self.balancers)

    @property
    def entrances(self) -> list[str]:
        """The addresses that clients use, on the cluster's network."""
        return [self.vip] if self.vip else [it.address for it in self.balancers] or [it.address for it in self.brokers]

    @cached_property
    def gateways(self) -> list[Gateway]:
        if not self.local:
            return []
        # A plugin's port gets a gateway of its own, as adding a port to a container would cut its connections.
        core = tuple(port for port in self.client_ports if port.name in ("amqp", "management", "stats"))
        numbers = {protocol.name: number for number, protocol in enumerate(PROTOCOLS)}
        gateways = [Gateway("gateway", self._address(LOCAL, _GATEWAYS_AT), core)] if self.balancers else []
        gateways += [
            Gateway(f"gateway-to-{name}", self.way_to(name)[0], (Port("amqp", far.port, far.port),), name)
            for name, far in sorted(self.state.fars.items())
            if far.on_this_engine
        ]
        return gateways + [
            Gateway(f"gateway-{port.name}", self._address(LOCAL, _GATEWAYS_AT + numbers[port.name]), (port,))
            for port in self.balanced
            if port not in core
        ]

    def way_to(self, name: str) -> list[str]:
        """Where our brokers connect to reach another cluster. An engine keeps its networks apart."""
        far = self.state.fars[name]
        return [self._address(LOCAL, _LINKS_AT + far.slot)] if far.on_this_engine else far.addresses

    def is_drained(self, service: str) -> bool:
        return service in self.state.drained

    def _suffix(self, host: str, number: int) -> str:
        if self.local:
            return str(number)
        # The container's name is also a host name, which allows few characters and 63 of them.
        if re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,18}[a-z0-9])?", host):
            return host
        return f"{re.sub('[^a-z0-9]', '-', host.lower())[:13]}-{hashlib.sha256(host.encode()).hexdigest()[:6]}"

    def _address(self, host: str, offset: int) -> str:
        if not self.local:
            return self.state.sites[host].address
        subnet, chosen = IPv4Network(self.state.subnet), self.project.spec.balancer.vip
        return str(subnet[_SPARE_AT if chosen and subnet[offset] == chosen.ip else offset])
