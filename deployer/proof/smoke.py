"""Proves that a cluster works, through the address that clients use."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from deployer.broker import amqp
from deployer.broker.management import Http, Management
from deployer.converge.observe import live_apis
from deployer.converge.session import Session
from deployer.errors import BadInput, Failure
from deployer.proof import links, topics
from deployer.proof.junit import Case, junit
from deployer.proof.patterns import PATTERNS
from deployer.proof.scratch import Scratch, scratch_vhost
from deployer.secrets.passwords import generated_users, login_of
from deployer.spec.topology import User, Vhost
from deployer.waiting import each

Trial = tuple[str, Callable[[], object]]


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str
    seconds: float


@dataclass(frozen=True)
class SmokeResult:
    checks: list[Check]
    skipped: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def as_json(self) -> dict[str, Any]:
        return {"passed": self.passed} | asdict(self)

    def as_junit(self) -> bytes:
        return junit("mqdeploy.smoke", (Case(it.name, it.seconds, it.passed, it.detail) for it in self.checks))


def smoke(session: Session) -> SmokeResult:
    # With an alarm on, everything else would only run into its timeout.
    checks = [_run(("alarms", partial(_no_alarms, session)))]
    skipped: list[str] = []
    if checks[0].passed:
        try:
            behaviours = topics.copies(session.project.spec)
            contents = Vhost.model_construct(
                topics={name: it for own in behaviours.values() for name, it in own.items()}
            )
            with scratch_vhost(session, "smoke", contents) as scratch:
                # Alone, so that the balancer's round robin takes it from node to node.
                checks.append(_run(("every-node", partial(_every_node, scratch))))
                trials: list[Trial] = [
                    (it.__name__.replace("_", "-"), partial(_pattern, scratch, it)) for it in PATTERNS
                ]
                trials += [(name, partial(topics.prove, scratch.target, name, own)) for name, own in behaviours.items()]
                trials += [(str(link), partial(links.prove, session, link)) for link in links.links_of(session)]
                checks += each(_run, [*trials, *_pages(session), *_logins(session, skipped)], limit=16)
        except Failure as error:
            checks.append(Check("scratch-vhost", False, str(error), 0))
    return SmokeResult(checks, skipped)


def _run(trial: Trial) -> Check:
    started = time.monotonic()
    try:
        passed, detail = True, str(trial[1]() or "")
    except Failure as error:
        passed, detail = False, str(error)
    return Check(trial[0], passed, detail, round(time.monotonic() - started, 3))


def _no_alarms(session: Session) -> None:
    apis = live_apis(session)
    found = [
        alarm
        for failing in each(lambda api: api.failing("local-alarms"), apis)
        for alarm in (failing or {}).get("alarms", ())
    ]
    if found:
        raise Failure(
            "; ".join(f"{it['node']} has a {it['resource']} alarm" for it in found) + ", so publishers are blocked"
        )


def _pattern(scratch: Scratch, pattern: Callable[[amqp.Channel, str], None]) -> None:
    with amqp.connected(scratch.target) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        pattern(channel, pattern.__name__)


def _every_node(scratch: Scratch) -> str:
    session, layout = scratch.session, scratch.session.layout
    expected = {broker.node for broker in layout.brokers if not layout.is_drained(broker.service)}
    # With standby, or with a single broker's own port, clients are meant to reach only one.
    spread = session.project.spec.balancer.strategy != "standby" and (layout.balancers or not layout.local)
    reached: set[str] = set()
    for attempt in range(8 * len(expected)):
        index = 0 if layout.balancers or layout.local else attempt % len(layout.entrances)
        with amqp.connected(session.amqp(scratch.name, index)) as connection:
            reached.add(scratch.node_of(connection))
        if reached >= expected or not spread:
            return f"reached {', '.join(sorted(reached))}"
    raise Failure(f"no connection reached {', '.join(sorted(expected - reached))}")


def _front(session: Session, protocol: str, login: tuple[str, str]) -> Management:
    return Management(protocol, session.entrance(protocol), login, session.client_tls, session.client_name())


def _pages(session: Session) -> Iterator[Trial]:
    def page(server: Http, title: bytes) -> None:
        with contextlib.closing(server):
            if title not in server.fetch("GET", "/", timeout=10):
                raise Failure(f"{server.name}: another page came back")

    yield "management-ui", partial(page, _front(session, "management", ("", "")), b"RabbitMQ Management")
    if session.layout.balancers:
        yield "stats-page", partial(page, _front(session, "stats", ("stats", session.state.stats_password)), b"HAProxy")


def _logins(session: Session, skipped: list[str]) -> Iterator[Trial]:
    spec = session.project.spec
    generated = set(generated_users(spec))
    for name in dict.fromkeys((spec.administrator, *spec.users)):
        try:
            # A user that `up` has not made yet must fail.
            missing = name in generated and name not in session.state.passwords
            password = "none yet" if missing else login_of(spec, session.state, name).password
        except BadInput as error:
            skipped.append(f"login {name}: {error}")
            continue
        if password is None:
            skipped.append(f"login {name}: its password is not known")
        else:
            yield f"login {name}", partial(_log_in, session, name, password)


def _log_in(session: Session, name: str, password: str) -> None:
    spec = session.project.spec
    vhosts = list(spec.users.get(name, User()).permissions)
    for vhost in vhosts or ["/"]:
        try:
            with amqp.connected(replace(session.amqp(vhost), username=name, password=password)):
                pass
        except Failure as error:
            # Either answer comes only after the password has been accepted.
            answer = str(error).removeprefix(f"AMQP as {name}")
            if "(530)" not in answer or (vhosts and "connection limit" not in answer):
                raise
    if name == spec.administrator:
        with contextlib.closing(_front(session, "management", (name, password))) as api:
            api.get("whoami", timeout=10)
