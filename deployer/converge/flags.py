"""Enables feature flags, once the queues are ready for them."""

from deployer.converge.observe import live_apis
from deployer.converge.run import Run
from deployer.errors import Failure
from deployer.plan.steps import Step
from deployer.plan.upgrade import KHEPRI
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

# Every node runs the move to Khepri, and a late one empties the lookup tables for a moment after they have come into
# use. A message routed then is confirmed and dropped, and before 4.2.7 a vhost that looks itself up then deletes its
# classic queues. So clients and vhosts stand still meanwhile. The brokers see this through even if mqdeploy dies.
_MOVE_TO_KHEPRI = """
Mover = self(),
Hold = fun() ->
    Watch = monitor(process, Mover),
    Vhosts = [Pid || {_, Sup, _, _} <- supervisor:which_children(rabbit_vhost_sup_sup),
                     {rabbit_vhost_process, Pid, _, _} <- supervisor:which_children(Sup)],
    rabbit_maintenance:suspend_all_client_listeners(),
    Held = Vhosts ++ rabbit_networking:local_connections() ++ rabbit_networking:local_non_amqp_connections()
        ++ rabbit_channel:list_local(),
    [catch sys:suspend(Pid) || Pid <- Held],
    Mover ! {held, self()},
    receive moved -> ok; {'DOWN', Watch, _, _, _} -> ok end,
    catch rabbit_khepri:fence(600000),
    [catch sys:resume(Pid) || Pid <- Held],
    rabbit_maintenance:resume_all_client_listeners()
end,
Holders = [spawn_monitor(Node, Hold) || Node <- rabbit_nodes:list_running()],
[receive {held, Pid} -> ok; {'DOWN', Ref, _, _, Why} -> error(Why) end || {Pid, Ref} <- Holders],
ok = rabbit_feature_flags:enable(khepri_db),
[Pid ! moved || {Pid, _} <- Holders],
[receive {'DOWN', Ref, _, _, Why} -> normal = Why end || {_, Ref} <- Holders].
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
        if step.target == KHEPRI:
            session.ctl(session.layout.brokers[0], "rabbitmqctl", "eval", stdin=_MOVE_TO_KHEPRI.encode(), timeout=1800)
            session.state.khepri = True
            session.save()
        else:
            live_apis(session)[0].call("PUT", "feature-flags/{}/enable", step.target, body={}, timeout=900)
