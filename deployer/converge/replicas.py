"""Gives quorum queues and streams the replicas that the plan asks for."""

from functools import partial

from deployer.broker.definitions import Body
from deployer.broker.management import Rejected
from deployer.converge.observe import serving_brokers
from deployer.converge.run import Run
from deployer.converge.session import Session
from deployer.errors import Failure
from deployer.plan.steps import Step
from deployer.render.layout import Broker
from deployer.waiting import each, until_clear


def apply(run: Run, steps: list[Step]) -> None:
    session = run.session
    broker, patience = serving_brokers(session, run.seen)[0], session.project.spec.rabbitmq.sync_timeout / 1000
    by_queue: dict[str, list[Body]] = {}
    for step in steps:
        assert step.body
        by_queue.setdefault(step.target, []).append(step.body)

    def one_queue(target: str) -> None:
        for change in by_queue[target]:  # a queue takes one change of members at a time
            if errors := until_clear(partial(_attempt, session, broker, change), min(patience, 60), 0.5):
                raise Failure(f"The replicas of {target} could not be changed: {errors[0]}")

    each(one_queue, by_queue, limit=4)
    nodes = {change["node"] for changes in by_queue.values() for change in changes if change["add"]}
    grown = [it for it in session.layout.brokers if it.node in nodes]
    for late in each(lambda it: until_clear(partial(_syncing, session, it), patience, 1), grown):
        if late:
            raise Failure(f"New replicas are still catching up; run up again later. {late[0]}")


def _attempt(session: Session, broker: Broker, change: Body) -> list[str]:
    api, place, node = session.api(broker), (change["vhost"], change["name"]), change["node"]
    try:
        queue = api.get("queues/{}/{}", *place, disable_stats="true")
        is_member = node in queue.get("members", ())
        for verb in ["delete"] * (change["drop"] and is_member) + ["add"] * (
            change["add"] and (change["drop"] or not is_member)
        ):
            if change["type"] == "stream":
                session.ctl(broker, "rabbitmq-streams", f"{verb}_replica", "-p", place[0], "--", place[1], node)
            else:
                method = "POST" if verb == "add" else "DELETE"
                api.call(method, f"queues/quorum/{{}}/{{}}/replicas/{verb}", *place, body={"node": node}, timeout=120)
    except Failure as error:
        return [] if isinstance(error, Rejected) and error.status == 404 else [str(error)]  # 404: deleted meanwhile
    return []


def _syncing(session: Session, broker: Broker) -> list[str]:
    try:
        session.ctl(broker, "rabbitmq-diagnostics", "check_if_new_quorum_queue_replicas_have_finished_initial_sync")
    except Failure as error:
        return [str(error)]
    return []
