"""Turns classic queues into quorum queues of the same names.

The broker's own shovel moves the messages to a holding queue and back, so a kill of mqdeploy never interrupts a
message. What is left to do can always be told from the queues' types.
"""

import hashlib
import logging
import re
import time
from urllib.parse import quote

from deployer.broker.definitions import Body, Definitions, Key, flatten
from deployer.broker.management import Management
from deployer.converge.observe import count_messages, observe, read_definitions
from deployer.converge.session import Session
from deployer.converge.topology import bindings_of, delete, put_all
from deployer.errors import Failure
from deployer.plan import health
from deployer.plan.migration import as_quorum
from deployer.plan.observed import SCRATCH_PREFIX, some
from deployer.render.policies import HIGHEST
from deployer.render.topology import vhost_definitions
from deployer.secrets.state import Migration
from deployer.spec.model import DEPLOYER_USER
from deployer.spec.topology import Vhost
from deployer.waiting import until_clear

log = logging.getLogger("mqdeploy")
_HOLDING = f"{SCRATCH_PREFIX}migrating-"


def migrate(session: Session, queues: list[Key]) -> list[Key]:
    """The session must be locked. A migration that was cut short is finished in place of a new one."""
    session.require_all_hosts()
    if problems := list(health.broker_problems(session.layout, observe(session))) + session.state.drained:
        raise Failure("\n".join(["Refused: the cluster is degraded.", *problems]))
    api, state = session.api(session.layout.brokers[0]), session.state
    resumed = state.migration is not None
    if not state.migration:
        have, vhosts = read_definitions(api), {key.vhost for key in queues}
        if links := [key for key in have if key.vhost in vhosts and key.detail in ("shovel", "federation-upstream")]:
            raise Failure(
                f"Refused: a link is a client too, and could lose a message. Remove these meanwhile: {some(links)}."
            )
        _require_no_clients(api, vhosts)
        objects = {"queues": [have[key] for key in queues], "bindings": bindings_of(have, queues)}
        rights = [body for key, body in have.items() if key.kind == "permission" and key.vhost in vhosts]
        state.migration = Migration(objects=objects, permissions=[it for it in rights if it["user"] != DEPLOYER_USER])
        session.save()
    old, rights = flatten(state.migration.objects), state.migration.permissions
    queues = [key for key in old if key.kind == "queue"]
    vhosts = {key.vhost for key in queues}
    for key in flatten({"permissions": rights}):
        delete(api, key)
    try:
        _require_no_clients(api, vhosts)
    except Failure:
        if not resumed:  # one came in just now, and nothing has been touched yet
            _let_clients_in(session, api)
        raise
    _shovel_plugin(session, "enable")
    _convert(session, api, old, queues)
    if "rabbitmq_shovel" not in session.project.spec.plugins:
        _shovel_plugin(session, "disable")
    _let_clients_in(session, api)
    return queues


def _let_clients_in(session: Session, api: Management) -> None:
    assert session.state.migration
    put_all([api], flatten({"permissions": session.state.migration.permissions}))
    session.state.migration = None
    session.save()


def _require_no_clients(api: Management, vhosts: set[str]) -> None:
    def clients() -> list[str]:
        found = api.get("connections", disable_stats="true")
        return [f"{it['user']} ({it['name']})" for it in found if it["vhost"] in vhosts and it["user"] != "none"]

    if connected := until_clear(clients, 2):
        raise Failure(f"Refused: a live client could lose a message. Stop these clients first: {some(connected)}.")


def _shovel_plugin(session: Session, verb: str) -> None:
    """On one broker only: starting on several at once, the plugin can lose track of a shovel."""
    session.ctl(session.layout.brokers[0], "rabbitmq-plugins", verb, "rabbitmq_shovel")


def _holding(key: Key) -> Key:
    return key._replace(name=_HOLDING + hashlib.sha256(key.name.encode()).hexdigest()[:16])


def _convert(session: Session, api: Management, old: Definitions, queues: list[Key]) -> None:
    have = read_definitions(api)
    classic = [key for key in queues if key in have and have[key]["arguments"]["x-queue-type"] == "classic"]
    shields = [_shield(vhost) for vhost in {key.vhost for key in queues}]
    bindings = [body for key, body in old.items() if key.kind == "binding"]
    holders = [{"vhost": key.vhost, "name": _holding(key).name, "type": "quorum"} for key in queues]
    put_all([api], flatten({"policies": shields, "queues": holders}))
    if classic:
        # What other queues dead-letter meanwhile goes to the holding queue.
        detours = [it | {"destination": _holding(Key("", "", it["destination"])).name} for it in bindings]
        put_all([api], flatten({"bindings": detours}))
        log.info("Emptying %s", some(key.name for key in classic))
        _move(session, api, [(key, _holding(key)) for key in classic])
        for key in classic:
            api.call("DELETE", "queues/{}/{}?if-empty=true", key.vhost, key.name)
    put_all([api], _new_objects(session, have, old, queues))
    for key in read_definitions(api):
        if key.kind == "binding" and key.name.startswith(_HOLDING):
            delete(api, key)
    log.info("Filling the quorum queues")
    _move(session, api, [(_holding(key), key) for key in queues])
    for key in (*map(_holding, queues), *flatten({"policies": shields})):
        delete(api, key)


def _shield(vhost: str) -> Body:
    """No limit or time to live from a user's policy may touch a holding queue."""
    policy = {"vhost": vhost, "name": f"{_HOLDING}queues", "pattern": f"^{re.escape(_HOLDING)}", "priority": HIGHEST}
    return policy | {
        "apply-to": "quorum_queues",
        "definition": {"overflow": "reject-publish", "delivery-limit": 2**31 - 1},
    }


def _new_objects(session: Session, have: Definitions, old: Definitions, queues: list[Key]) -> Definitions:
    objects = old | {key: as_quorum(old[key]) for key in queues}
    for vhost in {key.vhost for key in queues}:
        key, policy = Key("vhost", "", vhost), Key("policy", vhost, f"{SCRATCH_PREFIX}quorum")
        # So that clients which declare their queues without a type get these.
        objects[key] = have[key] | {"metadata": have[key]["metadata"] | {"default_queue_type": "quorum"}}
        objects[policy] = have.get(policy) or vhost_definitions(session.project, vhost, Vhost())[policy]
    return objects


def _move(session: Session, api: Management, pairs: list[tuple[Key, Key]]) -> None:
    shovels = []
    for source, target in pairs:
        here = f"amqp:///{quote(source.vhost, safe='')}"
        value = {
            "src-uri": here,
            "src-queue": source.name,
            "dest-uri": here,
            "dest-queue": target.name,
            "ack-mode": "on-confirm",
        }
        shovels.append({"vhost": source.vhost, "component": "shovel", "name": _holding(source).name, "value": value})
    started = flatten({"parameters": shovels})
    # One that a killed run left is still at work, and starting it again would duplicate what it has in hand.
    for key in started.keys() - read_definitions(api).keys():
        put_all([api], {key: started[key]})
    sources = [(source.vhost, source.name) for source, _ in pairs]
    last, since = None, time.monotonic()
    while set(counts := count_messages(session, session.layout.brokers[0], sources)) != {0}:
        if counts != last:
            last, since = counts, time.monotonic()
            log.debug("%d messages to go", sum(filter(None, counts)))
        elif time.monotonic() > since + 60:
            for key in started:  # the next run starts them afresh
                delete(api, key)
            stuck = some(name for (_, name), count in zip(sources, counts, strict=True) if count != 0)
            raise Failure(
                f"No message leaves {stuck}; none is lost. Check for an alarm or a length limit, and run migrate again."
            )
    for key in started:
        delete(api, key)
