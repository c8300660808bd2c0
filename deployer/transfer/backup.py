"""A cluster's definitions, secrets and CA in one archive, and back into an empty cluster."""

import gzip
import json
import logging
import os
import tarfile
import zlib
from datetime import UTC, datetime
from pathlib import Path

from deployer.broker.definitions import Definitions, flatten
from deployer.broker.queues import APPLY_TO, MIRROR_KEYS
from deployer.converge.observe import live_apis, read_definitions
from deployer.converge.session import Session
from deployer.converge.topology import put_all
from deployer.converge.up import up
from deployer.errors import BadInput, Failure
from deployer.hosts.base import pack, unpack
from deployer.plan.observed import SCRATCH_PREFIX, some
from deployer.render.policies import FALLBACK, safe_defaults
from deployer.render.topology import vhost_definitions, wanted_definitions
from deployer.secrets.files import write_private
from deployer.secrets.passwords import Login
from deployer.secrets.state import State, parse_state
from deployer.spec.model import DEPLOYER_USER
from deployer.spec.project import Project
from deployer.spec.topology import Vhost

log = logging.getLogger("mqdeploy")
FORMAT = 1
_OWN_PARAMETERS = ("internal_cluster_id", "cluster_name", "cluster_tags")


def backup(session: Session, path: Path) -> None:
    export = live_apis(session.require_deployed())[0].get("definitions", timeout=300)
    manifest = {"format": FORMAT, "cluster": session.project.name, "created": datetime.now(UTC).isoformat()}
    files = {"manifest.json": json.dumps(manifest), "definitions.json": json.dumps(export, indent=1)}
    files["state.json"] = session.state.model_dump_json(indent=1)
    data = gzip.compress(pack({name: text.encode() for name, text in files.items()}))
    try:
        write_private(path, data, "xb")
        with path.open("rb") as file:
            os.fsync(file.fileno())
    except FileExistsError:
        raise BadInput(f"{path}: it exists already, and was left alone; give another path.") from None
    except OSError:
        path.unlink(missing_ok=True)  # half a backup would pass for one
        raise


def read_backup(path: Path) -> tuple[State, dict[str, list[dict[str, object]]]]:
    try:
        files = unpack(gzip.decompress(path.read_bytes()))
        if (version := json.loads(files["manifest.json"])["format"]) > FORMAT:
            raise BadInput(f"{path}: its format is {version}, from a newer mqdeploy; upgrade mqdeploy.")
        return parse_state(files["state.json"]), json.loads(files["definitions.json"])
    except FileNotFoundError:
        raise BadInput(f"{path}: no such file; give the path that `mqdeploy backup` printed.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error, tarfile.TarError, KeyError, TypeError, ValueError):
        raise BadInput(f"{path}: not a whole mqdeploy backup; for a definitions.json, use `mqdeploy import`.") from None


def restore(session: Session, path: Path) -> list[str]:
    """The session must be locked. Returns notes. Where the spec and the backup differ, the spec wins."""
    saved, export = read_backup(path)
    session.require_all_hosts()
    project = session.project
    users = dict.fromkeys((DEPLOYER_USER, project.spec.administrator, *project.spec.users), Login())
    ends = {(name, *place): ["any"] for name, vhost in project.spec.vhosts.items() for place in vhost.ends()}
    declared = wanted_definitions(project, users, ends).keys()
    objects = {key: body for key, body in _adapted(project, flatten(export)).items() if key not in declared}
    if session.state.formed:
        present = read_definitions(live_apis(session)[0])
        if strangers := [key for key in present.keys() - declared - objects.keys() if _is_kept(key.vhost, key.name)]:
            raise Failure(
                f"Refused: {project.name} is not empty, as it holds {some(sorted(strangers))}; restore into a new one."
            )
    _adopt(session, saved)
    up(session)
    log.info("Restoring %d objects that the spec doesn't declare", len(objects))
    apis = live_apis(session)
    put_all(apis, objects)
    if parameters := [it for it in export.get("global_parameters", ()) if it["name"] not in _OWN_PARAMETERS]:
        apis[0].call("POST", "definitions", body={"global_parameters": parameters})
    found = read_definitions(apis[0])
    if differing := [key for key, body in objects.items() if found.get(key) != body]:
        raise Failure(f"Read back, these differ from the backup: {some(differing)}.")
    theirs = flatten(export)
    overruled = [
        key
        for key in declared
        if key.kind not in ("user", "parameter")
        and _is_kept(key.vhost, key.name)
        and theirs.get(key, found[key]) != found[key]
    ]
    return [f"These follow the spec, not the backup: {some(overruled)}."] * bool(overruled)


def _is_kept(vhost: str, name: str) -> bool:
    return not any(text.startswith(SCRATCH_PREFIX) for text in (vhost, name)) or name.startswith(
        f"{SCRATCH_PREFIX}link-"
    )


def _adapted(project: Project, objects: Definitions) -> Definitions:
    """With this cluster's replication in the policies, in place of the old one's."""
    kinds = {apply_to: kind for kind, apply_to in APPLY_TO.items()}
    adapted: Definitions = {}
    for key, body in objects.items():
        if (
            key.vhost.startswith(SCRATCH_PREFIX)
            or (key.kind == "vhost" and not _is_kept("", key.name))
            or key.name == FALLBACK
        ):
            continue
        if key.kind == "vhost":
            adapted |= vhost_definitions(project, key.name, Vhost())
        if key.kind == "policy" and key not in adapted:
            ours = safe_defaults(project, kinds.get(body["apply-to"], ""))
            counts = {name: ours[name] for name in ("target-group-size", "initial-cluster-size") if name in ours}
            theirs = {name: value for name, value in body["definition"].items() if name not in MIRROR_KEYS}
            if theirs.get("delivery-limit") == -1:
                del theirs["delivery-limit"]
            if definition := ours | theirs | counts:
                adapted[key] = body | {"definition": definition}
        elif key.kind != "policy":
            adapted[key] = body
    return adapted


def _adopt(session: Session, saved: State) -> None:
    state = session.state
    volumes = [name for host in session.reachable for name in session.dockers[host].ours("volume")]
    if not session.deployed and any(name.endswith("_data") for name in volumes):
        session.state, session.deployed = saved, True  # the data is there, and only the secrets were lost
        return
    state.passwords |= saved.passwords
    if not state.formed:
        state.cookie, state.stats_password = saved.cookie, saved.stats_password
    if saved.authorities and saved.authorities[saved.signer] not in state.authorities:
        if state.formed and state.authorities:  # the brokers must trust it before any of them shows it
            state.authorities += saved.authorities
            up(session)
            state.signer = len(state.authorities) - len(saved.authorities) + saved.signer
        else:
            state.authorities, state.signer = saved.authorities, saved.signer
