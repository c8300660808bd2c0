"""Reads an Ansible inventory by asking Ansible."""

import contextlib
import json
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deployer.errors import BadInput
from deployer.spec.document import Document, Place, read_text
from deployer.spec.model import InventorySource

_BALANCER_GROUPS = ("balancer", "balancers", "haproxy")
_VARIABLES = {
    "host": ("ansible_host", "ansible_ssh_host"),
    "port": ("ansible_port", "ansible_ssh_port"),
    "user": ("ansible_user", "ansible_ssh_user"),
    "key": ("ansible_ssh_private_key_file", "ansible_private_key_file"),
    "sudo": ("ansible_become",),
}
_SSH_OPTIONS = {"-J": "jump", "proxyjump": "jump", "-F": "config", "userknownhostsfile": "known_hosts"}


@dataclass(frozen=True)
class _Listed(Document):
    address_variable: str

    def locate(self, place: Place) -> tuple[None, str]:
        """A variable may come from any of Ansible's files, so there is no line: only the host, and Ansible's name."""
        variables = {key: names[0] for key, names in _VARIABLES.items()}
        variables |= dict.fromkeys(_SSH_OPTIONS.values(), "ansible_ssh_common_args")
        variables |= {"ssh": variables["host"], "address": self.address_variable, "interface": "vip_interface"}
        return None, ": ".join([*map(str, place[1:2]), *(variables[str(key)] for key in place[2:][-1:])])


def read_ansible(source: InventorySource) -> Document:
    """The inventory in the native shape."""
    listing = _listing(source)
    groups = sorted(set(listing) - {"_meta"})
    balancer = source.balancer or next((group for group in _BALANCER_GROUPS if group in groups), None)
    hosts: dict[str, Any] = {}
    for role, group in (("rabbitmq", source.rabbitmq), ("balancer", balancer)):
        if group and group not in groups:
            raise BadInput(
                f"{source.path}: Ansible finds no hosts in a group {group}; name one of {', '.join(groups)} in "
                f"inventory.{role}. (A native inventory is a .yaml file with a top-level `hosts:`.)"
            )
        for name in dict.fromkeys(_members(listing, group) if group else ()):
            variables = listing["_meta"]["hostvars"].get(name, {})
            hosts.setdefault(name, _machine(source, name, variables))["roles"].append(role)
    return _Listed(source.path, {"hosts": hosts}, source.address)


@contextlib.contextmanager
def _options(path: Path) -> Iterator[list[str]]:
    """Ansible stumbles over a byte-order mark, so it gets a copy of an INI file, and the variables beside the original."""
    if path.is_dir() or path.suffix.lower() not in ("", ".ini") or (text := read_text(path)).startswith("#!"):
        yield [f"--inventory={path}"]
        return
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, path.name)).write_text(text, encoding="utf-8")
        yield [f"--inventory={copy}", f"--playbook-dir={path.parent}"]


def _listing(source: InventorySource) -> dict[str, Any]:
    command = ["ansible-inventory", "--list"]
    try:
        with _options(source.path) as options:
            done = subprocess.run(command + options, input="", capture_output=True, text=True, timeout=120, check=False)
    except FileNotFoundError:
        raise BadInput(
            f"{source.path}: has no top-level `hosts:`, so it is taken for an Ansible inventory, but ansible-inventory "
            "is not installed; run `pip install ansible-core`."
        ) from None
    except subprocess.TimeoutExpired:
        raise BadInput(f"{source.path}: ansible-inventory gave no answer in 120 s; run it by hand.") from None
    # A file that it can't parse is only a warning to Ansible, and its hosts would seem to have left.
    if done.returncode or "Unable to parse" in done.stderr:
        by_hand = shlex.join([*command, f"--inventory={source.path}"])
        # Its own reason is not passed on, as that may quote a password.
        raise BadInput(f"{source.path}: Ansible can't read it; run `{by_hand}` to see why.")
    listing: dict[str, Any] = json.loads(done.stdout)
    return listing


def _members(listing: dict[str, Any], group: str) -> Iterator[str]:
    yield from listing.get(group, {}).get("hosts", [])
    for child in listing.get(group, {}).get("children", []):
        yield from _members(listing, child)


def _machine(source: InventorySource, name: str, variables: dict[str, Any]) -> dict[str, Any]:
    def value(*keys: str) -> str | None:
        found = next((str(variables[key]) for key in keys if variables.get(key) not in (None, "")), None)
        if found and "{{" in found:
            raise BadInput(f"{source.path}: {name}: {keys[0]} is a template, which only a play fills; write it out.")
        return found

    ssh = {key: value(*names) for key, names in _VARIABLES.items()}
    arguments = f"{value('ansible_ssh_common_args') or ''} {value('ansible_ssh_extra_args') or ''}"
    try:
        options = dict(_ssh_options(arguments))
    except ValueError:
        raise BadInput(f"{source.path}: {name}: a quote in its SSH arguments is never closed; close it.") from None
    if "proxycommand" in options:
        raise BadInput(f"{source.path}: {name}: ProxyCommand is read only from ssh config; move it there, or use -J.")
    ssh |= {key: options[option] for option, key in _SSH_OPTIONS.items() if option in options}
    return {"roles": [], "address": value(source.address), "interface": value("vip_interface"), "ssh": ssh}


def _ssh_options(arguments: str) -> Iterator[tuple[str, str]]:
    words = iter(shlex.split(arguments))
    for word in words:
        if word[:2] in ("-J", "-F", "-o"):
            value = word[2:] or next(words, "")
            if word[:2] != "-o":
                yield word[:2], value
            elif found := re.fullmatch(r'(\w+)[ =]+"?(.*?)"?', value):
                yield found[1].lower(), found[2]
