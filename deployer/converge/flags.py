"""Enables feature flags, once the queues are ready for them."""

from deployer.converge.observe import live_apis
from deployer.converge.run import Run
from deployer.errors import Failure
from deployer.plan.steps import Step
from deployer.waiting import telling, until_clear

# A quorum queue switches to its new version some time after the last broker's upgrade. A flag that is enabled before
# that makes channels send it commands that it doesn't know, which it confirms and drops.
_LAGGING = """
io:format("~ts", [[[element(4, amqqueue:get_name(Q)), 10] || Q <- rabbit_amqqueue:list(),
    amqqueue:get_type(Q) == rabbit_quorum_queue,
    try {ok, _, Leader} = ra:members(amqqueue:get_pid(Q)),
        {ok, #{effective_machine_version := Version}, _} = ra:member_overview(Leader),
        Version < rabbit_fifo:version()
    catch _:_ -> true end]]).
"""


def enable(run: Run, steps: list[Step]) -> None:
    session = run.session

    def lagging() -> list[str]:
        said = session.ctl(session.layout.brokers[0], "rabbitmqctl", "eval", stdin=_LAGGING.encode()).text
        return said.strip().splitlines()[:-1]  # the last line is eval's own "ok"

    patience = session.project.spec.rabbitmq.sync_timeout / 1000
    if names := until_clear(telling("Waiting for queues to reach the new version", lagging), patience, 0.5):
        raise Failure(
            f"These queues still run their old version, so no flag was enabled: {', '.join(names)}. Run up again."
        )
    for step in steps:
        live_apis(session)[0].call("PUT", "feature-flags/{}/enable", step.target, body={}, timeout=900)
        if step.target == "khepri_db":
            session.state.khepri = True
            session.save()
