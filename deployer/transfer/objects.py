"""Takes an export apart into its objects, and says where it is malformed."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from deployer.broker.definitions import SECTIONS, Definitions, flatten
from deployer.errors import BadInput

_IN_A_VHOST = ("policies", "parameters", "exchanges", "queues", "bindings")
_READ = (*dict.fromkeys(SECTIONS.values()), "global_parameters")


@contextlib.contextmanager
def reading(place: object) -> Iterator[None]:
    """The error's own text is not passed on, as it may quote a password."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        what = f"lacks the key {error}" if isinstance(error, KeyError) else "has the wrong shape"
        raise BadInput(f"In the definitions, {place} {what}; correct that, or export them again.") from None


def with_vhosts(export: dict[str, Any], vhost: str | None, note: Callable[[str], None]) -> dict[str, Any]:
    """The export with every section a list. A single vhost's export names it on none of its objects."""
    sections = {name: export.get(name) or [] for name in _READ}
    for name, items in sections.items():
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise BadInput(f"In the definitions, {name} is not a list of objects; correct that, or export them again.")
    vhost = vhost or export.get("original_vhost_name") or "/"
    whole = export | sections | {name: [{"vhost": vhost} | it for it in sections[name]] for name in _IN_A_VHOST}
    if "vhosts" not in export and not any("vhost" in it for name in _IN_A_VHOST for it in sections[name]):
        note(f"The export is of one vhost, which is now {vhost}; --vhost chooses another.")
        whole["vhosts"] = [{"name": vhost} | {key: export.get(key) for key in ("metadata", "description", "limits")}]
    return whole


def objects_of(export: dict[str, Any], note: Callable[[str], None]) -> Definitions:
    """Notes all that it leaves out."""
    objects: Definitions = {}
    for name, items in export.items():
        if name not in (*_READ, "limits") and items and isinstance(items, list):
            note(f"Left out the section {name}, which the broker would not read either.")
        for index, item in enumerate(items if name in _READ else ()):
            with reading(f"{name}[{index}]"):
                if name == "global_parameters" and item["name"] != "internal_cluster_id":
                    note(f"Left out the global parameter {item['name']}: the spec has no place for it.")
                for key, body in flatten({name: [item]}).items():
                    if objects.get(key, body) != body:
                        note(f"The {key} is defined more than once; the last was kept.")
                    objects[key] = body
    return objects
