"""Finds the queues behind a subscription. Their names tell what kind it is."""

import itertools
from typing import Any, Literal, NamedTuple

import pika

from deployer.client.message import ClientError, is_final
from deployer.topic_names import name

Kind = Literal["plain", "ordered", "once", "stream"]


class Source(NamedTuple):
    kind: Kind
    queues: tuple[str, ...] = ()


def find_source(connection: Any, own: str, *, history: bool) -> Source:
    def exists(what: str, declare: str = "queue_declare") -> bool:
        try:
            with connection.channel() as channel:
                getattr(channel, declare)(what, passive=True)
        except pika.exceptions.ChannelClosedByBroker as error:
            if error.reply_code != 404 or not is_final(error):
                raise
            return False
        return True

    if exists(own):
        kind: Kind = "stream" if history else "plain" if exists(name(own, "failed"), "exchange_declare") else "once"
        return Source(kind, (own,))
    if exists(broadcast := name(own, "broadcast")):
        return Source("stream", (broadcast,))
    if shards := tuple(itertools.takewhile(exists, (name(own, number) for number in itertools.count()))):
        return Source("ordered", shards)
    raise ClientError(f"There is no {own}; declare it under topics, and run `mqdeploy up`.")
