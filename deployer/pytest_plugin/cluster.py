"""What the fixtures give a test."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from deployer import api
from deployer.broker import amqp
from deployer.converge import tools
from deployer.converge.observe import healthy_backends, holds_vip, list_queues, live_apis
from deployer.converge.session import Session
from deployer.converge.status import credentials_of
from deployer.errors import BadInput, Failure
from deployer.proof.drill.faults import injected
from deployer.proof.drill.runner import await_whole
from deployer.proof.drill.scenarios import Blow, Stage, unfit
from deployer.proof.scratch import scratch_vhost
from deployer.pytest_plugin.runs import Run
from deployer.spec.model import Spec
from deployer.spec.project import Project
from deployer.waiting import until_clear

Fault = contextlib.AbstractContextManager[None]


@dataclass(frozen=True)
class MqVhost:
    name: str
    amqp_url: str = field(repr=False)


class MqCluster:
    """Each fault's block starts once the cluster serves again, unless `wait` is false, and heals it at its end."""

    def __init__(self, run: Run, spec: Path | None) -> None:
        project = api.load(spec).project if spec else Project(Path("cluster.yaml"), Spec(name="pytest"))
        if project.inventory:
            raise BadInput(f"{spec}: a test cluster runs on the local engine; give --mq-spec one without an inventory.")
        if project.takes_from_elsewhere:
            raise BadInput(
                f"{spec}: its links would move real messages into a cluster that is then destroyed; remove them."
            )
        # A name of its own keeps it apart from the spec's real cluster, and from other jobs.
        self.cluster = api.Cluster(replace(project, spec=project.spec.model_copy(update={"name": run.cluster_name})))
        with run.starting() as first:
            if first:
                run.sweep()
            self.cluster.up()
        self._run, self._session = run, Session(self.cluster.project).read()
        self._vhosts: list[str] = []
        self._faults = 0
        login = credentials_of(self._session)
        self.amqp_url, self.management_url, self.ca_file = login.amqp_url, login.management_url, login.ca_file
        self.username, self.password = login.username, login.password

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._session.__exit__()

    @contextlib.contextmanager
    def vhost(self) -> Iterator[MqVhost]:
        with scratch_vhost(self._session, "test", users=(self.username,)) as scratch:
            self._vhosts.append(scratch.name)
            try:
                yield MqVhost(scratch.name, credentials_of(self._session, vhost=scratch.name).amqp_url)
            finally:
                self._vhosts.remove(scratch.name)

    def kill_leader(self, queue: str, *, vhost: str | None = None, wait: bool = True) -> Fault:
        return self._hit_leader("kill-leader", queue, vhost, wait)

    def freeze_leader(self, queue: str, *, vhost: str | None = None, wait: bool = True) -> Fault:
        return self._hit_leader("freeze-leader", queue, vhost, wait)

    def partition_leader(self, queue: str, *, vhost: str | None = None, wait: bool = True) -> Fault:
        """The leader loses its peers, while the balancers still reach it."""
        return self._hit_leader("partition", queue, vhost, wait)

    @contextlib.contextmanager
    def move_vip(self, *, wait: bool = True) -> Iterator[None]:
        session, stage = self._session, Stage(self._session)
        if len(session.layout.balancers) < 2:
            raise BadInput("The VIP can move only between two balancers; set balancer.count.")
        with self._alone():
            holder = stage.front_balancer()

            def unmoved() -> list[str]:
                holders = [balancer for balancer in session.layout.balancers if holds_vip(session, balancer)]
                return ["the VIP has not moved"] * (len(holders) != 1 or holders == [holder])

            with self._broken(stage.kill_haproxy(holder), unmoved if wait else None):
                yield

    @contextlib.contextmanager
    def _hit_leader(self, scenario: str, queue: str, vhost: str | None, wait: bool) -> Iterator[None]:
        session, stage = self._session, Stage(self._session)
        if reason := unfit(session.project, scenario):
            raise BadInput(f"{scenario} can't run: {reason}.")
        with self._alone():
            vhost = vhost or self._vhost_of(queue)
            leader = stage.queue(vhost, queue).leader
            victim = next(broker for broker in session.layout.brokers if broker.node == leader)

            def still_in() -> list[str]:
                backends = [healthy_backends(session, balancer) or () for balancer in session.layout.balancers]
                return ["the balancers still use it"] * any(victim.service in names for names in backends)

            def leaderless() -> list[str]:
                survivor = session.api(next(broker for broker in session.layout.brokers if broker != victim))
                with contextlib.suppress(Failure):
                    view = survivor.get("queues/{}/{}", vhost, queue, disable_stats="true", timeout=2)
                    return ["no new leader"] * (view["node"] == leader and len(view.get("members", ())) > 2)
                return ["no answer"]

            with self._broken(
                stage.blow(scenario, vhost, queue), (lambda: still_in() or leaderless()) if wait else None
            ):
                yield

    def _vhost_of(self, queue: str) -> str:
        """This test's own vhost comes first."""
        self._session.look_at_containers()
        client = live_apis(self._session)[0]
        for vhost in (*reversed(self._vhosts), None):
            if found := [view.vhost for view in list_queues(client, vhost) if view.name == queue]:
                return min(found)
        raise BadInput(f"There is no queue {queue}; declare it first.")

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        self._faults += 1
        try:
            with self._run.alone() if self._faults == 1 else contextlib.nullcontext():
                self._session.look_at_containers()
                yield
        finally:
            self._faults -= 1

    @contextlib.contextmanager
    def _broken(self, blow: Blow, obstacles: Callable[[], list[str]] | None) -> Iterator[None]:
        def not_serving() -> list[str]:
            try:
                with amqp.connected(self._session.amqp(), 3) as connection:
                    amqp.pass_message(connection)
            except Failure as error:
                return [str(error)]
            return []

        try:
            with injected(blow.faults, 3600):
                if (
                    obstacles
                    and blow.survivable
                    and (found := until_clear(lambda: obstacles() or not_serving(), 60, 0.05))
                ):
                    raise Failure(f"The cluster does not serve again after it {blow.text}: {found[0]}.")
                yield
        finally:
            if self._faults == 1 and (found := await_whole(self._session)):
                raise Failure(f"The cluster did not heal: {found[0]}")

    def save_logs(self, folder: Path, test: str) -> str:
        path, lines = folder / f"{re.sub(r'[^A-Za-z0-9._-]+', '_', test)[-150:]}.log", list[str]()
        try:
            self._session.look_at_containers()
            tools.logs(self._session, [], 2000, False, lines.append)
            folder.mkdir(parents=True, exist_ok=True)
            path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        except (Failure, OSError) as error:
            return f"The cluster's logs could not be saved: {error}"
        return f"The cluster's logs are in {path}"
