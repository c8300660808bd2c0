"""Writes a converted export as a spec, with its secrets in private files beside it."""

from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from deployer.errors import BadInput, Failure
from deployer.secrets.files import write_private
from deployer.spec.document import PASTED, Plain, natural, parse_yaml
from deployer.spec.load import project_of
from deployer.spec.starter import name_for, write_new
from deployer.transfer.convert import convert
from deployer.transfer.objects import reading


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        """Quoted wherever it could be taken for something else, by us or by any other reader."""
        odd = natural(Plain(text)) != text or not text.isprintable() or text.startswith(PASTED)
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"' if odd else None)

    def represent_number(self, number: float) -> yaml.Node:
        digits = f"{Decimal(repr(number)):f}"  # a spec reads 1e3 as text
        return self.represent_scalar("tag:yaml.org,2002:float", digits if "." in digits else f"{digits}.0")


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(float, _Dumper.represent_number)


def import_spec(export: dict[str, Any], path: Path, name: str | None, vhost: str | None) -> list[str]:
    """Returns notes on all that was changed or left out."""
    folder = f"{path.stem}-secrets"
    with reading("an object"):
        result = convert(export, name or name_for(path), folder, vhost)
        text = yaml.dump(
            result.spec, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=118
        )
    if result.secrets and (path.parent / folder).exists():
        raise BadInput(f"{path.parent / folder}: it exists already, and was left alone; give the spec another path.")
    write_new(path, text)
    if result.secrets:
        (path.parent / folder).mkdir(mode=0o700)
        for file, secret in (result.secrets | {f"{folder}/.gitignore": "*"}).items():
            write_private(path.parent / file, f"{secret}\n".encode(), "xb")
        result.notes.append(f"Passwords, hashes and URIs are in {path.parent / folder}, which git ignores.")
    try:
        project_of(parse_yaml(text, path))
    except BadInput as error:
        notes = "".join(f"\n- {note}" for note in result.notes)
        raise Failure(f"{path} was written, but needs your hand:\n{error}{notes}") from None
    return result.notes
