"""Checks new hosts before anything is started on them, and reports all findings at once."""

import logging
import re
import time

from deployer.broker import ports
from deployer.converge.session import Session
from deployer.errors import Failure
from deployer.render import layout as places
from deployer.render.layout import Layout
from deployer.waiting import each

log = logging.getLogger("mqdeploy")
MIN_DISK = 3 << 30  # the disk alarm rings at 2 GB
MAX_SKEW = 5

_FACTS = """
echo "clock $(date +%s)"
echo "memory $(awk '/^MemTotal/ {print $2}' /proc/meminfo)"
folder=${1:-$(docker info --format '{{.DockerRootDir}}')}
[ -z "$1" ] || [ -d "$1" ] || echo "nofolder $1"
echo "disk $(df -Pk "$folder" 2>/dev/null | awk 'NR == 2 {print $4}')"
cat /proc/net/tcp /proc/net/tcp6 2>/dev/null | awk '$4 == "0A" {print "listening " $2}'
"""
# Nothing listens yet, so a refusal is the good answer: only a firewall stays silent or says "no route".
_PROBE = """
for target in "$@"; do
    { said=$(timeout 3 bash -c "exec 3<>/dev/tcp/${target/://}" 2>&1) || case $said in
        *refused*) ;; *) echo "closed $target" ;; esac; } &
done
wait
"""
# A host that has the address answers ARP, whatever its firewall does. The cache may still name a former holder.
_VIP_PROBE = """
grep -q -e "-- $1\\$" /proc/net/fib_trie && exit
ip neighbour flush to "$1"
timeout 0.3 bash -c "exec 3<>/dev/tcp/$1/$2" 2>/dev/null
grep -q -E "^$1 +0x1 +0x2" /proc/net/arp
"""


def check_hosts(session: Session, hosts: list[str]) -> None:
    """What needs no image is checked before any is fetched."""
    if hosts:
        log.info("Checking %s", ", ".join(hosts))
        _report(each(lambda name: _host_findings(session, name), hosts))


def check_network(session: Session, hosts: list[str]) -> None:
    _report(each(lambda name: _network_findings(session, name, hosts), session.project.hosts))


def _report(findings: list[list[str]]) -> None:
    if found := [finding for some in findings for finding in some]:
        raise Failure("\n".join(["The hosts are not ready, and nothing was started:", *found]))


def _ports_needed(layout: Layout, host: str) -> set[int]:
    needed: set[int] = set()
    if host in layout.project.broker_hosts:
        needed |= {ports.EPMD, ports.DISTRIBUTION, ports.METRICS, *(port.back for port in layout.balanced)}
    if host in layout.project.balancer_hosts:
        needed |= {places.SELF_CHECK_PORT, *(port.front for port in layout.client_ports)}
        needed |= {places.PEERS_PORT} if layout.balancers_share_tables else set()
    return needed


def _host_findings(session: Session, name: str) -> list[str]:
    layout, rabbitmq = session.layout, session.project.spec.rabbitmq
    asked = time.time()
    lines = session.hosts[name].run(["sh", "-c", _FACTS, "facts", rabbitmq.data_dir or ""]).text.splitlines()
    facts = dict(line.partition(" ")[::2] for line in lines)
    found = []
    try:
        _ = session.dockers[name].compose_command
    except Failure as error:
        found.append(str(error).removeprefix(f"{name}: ").removesuffix("."))
    if (skew := max(asked - 1 - int(facts["clock"]), int(facts["clock"]) - time.time())) > MAX_SKEW:
        found.append(f"its clock is {skew:.0f} s off this machine's; run NTP on both")
    listening = {int(line.rpartition(":")[2], 16) for line in lines if line.startswith("listening ")}
    for port in sorted(listening & _ports_needed(layout, name)):
        found.append(f"port {port} is in use; stop what listens there")
    if name in session.project.broker_hosts:
        if (memory := int(facts["memory"]) << 10) < rabbitmq.memory:
            found.append(f"it has {memory >> 20} MiB of memory, less than rabbitmq.memory; lower that or add more")
        if "nofolder" in facts:
            found.append(f"{rabbitmq.data_dir} does not exist; mount the data disk there")
        elif facts["disk"] and (disk := int(facts["disk"]) << 10) < MIN_DISK:
            found.append(f"only {disk >> 20} MiB of disk is free for the data; free {MIN_DISK >> 30} GiB or more")
    if layout.vip and name in session.project.balancer_hosts and not session.state.sites[name].interface:
        found.append(f"the VIP {layout.vip} is on none of its subnets; correct balancer.vip, or set `interface`")
    return [f"{name}: {finding}." for finding in found]


def _network_findings(session: Session, name: str, new: list[str]) -> list[str]:
    layout, project = session.layout, session.project
    on_brokers = [ports.EPMD, ports.DISTRIBUTION] * (name in project.broker_hosts)
    on_balancers = []
    if name in project.balancer_hosts:
        on_brokers += [ports.METRICS, *(port.back for port in layout.balanced)]
        on_balancers += [places.STATS_PORT] * layout.vip_can_move + [places.PEERS_PORT] * layout.balancers_share_tables
    paths = [(it.host, it.address, port) for it in layout.brokers for port in on_brokers]
    paths += [(it.host, it.address, port) for it in layout.balancers for port in on_balancers]
    paths = [path for path in paths if path[0] != name and (name in new or path[0] in new)]
    peers = {address: host for host, address, _ in paths}
    script = f"set -- {' '.join(f'{address}:{port}' for _, address, port in paths)}{_PROBE}"
    first = layout.vip and name == layout.balancers[0].host and not any(it.containers for it in session.views.values())
    if first:
        script = f"(set -- {layout.vip} {layout.balanced[0].front}{_VIP_PROBE}) && echo taken &\n{script}"
    pins = session.state.sites[name].images
    image = pins["keepalived"] if first else next(iter(pins.values()))
    said = session.dockers[name].tool(image.id, script, "--network=host", *["--cap-add=NET_ADMIN"] * bool(first)).text
    found = [
        f"{name} can't reach {peers[address]} at {address} port {port}; open it in the firewall, or correct the address."
        for address, port in sorted(re.findall(r"closed (.+):(\d+)", said))
    ]
    return found + [f"The VIP {layout.vip} is in use by another machine; choose a free address."] * ("taken" in said)
