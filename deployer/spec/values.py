"""The kinds of value in a spec, each accepted as people type it."""

import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator

from deployer.broker.patterns import matcher
from deployer.spec.document import natural
from deployer.topic_names import MILLISECONDS

T = TypeVar("T")


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        def is_empty(key: str, value: Any) -> bool:
            field = cls.model_fields.get(key.replace("-", "_"))
            return field is not None and (value is None or field.default_factory is dict)

        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value not in (None, []) or not is_empty(key, value)}
        return {} if data is None else data


def without_anchors(data: Any) -> Any:
    """As in Compose, top-level x- keys are a place for anchors."""
    return {key: value for key, value in data.items() if not key.startswith("x-")} if isinstance(data, dict) else data


_SWITCH = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off", "none"), False)


def switch(value: Any) -> bool | None:
    """None if it is no word for on or off."""
    return _SWITCH.get(lower(str(value))) if isinstance(value, str | bool) else None


def lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _measure(value: Any, units: dict[str, int], example: str) -> int:
    if isinstance(value, int):
        return value
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *([a-z]*)", str(lower(value)))
    if not match or match[2] not in units:
        raise ValueError(f"write a number and a unit, such as {example}")
    return round(float(match[1]) * units[match[2]])


# Binary throughout, as in Docker.
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmgt", 1) for suffix in ("", "b", "i", "ib")
}


def size(value: Any) -> int:
    return _measure(value, _BYTES, "2GiB")


def duration(value: Any) -> int:
    """In milliseconds."""
    if str(value).endswith("M"):
        raise ValueError("M could be months or minutes; write days (180d) or minutes (6m)")
    return _measure(value, MILLISECONDS | {"min": 60_000}, "500ms, 10s, 5m, 2h or 7d")


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    if "\0" in str(path):
        raise ValueError("a path can't hold a NUL character; remove it")
    folder: Path = (info.context or {}).get("folder", Path())
    try:
        return (folder / path.expanduser()).absolute()
    except RuntimeError:
        raise ValueError("no such user's home folder; write the path in full") from None


def _short_text(text: str) -> str:
    if len(text.encode()) > 255:
        raise ValueError("longer than AMQP's 255 bytes; shorten it")
    return text


def _object_name(name: str) -> str:
    # The management API can't address the dots, and the broker strips line breaks from names.
    if name in ("", ".", "..") or re.search(r"[\0\r\n]", name):
        raise ValueError("a name can't be empty, . or .., or hold a line break; choose another")
    return name


def _pattern(text: str) -> str:
    try:
        matcher(text)
    except ValueError as error:
        raise ValueError(f"{error}; to match everything, write .*") from None
    return text


def matching(pattern: str, remedy: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(remedy)
        return text

    return AfterValidator(check)


Size = Annotated[int, BeforeValidator(size, json_schema_input_type=str | int)]
Duration = Annotated[int, BeforeValidator(duration, json_schema_input_type=str)]
File = Annotated[Path, AfterValidator(_beside_the_file)]
ShortText = Annotated[str, AfterValidator(_short_text)]
Name = Annotated[ShortText, AfterValidator(_object_name)]
Pattern = Annotated[str, AfterValidator(_pattern)]
Free = Annotated[Any, BeforeValidator(natural)]
AnyCase = Annotated[T, BeforeValidator(lower)]
ImageName = Annotated[str, matching(r"[A-Za-z0-9][\w./:@-]*", "not an image name; write REPOSITORY:TAG")]
# One item may stand for a list of it.
Several = Annotated[list[T], BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)]
