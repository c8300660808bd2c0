"""Compares the wanted definitions with the broker's."""

import json
import re
from collections.abc import Iterator
from typing import Any

from deployer.broker.definitions import ORDER, Body, Definitions, Key, flatten
from deployer.broker.queues import kinds_of
from deployer.plan.observed import SCRATCH_PREFIX, Seen, some
from deployer.plan.steps import Plan, Step, Wanted
from deployer.render.policies import PREFIX
from deployer.secrets.passwords import ALGORITHM_PREFIX

_SECRET_FIELDS = re.compile(r"uri$")


def converge(plan: Plan, wanted: Wanted, seen: Seen, prune: bool) -> None:
    state = wanted.layout.state
    if seen.definitions is None and state.formed:
        plan.notices.append("No broker serves, so users, queues and policies can be compared only once one does.")
        return
    have = seen.definitions or {}
    want = _with_bindings_due(wanted, have)
    steps = [step for key, body in want.items() if (step := _step_for(wanted, seen, key, body, have.get(key)))]
    plan.steps += sorted(steps, key=lambda step: ORDER[step.key.kind] if step.key else 0)
    outdated, plan.unmanaged = _extras(want, have)
    plan.steps += [Step("delete", str(key), "no longer part of the generated policies", key=key) for key in outdated]
    if prune:
        plan.steps += [_prune(seen, key) for key in plan.unmanaged]
        plan.unmanaged = []
    plan.refusals += _ties(want, seen)


def queues_at_stake(wanted: Wanted, have: Definitions, prune: bool) -> list[tuple[str, str]]:
    """The queues whose exact message counts the plan needs."""
    extras = set(_extras(wanted.definitions, have)[1]) if prune else set()
    return [
        (key.vhost, key.name)
        for key, body in have.items()
        if key.kind == "queue"
        and (wanted.definitions.get(key, body) != body or key in extras or Key("vhost", "", key.vhost) in extras)
    ]


def _with_bindings_due(wanted: Wanted, have: Definitions) -> Definitions:
    """A replacement that was cut short still owes the bindings that the spec doesn't declare."""
    due = flatten({"bindings": wanted.layout.state.bindings_due})
    return wanted.definitions | {key: body for key, body in due.items() if key not in have}


def _step_for(wanted: Wanted, seen: Seen, key: Key, body: Body, have: Body | None) -> Step | None:
    if have is None:
        return Step("create", str(key), "not in the broker", key=key, body=body)
    if key.kind == "user":
        algorithm = have["hashing_algorithm"].removeprefix(ALGORITHM_PREFIX)
        if wanted.logins[key.name].accepted_by(have["password_hash"], algorithm):
            body = body | {name: have[name] for name in ("password_hash", "hashing_algorithm")}
    if have == body:
        return None
    changes = "; ".join(_differences(have, body))
    if key.kind == "queue":
        types = have["arguments"]["x-queue-type"], body["arguments"]["x-queue-type"]
        better = "run `mqdeploy migrate`" if types == ("classic", "quorum") else "set the value in a policy"
        reason = (
            f"{changes}. A queue can't be changed, and replacing it deletes its {_holding(seen, [key])}. "
            f"To keep them, put the spec back, {better}, or use a new name"
        )
        return Step("replace", str(key), reason, "destructive", "delete-queue", key=key, body=body)
    if key.kind == "exchange":
        reason = (
            f"{changes}. An exchange can't be changed, and what is published while it is replaced is dropped. "
            "To avoid that, put the spec back or use a new name"
        )
        return Step("replace", str(key), reason, "destructive", "delete-exchange", key=key, body=body)
    return Step("update", str(key), changes, key=key, body=body)


def _differences(old: Body, new: Body) -> Iterator[str]:
    for name in dict.fromkeys((*old, *new)):
        before, after = old.get(name), new.get(name)
        if before == after or name == "hashing_algorithm":
            continue
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _differences(before, after)
        elif name == "password_hash" or _SECRET_FIELDS.search(name):
            yield f"{name.removesuffix('_hash')}: changed"
        else:
            yield f"{name}: {_shown(before)} -> {_shown(after)}"


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def _holding(seen: Seen, queues: list[Key]) -> str:
    counts = [seen.messages.get((key.vhost, key.name)) for key in queues]
    total = sum(filter(None, counts))
    return "messages, which could not be counted" if None in counts else f"{total} message{'s' * (total != 1)}"


def _extras(want: Definitions, have: Definitions) -> tuple[list[Key], list[Key]]:
    """What the spec doesn't mention: our own outdated policies, and the rest in an order fit for deleting."""
    outdated: list[Key] = []
    unmanaged: list[Key] = []
    passing = {
        (key.kind, key.vhost, key.name)
        for key, body in have.items()
        if key.kind in ("queue", "exchange") and key not in want and (body["auto_delete"] or not body["durable"])
    }
    for key, body in have.items():
        if key in want or (key.vhost and Key("vhost", "", key.vhost) not in want):
            continue
        if key.kind in ("policy", "operator_policy"):
            whole = key._replace(name=re.sub(r" \((quorum|classic|stream|exchange)\)$", "", key.name))
            (outdated if key.name.startswith(PREFIX) or whole in want else unmanaged).append(key)
        elif key.name.startswith(SCRATCH_PREFIX) or body.get("source", "").startswith(SCRATCH_PREFIX):
            continue  # made by another of our commands, or for a link from another cluster
        elif (body.get("destination_type", key.kind), key.vhost, key.name) not in passing:  # those come and go
            unmanaged.append(key)
    return outdated, sorted(unmanaged, key=lambda key: (-ORDER[key.kind], key))


def _prune(seen: Seen, key: Key) -> Step:
    doomed = [key] if key.kind == "queue" else []
    if key.kind == "vhost":
        doomed = [other for other in seen.definitions or () if other.kind == "queue" and other.vhost == key.name]
    if any(seen.messages.get((queue.vhost, queue.name)) != 0 for queue in doomed):
        reason = f"not in the spec, and it holds {_holding(seen, doomed)}"
        return Step("delete", str(key), reason, "destructive", "delete-queue", key=key)
    return Step("delete", str(key), "not in the spec" + ", and empty" * bool(doomed), "destructive", key=key)


def matching_policies(policies: list[Body], kind: str, name: str) -> list[Body]:
    """Those of the highest priority that match."""
    found = [it for it in policies if kind in kinds_of(it["apply-to"]) and re.search(it["pattern"], name)]
    top = max((it["priority"] for it in found), default=0)
    return [it for it in found if it["priority"] == top]


def policies_by_vhost(definitions: Definitions) -> dict[str, list[Body]]:
    policies: dict[str, list[Body]] = {}
    for key, body in definitions.items():
        if key.kind == "policy":
            policies.setdefault(key.vhost, []).append(body)
    return policies


def _ties(want: Definitions, seen: Seen) -> Iterator[str]:
    """Validation knows only the spec's queues; these are the ones that applications declared."""
    policies = policies_by_vhost(want)
    tied: dict[str, list[str]] = {}
    for queue in seen.queues or ():
        if Key("queue", queue.vhost, queue.name) not in want:
            found = matching_policies(policies.get(queue.vhost, []), queue.type, queue.name)
            if len(found) > 1:
                tied.setdefault(" and ".join(it["name"] for it in found), []).append(str(queue))
    for names, queues in tied.items():
        yield f"The policies {names} tie for {some(queues)}, and the broker would pick either; give one a higher priority."
