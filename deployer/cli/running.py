"""Runs another program against a cluster that exists only for it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from deployer.api import Cluster
from deployer.cli import output
from deployer.converge.session import Session
from deployer.converge.up import up
from deployer.errors import Failure
from deployer.hosts.local import LocalShell


def run_against(cluster: Cluster, command: list[str]) -> int:
    if not shutil.which(command[0]):
        output.say(f"{command[0]}: no such command; check its name and PATH.", "red", err=True)
        return 127
    with contextlib.ExitStack() as afterwards:
        with output.progress(), Session(cluster.project) as session, session.locked("run"):
            session.require_all_hosts()
            # Decided under the lock, so that of two runs only one takes the cluster for its own.
            if not session.deployed and not any(docker.ours("volume") for docker in session.dockers.values()):
                if cluster.project.takes_from_elsewhere:
                    raise Failure(
                        "Refused: the spec's links would move real messages into a cluster that is then destroyed."
                    )
                afterwards.enter_context(_destroying(cluster))
            up(session)
        if failed := [check for check in cluster.smoke().checks if not check.passed]:
            raise Failure("\n".join(["The smoke test failed:", *(f"{it.name}: {it.detail}" for it in failed)]))
        login = cluster.credentials()
        variables = {"AMQP_URL": login.amqp_url, "MANAGEMENT_URL": login.management_url, "AMQP_CA_FILE": login.ca_file}
        variables |= {"AMQP_USERNAME": login.username, "AMQP_PASSWORD": login.password}
        with subprocess.Popen(command, env=os.environ | {name: it for name, it in variables.items() if it}) as child:
            # The terminal sends Ctrl-C to the child as well; how it ends is the child's to say.
            signal.signal(signal.SIGINT, lambda number, _: None if os.isatty(0) else child.send_signal(number))
            signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
        return child.returncode if child.returncode >= 0 else 128 - child.returncode


@contextlib.contextmanager
def _destroying(cluster: Cluster) -> Iterator[None]:
    """If this process is killed outright, a shell that outlives it does the job."""
    descriptor, due = tempfile.mkstemp(prefix="mqdeploy-run-")
    os.close(descriptor)
    destroy = [sys.executable, "-m", "deployer", "down", str(cluster.project.path.absolute()), "--destroy", "--yes"]
    script = 'cat; [ -e "$0" ] && rm "$0" && exec "$@" >/dev/null 2>&1'
    with LocalShell().spawn(["sh", "-c", script, due, *destroy]):
        try:
            yield
        finally:
            with output.progress():
                cluster.down(destroy=True)
            Path(due).unlink()
