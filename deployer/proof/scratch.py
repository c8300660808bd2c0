"""A vhost of our own, so that checks and drills never touch a user's queues."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from deployer.broker import amqp
from deployer.broker.management import Management
from deployer.broker.versions import numbers
from deployer.converge.observe import live_apis
from deployer.converge.session import Session
from deployer.converge.topology import put_all
from deployer.errors import Failure
from deployer.plan.observed import SCRATCH_PREFIX
from deployer.render.topology import vhost_definitions
from deployer.spec.project import Project
from deployer.spec.topology import Vhost
from deployer.waiting import until_clear

_ABANDONED_AFTER = 3600


@dataclass(frozen=True)
class Scratch:
    session: Session
    name: str
    api: Management

    @property
    def target(self) -> amqp.Target:
        return self.session.amqp(self.name)

    def node_of(self, connection: amqp.Connection) -> str:
        """An exclusive queue lives where its connection does, and the API knows that without statistics."""
        queue, nodes = amqp.pass_message(connection), dict[str, str]()

        def unknown() -> list[str]:  # the broker that we ask may hear of it a moment later
            listed = self.api.get("queues/{}", self.name, columns="name,node", disable_stats="true")
            nodes.update((it["name"], it["node"]) for it in listed)
            return [] if queue in nodes else [queue]

        if until_clear(unknown, 10, 0.02):
            raise Failure(f"{self.api.name} does not learn of new queues; see `mqdeploy status`.")
        with connection.channel() as channel:
            channel.queue_delete(queue)
        return nodes[queue]


@contextlib.contextmanager
def scratch_vhost(
    session: Session, purpose: str, contents: Vhost | None = None, users: tuple[str, ...] = ()
) -> Iterator[Scratch]:
    """It has the cluster's policies, and is removed whatever happens."""
    apis, prefix = live_apis(session), f"{SCRATCH_PREFIX}{purpose}-"
    name = f"{prefix}{int(time.time())}-{secrets.token_hex(3)}"
    if purpose == "smoke":  # left by a run that was killed
        for other in (vhost["name"] for vhost in apis[0].get("vhosts", columns="name")):
            born = other.removeprefix(prefix).partition("-")[0]
            if other.startswith(prefix) and born.isdigit() and int(born) < time.time() - _ABANDONED_AFTER:
                apis[0].delete("vhosts/{}", other)
    try:
        put_all(apis, vhost_definitions(_as_it_runs(session), name, contents or Vhost(), users))
        yield Scratch(session, name, apis[0])
    finally:
        until_clear(lambda: _remove(session, name), 60, 0.5)


def _as_it_runs(session: Session) -> Project:
    """The spec may already name a version whose policies the brokers would refuse."""
    spec, versions = session.project.spec, [it.version for it in session.state.members.values() if not it.left]
    rabbitmq = spec.rabbitmq.model_copy(update={"version": min(versions, key=numbers)})
    return replace(session.project, spec=spec.model_copy(update={"rabbitmq": rabbitmq}))


def _remove(session: Session, name: str) -> list[str]:
    try:
        live_apis(session)[0].delete("vhosts/{}", name)
    except Failure as error:
        session.look_at_containers()  # a restarted broker has other ports
        return [str(error)]
    return []
