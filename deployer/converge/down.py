"""Stops a cluster, or removes it for good."""

import logging

from deployer.converge import containers, data
from deployer.converge.session import Session
from deployer.waiting import each

log = logging.getLogger("mqdeploy")


def down(session: Session, *, destroy: bool) -> None:
    """The session must be locked."""
    session.require_all_hosts()
    log.info("%s %s", "Destroying" if destroy else "Stopping", session.project.name)
    services = {name: box.role for view in session.views.values() for name, box in view.containers.items()}
    if destroy:
        if not session.layout.local:  # Keepalived must end cleanly, or its host keeps the VIP
            containers.remove(session, [name for name, role in services.items() if role == "keepalived"])
        each(lambda name: _destroy(session, name), session.reachable)
        return
    containers.remove(session, services)
    if session.deployed:
        session.save()


def _destroy(session: Session, name: str) -> None:
    docker, layout = session.dockers[name], session.layout
    if names := docker.ours("container"):
        docker.attempt("rm", "--force", "--volumes", *names, timeout=180)
    for service, member in session.state.members.items():
        if member.host == name and member.data_dir:
            data.erase(session, layout.broker(service, name))
    # The secrets go last: a run that is cut short can still be finished.
    if names := [volume for volume in docker.ours("volume") if not volume.endswith("_files")]:
        docker("volume", "rm", *names, timeout=180)
    if names := docker.ours("network"):
        # Another cluster's link may hold on to it.
        for gateway in docker(
            "ps", "--quiet", f"--filter=network={names[0]}", "--filter=label=mqdeploy.role=gateway"
        ).text.split():
            docker("network", "disconnect", "--force", names[0], gateway)
        docker("network", "rm", *names)
    session.hosts[name].remove_files()
