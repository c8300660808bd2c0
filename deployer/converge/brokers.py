"""Applies the steps that change brokers and their membership."""

import json
import logging
import ssl

from deployer.converge import containers, data
from deployer.converge.boot import BootFailed, boot, roll_back, start_and_await
from deployer.converge.gates import await_expendable
from deployer.converge.observe import healthy_backends, list_queues, live_apis, observe, serving_brokers
from deployer.converge.run import Run
from deployer.converge.session import Session
from deployer.errors import Failure
from deployer.plan.changes import changed_files
from deployer.plan.health import broker_problems
from deployer.plan.observed import some
from deployer.plan.replicas import only_copies
from deployer.plan.steps import Step
from deployer.plan.upgrade import KHEPRI
from deployer.render.layout import Broker
from deployer.render.services import APPLIED
from deployer.spec.model import DEPLOYER_USER
from deployer.waiting import each, until_clear

log = logging.getLogger("mqdeploy")
# The links between nodes have a cache of their own.
_FORGET_CERTIFICATES = (
    "ssl:clear_pem_cache(), gen_server:call(ssl_pem_cache_dist, {unconditionally_clear_pem_cache, self()})"
)


def admit(run: Run, step: Step) -> None:
    session, seen = run.session, run.seen
    found = [problem for problem in broker_problems(session.layout, seen) if "alarm" not in problem]
    if found and (found := until_clear(lambda: list(broker_problems(session.layout, observe(session))), 15)):
        raise Failure("The brokers did not form one cluster, so no client was let in:\n" + "\n".join(found))
    session.state.formed = True
    for member in session.state.members.values():
        member.joined = True
    session.state.khepri = KHEPRI not in seen.disabled_flags
    session.save()


def unlock(run: Run, step: Step) -> None:
    session = run.session
    broker = next(it for it in session.layout.brokers if run.seen.nodes[it.service].condition == "locked-out")
    # An import creates or mends the user in one call, and takes the password on standard input.
    user = {"name": DEPLOYER_USER, "password": session.state.deployer_password, "tags": ["administrator"]}
    session.ctl(broker, "rabbitmqctl", "import_definitions", stdin=json.dumps({"users": [user]}).encode())


def resume(run: Run, step: Step) -> None:
    broker = run.session.broker(step.target)
    for vhost in run.seen.nodes[broker.service].stopped_vhosts:
        run.session.api(broker).call("POST", "vhosts/{}/start/{}", vhost, broker.node, body={}, timeout=600)


def refresh(run: Run, step: Step) -> None:
    """Give a running broker new peers, plugins and certificates."""
    session, service = run.session, run.wanted.services[step.target]
    broker, before = session.broker(service.name), session.views[service.host].folder(service.name)
    # With nothing changed, an earlier run was cut short somewhere in here.
    changed = set(changed_files(service, run.seen) or service.files)
    session.write(service.host, containers.in_folder(service.name, service.files))
    try:
        if "enabled_plugins" in changed:
            session.ctl(broker, "rabbitmq-plugins", "set", *session.project.spec.plugins)
        _install(session, broker)
    except Failure:
        session.write(service.host, containers.in_folder(service.name, before))
        _install(session, broker)
        raise
    calls = [_FORGET_CERTIFICATES] * any(name.endswith(".pem") for name in changed if session.project.spec.tls)
    calls += ["catch ssl:clear_pem_cache()"] * ("link-ca.pem" in changed)
    if "advanced.config" in changed:
        calls.append('{ok, [Config]} = file:consult("/etc/rabbitmq/advanced.config"), application:set_env(Config)')
    if calls:
        session.ctl(broker, "rabbitmqctl", "eval", f"{', '.join(calls)}.")
    if "server.pem" in changed and run.seen.nodes[service.name].condition == "serving":
        served = ssl.get_server_certificate(session.api(broker).address, timeout=10)
        if "".join(served.split()) not in "".join(service.files["server.pem"].decode().split()):
            raise Failure(f"{broker.node} still serves its old certificate; see `mqdeploy logs`, and run up again.")
    session.write(service.host, containers.in_folder(service.name, {APPLIED: service.stamp}))


def introduce(run: Run, step: Step) -> None:
    service = run.wanted.services[step.target]
    run.session.write(service.host, containers.in_folder(service.name, {"hosts": service.files["hosts"]}))
    _install(run.session, run.session.broker(service.name))


def _install(session: Session, broker: Broker) -> None:
    session.dockers[broker.host]("exec", broker.container, "sh", "/mqdeploy/install.sh")


def roll(run: Run, step: Step) -> None:
    session, broker = run.session, run.session.broker(step.target)
    await_expendable(session, broker, ignore_alarms=any(view.alarms for view in run.seen.nodes.values()))
    if len(session.layout.brokers) > 1:
        take_out(session, broker)
    containers.remove(session, [broker.service])
    containers.store(session, [run.wanted.services[broker.service]], proven=True)
    try:
        start_and_await(session, [broker])
    except BootFailed as error:
        raise roll_back(session, error, [broker]) from None
    _await_balancers(session, broker, present=True)


def take_out(session: Session, broker: Broker) -> None:
    """Draining fails the balancers' check, moves the leaders and then sends the clients away."""
    for tries_left in (4, 3, 2, 1, 0):
        try:
            session.ctl(broker, "rabbitmq-upgrade", "drain", timeout=600)
            break
        except Failure as error:
            # It trips over a client that leaves by itself just then.
            if not tries_left or "put into maintenance mode" not in str(error):
                raise
    session.drop_connections()  # a drained broker still answers on those
    _await_balancers(session, broker, present=False)


def _await_balancers(session: Session, broker: Broker, *, present: bool) -> None:
    def lagging() -> list[str]:
        balancers = session.layout.balancers
        views = zip(balancers, each(lambda it: healthy_backends(session, it), balancers), strict=True)
        return [it.name for it, backends in views if backends is not None and (broker.service in backends) != present]

    if late := until_clear(lagging, 30, 0.05):
        raise Failure(
            f"{some(late)} did not take {broker.service} {'back' if present else 'out'}; see `mqdeploy logs`."
        )


def drain(run: Run, step: Step) -> None:
    broker = run.session.broker(step.target)
    await_expendable(run.session, broker)
    take_out(run.session, broker)


def restart_all(run: Run, step: Step) -> None:
    containers.remove(run.session, step.services)
    boot(run.session, run.wanted, run.seen, step.services)


def force_boot(run: Run, step: Step) -> None:
    containers.remove(run.session, step.services)
    data.force_next_boot(run.session, run.session.broker(step.services[0]))
    boot(run.session, run.wanted, run.seen, step.services)


def join(run: Run, step: Step) -> None:
    """Start a blank broker, which finds the cluster by itself once that no longer takes it for an old member."""
    session, broker = run.session, run.session.broker(step.target)
    containers.remove(session, [broker.service])
    if member := session.state.members.get(broker.service):
        if not member.left and not data.is_blank(session, broker):
            return  # it has joined by itself in the meantime
        if broker.node in run.seen.members:
            _forget(run, broker)
        data.set_aside(session, broker)
    session.state.rebalance_due = True
    boot(session, run.wanted, run.seen, [broker.service])
    session.state.members[broker.service].joined = True


def start_over(run: Run, step: Step) -> None:
    """Before any client has been let in, it is simpler to form the cluster afresh than to shrink it."""
    session, layout = run.session, run.session.layout
    brokers = [broker for broker in layout.brokers + layout.leaving if broker.service in session.state.members]
    for broker in (it for it in brokers if it.host in session.reachable):
        containers.discard(session, broker.host, broker.service)
        data.set_aside(session, broker)
    session.state.members.clear()
    session.save()


def _forget(run: Run, broker: Broker) -> None:
    others = [it for it in serving_brokers(run.session, run.seen) if it != broker]
    if not (peer := min(others, key=lambda it: it not in run.session.layout.brokers, default=None)):
        raise Failure(f"No other broker serves, so the cluster can't forget {broker.service}; see `mqdeploy status`.")
    try:
        run.session.ctl(peer, "rabbitmqctl", "forget_cluster_node", broker.node, timeout=600)
    except Failure:
        # It forgets the node first and then its replicas. The next plan deals with those that are left.
        if broker.node in [node["name"] for node in run.session.api(peer).get("nodes", columns="name")]:
            raise


def retire(run: Run, step: Step) -> None:
    session, broker = run.session, run.session.broker(step.target)
    condition = run.seen.nodes[broker.service].condition
    if broker.node in run.seen.members:
        if condition == "serving":
            await_expendable(session, broker)
            _part_with_only_copies(run, broker)
            _give_up_replicas(run, broker)
            take_out(session, broker)
        _part_with_only_copies(run, broker)  # again, now that no new queue can land on it
        if condition in ("serving", "drained"):
            # Its VM stays up: a cluster of two can't agree to forget a member without it.
            session.ctl(broker, "rabbitmqctl", "stop_app", timeout=600)
        _forget(run, broker)
    if condition == "unreachable":
        log.warning("%s can't be reached. If it ever returns, remove its container %s.", broker.host, broker.container)
    else:
        containers.discard(session, broker.host, broker.service)
    session.state.members[broker.service].left = True
    session.state.rebalance_due = True
    session.save()


def _part_with_only_copies(run: Run, broker: Broker) -> None:
    api = live_apis(run.session)[0]
    run.seen.queues = list_queues(api)
    alone = only_copies(run.seen, broker.node)
    if alone and "delete-queue" not in run.allow:
        raise Failure(f"{broker.service} now holds the only copy of {some(alone)}; run up again to see the choices.")
    for queue in alone:
        if queue.online:  # else it goes when its broker is forgotten
            api.delete("queues/{}/{}", queue.vhost, queue.name)


def _give_up_replicas(run: Run, broker: Broker) -> None:
    """While it still runs, so that a queue of two replicas can agree."""
    session = run.session
    session.ctl(broker, "rabbitmq-queues", "shrink", broker.node, timeout=600)
    for queue in run.seen.queues or ():
        if queue.type == "stream" and broker.node in queue.members and len(queue.members) > 1:
            session.ctl(broker, "rabbitmq-streams", "delete_replica", "-p", queue.vhost, "--", queue.name, broker.node)

    def held() -> list[str]:  # a stream's record follows its members only after a moment
        return [
            str(it) for it in list_queues(session.api(broker)) if it.type != "classic" and broker.node in it.members
        ]

    if stuck := until_clear(held, 30, 0.2):
        raise Failure(f"{broker.service} could not hand over {some(stuck)}, and was left running; run up again.")


def rebalance(run: Run, step: Step) -> None:
    # Moving a mirrored queue's leader copies the queue, which is not worth it.
    if not run.session.project.spec.mirrored:
        live_apis(run.session)[0].call("POST", "rebalance/queues", body={})
    run.session.state.rebalance_due = False
    run.session.save(containers.forget_last_good(run.session))


def check_cluster_status(session: Session) -> list[str]:
    """A second opinion from RabbitMQ's own tool, which also proves that the cookie works for operators."""
    layout = session.layout
    broker = next(it for it in layout.brokers if not layout.is_drained(it.service))
    status = json.loads(session.ctl(broker, "rabbitmqctl", "cluster_status", "--formatter=json").out)
    expected = {it.node for it in layout.brokers if not layout.is_drained(it.service)}
    # Each running node has a version. 4.1 garbles running_nodes in JSON.
    found = [f"rabbitmqctl cluster_status lacks {node}." for node in sorted(expected - status["versions"].keys())]
    return found + [f"rabbitmqctl cluster_status reports {key}." for key in ("partitions", "alarms") if status.get(key)]
