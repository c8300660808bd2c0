"""Turns findings about a file into messages with a line, a key and a remedy."""

import difflib
import typing
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from deployer.errors import BadInput
from deployer.spec.document import Document, Place

_MAPPING = "must be a mapping; write `key: value` lines, indented below it"
_WORDING = {
    "missing": "is missing; add it",
    "int_parsing": "must be a whole number; write digits alone",
    "int_type": "must be a whole number; write digits alone",
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
    "string_type": "must be text; put it in quotes",
    "path_type": "must be a path; put it in quotes",
    "list_type": "must be a list; write [a, b] or one `- item` per line",
    "dict_type": _MAPPING,
    "model_type": _MAPPING,
    "too_short": "is empty; fill it in or remove it",
    "string_too_short": "is empty; fill it in or remove it",
    "greater_than": "is too small; use more than {gt}",
    "greater_than_equal": "is too small; use {ge} or more",
    "less_than": "is too large; use less than {lt}",
    "less_than_equal": "is too large; the limit is {le}",
    "literal_error": "is not one of the choices; use {expected}",
    "value_error": "{error}",
}


@dataclass(frozen=True)
class Problem:
    place: Place
    text: str
    unknown_key: bool = False


def suggestion(word: str, choices: Iterable[str], otherwise: str, likeness: float = 0.6) -> str:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=likeness)
    return f"did you mean {close[0]}?" if close else otherwise


def problems_of(error: ValidationError, model: type[BaseModel]) -> Iterator[Problem]:
    # The input is never quoted: it may be a password.
    for found in error.errors(include_input=False, include_url=False):
        place = tuple(part for part in found["loc"] if part != "[key]")
        if found["type"] == "extra_forbidden":
            keys = _keys_at(model, place[:-1])
            remedy = suggestion(str(place[-1]), keys, f"use one of {', '.join(keys)}")
            yield Problem(place, f"unknown key; {remedy}", unknown_key=True)
        elif found["type"] in _WORDING:
            yield Problem(place, _WORDING[found["type"]].format(**found.get("ctx", {})))
        else:
            yield Problem(place, found["msg"])


def describe(document: Document, problems: Iterable[Problem]) -> list[str]:
    located = sorted((*document.locate(problem.place), problem.text) for problem in problems)
    return [
        f"{document.path}{f':{line}' if line else ''}: {f'{key}: ' if key else ''}{text}{'' if text.endswith('?') else '.'}"
        for line, key, text in located
    ]


def refuse(messages: list[str]) -> BadInput:
    more = [f"... and {len(messages) - 100} more."] if len(messages) > 100 else []
    return BadInput("\n".join(messages[:100] + more))


def _keys_at(model: type[BaseModel], place: Place) -> list[str]:
    """The keys of the model at `place`. Parts that are no field are the names and indexes in between."""
    names_to_skip = 0
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    for part in place:
        if names_to_skip:
            names_to_skip -= 1
        elif part in fields and (inner := _model_in(fields[str(part)].annotation)):
            fields = {field.alias or name: field for name, field in inner[0].model_fields.items()}
            names_to_skip = inner[1]
    return list(fields)


def _model_in(annotation: Any, depth: int = 0) -> tuple[type[BaseModel], int] | None:
    origin = typing.get_origin(annotation)
    if origin is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation, depth
    inner = (_model_in(argument, depth + (origin in (dict, list))) for argument in typing.get_args(annotation))
    return next(filter(None, inner), None)
