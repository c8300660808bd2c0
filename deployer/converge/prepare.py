"""Completes the state with what the spec needs (secrets, addresses, images), and renders what is wanted."""

import ipaddress
from dataclasses import replace

from deployer.converge import links, network
from deployer.converge.session import Session
from deployer.errors import BadInput, Failure
from deployer.images import supply
from deployer.plan.steps import Wanted
from deployer.render.layout import Layout
from deployer.render.links import link_uris
from deployer.render.services import render_services
from deployer.render.topology import wanted_definitions
from deployer.secrets import tls
from deployer.secrets.passwords import all_logins, generate_missing
from deployer.secrets.state import Site
from deployer.waiting import each, together

FILE_LIMIT = 65536
_FACTS = """getent ahostsv4 "$1" | cut -d' ' -f1 | head -1; echo ---; cat /proc/net/route"""


def prepare(session: Session, *, for_real: bool) -> Wanted:
    """Without `for_real`, nothing is left behind."""
    project = session.project
    session.require_all_hosts()
    if not session.deployed:
        _require_no_orphans(session)
    hosts = project.hosts
    sites = session.layout.state.sites
    jobs = [lambda: each(lambda name: _survey(session, name, sites[name]), hosts)]
    together(*jobs, *[lambda: network.allocate(session, create=for_real)] * (not project.inventory))
    addresses = [sites[name].address for name in hosts if project.inventory]
    if twins := [name for name in hosts if addresses.count(sites[name].address) > 1]:
        raise BadInput(f"{' and '.join(twins)} have one cluster address; give each host its own `address`.")
    grants, notices = links.look_across(session)
    return replace(wanted_for(session.layout), grants=grants, notices=notices)


def wanted_for(layout: Layout) -> Wanted:
    project, state = layout.project, layout.state
    generate_missing(project.spec, state)
    logins = all_logins(project.spec, state)
    if project.spec.tls:
        _certify(layout)
    return Wanted(layout, render_services(layout), wanted_definitions(project, logins, link_uris(layout)), logins)


def _require_no_orphans(session: Session) -> None:
    """New secrets would lock us out of brokers that already exist."""

    def orphans(name: str) -> list[str]:
        return [volume for volume in session.dockers[name].ours("volume") if volume.endswith("_data")]

    found = [volume for volumes in each(orphans, session.reachable) for volume in volumes]
    found += [box.name for view in session.views.values() for box in view.containers.values()]
    if found:
        raise Failure(
            f"{found[0]} exists, but the cluster's secrets are on none of its hosts. Check ssh.directory, bring them "
            "back with `mqdeploy restore`, or start afresh with `mqdeploy down --destroy`."
        )


def _survey(session: Session, name: str, site: Site) -> None:
    project, docker = session.project, session.dockers[name]

    def images() -> None:
        roles = supply.roles_on(project, name)
        pins = each(lambda role: supply.choose(project, docker, role, site.images.get(role)), roles)
        site.images |= zip(roles, pins, strict=True)
        # An engine can't grant more than it has, and a rootless one may have little.
        if not session.views[name].containers and pins[0].id:
            hard = docker.tool(pins[-1].id or pins[0].id, "ulimit -Hn", "--network=none").text.strip()
            site.file_limit = min(FILE_LIMIT, int(hard)) if hard.isdigit() else FILE_LIMIT
        site.file_limit = site.file_limit or FILE_LIMIT

    together(images, *[lambda: _locate(session, name, site)] * bool(project.inventory))


def _locate(session: Session, name: str, site: Site) -> None:
    assert session.project.inventory
    machine, login = session.project.inventory.hosts[name], session.project.inventory.login(name)
    given = machine.address or session.hosts[name].own_name()
    resolved, _, table = session.hosts[name].run(["sh", "-c", _FACTS, "facts", given]).text.partition("---\n")
    if not resolved.strip() or ipaddress.ip_address(resolved.strip()).is_loopback:
        raise BadInput(
            f"{name}: {given} is no address by which its peers could reach it; set `address` in the inventory."
        )
    site.address, site.ssh_host, site.ssh_port = resolved.strip(), login.host, login.port
    vip = session.project.spec.balancer.vip
    routes = sorted(network.parse_routes(table), key=lambda route: -route[1].prefixlen)
    site.interface = machine.interface or next((device for device, subnet in routes if vip and vip.ip in subnet), "")


def _certify(layout: Layout) -> None:
    from deployer.secrets import certificates  # slow to import

    settings, state = layout.project.spec.tls, layout.state
    assert settings
    wanted = {broker.service: [broker.container] for broker in layout.brokers}
    wanted[tls.CLIENT] = []
    if settings.client_certificates != "none":
        wanted |= {f"user:{name}": [] for name in (layout.project.spec.administrator, *layout.project.spec.users)}
    usual = ["127.0.0.1"] if layout.local else layout.entrances
    if settings.cert:
        state.certificates[tls.SERVER] = certificates.own_certificate(settings, settings.names or usual)
    else:
        others = [it.address for it in layout.balancers] + [it.address for it in layout.brokers]
        others += ["localhost"] * layout.local
        wanted[tls.SERVER] = list(
            dict.fromkeys([*settings.names, *usual, *layout.entrances, *others, layout.project.name])
        )
    certificates.ensure_certificates(layout.project.name, state, wanted)
