"""Specs from text, and a make-believe cluster for testing decisions."""

from dataclasses import replace
from pathlib import Path

import yaml

from deployer.converge.prepare import wanted_for
from deployer.hosts.records import Container
from deployer.images import supply
from deployer.plan.observed import HostView, NodeView, Seen
from deployer.render.layout import Layout
from deployer.render.services import APPLIED
from deployer.secrets.state import Member, Site, State
from deployer.spec.document import parse_yaml
from deployer.spec.load import project_of


def project(text, folder=Path()):
    return project_of(
        parse_yaml(text if isinstance(text, str) else yaml.safe_dump(text, sort_keys=False), folder / "cluster.yaml")
    )


def wanted(spec, state=None):
    """For a local cluster whose images are there."""
    it = project({"name": "demo"} | spec)
    state = state.model_copy(deep=True) if state else State(subnet="10.9.0.0/24")
    pins = {role: supply.choose(it, None, role, None) for role in supply.roles_on(it, "local")}
    state.sites["local"] = Site(
        file_limit=65536, images={role: pin.model_copy(update={"id": pin.name}) for role, pin in pins.items()}
    )
    state.ports = {port.name: port.front for port in Layout(it, state).client_ports}
    return wanted_for(Layout(it, state))


def running(spec):
    """The state of a cluster that `up` has finished, and what is seen of it."""
    state = wanted(spec).layout.state
    state.formed, state.khepri = True, state.sites["local"].images["rabbitmq"].version >= "4.2"
    it = wanted(spec, state)
    state, view = it.layout.state, HostView()
    for service in it.services.values():
        labels = {f"mqdeploy.{key}": value for key, value in service.definition["labels"].items()}
        view.containers[service.name] = Container(service.container, service.name, service.role, "running", labels)
        view.files |= {
            f"{service.name}/{name}": data for name, data in (service.files | {APPLIED: service.stamp}).items()
        }
        if service.role == "rabbitmq":
            state.members[service.name] = Member(host="local", joined=True, version=labels["mqdeploy.version"])
    view.files |= state.as_file()
    nodes = frozenset(broker.node for broker in it.layout.brokers)
    views = {broker.service: NodeView("serving", nodes, nodes) for broker in it.layout.brokers}
    backends = {balancer.name: frozenset(views) for balancer in it.layout.balancers}
    return state, Seen({"local": view}, views, ["balancer-1"], backends, [], dict(it.definitions))


def stop(seen, service, blank=False):
    containers = seen.hosts["local"].containers
    containers[service] = replace(containers[service], status="exited")
    seen.nodes[service] = NodeView("stopped", blank=blank)
