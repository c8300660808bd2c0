"""Creates, changes and deletes what is inside the broker."""

import itertools
import json
from collections.abc import Iterable, Sequence

from deployer.broker.definitions import Body, Definitions, Key, as_export, flatten
from deployer.broker.management import Management, Rejected
from deployer.converge.observe import count_messages, serving_brokers
from deployer.converge.run import Run
from deployer.errors import Failure
from deployer.plan.steps import Step
from deployer.render.policies import FALLBACK
from deployer.waiting import each

# Each needs those before it. Policies precede queues, so that none is ever without; users come last, so that no
# client gets in before the rest stands.
_STAGES = (
    ("vhost",),
    ("policy", "operator_policy", "vhost_limits", "exchange"),
    ("queue",),
    ("binding", "user"),
    ("permission", "topic_permission", "parameter"),
)
_PATHS = {
    "vhost": "vhosts/{name}",
    "user": "users/{name}",
    "permission": "permissions/{vhost}/{name}",
    "topic_permission": "topic-permissions/{vhost}/{name}/{detail}",
    "policy": "policies/{vhost}/{name}",
    "operator_policy": "operator-policies/{vhost}/{name}",
    "vhost_limits": "parameters/vhost-limits/{vhost}/{name}",
    "parameter": "parameters/{detail}/{vhost}/{name}",
    "exchange": "exchanges/{vhost}/{name}",
    "queue": "queues/{vhost}/{name}",
}


def put_all(apis: Sequence[Management], objects: Definitions) -> None:
    """The broker works through one import in sequence, so several go at once, spread over the nodes."""
    for kinds in _STAGES:
        items = [(key, body) for key, body in objects.items() if key.kind in kinds]
        size = min(max(len(items) // 12 + 1, 1 if "queue" in kinds else 20), 500)
        chunks = [items[start : start + size] for start in range(0, len(items), size)]
        # A node that has just stored a vhost may not have started it elsewhere; the first one has.
        spread = apis if "queue" in kinds or "binding" in kinds else apis[:1]
        each(lambda pair: _import(*pair), zip(itertools.cycle(spread), chunks), limit=12)
        for key, _ in items:
            if key.kind == "vhost":
                apis[0].delete("operator-policies/{}/{}", key.name, FALLBACK)


def _import(api: Management, items: list[tuple[Key, Body]]) -> None:
    try:
        api.call("POST", "definitions", body=as_export(items), timeout=300)
    except Rejected as error:
        if len(items) == 1:
            reason = str(error).partition("/api/definitions: ")[2]
            raise Failure(f"The broker refused the {items[0][0]}: {reason}; correct it in the spec.") from None
        for item in items:  # to name the one at fault
            _import(api, [item])


def delete(api: Management, key: Key) -> None:
    if key.kind != "binding":
        fields = [name for name in _PATHS[key.kind].split("/") if name.startswith("{")]
        path = _PATHS[key.kind].format(vhost="{}", name="{}", detail="{}")
        api.delete(path, *(getattr(key, field.strip("{}")) for field in fields))
        return
    source, into, _, _ = json.loads(key.detail)
    path, names = f"bindings/{{}}/e/{{}}/{into[0]}/{{}}", (key.vhost, source, key.name)
    for binding in api.get(path, *names):
        if key in flatten({"bindings": [binding]}):
            api.delete(f"{path}/{{}}", *names, binding["properties_key"])


def apply(run: Run, steps: list[Step]) -> None:
    session, state, have = run.session, run.session.state, run.seen.definitions or {}
    apis = [session.api(broker) for broker in serving_brokers(session, run.seen)]
    if replaced := [step.key for step in steps if step.action == "replace" and step.key]:
        state.bindings_due += bindings_of(have, replaced)
        session.save()
        for key in replaced:
            delete(apis[0], key)
    changes = {step.key: step.body for step in steps if step.key and step.body}
    put_all(apis, changes | flatten({"bindings": state.bindings_due}))
    for key, body in changes.items():
        if key.kind == "user" and key in have:  # an import only ever adds limits
            for limit in have[key]["limits"].keys() - body["limits"].keys():
                apis[0].delete("user-limits/{}/{}", key.name, limit)
    if state.bindings_due:
        state.bindings_due = []
        session.save()
    doomed = [step.key for step in steps if step.action == "delete" and step.key]
    for kind, keys in itertools.groupby(doomed, lambda key: key.kind):
        for batch in _batches(list(keys), 50):
            if kind in ("queue", "vhost") and "delete-queue" not in run.allow:
                _require_empty(run, batch)
            each(lambda key: delete(apis[0], key), batch, limit=8)


def _batches(keys: list[Key], size: int) -> Iterable[list[Key]]:
    return (keys[start : start + size] for start in range(0, len(keys), size))


def _require_empty(run: Run, keys: list[Key]) -> None:
    """They were empty when the plan was made, but that is a while ago."""
    broker = serving_brokers(run.session, run.seen)[0]
    queues = [(key.vhost, key.name) for key in keys if key.kind == "queue"]
    for key in keys:
        if key.kind == "vhost":
            queues += [
                (key.name, it["name"]) for it in run.session.api(broker).get("queues/{}", key.name, columns="name")
            ]
    for (vhost, name), count in zip(queues, count_messages(run.session, broker, queues), strict=True):
        if count != 0:
            raise Failure(
                f"queue {name} in {vhost} is no longer empty, and was kept. To delete it, add --allow delete-queue."
            )


def bindings_of(definitions: Definitions, keys: list[Key]) -> list[Body]:
    """The bindings that go when these queues and exchanges do."""
    ends = {(key.kind, key.vhost, key.name) for key in keys}
    return [
        body
        for key, body in definitions.items()
        if key.kind == "binding"
        and ends & {(body["destination_type"], key.vhost, key.name), ("exchange", key.vhost, body["source"])}
    ]
