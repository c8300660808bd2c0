"""Which policy keys and arguments each kind of object understands."""

from typing import Any, Literal, get_args

QueueType = Literal["quorum", "classic", "stream"]

MIRROR_KEYS = frozenset(
    {"ha-mode", "ha-params", "ha-sync-mode", "ha-sync-batch-size", "ha-promote-on-shutdown", "ha-promote-on-failure"}
)
_FEDERATION = {"federation-upstream", "federation-upstream-set"}
_QUEUE = _FEDERATION | {
    "consumer-timeout",
    "dead-letter-exchange",
    "dead-letter-routing-key",
    "expires",
    "max-length",
    "max-length-bytes",
    "message-ttl",
    "overflow",
}

# One key from outside its set makes the broker skip the whole policy for that object, silently.
POLICY_KEYS = {
    "quorum": _QUEUE
    | {"dead-letter-strategy", "delivery-limit", "queue-leader-locator", "target-group-size"}
    | {"max-in-memory-bytes", "max-in-memory-length", "consumer-disconnected-timeout"}
    | {"delayed-retry-max", "delayed-retry-min", "delayed-retry-type"},
    "classic": _QUEUE | {"queue-master-locator", "queue-mode", "queue-version"},
    "stream": {"initial-cluster-size", "max-age", "max-length-bytes", "queue-leader-locator"}
    | {"stream-filter-size-bytes", "stream-max-segment-size-bytes"},
    "exchange": _FEDERATION | {"alternate-exchange"},
}
KNOWN_POLICY_KEYS = frozenset().union(*POLICY_KEYS.values())
OPERATOR_KEYS = frozenset(
    {"expires", "message-ttl", "max-length", "max-length-bytes", "max-in-memory-length", "max-in-memory-bytes"}
    | {"delivery-limit", "queue-version", "overflow", "target-group-size"}
)
APPLY_TO = {"quorum": "quorum_queues", "classic": "classic_queues", "stream": "streams", "exchange": "exchanges"}

# Without the x- that marks an argument.
NUMBER_KEYS = frozenset(
    {"consumer-timeout", "delivery-limit", "expires", "initial-cluster-size", "max-in-memory-bytes", "max-length"}
    | {"max-in-memory-length", "max-length-bytes", "max-priority", "message-ttl", "queue-version"}
    | {"quorum-initial-group-size", "stream-filter-size-bytes", "stream-max-segment-size-bytes", "target-group-size"}
)
ARGUMENTS = frozenset(
    f"x-{key}"
    for key in KNOWN_POLICY_KEYS | NUMBER_KEYS | {"queue-type", "quorum-target-group-size", "single-active-consumer"}
)
CHOICES = {
    "dead-letter-strategy": ("at-least-once", "at-most-once"),
    "overflow": ("drop-head", "reject-publish", "reject-publish-dlx"),
    "queue-type": get_args(QueueType),
}
CLASSIC_ONLY_ARGUMENTS = frozenset({"x-max-priority", "x-queue-mode", "x-queue-version", "x-queue-master-locator"})

BUILT_IN_EXCHANGES = frozenset(
    {"amq.direct", "amq.fanout", "amq.headers", "amq.match", "amq.topic"}
    | {"amq.rabbitmq.trace", "amq.rabbitmq.event", "amq.rabbitmq.log"}
)
EXCHANGE_PLUGINS = {
    "direct": None,
    "fanout": None,
    "topic": None,
    "headers": None,
    "x-local-random": None,
    "x-consistent-hash": "rabbitmq_consistent_hash_exchange",
    "x-jms-topic": "rabbitmq_jms_topic_exchange",
    "x-modulus-hash": "rabbitmq_sharding",
    "x-random": "rabbitmq_random_exchange",
    "x-recent-history": "rabbitmq_recent_history_exchange",
}


def kinds_of(apply_to: str) -> list[str]:
    """The kinds of object that a policy's `apply-to` covers."""
    return [
        kind
        for kind, exact in APPLY_TO.items()
        if apply_to in ("all", exact) or (apply_to == "queues" and kind != "exchange")
    ]


def overflow_for(kind: str, overflow: Any) -> Any:
    """A quorum queue would take reject-publish-dlx for drop-head."""
    return "reject-publish" if (kind, overflow) == ("quorum", "reject-publish-dlx") else overflow
