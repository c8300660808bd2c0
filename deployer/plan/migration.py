"""Which classic queues can become quorum queues, and as what."""

from dataclasses import dataclass

from deployer.broker.definitions import Body, Definitions, Key
from deployer.broker.queues import CLASSIC_ONLY_ARGUMENTS, overflow_for
from deployer.plan.observed import SCRATCH_PREFIX
from deployer.spec.model import Spec

WHAT_CLIENTS_NOTICE = (
    "Clients must be stopped, and are kept out of these vhosts until it is done.",
    "Afterwards a client must not declare these queues with x-queue-mode, or use global prefetch on them.",
    "Messages keep their order, body and properties. Their time to live starts again, and they arrive with the "
    "queue's name as their routing key.",
)


@dataclass(frozen=True)
class MigrationPlan:
    queues: list[Key]
    left: dict[Key, str]  # with the reason


def plan_migration(spec: Spec, have: Definitions, vhost: str | None) -> MigrationPlan:
    queues, left = [], {}
    for key, body in have.items():
        ours = any(name.startswith(SCRATCH_PREFIX) for name in (key.vhost, key.name))
        if (
            key.kind == "queue"
            and body["arguments"]["x-queue-type"] == "classic"
            and vhost in (None, key.vhost)
            and not ours
        ):
            if reason := _obstacle(spec, key, body):
                left[key] = reason
            else:
                queues.append(key)
    return MigrationPlan(sorted(queues), left)


def _obstacle(spec: Spec, key: Key, body: Body) -> str | None:
    if not body["durable"] or body["auto_delete"]:
        return "a quorum queue is always durable and never auto-delete"
    if "x-max-priority" in body["arguments"]:
        return "a quorum queue has no x-max-priority"
    if key.name.startswith("amq."):
        return "the broker named it"
    vhost = spec.vhosts.get(key.vhost)
    queue = vhost.queues.get(key.name) if vhost else None
    if vhost and queue and (queue.type or queue.arguments.get("x-queue-type", vhost.default_queue_type)) == "classic":
        return "the spec asks for a classic queue"
    return None


def as_quorum(queue: Body) -> Body:
    arguments = {key: value for key, value in queue["arguments"].items() if key not in CLASSIC_ONLY_ARGUMENTS}
    if "x-overflow" in arguments:
        arguments["x-overflow"] = overflow_for("quorum", arguments["x-overflow"])
    return queue | {"arguments": arguments | {"x-queue-type": "quorum"}}
