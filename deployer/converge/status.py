"""Says how a cluster is, and how to log in to it."""

import os
import tempfile
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from deployer.broker import amqp
from deployer.converge.links import link_states
from deployer.converge.observe import observe, serving_brokers
from deployer.converge.session import Session
from deployer.converge.subscriptions import backlogs
from deployer.errors import BadInput, Failure
from deployer.plan import health
from deployer.plan.observed import AT_WORK, Seen
from deployer.secrets import tls
from deployer.secrets.passwords import generated_users, login_of
from deployer.spec.problems import suggestion
from deployer.waiting import each


@dataclass(frozen=True)
class Status:
    name: str
    healthy: bool
    problems: list[str]
    notices: list[str] = field(default_factory=list)
    vip: dict[str, str | None] = field(default_factory=lambda: {"address": None, "holder": None})
    nodes: list[dict[str, Any]] = field(default_factory=list)
    balancers: list[dict[str, Any]] = field(default_factory=list)
    urls: dict[str, str] = field(default_factory=dict)
    links: list[dict[str, Any]] = field(default_factory=list)
    subscriptions: list[dict[str, Any]] = field(default_factory=list)
    changed: bool = False  # by the `up` that returns this

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Credentials:
    username: str
    password: str = field(repr=False)
    amqp_url: str = field(repr=False)
    management_url: str
    ca_file: str | None
    amqp_urls: list[str] = field(repr=False)  # without a VIP, one per balancer
    client_cert_file: str | None  # with its key
    stats_url: str | None
    stats_username: str | None
    stats_password: str | None = field(repr=False)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


def status_of(session: Session, seen: Seen | None = None) -> Status:
    if not session.deployed:
        errors = [view.error for view in session.views.values() if view.error]
        return Status(session.project.name, False, errors or ["It is not deployed; run `mqdeploy up`."])
    layout, seen = session.layout, seen or observe(session)
    problems = health.problems(layout, seen)
    if not any(view.alarms for view in seen.nodes.values()) and any(seen.nodes[it].members for it in seen.nodes):
        problems += _message_problems(session)
    nodes = []
    for broker in layout.brokers:
        view = seen.nodes[broker.service]
        nodes.append(
            {"name": broker.node, "host": broker.host, "container": broker.container, "address": broker.address}
            | {"running": view.condition in (*AT_WORK, "drained"), "version": view.version or None}
            | {"state": "drained" if layout.is_drained(broker.service) else view.condition}
            | {"leaders": sum(queue.leader == broker.node for queue in seen.queues or () if not queue.exclusive)}
        )
    balancers = [
        {"name": it.name, "host": it.host, "container": layout.container(it.haproxy), "address": it.address}
        | {"running": bool((box := seen.container(it.host, it.haproxy)) and box.running)}
        | {
            "drained": layout.is_drained(it.haproxy),
            "backends": sorted((seen.backends[it.name] or set()) - {"BACKEND"}),
        }
        for it in layout.balancers
    ]
    notices = [f"{name} is drained; `mqdeploy revive` brings it back." for name in session.state.drained]
    notices += _expiring(session)
    vip = {"address": layout.vip, "holder": seen.holders[0] if len(seen.holders) == 1 else None}
    urls = {port.name: _url(session, port.name) for port in layout.client_ports if _published(session, port.name)}
    links, subscriptions = [], []
    for broker in serving_brokers(session, seen)[:1]:
        links, subscriptions = link_states(session, session.api(broker)), backlogs(session, broker)
    notices += [
        f"The {it['kind']} {it['name']} in {it['vhost']} is {it['state']}." for it in links if not it["running"]
    ]
    return Status(
        session.project.name, not problems, problems, notices, vip, nodes, balancers, urls, links, subscriptions
    )


def _published(session: Session, protocol: str) -> bool:
    return not session.layout.local or protocol in session.state.ports


def open_entrances(session: Session) -> list[int]:
    """The indexes of the client addresses that should serve."""
    layout = session.layout
    if layout.local or layout.vip:
        return [0]
    names = [it.haproxy for it in layout.balancers] or [it.service for it in layout.brokers]
    return [index for index, name in enumerate(names) if not layout.is_drained(name)]


def _message_problems(session: Session) -> list[str]:
    def attempt(index: int) -> str | None:
        try:
            with amqp.connected(session.amqp(index=index), 5) as connection:
                amqp.pass_message(connection)
        except Failure as error:
            return f"No confirmed message passes through {_url(session, 'amqp', index)}: {error}."
        return None

    return list(filter(None, each(attempt, open_entrances(session))))


def _expiring(session: Session) -> list[str]:
    if not session.project.spec.tls:
        return []
    state = session.state
    own = "replace the files, then run `mqdeploy up`" if session.project.spec.tls.cert else "`mqdeploy up` renews it"
    watched = [("The CA", pair, "run `mqdeploy rotate ca`") for pair in state.authorities[-1:]]
    if server := state.certificates.get(tls.SERVER):
        watched.append(("The server certificate", server, own))
    return [
        f"{what} expires on {datetime.fromtimestamp(pair.expires, UTC):%Y-%m-%d}; {remedy}."
        for what, pair, remedy in watched
        if tls.is_near_expiry(pair)
    ]


def _url(session: Session, protocol: str, index: int = 0, login: str = "") -> str:
    layout = session.layout
    port = next(port.front for port in layout.client_ports if port.name == protocol)
    scheme = {"management": "http", "stats": "http", "web-mqtt": "ws", "web-stomp": "ws"}.get(protocol, protocol)
    secure = "s" * bool(session.project.spec.tls)
    return f"{scheme}{secure}://{login}{session.client_name(index)}:{session.state.ports.get(protocol, port)}"


def credentials_of(session: Session, user: str | None = None, vhost: str | None = None) -> Credentials:
    spec, state, layout = session.project.spec, session.state, session.layout
    name = user or spec.administrator
    if name not in (users := {spec.administrator, *spec.users}):
        raise BadInput(f"No user {name} in the spec; {suggestion(name, users, 'use ' + ', '.join(sorted(users)))}")
    if name in generated_users(spec) and name not in state.passwords:
        raise Failure(f"{name} does not exist yet; run `mqdeploy up`.")
    password = login_of(spec, state, name).password
    if password is None:
        raise Failure(f"The spec gives {name} a hash or no password at all, so mqdeploy can't tell it.")
    permitted = list(spec.users[name].permissions) if name in spec.users else []
    path = quote(vhost or ("/" if "/" in permitted or not permitted else permitted[0]), safe="")
    login = f"{quote(name, safe='')}:{quote(password, safe='')}@"
    urls = [f"{_url(session, 'amqp', index, login)}/{path}" for index in open_entrances(session)]
    authority = tls.trusted_by_clients(spec.tls, state) if spec.tls else None
    client = state.certificates.get(f"user:{name}") if spec.tls and spec.tls.client_certificates != "none" else None
    stats = bool(layout.balancers) and name == spec.administrator
    return Credentials(
        username=name,
        password=password,
        amqp_url=urls[0],
        management_url=_url(session, "management", open_entrances(session)[0]),
        ca_file=_keep(session, "ca.pem", authority.encode()) if authority else None,
        amqp_urls=urls,
        client_cert_file=_keep(session, f"client-{quote(name, safe='')}.pem", tls.bundle(client)) if client else None,
        stats_url=_url(session, "stats") if stats else None,
        stats_username="stats" if stats else None,
        stats_password=state.stats_password if stats else None,
    )


def _keep(session: Session, name: str, content: bytes) -> str:
    """A private copy on this machine, for clients that read files."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    folder = cache / "mqdeploy" / f"{session.project.name}-{session.state.id[:6]}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        file.write(content)
    return str(Path(file.name).replace(folder / name))
