"""Applies the steps that change HAProxy, Keepalived and the gateways."""

import contextlib
import re

from deployer.converge import containers
from deployer.converge.boot import hide_secrets
from deployer.converge.observe import healthy_backends
from deployer.converge.run import Run
from deployer.converge.session import Session
from deployer.errors import Failure
from deployer.plan.steps import Step
from deployer.render.services import APPLIED, Service
from deployer.waiting import until_clear

# `docker kill` would mark the container as stopped by hand, and it would not return after a reboot.
_RELOAD = {
    "keepalived": "keepalived --config-test --use-file /mqdeploy/keepalived.conf && kill -HUP 1",
    "haproxy": "haproxy -c -q -f /mqdeploy/haproxy.cfg || haproxy -c -f /mqdeploy/haproxy.cfg && kill -USR2 1",
}


def start(run: Run, step: Step) -> None:
    session, services = run.session, [run.wanted.services[name] for name in step.services]
    for name in step.services:  # Keepalived first, which hands the VIP over
        containers.remove(session, [name])
    containers.store(session, services)
    containers.create(session, {service.name: service.host for service in services})
    for service in services:
        _await_ready(session, service)


def _await_ready(session: Session, service: Service) -> None:
    """The next balancer may change only when this one could take the VIP."""
    balancer = next((it for it in session.layout.balancers if it.haproxy == service.name), None)

    def missing() -> list[str]:
        session.look_at_containers(service.host)
        container = session.views[service.host].containers[service.name]
        if not container.running or container.restarts:
            logs = session.dockers[service.host].logs(container.name, "--tail=8")
            raise Failure(f"{service.name} failed to start:\n{hide_secrets(session, logs).rstrip()}")
        return ["no answer"] if balancer and healthy_backends(session, balancer) is None else []

    if until_clear(missing, 20):
        raise Failure(f"{service.name} runs but does not answer; see `mqdeploy logs`.")


def reload(run: Run, step: Step) -> None:
    session, service = run.session, run.wanted.services[step.target]
    before, worker = session.views[service.host].folder(service.name), _worker(session, service)
    session.write(service.host, containers.in_folder(service.name, service.files))
    script = _RELOAD["keepalived" if service.role == "keepalived" else "haproxy"]
    result = session.dockers[service.host].attempt("exec", service.container, "sh", "-c", script)
    if result.code or (worker and until_clear(lambda: ["old"] * (_worker(session, service) in (worker, None)), 15)):
        session.write(service.host, containers.in_folder(service.name, before))
        said = result.err or session.dockers[service.host].logs(service.container, "--tail=8")
        raise Failure(
            f"{service.name} refused its new configuration, and keeps the old:\n{hide_secrets(session, said)}"
        )
    session.write(service.host, containers.in_folder(service.name, {APPLIED: service.stamp}))


def _worker(session: Session, service: Service) -> bytes | None:
    """The process id of the HAProxy that takes new connections. A signal itself reports nothing."""
    for balancer in session.layout.balancers:
        if balancer.haproxy == service.name:
            with contextlib.suppress(Failure), contextlib.closing(session.stats(balancer)) as stats:
                found = re.search(rb"Statistics Report for pid (\d+)", stats.fetch("GET", "/", timeout=2))
                return found[1] if found else None
    return None


def remove(run: Run, step: Step) -> None:
    containers.discard(run.session, containers.host_of(run.session, step.target), step.target)
