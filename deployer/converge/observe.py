"""Looks at a running cluster. It changes nothing."""

import base64
import contextlib
import csv
import json
import re
from collections.abc import Sequence
from typing import Any

from deployer.broker.definitions import Definitions, flatten, queue_type
from deployer.broker.management import Management, Rejected
from deployer.converge.data import is_blank
from deployer.converge.session import Session
from deployer.errors import Failure
from deployer.plan.observed import SCRATCH_PREFIX, Condition, NodeView, QueueView, Seen
from deployer.render.layout import Balancer, Broker
from deployer.waiting import each, together

PATIENCE = 4  # for a part that may be down
_QUEUE_FIELDS = (
    "vhost,name,type,node,state,members,online,slave_nodes,synchronised_slave_nodes,"
    "policy,effective_policy_definition,arguments,durable,exclusive"
)
# Quorum queues answer list_queues and the API from statistics that lag by seconds; their state machine doesn't.
_COUNT = """
io:format("~s~n", [rabbit_json:encode([try
    {ok, Q} = rabbit_amqqueue:lookup(rabbit_misc:r(Vhost, queue, Name)),
    case amqqueue:get_type(Q) of
        rabbit_classic_queue -> [{messages, N}] = rabbit_amqqueue:info(Q, [messages]), true = is_integer(N), N;
        rabbit_quorum_queue ->
            {ok, _, Leader} = ra:members(amqqueue:get_pid(Q)),
            {ok, #{machine := Machine}, _} = ra:member_overview(Leader),
            maps:get(num_messages, Machine)
    end catch _:_ -> null end || [Vhost, Name] <- rabbit_json:decode(base64:decode("%s"))])]).
"""


def observe(session: Session, *, definitions: bool = False) -> Seen:
    layout = session.layout
    seen = Seen(session.views)
    brokers = layout.brokers + layout.leaving

    def inside() -> None:
        views = each(lambda broker: node_view(session, broker), brokers)
        seen.nodes = {broker.service: view for broker, view in zip(brokers, views, strict=True)}
        if serving := serving_brokers(session, seen):
            apis = [session.api(broker) for broker in serving]
            jobs = [lambda: _queues(seen, apis)]
            jobs += [lambda: _definitions(seen, apis[-1]), lambda: _flags(seen, apis[0])] * definitions
            together(*jobs)

    def outside(balancer: Balancer) -> None:
        holds, seen.backends[balancer.name] = together(
            lambda: holds_vip(session, balancer), lambda: healthy_backends(session, balancer)
        )
        seen.holders += [balancer.name] * holds

    together(inside, lambda: each(outside, layout.balancers))
    seen.holders.sort()
    return seen


def serving_brokers(session: Session, seen: Seen) -> list[Broker]:
    """The best connected first."""
    layout = session.layout
    serving = [it for it in layout.brokers + layout.leaving if seen.nodes[it.service].condition == "serving"]
    return sorted(serving, key=lambda broker: -len(seen.nodes[broker.service].running))


def live_apis(session: Session) -> list[Management]:
    """The brokers that answer, for a command that needs no full observation."""

    def answering(broker: Broker) -> Management | None:
        with contextlib.suppress(Failure):
            session.api(broker).get("whoami", timeout=2)
            return session.api(broker)
        return None

    if apis := list(filter(None, each(answering, session.layout.brokers))):
        return apis
    raise Failure(f"No broker of {session.project.name} answers; see `mqdeploy status`.")


def node_view(session: Session, broker: Broker, patience: float = PATIENCE) -> NodeView:
    host = session.views[broker.host]
    container = host.containers.get(broker.service)
    if host.error:
        return NodeView("unreachable")
    version = container.labels["mqdeploy.version"] if container else ""
    if container and container.status == "paused":
        return NodeView("frozen", version=version)
    if not container or not container.running:
        return NodeView("stopped" if container else "absent", version=version, blank=is_blank(session, broker))
    api = session.api(broker)
    try:
        api.get("whoami", timeout=patience / 2)
        nodes, alarms, vhosts = together(
            lambda: api.get("nodes", columns="name,running,partitions", timeout=3 * patience),
            lambda: api.failing("local-alarms", 3 * patience),
            lambda: (api.failing("virtual-hosts", 3 * patience) or {}).get("virtual-hosts", ()),
        )
    except Failure as error:
        if isinstance(error, Rejected) and error.status == 401 and session.state.formed:
            return NodeView("locked-out", version=version)
        condition = _ask_inside(session, broker)
        if condition == "unmanageable" and patience == PATIENCE:  # it may be slow, or have only just booted
            return node_view(session, broker, 4 * PATIENCE)
        blank = condition == "starting" and is_blank(session, broker)
        return NodeView(condition, version=version, blank=blank, detail=str(error))
    return NodeView(
        "serving",
        members=frozenset(node["name"] for node in nodes),
        running=frozenset(node["name"] for node in nodes if node.get("running")),
        partitions=tuple(peer for node in nodes if node["name"] == broker.node for peer in node.get("partitions", ())),
        alarms=tuple(f"{broker.node} has a {alarm['resource']} alarm" for alarm in (alarms or {}).get("alarms", ())),
        stopped_vhosts=tuple(name for name in vhosts if not name.startswith(SCRATCH_PREFIX)),
        version=version,
    )


def _ask_inside(session: Session, broker: Broker) -> Condition:
    """A broker that serves must never be restarted only because we can't reach its API."""
    # Only pause_minority's own watcher may start a node that it has paused.
    question = "{rabbit_boot_state:get(), rabbit:is_serving() orelse is_pid(whereis(rabbit_outside_app_process))}."
    try:
        answer = session.ctl(broker, "rabbitmqctl", "eval", question, timeout=5 * PATIENCE).text.strip()
    except Failure:
        return "starting"
    if answer != "{ready,true}":
        known: dict[str, Condition] = {"{ready,false}": "drained", "{stopped,false}": "idle"}
        return known.get(answer, "starting")
    return "unmanageable"


def list_queues(api: Management, vhost: str | None = None, *, thorough: bool = False) -> list[QueueView]:
    """Without `vhost`, those of all but the scratch vhosts.

    The statistics can be minutes out of date after a partition, so none are used. A replica counts as online if its
    node runs; `thorough` asks each replica itself, which is slow with many queues.
    """
    path = ("queues/{}", vhost) if vhost else ("queues",)
    queues = api.get(*path, columns=_QUEUE_FIELDS, disable_stats="true", timeout=120)
    queues = [raw for raw in queues if vhost or not raw["vhost"].startswith(SCRATCH_PREFIX)]
    if thorough:
        # This may wait on a replica that is restarting, and asking again is quicker.
        patience = 2 * PATIENCE + len(queues) / 20
        asked = api.get(
            *path, columns="vhost,name,online", disable_stats="true", enable_queue_totals="true", timeout=patience
        )
        online = {(raw["vhost"], raw["name"]): raw["online"] for raw in asked if isinstance(raw.get("online"), list)}
        queues = [raw | {"online": online.get((raw["vhost"], raw["name"]), raw.get("online"))} for raw in queues]
    settings = {}
    if any(raw.get("policy") and "effective_policy_definition" not in raw for raw in queues):  # older versions
        settings = {(policy["vhost"], policy["name"]): policy["definition"] for policy in api.get("policies")}
    return [_queue_view(raw, settings.get((raw["vhost"], raw.get("policy")), {})) for raw in queues]


def _queue_view(raw: dict[str, Any], settings: dict[str, Any]) -> QueueView:
    kind, leader = queue_type(raw), raw.get("node", "")
    members, online = raw.get("members") or [leader], raw.get("online") or []
    if kind == "classic":
        members = [leader, *(raw.get("slave_nodes") or ())]
        running = raw.get("state") not in ("down", "crashed", "stopped")
        online = [leader, *(raw.get("synchronised_slave_nodes") or ())] if running else []
    return QueueView(
        vhost=raw["vhost"],
        name=raw["name"],
        type=kind,
        leader=leader,
        members=tuple(members),
        online=tuple(online),
        mirrored="slave_nodes" in raw and not raw["exclusive"],
        policy=raw.get("policy") or None,
        settings=raw.get("effective_policy_definition") or settings,
        arguments=raw.get("arguments") or {},
        durable=raw["durable"],
        exclusive=raw["exclusive"],
    )


def _critical(api: Management) -> list[dict[str, str]]:
    try:
        return list((api.failing("node-is-quorum-critical") or {}).get("queues", ()))
    except Rejected:  # it crashes on a node that the stream coordinator has not reached yet
        return []


def _queues(seen: Seen, apis: list[Management]) -> None:
    with contextlib.suppress(Failure):  # health reports it
        queues, lists = together(lambda: list_queues(apis[0]), lambda: each(_critical, apis))
        # A queue that seems to have a replica to spare, and has none, has lost one on a running node.
        critical = {(it["virtual_host"], it["name"]) for found in lists for it in found}
        doubt = any((it.vhost, it.name) in critical and len(it.online) > len(it.members) // 2 + 1 for it in queues)
        seen.queues = list_queues(apis[0], thorough=True) if doubt else queues


def read_definitions(api: Management) -> Definitions:
    return flatten(api.get("definitions", timeout=120))


def _definitions(seen: Seen, api: Management) -> None:
    seen.definitions = read_definitions(api)


def _flags(seen: Seen, api: Management) -> None:
    flags = api.get("feature-flags", columns="name,state,stability")
    seen.disabled_flags = {flag["name"]: flag["stability"] for flag in flags if flag["state"] != "enabled"}


def count_messages(session: Session, broker: Broker, queues: Sequence[tuple[str, str]]) -> list[int | None]:
    """Exact counts, unacknowledged messages included. None for a stream, or a queue that doesn't answer."""
    if not queues:
        return []
    script = _COUNT % base64.b64encode(json.dumps(queues).encode()).decode()
    counts: list[int | None] = json.loads(
        session.ctl(broker, "rabbitmqctl", "eval", stdin=script.encode()).text.split()[0]
    )
    return counts


def holds_vip(session: Session, balancer: Balancer) -> bool:
    """By the kernel's word: a Keepalived that was killed leaves the address behind."""
    containers = session.views[balancer.host].containers
    boxes = [containers.get(name or "") for name in (balancer.keepalived, balancer.haproxy)]
    box = next((box for box in boxes if box and box.running), None)
    if not (vip := session.layout.vip) or not box:
        return False
    routes = session.dockers[balancer.host].attempt("exec", box.name, "cat", "/proc/net/fib_trie", timeout=20).text
    return bool(re.search(rf"-- {re.escape(vip)}\n(\s+/.*\n)*?\s+/32 host LOCAL", routes))


def healthy_backends(session: Session, balancer: Balancer) -> frozenset[str] | None:
    container = session.views[balancer.host].containers.get(balancer.haproxy)
    if not container or not container.running:
        return None
    try:
        with contextlib.closing(session.stats(balancer)) as stats:
            rows = csv.DictReader(stats.fetch("GET", "/;csv", timeout=PATIENCE / 2).decode().splitlines())
    except Failure:
        return None
    return frozenset(row["svname"] for row in rows if row["# pxname"] == "brokers" and row["status"].startswith("UP"))
