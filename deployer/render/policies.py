"""Builds the policies that the broker gets.

Only one policy applies to a queue, and only if the queue's type takes all its keys. So each of the user's policies is
split by type, and replication and the no-loss defaults are merged into every part.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from deployer.broker.queues import APPLY_TO, OPERATOR_KEYS
from deployer.spec.project import Project
from deployer.spec.references import keys_for, winners
from deployer.spec.topology import Policy, Vhost

PREFIX = "mqdeploy-"
FALLBACK = f"{PREFIX}fallback"
LOWEST, HIGHEST = -1000, 1_000_000_000
# Keys that single objects, by kind and name, need on top of whichever policy matches them.
Extras = defaultdict[tuple[str, str], dict[str, Any]]


@dataclass(frozen=True)
class Built:
    name: str
    pattern: str
    apply_to: str
    priority: int
    definition: dict[str, Any]


def safe_defaults(project: Project, kind: str) -> dict[str, Any]:
    """What every queue of this type gets, unless a policy in the spec sets the same key."""
    keys: dict[str, Any] = {}
    if kind in ("quorum", "classic"):
        keys["overflow"] = "reject-publish"
    if kind == "quorum":
        keys |= {"dead-letter-strategy": "at-least-once", "target-group-size": project.quorum_replicas}
        # 3.13 has no word for "unlimited", but its queues must not meet 4.x's default of 20 during an upgrade.
        keys["delivery-limit"] = -1 if project.spec.series.delivery_limit else 2**31 - 1
    if kind == "stream":
        keys["initial-cluster-size"] = project.quorum_replicas
    if kind == "classic" and project.spec.mirrored:
        keys |= {"ha-mode": "exactly", "ha-params": project.replicas, "ha-sync-mode": "automatic"}
        keys |= {"ha-promote-on-failure": "when-synced", "ha-promote-on-shutdown": "when-synced"}
    return keys


def fallback_policy(project: Project) -> dict[str, Any]:
    """The operator policy that the broker itself gives to vhosts made outside the spec."""
    kind = "classic" if project.spec.mirrored else "quorum"
    allowed = OPERATOR_KEYS | {"ha-mode", "ha-params", "ha-sync-mode"}
    return {key: value for key, value in safe_defaults(project, kind).items() if key in allowed}


def policies_of(project: Project, vhost: Vhost, extras: Extras) -> Iterator[Built]:
    for kind in ("quorum", "classic", "stream"):
        yield Built(f"{PREFIX}{kind}", ".*", APPLY_TO[kind], LOWEST, safe_defaults(project, kind))
    for name, policy in vhost.policies.items():
        for title, kind, keys in _parts(project, vhost, name, policy):
            yield Built(title, policy.pattern, APPLY_TO[kind], policy.priority, safe_defaults(project, kind) | keys)
    for (kind, name), extra in extras.items():
        usual = next((keys_for(vhost.policies[title], kind) for title in winners(vhost.policies, kind, name)), {})
        definition = safe_defaults(project, kind) | usual | extra
        yield Built(f"{PREFIX}{kind}-{name}", f"^{re.escape(name)}$", APPLY_TO[kind], HIGHEST, definition)


def operator_policies_of(project: Project, vhost: Vhost) -> Iterator[Built]:
    for name, policy in vhost.operator_policies.items():
        for title, kind, keys in _parts(project, vhost, name, policy):
            yield Built(title, policy.pattern, APPLY_TO[kind], policy.priority, keys)


def _parts(project: Project, vhost: Vhost, name: str, policy: Policy) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The part for the vhost's usual queue type keeps the policy's name."""
    kinds = [
        kind for kind in dict.fromkeys((project.spec.default_queue_type(vhost), *APPLY_TO)) if keys_for(policy, kind)
    ]
    for kind in kinds:
        yield name if kind == kinds[0] else f"{name} ({kind})", kind, keys_for(policy, kind)


def overflow_extras(project: Project, vhost: Vhost, extras: Extras) -> None:
    """For a quorum queue, our policy would win over what its arguments ask for."""
    for name, queue in vhost.queues.items():
        chosen = queue.arguments.get("x-overflow", "reject-publish")
        if chosen != "reject-publish" and project.spec.queue_type(vhost, queue) == "quorum":
            extras["quorum", name] |= {"overflow": chosen, "dead-letter-strategy": "at-most-once"}
