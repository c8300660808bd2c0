"""Reads an Ansible inventory by asking Ansible."""

import json
import re
import shlex
import subprocess
from collections.abc import Iterator
from typing import Any

from deployer.errors import BadInput
from deployer.spec.model import InventorySource

_BALANCER_GROUPS = ("balancer", "balancers", "haproxy")
_VARIABLES = {
    "host": ("ansible_host", "ansible_ssh_host"),
    "port": ("ansible_port", "ansible_ssh_port"),
    "user": ("ansible_user", "ansible_ssh_user"),
    "key": ("ansible_ssh_private_key_file", "ansible_private_key_file"),
    "sudo": ("ansible_become",),
}
_SSH_OPTIONS = {
    "jump": r"(?:-J|ProxyJump)[ =]?",
    "config": r"-F ?",
    "known_hosts": r"UserKnownHostsFile[ =]",
}


def read_ansible(source: InventorySource) -> dict[str, Any]:
    """The inventory in the native shape."""
    listing = _listing(source)
    groups = sorted(set(listing) - {"_meta"})
    balancer = source.balancer or next((group for group in _BALANCER_GROUPS if group in groups), None)
    hosts: dict[str, Any] = {}
    for role, group in (("rabbitmq", source.rabbitmq), ("balancer", balancer)):
        if group and group not in groups:
            raise BadInput(
                f"{source.path}: no hosts in a group {group}; name one of {', '.join(groups)} in inventory.{role}."
            )
        for name in dict.fromkeys(_members(listing, group) if group else ()):
            variables = listing["_meta"]["hostvars"].get(name, {})
            hosts.setdefault(name, _machine(source, name, variables))["roles"].append(role)
    return {"hosts": hosts}


def _listing(source: InventorySource) -> dict[str, Any]:
    command = ["ansible-inventory", "--list", f"--inventory={source.path}"]
    try:
        done = subprocess.run(command, input="", capture_output=True, text=True, timeout=120, check=False)
    except FileNotFoundError:
        raise BadInput(
            f"{source.path}: has no top-level `hosts:`, so it is taken for an Ansible inventory, but ansible-inventory "
            "is not installed; run `pip install ansible-core`."
        ) from None
    except subprocess.TimeoutExpired:
        raise BadInput(f"{source.path}: ansible-inventory gave no answer in 120 s; run it by hand.") from None
    # A file that it can't parse is only a warning to Ansible, and its hosts would seem to have left.
    if done.returncode or "Unable to parse" in done.stderr:
        raise BadInput(f"{source.path}: Ansible can't read it; run `{shlex.join(command)}` to see why.")
    listing: dict[str, Any] = json.loads(done.stdout)
    return listing


def _members(listing: dict[str, Any], group: str) -> Iterator[str]:
    yield from listing.get(group, {}).get("hosts", [])
    for child in listing.get(group, {}).get("children", []):
        yield from _members(listing, child)


def _machine(source: InventorySource, name: str, variables: dict[str, Any]) -> dict[str, Any]:
    def value(*keys: str) -> str | None:
        found = next((str(variables[key]) for key in keys if key in variables), None)
        if found and "{{" in found:
            raise BadInput(f"{source.path}: {name}: {keys[0]} is a template, which only a play fills; write it out.")
        return found

    ssh = {key: value(*names) for key, names in _VARIABLES.items()}
    arguments = f"{value('ansible_ssh_common_args') or ''} {value('ansible_ssh_extra_args') or ''}"
    if "ProxyCommand" in arguments:
        raise BadInput(f"{source.path}: {name}: ProxyCommand is read only from ssh config; move it there, or use -J.")
    for key, option in _SSH_OPTIONS.items():
        if found := re.search(rf"{option}([^\s'\"]+)", arguments):
            ssh[key] = found[1]
    return {"roles": [], "address": value(source.address), "interface": value("vip_interface"), "ssh": ssh}
