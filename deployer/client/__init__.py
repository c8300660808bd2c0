"""Publish to and consume from the topics that a spec declares. It needs pika and nothing else of mqdeploy."""

from deployer.client.handlers import AllowApps, Dispatcher, DropDuplicates, Filter
from deployer.client.message import ACCEPT, REJECT, RETRY, ClientError, Message, Outcome
from deployer.client.outbox import Outbox
from deployer.client.publisher import Publisher
from deployer.client.subscriber import Subscriber

__all__ = [
    "ACCEPT",
    "REJECT",
    "RETRY",
    "AllowApps",
    "ClientError",
    "Dispatcher",
    "DropDuplicates",
    "Filter",
    "Message",
    "Outbox",
    "Outcome",
    "Publisher",
    "Subscriber",
]
