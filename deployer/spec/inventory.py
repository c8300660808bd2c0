"""The hosts: a native YAML inventory, or Ansible's."""

from ipaddress import IPv4Address
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from deployer.spec.values import AnyCase, File, Model, Several, matching, without_anchors

Word = Annotated[str, matching(r"[^\s\0-\x1f-][^\s\0-\x1f]*", "can't hold spaces or start with a dash; correct it")]
HostName = Annotated[str, matching(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", "use letters, digits, dots, dashes and underscores")]
Role = AnyCase[Literal["rabbitmq", "balancer"]]


class Ssh(Model):
    """How to log in. What is left out comes from your ssh config."""

    host: Word | None = None
    """A name, address or ssh alias; by default the host's own name."""
    port: int | None = Field(None, ge=1, le=65535)
    """The port."""
    user: Word | None = None
    """The user."""
    key: File | None = None
    """A private key; the agent is tried too."""
    jump: Word | None = None
    """Jump hosts, as for `ssh -J`."""
    config: File | None = None
    """An ssh config file to read in place of yours."""
    known_hosts: File | None = None
    """A known_hosts file to read in place of yours."""
    sudo: bool = True
    """Whether a user other than root runs commands through sudo."""
    directory: Annotated[str, matching(r"/[\w./-]+", "write an absolute path of letters, digits, . - _ and /")] = (
        "/opt/mqdeploy"
    )
    """Where the hosts keep each cluster's folder."""

    def over(self, defaults: "Ssh") -> "Ssh":
        return defaults.model_copy(update={key: getattr(self, key) for key in self.model_fields_set})


def _ssh(value: Any) -> Any:
    return {"host": value} if isinstance(value, str) else value


def _address(text: str) -> str:
    """A resolver would take 10.0.1 for 10.0.0.1."""
    if text.replace(".", "").isdecimal():
        try:
            IPv4Address(text)
        except ValueError:
            raise ValueError("not an IPv4 address; write four numbers from 0 to 255") from None
    return text


class Machine(Model):
    """A host."""

    roles: Several[Role] = Field(default=["rabbitmq"])
    """rabbitmq, balancer or both."""
    address: Annotated[HostName, AfterValidator(_address)] | None = None
    """Its IPv4 address, or a name for it, on the cluster's network; by default the one that SSH reaches."""
    interface: Annotated[str, matching(r"[\w.-]{1,15}", "not an interface name; write eth0, say")] | None = None
    """The interface for the VIP; by default the one on its subnet."""
    ssh: Annotated[Ssh, BeforeValidator(_ssh, json_schema_input_type=str | Ssh)] = Field(default_factory=Ssh)
    """Its SSH address, or settings that differ from the inventory's."""


class Inventory(Model):
    """The hosts of a cluster."""

    format: int = Field(1, ge=1, le=1)
    """The version of this file's format."""
    ssh: Ssh = Field(default_factory=Ssh)
    """Settings for all hosts."""
    hosts: dict[HostName, Machine] = Field(min_length=1)
    """By name. The name is part of the broker's identity, so keep it."""

    _anchors = model_validator(mode="before")(without_anchors)

    def with_role(self, role: str) -> list[str]:
        return sorted(name for name, machine in self.hosts.items() if role in machine.roles)

    def login(self, name: str) -> Ssh:
        ssh = self.hosts[name].ssh.over(self.ssh)
        return ssh.model_copy(update={"host": ssh.host or name})
