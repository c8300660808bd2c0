"""The spec that `init` writes."""

import re
from pathlib import Path

from deployer.broker.versions import DEFAULT
from deployer.errors import BadInput
from deployer.spec.document import parse_yaml
from deployer.spec.load import project_of
from deployer.templating import fill


def name_for(path: Path) -> str:
    """A cluster name from the folder's."""
    return re.sub(r"[^a-z0-9]+", "-", path.absolute().parent.name.lower())[:32].strip("-") or "demo"


def write_new(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise BadInput(f"{path}: it exists already, and was left alone; give another path.") from None


def write_starter(path: Path, name: str | None) -> None:
    text = fill("cluster.yaml", name=name or name_for(path), version=DEFAULT)
    project_of(parse_yaml(text, path))
    write_new(path, text)
