"""Reads YAML into plain data that remembers its lines and how each scalar was typed."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from deployer.errors import BadInput

MAX_BYTES = 32 << 20
MAX_DEPTH = 64
MAX_VALUES = 2_000_000  # with every alias expanded

# A # that is not followed by a remark, after the keys whose values often start with one.
_COMMENT = re.compile(r":[ \t]+#(?![ \t]+\S)")
_TAKE_A_HASH = ("password", "value", "key", "dead-letter-routing-key", "x-dead-letter-routing-key")
_SECRETS = ("password", "uri")
_BRACED = re.compile(r":[ \t]+\{[^:{}]+\}")
PASTED = ("\u201c", "\u201d", "\u201e", "\u2018", "\u2019", "\xa0")  # curly quotes and the non-breaking space

Place = tuple[str | int, ...]


class Plain(str):
    """An unquoted scalar. The key decides what it means: `0123` is a number here and a password there."""


class Table(dict[str, Any]):
    lines: dict[str, int]


class Row(list[Any]):
    lines: list[int]


@dataclass(frozen=True)
class Document:
    path: Path
    data: Any

    def locate(self, place: Place) -> tuple[int | None, str]:
        """The line of a key, or of the nearest thing around it, and its dotted name."""
        node, line, name = self.data, 1, ""
        for part in place:
            holds = (
                part in node.lines if isinstance(node, Table) else isinstance(node, Row) and part in range(len(node))
            )
            if holds:
                line, node = node.lines[part], node[part]
            else:
                node = None
            name += f"[{part}]" if isinstance(part, int) else f".{part}"
        return line, name.removeprefix(".")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise BadInput(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB; check that it is the right file.")
        return codecs.decode(data, "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}:{line}: not UTF-8 text; save the file as UTF-8.") from None
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}; check the path and its permissions.") from None


def read_yaml(path: Path) -> Document:
    return parse_yaml(read_text(path), path)


def parse_yaml(text: str, path: Path) -> Document:
    try:
        return Document(path, _Builder(text, path).document())
    except yaml.MarkedYAMLError as error:
        # Never quote the line itself: it may hold a password.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        near = "".join(text.split("\n")[max(line - 2, 0) : line])
        remedy = "check the indentation, and quote values that hold : # * @"
        if "\t" in near or "\xa0" in near:
            remedy = "use plain spaces, not tabs or non-breaking ones"
        start = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        raise BadInput(f"{path}:{line}: not valid YAML ({error.problem}{start}); {remedy}.") from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise BadInput(f"{path}:{line}: holds a control character; remove it.") from None


class _Builder:
    """Builds from libyaml's events, which is fast and lets limits stop a document before it is expanded."""

    def __init__(self, text: str, path: Path) -> None:
        self._next: Any = yaml.CBaseLoader(text).get_event
        self._text, self._path = text, path
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._values = self._deepest = 0

    def document(self) -> Any:
        data = None
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.DocumentStartEvent) and (value := self._value(self._next(), 0)) is not None:
                if data is not None:
                    raise self._refuse(event, "a second YAML document starts here; keep one per file")
                data = value
        return data

    def _refuse(self, event: Any, why: str) -> BadInput:
        return BadInput(f"{self._path}:{event.start_mark.line + 1}: {why}.")

    def _grow(self, event: Any, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if self._values > MAX_VALUES:
            raise self._refuse(event, f"over the limit of {MAX_VALUES:,} values, aliases included; make it smaller")
        if depth > MAX_DEPTH:
            raise self._refuse(event, f"nested deeper than the limit of {MAX_DEPTH} levels; flatten it")

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._refuse(event, "an alias with no anchor above it; quote a value that starts with *")
            value, size, height = self._anchors[event.anchor]
            self._grow(event, size, depth + height)
            return value
        if event.tag and event.tag != "tag:yaml.org,2002:str":
            raise self._refuse(event, "YAML tags are not supported; quote a value that starts with !")
        before, deepest, self._deepest = self._values, self._deepest, 0
        self._grow(event, 1, depth)
        if not isinstance(event, yaml.ScalarEvent):
            value = (self._table if isinstance(event, yaml.MappingStartEvent) else self._row)(depth + 1)
        elif event.style or event.tag:
            value = event.value.removesuffix("\n") if event.style in ("|", ">") else event.value
        elif event.value.startswith(PASTED):
            raise self._refuse(
                event, "a curly quote or non-breaking space; retype it, or put straight quotes around it"
            )
        elif event.anchor and not event.value:
            raise self._refuse(event, "an anchor with no value; quote a value that starts with &")
        else:
            value = None if event.value in ("", "~", "null", "Null", "NULL") else Plain(event.value)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._values - before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest)
        return value

    def _row(self, depth: int) -> Row:
        row = Row()
        row.lines = []
        while not isinstance(event := self._next(), yaml.SequenceEndEvent):
            row.lines.append(event.start_mark.line + 1)
            row.append(self._value(event, depth))
        return row

    def _table(self, depth: int) -> Table:
        table = Table()
        table.lines = {}
        merged = []
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            key = self._value(event, depth)
            key = event.value if key is None and isinstance(event, yaml.ScalarEvent) else key
            if not isinstance(key, str):
                raise self._refuse(event, "a key must be text; quote a value that starts with { or [")
            value = self._value(self._next(), depth)
            if value is None or key in _SECRETS:
                self._check_intent(event, key, value, table)
            if key == "<<" and isinstance(key, Plain):
                merged += value if isinstance(value, Row) else [value]
                if not all(isinstance(source, Table) for source in merged):
                    raise self._refuse(event, "<< merges only mappings; point it at the anchor of one")
            elif key in table:
                raise self._refuse(event, f"{key}: also set on line {table.lines[key]}; keep one of the two")
            else:
                table[str(key)], table.lines[key] = value, event.start_mark.line + 1
        for source in merged:
            for key in [key for key in source if key not in table]:
                table[key], table.lines[key] = source[key], source.lines[key]
        return table

    def _check_intent(self, event: Any, key: str, value: Any, table: Table) -> None:
        """Valid YAML that is hardly what was meant. The key is not quoted back where it may be half a password."""
        after = event.end_mark.index
        if value is None and key in _TAKE_A_HASH and _COMMENT.match(self._text, after):
            raise self._refuse(event, f"{key}: a # starts a comment; put the {key} in quotes")
        if isinstance(value, Plain) and re.fullmatch(r"\$\{\w+\}", value):
            raise self._refuse(event, f"{key}: variables are not expanded; write {{env: NAME}}, or put it in quotes")
        if isinstance(value, Table) and value and _BRACED.match(self._text, after):
            raise self._refuse(event, f"{key}: a {{ starts a mapping; put the {key} in quotes")
        for secret in _SECRETS if value is None and self._text[after : after + 1] != ":" else ():
            if key.startswith(f"{secret}:"):
                raise self._refuse(event, f"{secret}: the colon needs a space after it; add one")
            if isinstance(table.get(secret), Plain):
                raise self._refuse(event, f"{secret}: a comma ends it here; put the {secret} in quotes")


_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,18})")
_DECIMAL = re.compile(r"[-+]?(0|[1-9][0-9]*)\.[0-9]+")


def natural(value: Any) -> Any:
    """The JSON value of data whose type no model gives. Only unmistakable numbers and booleans stop being text."""
    if isinstance(value, Plain):
        if _INTEGER.fullmatch(value):
            return int(value)
        if _DECIMAL.fullmatch(value):
            return float(value)
        return {"true": True, "false": False}.get(value.lower(), str(value))
    if isinstance(value, dict):
        return {key: natural(item) for key, item in value.items()}
    return [natural(item) for item in value] if isinstance(value, list) else value
