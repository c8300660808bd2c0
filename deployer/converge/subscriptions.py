"""The topics' backlogs and dead letters."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from deployer.broker import amqp
from deployer.converge.session import Session
from deployer.errors import BadInput, Failure
from deployer.render.layout import Broker
from deployer.spec.topics import Subscription
from deployer.topic_names import KEY_HEADER, name


@dataclass(frozen=True)
class Declared:
    vhost: str
    name: str  # TOPIC:SUBSCRIPTION
    settings: Subscription


def declared(session: Session) -> list[Declared]:
    return [
        Declared(vhost, name(topic, own), settings)
        for vhost, contents in session.project.spec.vhosts.items()
        for topic, it in contents.topics.items()
        for own, settings in it.subscriptions.items()
    ]


def backlogs(session: Session, broker: Broker) -> list[dict[str, Any]]:
    """From the statistics, so a few seconds old. For a broadcast, it is what the stream retains."""
    found = {
        (it.vhost, it.name): {"vhost": it.vhost, "name": it.name, "backlog": 0, "dead_letters": 0}
        for it in declared(session)
    }
    queues: list[dict[str, Any]] = []
    with contextlib.suppress(Failure):
        queues = session.api(broker).get("queues", columns="vhost,name,messages") if found else []
    for queue in queues:
        parts = queue["name"].split(":")
        row: dict[str, Any] = found.get((queue["vhost"], name(*parts[:2])), {})
        if row:
            row["dead_letters" if parts[2:] == ["dead"] else "backlog"] += queue.get("messages") or 0
    return list(found.values())


def _chosen(session: Session, names: list[str]) -> list[Declared]:
    """A name is TOPIC:SUBSCRIPTION, or either alone."""
    known = [it for it in declared(session) if it.settings.has_dead_letters]
    for word in names:
        if not any(word in (it.name, *it.name.split(":")) for it in known):
            raise BadInput(
                f"No subscription {word} has dead letters; use {', '.join(it.name for it in known) or 'topics'}."
            )
    return [it for it in known if all(word in (it.name, *it.name.split(":")) for word in names)]


def dead_letters(session: Session, names: list[str], limit: int | None, redrive: bool) -> Iterator[dict[str, Any]]:
    """With `redrive`, each goes back to its own subscription with all its attempts; without, it stays where it is."""
    for it in _chosen(session, names):
        with amqp.connected(session.amqp(it.vhost), None) as connection:
            channel, dead = connection.channel(), name(it.name, "dead")
            channel.confirm_delivery()
            # Only those that are there now: a message may fail again at once.
            count = channel.queue_declare(dead, passive=True).method.message_count
            for _ in range(min(count, limit or count)):
                method, properties, body = channel.basic_get(dead)
                if not method:
                    break
                headers = properties.headers or {}
                deaths = headers.get("x-death") or [{}]
                key = headers.get(KEY_HEADER) or next(iter(deaths[-1].get("routing-keys", ())), "")
                key = "" if key.startswith("mqdeploy-") else key
                properties.headers = {k: v for k, v in headers.items() if "death" not in k or not k.startswith("x-")}
                if redrive:
                    exchange = it.name if it.settings.ordered else name(it.name, "return")
                    channel.basic_publish(exchange, key, body, properties, mandatory=True)
                    channel.basic_ack(method.delivery_tag)
                yield {"vhost": it.vhost, "subscription": it.name, "id": properties.message_id, "key": key} | {
                    "bytes": len(body),
                    "body": body[:200].decode(errors="replace"),
                }
