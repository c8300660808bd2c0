"""Gives a local cluster a subnet and loopback ports that clash with nobody's."""

import contextlib
import json
import socket
import sys
import tempfile
import zlib
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Any

from deployer.converge.session import Session
from deployer.errors import Failure
from deployer.hosts.local import locked
from deployer.hosts.records import CLUSTER_LABEL, network_name
from deployer.render.layout import Layout
from deployer.spec.project import LOCAL, Project

_POOL = IPv4Network("10.213.0.0/16")
_PORTS_LABEL = "mqdeploy.ports"


def subnets_for(project: Project) -> Iterator[IPv4Network]:
    if vip := project.spec.balancer.vip:
        yield IPv4Network((vip.ip, 24), strict=False)
        return
    subnets = list(_POOL.subnets(new_prefix=24))
    first = zlib.crc32(project.name.encode()) % len(subnets)
    yield from subnets[first:] + subnets[:first]


def allocate(session: Session, *, create: bool) -> None:
    state, docker, name = session.state, session.dockers[LOCAL], session.project.name
    vip = session.project.spec.balancer.vip
    if state.subnet and vip and vip.ip not in IPv4Network(state.subnet):
        raise Failure(f"balancer.vip: a local cluster keeps its subnet, {state.subnet}; choose an address in it.")
    running = [box for box in session.views[LOCAL].containers.values() if box.running]
    in_use = {port for box in running for port in box.published.values()}
    if running and state.subnet and {state.ports.get(port.name) for port in session.layout.client_ports} <= in_use:
        return
    # Two clusters that start together must not both find 5672 free.
    with locked(Path(tempfile.gettempdir()), 30):
        networks = docker.inspect("network", docker("network", "ls", "--quiet").text.split())
        own = next((it for it in networks if it["Name"] == network_name(name)), None)
        others = [it for it in networks if it is not own]
        if own:
            state.subnet, state.ports = str(_subnets(own)[0]), _claims(own) | state.ports
        else:
            state.subnet = str(_free_subnet(session, others))
        _choose_ports(session.layout, in_use, {port for it in others for port in _claims(it).values()})
        if create and not own:
            labels = [f"--label={CLUSTER_LABEL}={name}", f"--label={_PORTS_LABEL}={json.dumps(state.ports)}"]
            # Containers that users attach get addresses from the upper half, clear of ours.
            upper = list(IPv4Network(state.subnet).subnets())[1]
            docker("network", "create", f"--subnet={state.subnet}", f"--ip-range={upper}", *labels, network_name(name))


def _subnets(network: dict[str, Any]) -> list[IPv4Network]:
    entries = (network.get("IPAM") or {}).get("Config") or []
    return [IPv4Network(it["Subnet"], strict=False) for it in entries if "." in it.get("Subnet", "")]


def _claims(network: dict[str, Any]) -> dict[str, int]:
    """A cluster that is down keeps its network, and through this label its ports."""
    claims: dict[str, int] = json.loads((network.get("Labels") or {}).get(_PORTS_LABEL, "{}"))
    return claims


def parse_routes(table: str) -> list[tuple[str, IPv4Network]]:
    """The interface and subnet of each route in /proc/net/route but the default one."""

    def address(text: str) -> IPv4Address:
        return IPv4Address(int(text, 16).to_bytes(4, sys.byteorder))

    rows = [line.split() for line in table.splitlines()[1:]]
    return [(row[0], IPv4Network(f"{address(row[1])}/{address(row[7])}")) for row in rows if int(row[7], 16)]


def _free_subnet(session: Session, others: list[dict[str, Any]]) -> IPv4Network:
    taken = [subnet for network in others for subnet in _subnets(network)]
    with contextlib.suppress(OSError):  # Linux only
        # A VPN's route to all of 10/8 says nothing about which parts are in use.
        taken += [net for _, net in parse_routes(Path("/proc/net/route").read_text()) if net.prefixlen >= 16]
    before = [IPv4Network(session.state.subnet)] if session.state.subnet else []
    for subnet in (*before, *subnets_for(session.project)):
        if not any(subnet.overlaps(other) for other in taken):
            return subnet
    raise Failure(f"The subnet {subnet} is in use on this machine; set balancer.vip to an address in a free /24.")


def _choose_ports(layout: Layout, ours: set[int], claimed: set[int]) -> None:
    ports = layout.state.ports
    for port in layout.client_ports:
        kept = ports.pop(port.name, port.front)
        # Below the range that the kernel hands to outgoing connections, so that it stays free across reboots.
        candidates = (kept, port.front, *range(20000, 32000))
        ports[port.name] = next(
            it
            for it in candidates
            if it in ours.intersection([kept]) or (it not in {*claimed, *ports.values()} and _is_free(it))
        )


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True
