"""What a cluster remembers about itself. Every host keeps a copy, readable by its owner alone."""

import json
import secrets
import string
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from deployer.errors import Failure

FORMAT = 1
FOLDER = "state"


def token(length: int = 32) -> str:
    """Letters and digits only, so that it needs no quoting anywhere."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True, hide_input_in_errors=True)


class Pin(Record):
    """The image that a host runs for a role. It changes only when the spec asks for another."""

    asked: str
    name: str
    id: str = ""  # empty until the host has it
    version: str = ""


class Site(Record):
    """Facts about one host."""

    address: str = ""
    interface: str = "eth0"
    file_limit: int = 0
    images: dict[str, Pin] = Field(default_factory=dict)
    ssh_host: str | None = None  # to find it again once it has left the inventory
    ssh_port: int | None = None


class Member(Record):
    """A broker that has been started."""

    host: str
    version: str  # the newest that may have opened its data
    data_dir: str | None = None
    joined: bool = False
    left: bool = False  # the cluster has forgotten it, and its volume is kept


class KeyPair(Record):
    cert: str
    key: str = Field(repr=False)
    expires: int = 0  # Unix time
    endorsement: str = ""  # of a CA: its key, certified by the CA before it


class Far(Record):
    """How to reach another cluster, kept so that its absence holds up no change to this one."""

    id: str
    slot: int
    password: str = Field(default_factory=token, repr=False)
    addresses: list[str] = Field(default_factory=list)
    port: int = 0
    secure: bool = False
    ca: str | None = None
    server_name: str | None = None
    on_this_engine: bool = False


class Migration(Record):
    """What `migrate` has taken apart."""

    objects: dict[str, list[dict[str, Any]]]  # the old queues and their bindings, as exported
    permissions: list[dict[str, Any]]


class State(Record):
    format: int = FORMAT
    revision: int = 0
    id: str = Field(default_factory=lambda: token(16))
    cookie: str = Field(default_factory=lambda: token(48), repr=False)
    deployer_password: str = Field(default_factory=token, repr=False)
    stats_password: str = Field(default_factory=token, repr=False)
    passwords: dict[str, str] = Field(default_factory=dict, repr=False)
    authorities: list[KeyPair] = Field(default_factory=list)  # all are trusted
    signer: int = 0  # which of them signs
    certificates: dict[str, KeyPair] = Field(default_factory=dict)
    subnet: str = ""  # on a local engine
    ports: dict[str, int] = Field(default_factory=dict)  # published on loopback, by protocol
    sites: dict[str, Site] = Field(default_factory=dict)
    members: dict[str, Member] = Field(default_factory=dict)  # by service name
    fars: dict[str, Far] = Field(default_factory=dict)  # by cluster name
    formed: bool = False  # clients have been let in
    drained: list[str] = Field(default_factory=list)  # services taken out for maintenance
    khepri: bool = False  # the metadata store, for when no broker can be asked
    # Follow-up work that a kill must not lose.
    migration: Migration | None = None
    rebalance_due: bool = False
    bindings_due: list[dict[str, Any]] = Field(default_factory=list)

    def as_file(self) -> dict[str, bytes]:
        # Two files take turns, so that a write cut short by a full disk leaves the one before it.
        return {f"{FOLDER}/state-{self.revision % 2}.json": self.model_dump_json(indent=1).encode()}


def parse_state(content: bytes) -> State:
    raw = json.loads(content)
    if raw["format"] > FORMAT:
        raise Failure(f"The cluster's state has format {raw['format']}, from a newer mqdeploy; upgrade mqdeploy.")
    return State.model_validate(raw)


def newest_state(stores: Iterable[Mapping[str, bytes]]) -> State | None:
    found = []
    for files in stores:
        for slot in (0, 1):
            try:
                found.append(parse_state(files[f"{FOLDER}/state-{slot}.json"]))
            except (KeyError, TypeError, ValueError):
                continue
    if len({state.id for state in found}) > 1:
        raise Failure(
            "The hosts hold the secrets of two different clusters with this name; take the stranger out of the "
            "inventory, or run `mqdeploy down --destroy` with only that host in it."
        )
    return max(found, key=lambda state: state.revision, default=None)
