"""The other clusters that shovels and federation lead to, and the state of those links."""

import contextlib
from collections.abc import Iterator
from typing import Any

from deployer.broker.definitions import Definitions, flatten
from deployer.broker.management import Management, Rejected
from deployer.converge.observe import live_apis, serving_brokers
from deployer.converge.run import Run
from deployer.converge.session import Session
from deployer.converge.topology import put_all
from deployer.errors import Failure
from deployer.plan.observed import Seen
from deployer.plan.steps import Step
from deployer.render.links import grants_for, link_user
from deployer.secrets import tls
from deployer.secrets.state import Far
from deployer.waiting import until_clear


@contextlib.contextmanager
def far_session(session: Session, name: str) -> Iterator[Session]:
    with Session(next(far for far in session.project.fars.values() if far.name == name)) as far:
        yield far.read().require_deployed()


def look_across(session: Session) -> tuple[dict[str, Definitions], tuple[str, ...]]:
    """Note how to reach each far cluster. Returns the grants that they lack, and notices."""
    state, names = session.state, sorted({far.name for far in session.project.fars.values()})
    state.fars = {name: far for name, far in state.fars.items() if name in names}
    grants, notices = {}, []
    for name in names:
        try:
            with far_session(session, name) as far:
                api = live_apis(far)[0]
                state.fars[name] = _record(session, far)
                if (needed := grants_for(session.layout, name)) != _granted(api, link_user(session.layout)):
                    grants[name] = needed
        except Failure as error:
            # Its network may be gone with it, and then our gateway could not start.
            known = state.fars.get(name)
            if known and known.on_this_engine and "not deployed" in str(error):
                del state.fars[name]
            notices.append(f"The links to {name} wait for it; run up here again once it serves. {error}")
    return grants, tuple(notices)


def _record(session: Session, far: Session) -> Far:
    fars, settings, layout = session.state.fars, far.project.spec.tls, far.layout
    free = min(set(range(len(fars) + 1)) - {other.slot for other in fars.values()})
    names = [] if not settings else settings.names if settings.cert else [far.project.name]
    return fars.get(far.project.name, Far(id="", slot=free)).model_copy(
        update={
            "id": far.state.id,
            "addresses": layout.entrances,
            "port": layout.listeners["amqp"].front,
            "secure": bool(settings),
            "ca": tls.trusted_by_clients(settings, far.state) if settings else None,
            "server_name": next(iter(names), None),
            "on_this_engine": layout.local,
        }
    )


def _granted(api: Management, user: str) -> Definitions:
    try:
        permissions = [it for it in api.get("users/{}/permissions", user) if not it["vhost"].startswith("mqdeploy-")]
        return flatten({"users": [api.get("users/{}", user)], "permissions": permissions})
    except Rejected as error:
        if error.status != 404:
            raise
        return {}


def grant(run: Run, step: Step) -> None:
    needed, user = run.wanted.grants.pop(step.target), link_user(run.session.layout)
    with far_session(run.session, step.target) as far:
        apis = live_apis(far)
        for key in _granted(apis[0], user).keys() - needed.keys():
            apis[0].delete("permissions/{}/{}", key.vhost, user)
        put_all(apis, needed)


def link_states(session: Session, api: Management) -> list[dict[str, Any]]:
    vhosts = session.project.spec.vhosts

    def reported(path: str, declared: bool) -> list[dict[str, Any]]:
        with contextlib.suppress(Failure):  # its plugin may not be on yet
            return list(api.get(path, timeout=10)) if declared else []
        return []

    shovels = reported("shovels", any(vhost.shovels for vhost in vhosts.values()))
    federated = reported("federation-links", any(vhost.federation for vhost in vhosts.values()))
    links = []
    for name, vhost in vhosts.items():
        for title in vhost.shovels:
            states = [it.get("state") for it in shovels if (it.get("vhost"), it["name"]) == (name, title)]
            links.append(_link("shovel", name, title, states, 1))
        for title, upstream in vhost.federation.items():
            states = [it["status"] for it in federated if (it["vhost"], it["upstream"]) == (name, title)]
            links.append(_link("federation", name, title, states, len(upstream.exchanges) + len(upstream.queues)))
    return links


def _link(kind: str, vhost: str, name: str, states: list[Any], expected: int) -> dict[str, Any]:
    running = sum(state in ("running", "flow") for state in states) >= max(expected, len(states), 1)
    other = next((state for state in states if state not in ("running", "flow")), "down")
    state = "running" if running else "starting" if other == "starting" else "down"
    return {"kind": kind, "vhost": vhost, "name": name, "running": running, "state": state}


def await_running(session: Session, seen: Seen) -> None:
    """Give new links a moment. One that stays down is the far end's trouble, and only a notice here."""
    if len(session.state.fars) == len({far.name for far in session.project.fars.values()}):
        api = session.api(serving_brokers(session, seen)[0])
        until_clear(lambda: [it["name"] for it in link_states(session, api) if not it["running"]], 10)
