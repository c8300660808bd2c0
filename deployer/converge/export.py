"""Writes a cluster's files into a folder, to read or to run with plain Compose."""

import contextlib
import ipaddress
import json
from pathlib import Path

from deployer.broker.definitions import as_export
from deployer.converge.containers import COMPOSE_FILE, in_folder
from deployer.converge.network import subnets_for
from deployer.converge.prepare import FILE_LIMIT, prepare, wanted_for
from deployer.converge.session import Session
from deployer.errors import BadInput, Unreachable
from deployer.images import supply
from deployer.render.layout import Layout
from deployer.render.monitoring import monitoring_files
from deployer.render.services import DEFINITION, compose_file, render_services
from deployer.secrets.files import write_private
from deployer.secrets.state import FOLDER, Site, State, newest_state
from deployer.spec.project import Project


def render_to(project: Project, folder: Path, *, live: bool = False) -> list[Path]:
    """The secrets are the running cluster's, else those of the last rendering in `folder`, else new.

    Hosts are asked only with `live`; a local engine always is, if it answers.
    """
    earlier = {f"{FOLDER}/{path.name}": path.read_bytes() for path in folder.glob(f"{FOLDER}/state-*.json")}
    layout = _layout(project, newest_state([earlier]) or State(), live)
    definitions = json.dumps(as_export(wanted_for(layout).definitions.items()), indent=1).encode()
    services = render_services(layout, definitions).values()
    files = layout.state.as_file()
    for host in project.hosts:
        prefix = "" if layout.local else f"{host}/"
        own = [service for service in services if service.host == host]
        files[prefix + COMPOSE_FILE] = compose_file(layout, [service.definition for service in own], standalone=True)
        for service in own:
            files |= in_folder(prefix + service.name, {k: v for k, v in service.files.items() if k != DEFINITION})
    files |= in_folder("monitoring", monitoring_files(layout))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not any(folder.iterdir()):  # else it is the user's own, or has one
        write_private(folder / ".gitignore", b"*\n", "xb")
    for name, content in files.items():
        (folder / name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(folder / name, content, "wb")
    for name in earlier.keys() - files.keys():  # it may be another cluster's
        (folder / name).unlink()
    return [folder / name for name in sorted(files)]


def _layout(project: Project, state: State, live: bool) -> Layout:
    if live:
        with Session(project) as session:
            return prepare(session.read().require_deployed(), for_real=False).layout
    if not project.inventory:
        with contextlib.suppress(Unreachable), Session(project) as session:
            if not session.read().deployed:
                session.state, session.deployed = state, True
            return prepare(session, for_real=False).layout
        state.subnet = state.subnet or str(next(subnets_for(project)))
    for name in project.hosts:
        images = {role: supply.choose(project, None, role, None) for role in supply.roles_on(project, name)}
        state.sites[name] = site = Site(file_limit=FILE_LIMIT, images=images)
        if project.inventory:
            machine = project.inventory.hosts[name]
            site.address = machine.address or str(project.inventory.login(name).host)
            site.interface = machine.interface or site.interface
            try:
                ipaddress.IPv4Address(site.address)
            except ValueError:
                raise BadInput(f"{name}: render asks no host, so it needs `address` as an IPv4 address.") from None
    layout = Layout(project, state)
    state.ports = {port.name: port.front for port in layout.client_ports if layout.local}
    return layout
