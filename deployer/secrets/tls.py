"""The certificate files that each container gets. The CA's key is never among them."""

import time

from deployer.secrets.state import KeyPair, State
from deployer.spec.document import read_text
from deployer.spec.model import Tls

# Names in State.certificates, beside one per broker for the links between them.
SERVER = "server"
CLIENT = "client"


def is_near_expiry(pair: KeyPair) -> bool:
    return pair.expires - time.time() < 30 * 86400


def bundle(pair: KeyPair) -> bytes:
    """Certificate and key in one file, so that a single rename replaces both."""
    return f"{pair.cert.strip()}\n{pair.key.strip()}\n".encode()


def own_authorities(state: State) -> str:
    return "".join(authority.cert for authority in state.authorities)


def trusted_by_clients(tls: Tls, state: State) -> str | None:
    """What a client needs to verify the cluster; None where the system's CAs will do."""
    if tls.cert:
        return read_text(tls.ca) if tls.ca else None
    return own_authorities(state)


def broker_files(tls: Tls | None, state: State, service: str) -> dict[str, bytes]:
    if not tls:
        return {}
    return {
        "ca.pem": own_authorities(state).encode(),
        "client-ca.pem": (own_authorities(state) + (read_text(tls.ca) if tls.ca else "")).encode(),
        "node.pem": bundle(state.certificates[service]),
        "server.pem": bundle(state.certificates[SERVER]),
    }


def stats_files(tls: Tls | None, state: State) -> dict[str, bytes]:
    return {"stats.pem": bundle(state.certificates[SERVER])} if tls else {}
