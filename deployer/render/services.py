"""Renders each container's files and its Compose definition."""

import hashlib
import json
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from deployer.broker import ports
from deployer.hosts.records import network_name
from deployer.images.names import OFFICIAL_BASE
from deployer.render import layout as places
from deployer.render.layout import Balancer, Broker, Gateway, Layout
from deployer.render.links import trusted_for_links
from deployer.render.policies import FALLBACK, fallback_policy
from deployer.render.timings import TIMINGS
from deployer.secrets import tls
from deployer.spec.project import LOCAL
from deployer.templating import fill

# In a service's folder: its part of the Compose file, and the digest of the files that it is known to run with.
DEFINITION = "service.json"
APPLIED = "applied"

# Read only at boot. A change to any other file reaches a running broker without a restart.
_BOOT_FILES = ("rabbitmq.conf", "rabbitmq-env.conf", "vm.args", ".erlang.cookie", "distribution.conf")


@dataclass(frozen=True)
class Service:
    name: str
    role: str
    host: str
    container: str
    digest: str  # of all that takes a new container to change
    files: dict[str, bytes] = field(repr=False)
    definition: dict[str, Any] = field(repr=False)

    @property
    def stamp(self) -> bytes:
        return digest_of(*(part for item in sorted(self.files.items()) for part in item)).encode()


def digest_of(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:16]


def trust_of(layout: Layout) -> str:
    """Brokers that differ in this can't serve side by side."""
    return digest_of(layout.state.cookie, str(layout.listeners["amqp"].back))


def render_services(layout: Layout, definitions: bytes | None = None) -> dict[str, Service]:
    """With `definitions`, the files stand alone: Compose makes the network, and the brokers load the topology."""
    renderer = _Renderer(layout, definitions)
    services = [renderer.broker(broker) for broker in layout.brokers]
    for balancer in layout.balancers:
        services += renderer.balancer(balancer)
    services += map(renderer.gateway, layout.gateways)
    return {service.name: service for service in services}


def compose_file(layout: Layout, definitions: list[dict[str, Any]], standalone: bool = False) -> bytes:
    names = [definition["name"] for definition in definitions]
    return fill("docker-compose.yml", layout=layout, services=definitions, names=names, standalone=standalone).encode()


class _Renderer:
    def __init__(self, layout: Layout, definitions: bytes | None) -> None:
        self.layout, self.definitions = layout, definitions
        self.spec, self.state = layout.project.spec, layout.state
        self.values = {
            "layout": layout,
            "project": layout.project,
            "spec": self.spec,
            "state": self.state,
            "timings": TIMINGS[self.spec.failover],
            "fallback_name": FALLBACK,
            "ports": ports,
            "places": places,
            "standalone": definitions is not None,
        }

    def _fill(self, templates: dict[str, str], **values: Any) -> dict[str, bytes]:
        return {name: fill(template, **self.values, **values).encode() for name, template in templates.items()}

    def broker(self, broker: Broker) -> Service:
        layout, listeners = self.layout, self.layout.listeners
        names = ["rabbitmq.conf", "rabbitmq-env.conf", "vm.args", "cluster.conf", "advanced.config"]
        names += ["enabled_plugins", "hosts", "install.sh", *["distribution.conf"] * bool(self.spec.tls)]
        bind = "0.0.0.0" if layout.local else broker.address
        templates = {name: f"rabbitmq/{name}" for name in names}
        files = self._fill(templates, broker=broker, bind=bind, fallback=fallback_policy(layout.project))
        files[".erlang.cookie"] = self.state.cookie.encode()
        files |= tls.broker_files(self.spec.tls, self.state, broker.service)
        files["link-ca.pem"] = trusted_for_links(layout)
        if self.definitions:
            files["definitions.json"] = self.definitions
        # With no balancers, the first broker takes the clients' ports itself.
        direct = not layout.balancers and broker == layout.brokers[0]
        publish = {listeners["management"].back: 0}
        if direct and layout.local:
            publish = {listeners[name].back: self.state.ports[name] for name in ("amqp", "management")}
        scheme = "https" if self.spec.tls else "http"
        labels = {"trust": trust_of(layout), "management": f"{scheme}:{listeners['management'].back}"}
        extras = {"memory": self.spec.rabbitmq.memory, "data_dir": self.spec.rabbitmq.data_dir, "labels": labels}
        return self._service(broker.service, "rabbitmq", broker.host, broker.address, files, publish, **extras)

    def balancer(self, balancer: Balancer) -> list[Service]:
        site = self.state.sites[balancer.host]
        peers = [other for other in self.layout.balancers if other != balancer]
        values = {"balancer": balancer, "peers": peers, "site": site, "peer_key": digest_of("peers", self.state.id)}
        where = (balancer.host, balancer.address)
        publish = {places.STATS_PORT: 0}
        files = self._fill({"haproxy.cfg": "haproxy.cfg"}, **values) | tls.stats_files(self.spec.tls, self.state)
        if not balancer.keepalived:
            return [self._service(balancer.haproxy, "haproxy", *where, files, publish)]
        own = self._fill({"keepalived.conf": "keepalived.conf", "check.sh": "keepalived-check.sh"}, **values)
        own["wake.py"] = resources.files("deployer.shipped").joinpath("wake.py").read_bytes()
        if self.definitions:
            own["Dockerfile"] = fill("images/keepalived.Dockerfile", base=OFFICIAL_BASE).encode()
        keepalived = self._service(balancer.keepalived, "keepalived", *where, own, publish)
        # Locally, HAProxy lives in Keepalived's network namespace, where the VIP is.
        inside: dict[str, Any] = (
            {"inside": keepalived.name, "labels": {"inside": keepalived.digest}} if self.layout.local else {}
        )
        return [keepalived, self._service(balancer.haproxy, "haproxy", *where, files, {}, **inside)]

    def gateway(self, gateway: Gateway) -> Service:
        files = self._fill({"haproxy.cfg": "gateway.cfg"}, gateway=gateway, site=self.state.sites[LOCAL])
        if gateway.far:
            far: dict[str, Any] = {
                "also_on": network_name(gateway.far),
                "labels": {"far": self.state.fars[gateway.far].id},
            }
            return self._service(gateway.service, "gateway", LOCAL, gateway.address, files, {}, **far)
        publish = {port.front: self.state.ports[port.name] for port in gateway.ports}
        return self._service(gateway.service, "gateway", LOCAL, gateway.address, files, publish)

    def _service(
        self,
        name: str,
        role: str,
        host: str,
        address: str,
        files: dict[str, bytes],
        publish: dict[int, int],
        **more: Any,
    ) -> Service:
        site = self.state.sites[host]
        pin = site.images["haproxy" if role == "gateway" else role]
        definition: dict[str, Any] = {"name": name, "role": role, "file_limit": site.file_limit, "labels": {}} | more
        definition |= {"address": address, "publish": publish} if self.layout.local else {}
        boot = [files[path] for path in _BOOT_FILES if path in files]
        digest = digest_of(json.dumps(definition, sort_keys=True), pin.id or pin.name, *boot)
        definition["labels"] = definition["labels"] | {"digest": digest}
        if role == "rabbitmq":
            definition["labels"]["version"] = pin.version
        definition |= {"image": pin.name, "image_id": pin.id}
        files = files | {DEFINITION: json.dumps(definition, indent=1).encode()}
        return Service(name, role, host, self.layout.container(name), digest, files, definition)
