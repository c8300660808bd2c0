"""Scratch copies of a cluster's links, with the same way, user and trust as the real ones."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from deployer.broker import amqp
from deployer.converge.links import far_session, link_states
from deployer.converge.observe import live_apis
from deployer.converge.session import Session
from deployer.converge.topology import put_all
from deployer.errors import Failure
from deployer.proof.patterns import expect
from deployer.proof.scratch import Scratch, scratch_vhost
from deployer.render.links import grants_for, link_uris
from deployer.render.topology import vhost_definitions
from deployer.spec.links import Destination, FarEnd, Shovel, Source, Upstream
from deployer.spec.topology import Binding, Exchange, Queue, Vhost
from deployer.waiting import until_clear

NAME = "link"  # of the exchange and the queue at both ends


@dataclass(frozen=True)
class Link:
    kind: str
    vhost: str
    name: str
    end: FarEnd  # the one in another cluster, if any is

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


@dataclass(frozen=True)
class Copy:
    """Publish to the exchange NAME at `source`, and consume the queue NAME at `target`."""

    source: Scratch
    target: Scratch
    far: str


def links_of(session: Session) -> list[Link]:
    links = []
    for name, vhost in session.project.spec.vhosts.items():
        for title, it in vhost.shovels.items():
            links.append(
                Link("shovel", name, title, it.source if it.source.cluster or it.source.uri else it.destination)
            )
        links += [Link("federation", name, title, upstream) for title, upstream in vhost.federation.items()]
    return links


@contextlib.contextmanager
def copy_of(session: Session, link: Link, purpose: str) -> Iterator[Copy]:
    assert link.end.cluster
    far_name = session.project.fars[link.end.cluster].name
    if far_name not in session.state.fars:
        raise Failure(f"the link to {far_name} is not set up; run `mqdeploy up`")
    exchange = {NAME: Exchange(type="fanout")}
    plain = Vhost(
        default_queue_type="quorum", exchanges=exchange, queues={NAME: Queue(bindings=[Binding(exchange=NAME)])}
    )
    by_exchange = isinstance(link.end, Upstream) and (link.end.exchanges or not link.end.queues)
    with (
        far_session(session, far_name) as far,
        scratch_vhost(far, purpose, Vhost(exchanges=exchange) if by_exchange else plain) as there,
        scratch_vhost(session, purpose) as here,
    ):
        way = {"cluster": link.end.cluster, "vhost": there.name}
        if isinstance(link.end, Upstream):
            upstream = Upstream.model_validate(way | {"exchanges" if by_exchange else "queues": [NAME]})
            contents = plain.model_copy(update={"federation": {NAME: upstream}})
        else:
            ends = [{"queue": NAME} | (way if isinstance(link.end, kind) else {}) for kind in (Source, Destination)]
            contents = plain.model_copy(
                update={"shovels": {NAME: Shovel.model_validate({"from": ends[0], "to": ends[1]})}}
            )
        vhosts, layout = {here.name: contents}, session.layout
        put_all(
            [there.api], {key: it for key, it in grants_for(layout, far_name, vhosts).items() if key.kind != "user"}
        )
        put_all([here.api], vhost_definitions(session.project, here.name, contents, uris=link_uris(layout, vhosts)))

        def unbound() -> list[str]:
            """Until the link has bound its buffer, the upstream drops what is published."""
            bindings = there.api.get("exchanges/{}/{}/bindings/source", there.name, NAME)
            return [] if bindings else ["no binding"]

        if until_clear(unbound, 15):
            raise Failure(f"the link does not reach {far_name}; see `mqdeploy logs`")
        yield Copy(here, there, far_name) if isinstance(link.end, Destination) else Copy(there, here, far_name)


def prove(session: Session, link: Link) -> str:
    states = {(it["kind"], it["vhost"], it["name"]): it for it in link_states(session, live_apis(session)[0])}
    state = states[link.kind, link.vhost, link.name]
    if not state["running"]:
        raise Failure(f"it is {state['state']}; see `mqdeploy logs`")
    if not link.end.cluster:
        return "running; with no spec for the other end, no scratch copy can be made"
    with copy_of(session, link, "smoke") as copy:
        with amqp.connected(copy.source.target) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            channel.basic_publish(NAME, "", b"across", mandatory=True)
        with amqp.connected(copy.target.target, 30) as connection:
            expect(next(connection.channel().consume(NAME, inactivity_timeout=20))[2], b"across", "the message")
    return "a message went across"
