"""What must hold just before a broker is taken out."""

from deployer.converge.observe import list_queues, node_view
from deployer.converge.session import Session
from deployer.errors import Failure
from deployer.plan.observed import some
from deployer.render.layout import Broker
from deployer.waiting import each, telling, until_clear


def await_expendable(session: Session, broker: Broker, *, ignore_alarms: bool = False) -> None:
    """Wait until every replicated queue can do without this broker."""
    patience = session.project.spec.rabbitmq.sync_timeout / 1000
    obstacles = telling(f"Waiting to take {broker.service} out", lambda: _obstacles(session, broker, ignore_alarms))
    if found := until_clear(obstacles, patience, 0.25):
        raise Failure(
            f"{broker.service} can't be taken out, after waiting {patience:.0f} s: {'; '.join(found)}. It was left "
            "running; mend that, or raise rabbitmq.sync_timeout, and run the command again."
        )


def _obstacles(session: Session, broker: Broker, ignore_alarms: bool) -> list[str]:
    try:
        return _look(session, broker, ignore_alarms)
    except Failure as error:  # in doubt, wait
        return [str(error)]


def _look(session: Session, broker: Broker, ignore_alarms: bool) -> list[str]:
    layout = session.layout
    brokers = [broker, *(it for it in layout.brokers if it != broker and not layout.is_drained(it.service))]
    views = each(lambda it: node_view(session, it), brokers)
    found = [
        f"{it.service} is {view.condition}"
        for it, view in zip(brokers, views, strict=True)
        if view.condition != "serving"
    ]
    found += [alarm for view in views for alarm in view.alarms if not ignore_alarms]
    if found or len(views[0].members) == 1:
        return found
    if any(not {it.node for it in brokers} <= view.running or view.partitions for view in views):
        return ["the brokers don't all see each other"]
    api = session.api(broker)
    if critical := (api.failing("node-is-quorum-critical") or {}).get("queues"):
        # One with fewer than three replicas can never do without; it pauses, and loses nothing.
        sizes = {(queue.vhost, queue.name): len(queue.members) for queue in list_queues(api)}
        members = len(views[0].members)
        blocking = [it for it in critical if sizes.get((it["virtual_host"], it["name"]), members) >= 3]
        found += [f"no spare replica for {_names(blocking)}"] * bool(blocking)
    if views[0].version.startswith("3.") and (critical := api.failing("node-is-mirror-sync-critical")):
        found.append(f"no synchronised mirror for {_names(critical['queues'])}")
    return found


def _names(queues: list[dict[str, str]]) -> str:
    return some(f"{queue['name']} in {queue['virtual_host']}" for queue in queues)
