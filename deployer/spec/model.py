"""The models of cluster.yaml."""

import re
from ipaddress import IPv4Interface
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from deployer.broker.queues import EXCHANGE_PLUGINS
from deployer.broker.versions import DEFAULT, SERIES, Series, series_name, series_of
from deployer.spec.password import PasswordOrText
from deployer.spec.topology import Queue, User, Vhost
from deployer.spec.values import (
    AnyCase,
    Duration,
    File,
    ImageName,
    Model,
    Name,
    Several,
    Size,
    lower,
    matching,
    switch,
    without_anchors,
)

MAX_NODES = 15
DEPLOYER_USER = "mqdeploy"

_MANAGED_SETTINGS = {
    r"(management\.|mqtt\.|stomp\.|stream\.)?listeners?\..*|(management|web_mqtt|web_stomp|prometheus)\.(tcp|ssl)\.(port|ip)"
    r"|distribution\.listener\..*|(management|prometheus)\.path_prefix|prometheus\.(path|authentication\..*)"
    r"|proxy_protocol": "the balancers and their health checks depend on it",
    r"cluster_formation\..*": "the members come from rabbitmq.nodes or the inventory",
    r"default_(user|pass)|(management\.)?load_definitions|definitions\..*": "declare users and vhosts in the spec",
    r"ssl_options\.(cacertfile|certfile|keyfile)": "use the tls key",
    r"vm_memory_high_watermark\.relative": "use rabbitmq.memory, or vm_memory_high_watermark.absolute",
}


def _version(text: str) -> str:
    if not re.fullmatch(r"[0-9]+\.[0-9]+(\.[0-9]+)?", text) or series_name(text) not in SERIES:
        raise ValueError(f"not a supported version; use {', '.join(SERIES)}, or a release of one such as 4.2.5")
    return text


def _setting_name(key: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", key):
        raise ValueError("not a rabbitmq.conf key; write it as in that file, such as consumer_timeout")
    for pattern, why in _MANAGED_SETTINGS.items():
        if re.fullmatch(pattern, key):
            raise ValueError(f"mqdeploy sets this itself: {why}; remove it")
    return key


def _setting_value(text: str) -> str:
    quoted = text.startswith("'") or ("#" in text and "'" in text)
    if not text or text != text.strip() or quoted or re.search(r"[\0-\x1f]|\$\(", text):
        raise ValueError("rabbitmq.conf can't hold this as text; remove line breaks, outer spaces, `$(` and `'`")
    return text.lower() if text.lower() in ("true", "false") else text


def _vip(value: Any) -> Any:
    try:
        vip = IPv4Interface(value)
    except ValueError:
        raise ValueError("not an IPv4 address; write one such as 203.0.113.10/24") from None
    if vip.network.prefixlen < 31 and vip.ip in (vip.network.network_address, vip.network.broadcast_address):
        raise ValueError(f"{vip.ip} is not a host address in {vip.network}; choose another, or correct the prefix")
    return vip


def _flat(value: Any) -> Any:
    if isinstance(value, dict):
        raise ValueError("rabbitmq.conf has no nesting; join the keys with dots, as in log.console.level")
    return str(value) if isinstance(value, int | float) else value


Setting = Annotated[
    str,
    BeforeValidator(_flat, json_schema_input_type=str | float | bool),
    AfterValidator(_setting_value),
]


class RabbitMQ(Model):
    """The brokers."""

    version: Annotated[str, BeforeValidator(str, json_schema_input_type=str | float), AfterValidator(_version)] = (
        DEFAULT
    )
    """A series from 3.13 to 4.3, or an exact release."""
    nodes: int | None = Field(None, ge=1, le=MAX_NODES)
    """How many: 3, or the inventory's rabbitmq hosts."""
    image: ImageName | None = None
    """By default the official management image."""
    memory: Size = 2 << 30
    """Each container's limit. Publishers are blocked at half of it."""
    plugins: Several[Annotated[str, matching(r"[a-z][a-z0-9_]*", "not a plugin name; write rabbitmq_mqtt, say")]] = (
        Field(default_factory=list)
    )
    """Switched on and off live. A protocol plugin's port is balanced too."""
    config: dict[Annotated[str, AfterValidator(_setting_name)], Setting] = Field(default_factory=dict, repr=False)
    """Any rabbitmq.conf keys."""
    data_dir: Annotated[str, matching(r"/[^\0-\x1f]+", "write an absolute path on the hosts")] | None = None
    """With an inventory: a folder on each host to hold the data, in place of a volume."""
    stop_timeout: Duration = 600_000
    """How long a broker may take to shut down."""
    sync_timeout: Duration = 300_000
    """How long a change waits for replicas before it gives up."""


class Replication(Model):
    """How queues are copied."""

    mode: AnyCase[Literal["quorum", "mirror"]] = "quorum"
    """Mirroring exists only on 3.13."""
    replicas: int | None = Field(None, ge=1)
    """Copies of each queue. Quorum: one per broker, odd and at most 5. Mirror: a majority of the brokers."""


class Balancer(Model):
    """HAProxy and Keepalived."""

    count: int | None = Field(None, ge=0, le=MAX_NODES)
    """How many: 2, or the inventory's balancer hosts."""
    strategy: AnyCase[Literal["roundrobin", "standby"]] = "roundrobin"
    """With standby, one broker takes all clients."""
    vip: Annotated[IPv4Interface, BeforeValidator(_vip, json_schema_input_type=str)] | None = None
    """The clients' address. Chosen for you on a local engine; with an inventory, none unless given."""
    router_id: int | None = Field(None, ge=1, le=255)
    """The VRRP id, unique on the subnet. By default it follows from the VIP."""
    image: ImageName | None = None
    """By default the official HAProxy image."""
    keepalived_image: ImageName | None = None
    """By default one that mqdeploy builds."""


class Tls(Model):
    """Encryption. `auto` is short for `{}`: certificates from a private CA."""

    cert: File | None = None
    """Your own certificate with its chain, in PEM."""
    key: File | None = None
    """Its key, unencrypted."""
    ca: File | None = None
    """The CA that signed it, unless the system trusts it."""
    names: Several[Annotated[str, matching(r"[A-Za-z0-9][A-Za-z0-9.-]*", "write a DNS name or an IPv4 address")]] = (
        Field(default_factory=list)
    )
    """The names by which clients call the cluster, besides its address."""
    client_certificates: Annotated[
        AnyCase[Literal["none", "optional", "required"]], BeforeValidator(lambda v: "none" if switch(v) is False else v)
    ] = "none"
    """Whether clients show certificates."""

    @model_validator(mode="after")
    def _a_pair(self) -> Self:
        if bool(self.cert) != bool(self.key):
            raise ValueError("cert and key go together; give both, or neither for a private CA")
        return self


def _tls(value: Any) -> Any:
    if not isinstance(value, str | bool):
        return value
    if (on := lower(value) == "auto" or switch(value)) is None:
        raise ValueError("write auto, off, or {cert: FILE, key: FILE, ca: FILE}")
    return {} if on else None


class InventorySource(Model):
    """An inventory; `inventory: PATH` is short for this. The other keys are for Ansible's."""

    path: File
    """A native inventory, or an Ansible file or folder."""
    rabbitmq: str = "rabbitmq"
    """The group of the brokers."""
    balancer: str | None = None
    """The group of the balancers; by default balancer, balancers or haproxy."""
    address: str = "cluster_address"
    """The host variable that holds the cluster address."""


class Registry(Model):
    """A login to the registry of your images, used for each pull and not kept on the hosts."""

    server: str
    """Its name, as in the images' names."""
    username: str
    """The user."""
    password: PasswordOrText
    """The password or token."""


class Spec(Model):
    """A RabbitMQ cluster."""

    format: int = Field(1, ge=1, le=1)
    """The version of this file's format."""
    name: Annotated[
        str,
        matching(r"[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?", "use up to 32 lower-case letters, digits and inner dashes"),
    ]
    """Names the containers and volumes, so another name is another cluster."""
    inventory: (
        Annotated[
            InventorySource,
            BeforeValidator(
                lambda v: {"path": v} if isinstance(v, str) else v, json_schema_input_type=str | InventorySource
            ),
        ]
        | None
    ) = None
    """The hosts. Without it, everything runs on the local Docker engine."""
    rabbitmq: RabbitMQ = Field(default_factory=RabbitMQ)
    """The brokers."""
    replication: Replication = Field(default_factory=Replication)
    """How queues are copied."""
    balancer: Balancer = Field(default_factory=Balancer)
    """HAProxy and Keepalived."""
    failover: AnyCase[Literal["fast", "relaxed"]] = "fast"
    """Use relaxed on slow or distant networks."""
    tls: Annotated[Tls | None, BeforeValidator(_tls, json_schema_input_type=Literal["auto", "off"] | bool | Tls)] = None
    """auto with an inventory, off on a local engine."""
    registry: Registry | None = None
    """A login for pulling images."""
    accept: Several[AnyCase[Literal["no-redundancy", "split-brain"]]] = Field(default_factory=list)
    """Risks taken knowingly."""
    users: dict[Name, User] = Field(default_factory=dict)
    """By name. `admin` always exists."""
    vhosts: dict[Name, Vhost] = Field(default_factory=dict)
    """By name. `/` always exists."""

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = without_anchors(data)
        return data | {"tls": {}} if data.get("inventory") and data.get("tls") is None else data

    @property
    def series(self) -> Series:
        return series_of(self.rabbitmq.version)

    @property
    def mirrored(self) -> bool:
        return self.replication.mode == "mirror"

    @property
    def all_vhosts(self) -> dict[str, Vhost]:
        return {"/": Vhost()} | self.vhosts

    @property
    def administrator(self) -> str:
        """The login that `credentials` prints: `admin`, unless the spec made that one unfit for it."""
        user = self.users.get("admin", User())
        unknown = user.passwordless or (user.password and user.password.is_hash)
        demoted = "tags" in user.model_fields_set and "administrator" not in user.tags
        return "mqdeploy-admin" if unknown or demoted else "admin"

    @property
    def plugins(self) -> list[str]:
        types = {exchange.type for vhost in self.vhosts.values() for exchange in vhost.exchanges.values()}
        needed = {plugin for kind in types if (plugin := EXCHANGE_PLUGINS.get(kind))}
        for vhost in self.vhosts.values():
            needed |= {"rabbitmq_shovel", "rabbitmq_shovel_management"} if vhost.shovels else set()
            needed |= {"rabbitmq_federation", "rabbitmq_federation_management"} if vhost.federation else set()
            if any(it.ordered for topic in vhost.topics.values() for it in topic.subscriptions.values()):
                needed.add("rabbitmq_consistent_hash_exchange")
        return sorted({"rabbitmq_management", "rabbitmq_prometheus", *needed, *self.rabbitmq.plugins})

    def default_queue_type(self, vhost: Vhost) -> str:
        return vhost.default_queue_type or ("classic" if self.mirrored else "quorum")

    def queue_type(self, vhost: Vhost, queue: Queue) -> str:
        usual = self.default_queue_type(vhost) if queue.durable and not queue.auto_delete else "classic"
        return queue.type or str(queue.arguments.get("x-queue-type", usual))
