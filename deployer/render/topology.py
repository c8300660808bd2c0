"""Turns the spec's users and vhosts into the broker's definitions."""

from collections import defaultdict
from collections.abc import Mapping

from deployer.broker.definitions import Body, Definitions, flatten
from deployer.render.links import Uris, link_parameters
from deployer.render.policies import Built, Extras, operator_policies_of, overflow_extras, policies_of
from deployer.render.topics import with_topics
from deployer.secrets.passwords import ALGORITHM_PREFIX, Login
from deployer.spec.model import DEPLOYER_USER
from deployer.spec.project import Project
from deployer.spec.topology import ALL, Routed, User, Vhost

Export = defaultdict[str, list[Body]]


def wanted_definitions(project: Project, logins: Mapping[str, Login], uris: Uris) -> Definitions:
    export: Export = defaultdict(list)
    for name, vhost in project.spec.all_vhosts.items():
        _add_vhost(export, project, name, vhost, uris)
    for name, login in logins.items():
        _add_user(export, project, name, login)
    return flatten(export)


def vhost_definitions(
    project: Project, name: str, vhost: Vhost, users: tuple[str, ...] = (), uris: Uris | None = None
) -> Definitions:
    """One vhost with the cluster's policies, open to `users`."""
    export: Export = defaultdict(list)
    _add_vhost(export, project, name, vhost, uris or {})
    export["permissions"] += [{"user": user, "vhost": name} | dict(ALL) for user in (DEPLOYER_USER, *users)]
    return flatten(export)


def _add_user(export: Export, project: Project, name: str, login: Login) -> None:
    user = project.spec.users.get(name, User())
    tags, permissions = user.tags, user.permissions
    if name in (DEPLOYER_USER, project.spec.administrator):
        # A redriven message keeps the user id of its first publisher.
        tags = [*tags, "administrator", *["impersonator"] * (name == DEPLOYER_USER)]
        if "permissions" not in user.model_fields_set:
            permissions = dict.fromkeys(project.spec.all_vhosts, ALL)
    hashing = {"password_hash": login.hash, "hashing_algorithm": ALGORITHM_PREFIX + login.algorithm}
    export["users"].append({"name": name, "tags": tags, "limits": user.limits} | hashing)
    for vhost, permission in permissions.items():
        export["permissions"].append({"user": name, "vhost": vhost} | dict(permission))
    for vhost, exchanges in user.topic_permissions.items():
        for exchange, keys in exchanges.items():
            export["topic_permissions"].append({"user": name, "vhost": vhost, "exchange": exchange} | dict(keys))


def _add_vhost(export: Export, project: Project, name: str, vhost: Vhost, uris: Uris) -> None:
    spec, here = project.spec, {"vhost": name}
    extras: Extras = defaultdict(dict)
    vhost = with_topics(vhost, extras)
    overflow_extras(project, vhost, extras)
    export["parameters"] += link_parameters(project, name, vhost, uris, extras)
    metadata = {"description": vhost.description, "tags": vhost.tags}
    export["vhosts"].append({"name": name, "default_queue_type": spec.default_queue_type(vhost)} | metadata)
    if vhost.limits:
        export["parameters"].append(here | {"component": "vhost-limits", "name": "limits", "value": vhost.limits})
    export["policies"] += [here | _policy(policy) for policy in policies_of(project, vhost, extras)]
    for policy in operator_policies_of(project, vhost):
        export["parameters"].append(
            here | {"component": "operator_policy", "name": policy.name, "value": _policy(policy)}
        )
    for title, exchange in vhost.exchanges.items():
        if not exchange.external:
            _add_routed(export, "exchange", here | {"name": title}, exchange)
    for title, queue in vhost.queues.items():
        _add_routed(export, "queue", here | {"name": title, "type": spec.queue_type(vhost, queue)}, queue)


def _add_routed(export: Export, kind: str, fields: Body, item: Routed) -> None:
    export[f"{kind}s"].append(vars(item) | fields)
    target = {"vhost": fields["vhost"], "destination": fields["name"], "destination_type": kind}
    export["bindings"] += [
        target | {"source": binding.exchange, "routing_key": binding.key, "arguments": binding.arguments}
        for binding in item.bindings
    ]


def _policy(policy: Built) -> Body:
    return vars(policy) | {"apply-to": policy.apply_to}
