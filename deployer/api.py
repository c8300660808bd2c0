"""mqdeploy from Python. The pytest plugin, and the commands that have a method here, work through this."""

from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from deployer.converge.session import Session
from deployer.converge.status import Credentials, Status, credentials_of, status_of
from deployer.errors import BadInput, Failure
from deployer.plan.consents import CONSENTS
from deployer.plan.steps import Plan
from deployer.proof.drill.names import NEED_CONSENT, SCENARIOS
from deployer.proof.drill.result import DrillResult
from deployer.proof.drill.runner import drill
from deployer.proof.smoke import SmokeResult, smoke
from deployer.spec.load import load_project
from deployer.spec.project import Project

__all__ = ["BadInput", "Cluster", "Credentials", "DrillResult", "Failure", "Plan", "SmokeResult", "Status", "load"]


def load(path: str | PathLike[str] = "cluster.yaml") -> "Cluster":
    """Read and check a spec. Raises BadInput with every error."""
    return Cluster(load_project(Path(path)))


def _consents(allow: Iterable[str]) -> frozenset[str]:
    names = frozenset([allow] if isinstance(allow, str) else allow)
    if unknown := names - CONSENTS.keys():
        raise BadInput(f"Nothing to allow by the name {min(unknown)}; use {', '.join(CONSENTS)}.")
    return names


@dataclass(frozen=True)
class Cluster:
    """A spec, deployed or not. Each call looks at the cluster afresh, and raises Failure if it can't do its job."""

    project: Project

    @property
    def name(self) -> str:
        return self.project.name

    def plan(self, *, prune: bool = False, allow: Iterable[str] = ()) -> Plan:
        """What `up` would do."""
        from deployer.converge.prepare import prepare
        from deployer.converge.up import look_and_plan

        with Session(self.project) as session:
            return look_and_plan(session, prepare(session.read(), for_real=False), prune, _consents(allow))[1]

    def up(self, *, prune: bool = False, allow: Iterable[str] = ()) -> Status:
        """Make the cluster match the spec, and verify it."""
        from deployer.converge.up import up

        consents = _consents(allow)
        command = " ".join(["up", *["--prune"] * prune, *(f"--allow {name}" for name in sorted(consents))])
        with Session(self.project) as session, session.locked(command):
            return up(session, prune=prune, allow=consents)

    def status(self) -> Status:
        with Session(self.project) as session:
            return status_of(session.read())

    def credentials(self, user: str | None = None, *, vhost: str | None = None) -> Credentials:
        with Session(self.project) as session:
            return credentials_of(session.read().require_deployed(), user, vhost)

    def smoke(self) -> SmokeResult:
        """Try every messaging pattern and login through the client address."""
        with Session(self.project) as session:
            return smoke(session.read().require_deployed())

    def drill(
        self,
        scenarios: Iterable[str] = (),
        *,
        max_outage: float | None = None,
        duration: float = 300,
        seed: int = 0,
        allow: Iterable[str] = (),
    ) -> DrillResult:
        """Break the cluster under load and judge what clients saw. `duration` and `seed` are for chaos."""
        names = [scenarios] if isinstance(scenarios, str) else list(scenarios)
        for name in names:
            if name not in SCENARIOS:
                raise BadInput(f"No scenario {name}; use {', '.join(SCENARIOS)}.")
            if self.project.inventory and name in NEED_CONSENT and name not in allow:
                raise Failure(f"Refused: {name} takes clients' service away on real hosts; add --allow {name}.")
        with Session(self.project) as session, session.locked(" ".join(["drill", *names])):
            return drill(session, names, max_outage, duration, seed)

    def backup(self, path: str | PathLike[str]) -> None:
        """Save the definitions, secrets and CA. Messages are not in it."""
        from deployer.transfer.backup import backup

        with Session(self.project) as session:
            backup(session.read(), Path(path))

    def restore(self, path: str | PathLike[str]) -> list[str]:
        """Bring up the cluster, which must be new or empty, with a backup's contents. Returns notes."""
        from deployer.transfer.backup import restore

        with Session(self.project) as session, session.locked("restore"):
            return restore(session, Path(path))

    def down(self, *, destroy: bool = False) -> None:
        """Stop the cluster. With `destroy`, its messages and secrets go too."""
        from deployer.converge.down import down

        with Session(self.project) as session, session.locked("down --destroy" if destroy else "down"):
            down(session, destroy=destroy)
