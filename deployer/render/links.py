"""Turns shovels and federation into the broker's parameters, and into the rights that they need elsewhere."""

import re
from collections import defaultdict
from collections.abc import Mapping
from urllib.parse import quote, urlencode

from deployer.broker.definitions import Body, Definitions, flatten
from deployer.errors import BadInput
from deployer.render.layout import Layout
from deployer.render.policies import PREFIX, Extras
from deployer.secrets.passwords import hashed, secret_text
from deployer.spec.document import read_text
from deployer.spec.links import Destination, FarEnd, Source, Upstream
from deployer.spec.project import Project
from deployer.spec.topology import Vhost

# By vhost and the end's place in it. An end whose cluster has never been seen is missing.
Uris = Mapping[tuple[str, ...], list[str]]
_CA_FILE = "/etc/rabbitmq/link-ca.pem"


def link_user(layout: Layout) -> str:
    return f"{PREFIX}link-{layout.project.name}"


def link_uris(layout: Layout, vhosts: Mapping[str, Vhost] | None = None) -> Uris:
    return {
        (name, *where): uris
        for name, vhost in (vhosts or layout.project.spec.vhosts).items()
        for where, end in vhost.ends().items()
        if (uris := _uris(layout, end, end.vhost or name, ".".join(("vhosts", name, *where))))
    }


def _uris(layout: Layout, end: FarEnd, vhost: str, key: str) -> list[str]:
    path = quote(vhost, safe="")
    if end.uri:
        uris = secret_text(end.uri, f"{key}.uri").split()
        if not all(re.match("amqps?://", uri) for uri in uris):
            raise BadInput(f"{key}.uri: not an AMQP URI; write amqp://USER:PASSWORD@HOST/VHOST, with % escapes.")
        trust = urlencode({"cacertfile": _CA_FILE, "verify": "verify_peer"}, safe="/")
        return [f"{uri}{'&' if '?' in uri else '?'}{trust}" if end.ca else uri for uri in uris]
    if not end.cluster:
        return [f"amqp:///{path}"]
    name = layout.project.fars[end.cluster].name
    if not (far := layout.state.fars.get(name)):
        return []
    options = {"heartbeat": 5, "connection_timeout": 3000, "cacertfile": far.ca and _CA_FILE}
    options |= {"verify": far.secure and "verify_peer", "server_name_indication": far.server_name}
    query = urlencode({option: value for option, value in options.items() if value}, safe="/")
    login = f"amqp{'s' * far.secure}://{link_user(layout)}:{far.password}"
    return [f"{login}@{address}:{far.port}/{path}?{query}" for address in layout.way_to(name)]


def trusted_for_links(layout: Layout) -> bytes:
    given = {end.ca for vhost in layout.project.spec.vhosts.values() for end in vhost.ends().values() if end.ca}
    return "\n".join(
        [*(far.ca or "" for _, far in sorted(layout.state.fars.items())), *map(read_text, sorted(given))]
    ).encode()


def _one_or_all(uris: list[str]) -> str | list[str]:
    return uris[0] if len(uris) == 1 else uris


def link_parameters(project: Project, name: str, vhost: Vhost, uris: Uris, extras: Extras) -> list[Body]:
    parameters, safe = [], {"ack-mode": "on-confirm", "reconnect-delay": 1}

    def add(component: str, title: str, value: object) -> None:
        parameters.append({"vhost": name, "component": component, "name": title, "value": value})

    for title, shovel in vhost.shovels.items():
        source, destination = (uris.get((name, "shovels", title, side)) for side in ("from", "to"))
        if source and destination:
            to = shovel.destination
            target = {"dest-queue": to.queue, "dest-exchange": to.exchange, "dest-exchange-key": to.key}
            ends = {
                "src-uri": _one_or_all(source),
                "src-queue": shovel.source.queue,
                "dest-uri": _one_or_all(destination),
            }
            add("shovel", title, safe | shovel.options | ends | {k: v for k, v in target.items() if v is not None})

    feeds: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for title, upstream in vhost.federation.items():
        if found := uris.get((name, "federation", title)):
            # The buffer at the upstream would otherwise be a classic queue with one copy.
            add(
                "federation-upstream",
                title,
                safe | {"queue-type": "quorum"} | upstream.options | {"uri": _one_or_all(found)},
            )
            for exchange in upstream.exchanges:
                feeds["exchange", exchange].append(title)
            for queue in upstream.queues:
                feeds[project.spec.queue_type(vhost, vhost.queues[queue]), queue].append(title)
    for (kind, title), upstreams in feeds.items():
        if len(upstreams) == 1:
            extras[kind, title] |= {"federation-upstream": upstreams[0]}
        else:
            add("federation-upstream-set", f"{PREFIX}{kind}-{title}", [{"upstream": it} for it in upstreams])
            extras[kind, title] |= {"federation-upstream-set": f"{PREFIX}{kind}-{title}"}
    return parameters


def grants_for(layout: Layout, far_name: str, vhosts: Mapping[str, Vhost] | None = None) -> Definitions:
    """The user that our links need in another cluster, and no more rights than they use."""
    project, user = layout.project, link_user(layout)
    rights: defaultdict[str, dict[str, set[str]]] = defaultdict(
        lambda: {"configure": set(), "write": set(), "read": set()}
    )
    for name, vhost in (vhosts or project.spec.vhosts).items():
        for end in vhost.ends().values():
            if end.cluster and project.fars[end.cluster].name == far_name:
                for right, patterns in _needs(end).items():
                    rights[end.vhost or name][right].update(patterns)
    password = hashed(layout.state.fars[far_name].password, layout.state.id[:4].encode())
    permissions = [
        {"user": user, "vhost": vhost}
        | {right: f"^({'|'.join(sorted(names))})$" if names else "" for right, names in own.items()}
        for vhost, own in rights.items()
    ]
    return flatten({"users": [{"name": user, "password_hash": password}], "permissions": permissions})


def _needs(end: FarEnd) -> dict[str, list[str]]:
    """A link declares what it uses, which takes `configure` even where that exists."""
    if isinstance(end, Source):
        return {"configure": [re.escape(end.queue)], "read": [re.escape(end.queue)]}
    if isinstance(end, Destination):
        return {
            "configure": [re.escape(end.queue)] if end.queue else [],
            "write": [re.escape(end.exchange or "amq.default")],
        }
    assert isinstance(end, Upstream)
    names, own = [re.escape(name) for name in (*end.exchanges, *end.queues)], ["federation: .*"] * bool(end.exchanges)
    return {"configure": names + own, "write": own, "read": names + own}
