"""Rotating secrets, and draining. Each changes the state, and then `up` makes it so; a later `up` finishes either."""

from collections.abc import Sequence

from deployer.converge import tools
from deployer.converge.gates import await_expendable
from deployer.converge.session import Session
from deployer.converge.status import Status
from deployer.converge.up import up
from deployer.errors import BadInput, Failure
from deployer.plan.observed import some
from deployer.secrets.passwords import generated_users
from deployer.secrets.state import token


def rotate_passwords(session: Session, users: Sequence[str]) -> Status:
    """With no users named, all that mqdeploy generated, its own included."""
    state, generated = session.state, generated_users(session.project.spec)
    for name in users:
        if name not in generated:
            raise BadInput(
                f"mqdeploy generates the passwords of {some(generated)}, not of {name}; "
                "change any other at its source, and run `mqdeploy up`."
            )
    state.passwords |= {name: token() for name in users or generated}
    if not users:
        state.deployer_password, state.stats_password = token(), token()
        for far in state.fars.values():
            far.password = token()
    return up(session)


def rotate_certificates(session: Session) -> Status:
    _require_tls(session)
    session.state.certificates.clear()
    return up(session)


def rotate_authority(session: Session) -> Status:
    """All trust the new CA before any shows it. The old one stays trusted, for the clients' own certificates."""
    from deployer.secrets.certificates import new_authority  # slow to import

    _require_tls(session)
    state = session.state
    if state.signer == len(state.authorities) - 1:  # else an earlier rotation is still to be finished
        old = state.authorities[state.signer]
        state.authorities, state.signer = [old, new_authority(session.project.name, old)], 0
    up(session)
    state.signer = len(state.authorities) - 1
    return up(session)


def retire_old_authority(session: Session) -> Status:
    _require_tls(session)
    if session.state.signer != len(session.state.authorities) - 1:
        raise Failure("The new CA is not in use yet; finish with `mqdeploy rotate ca` first.")
    up(session)  # nobody may still show a certificate of the old one
    state = session.state
    state.authorities, state.signer = [state.authorities[state.signer].model_copy(update={"endorsement": ""})], 0
    state.certificates.clear()
    return up(session)


def rotate_cookie(session: Session) -> Status:
    session.state.cookie = token(48)
    return up(session, allow=frozenset({"full-stop"}))


def _require_tls(session: Session) -> None:
    if not session.project.spec.tls or not session.state.authorities:
        raise Failure(f"{session.project.name} has no certificates; set `tls: auto`, and run `mqdeploy up`.")


def _services(session: Session, names: Sequence[str]) -> list[str]:
    services = []
    for name in names:
        if not (
            found := [box.service for _, box in tools.find(session, [name]) if box.role in ("rabbitmq", "haproxy")]
        ):
            raise BadInput(f"{name} can't be drained by itself; name a broker, a balancer or a host.")
        services += found
    return list(dict.fromkeys(services))


def drain(session: Session, names: Sequence[str]) -> Status:
    session.require_all_hosts()
    layout, state = session.layout, session.state
    new = [service for service in _services(session, names) if service not in state.drained]
    resting = {*state.drained, *new}
    brokers = [broker for broker in layout.brokers if broker.service in resting]
    if len(brokers) > session.project.broker_failures_tolerated:
        raise Failure(
            f"Refused: {session.project.name} can't serve without {some(it.service for it in brokers)}; "
            "revive one first, or add brokers."
        )
    for broker in brokers:
        if broker.service in new:
            await_expendable(session, broker)
    state.drained += new
    return up(session)


def revive(session: Session, names: Sequence[str]) -> Status:
    """With no names, all."""
    chosen = _services(session, names) if names else session.state.drained
    session.state.drained = [service for service in session.state.drained if service not in chosen]
    session.state.rebalance_due = True
    return up(session)
