"""Loads a spec and its inventory, and reports all their errors at once."""

import copy
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from deployer.errors import BadInput
from deployer.spec import rules
from deployer.spec.ansible import read_ansible
from deployer.spec.document import Document, parse_yaml, read_text, read_yaml
from deployer.spec.inventory import Inventory
from deployer.spec.model import MAX_NODES, InventorySource, Spec
from deployer.spec.problems import Problem, describe, problems_of, refuse
from deployer.spec.project import Project


def load_project(path: Path, *, with_fars: bool = True) -> Project:
    if not path.exists():
        raise BadInput(f"{path}: no such file; give the spec's path, or start one with `mqdeploy init`.")
    return project_of(read_yaml(path), with_fars=with_fars)


def project_of(document: Document, *, with_fars: bool = True) -> Project:
    spec, problems = _validate(document)
    invalid = {part for problem in problems if not problem.unknown_key for part in problem.place[:2]}
    inventory, elsewhere = None, []
    if spec and spec.inventory:
        try:
            inventory = load_inventory(spec.inventory)
        except BadInput as error:
            invalid.add("inventory")
            elsewhere.append(str(error))
    if spec:
        project = Project(document.path, spec, inventory)
        paths = {end.cluster for vhost in spec.vhosts.values() for end in vhost.ends().values() if end.cluster}
        for path in sorted(paths) * with_fars:  # two sites may name each other
            try:
                project.fars[path] = load_project(path, with_fars=False)
            except BadInput as error:
                elsewhere.append(str(error))
        problems += [problem for rule, reads in rules.RULES if not reads & invalid for problem in rule(project)]
    if problems or elsewhere:
        raise refuse(describe(document, problems) + elsewhere)
    return replace(project, notices=tuple(rules.notices(project, date.today())))


def _validate(document: Document) -> tuple[Spec | None, list[Problem]]:
    """The spec without its faulty keys, so that the rules can still report on the rest."""
    context = {"folder": document.path.parent}
    try:
        return Spec.model_validate(document.data, context=context), []
    except ValidationError as error:
        problems = list(problems_of(error, Spec))
    if not isinstance(document.data, dict):
        return None, problems
    rest = copy.deepcopy(document.data)
    for problem in problems:
        parent: Any = rest
        try:
            for part in problem.place[:-1]:
                parent = parent[part]
            parent.pop(problem.place[-1])
        except (LookupError, TypeError, AttributeError):
            rest.pop(problem.place[0], None)
    try:
        return Spec.model_validate(rest | {"name": "unnamed"}, context=context), problems
    except ValidationError:
        return None, problems


def load_inventory(source: InventorySource) -> Inventory:
    path = source.path
    if not path.exists():
        raise BadInput(f"{path}: no such inventory; correct the spec's inventory key.")
    document = _native(path) or read_ansible(source)
    try:
        inventory = Inventory.model_validate(document.data, context={"folder": path if path.is_dir() else path.parent})
    except ValidationError as error:
        raise refuse(describe(document, problems_of(error, Inventory))) from None
    if problems := list(_inventory_problems(inventory)):
        raise refuse(describe(document, problems))
    return inventory


def _native(path: Path) -> Document | None:
    if path.is_dir() or path.suffix.lower() not in (".yaml", ".yml"):
        return None
    text = read_text(path)
    top = parse_yaml(re.sub(r"!(vault|unsafe)\b", "", text), path).data  # Ansible's own tags
    return None if isinstance(top, dict) and not top.keys() & {"hosts", "ssh"} else parse_yaml(text, path)


def _inventory_problems(inventory: Inventory) -> Iterator[Problem]:
    if not 1 <= len(inventory.with_role("rabbitmq")) <= MAX_NODES:
        yield Problem(("hosts",), f"give 1 to {MAX_NODES} hosts the role rabbitmq")
    if len(inventory.with_role("balancer")) > MAX_NODES:
        yield Problem(("hosts",), f"give at most {MAX_NODES} hosts the role balancer")
    taken: dict[object, str] = {}
    for name, machine in inventory.hosts.items():
        login = inventory.login(name)
        claims = {"address": machine.address, "ssh": (login.host, login.port, login.jump)}
        for key, claim in claims.items():
            if claim and (other := taken.setdefault(claim, name)) != name:
                yield Problem(
                    ("hosts", name, key),
                    f"the same as {other}'s, so both would fail together; list a machine once, with all its roles",
                )
