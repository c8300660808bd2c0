"""JSON Schemas for editors."""

from typing import Any

from deployer.spec.inventory import Inventory
from deployer.spec.model import Spec


def json_schema(inventory: bool = False) -> dict[str, Any]:
    schema = (Inventory if inventory else Spec).model_json_schema()
    for model in schema.get("$defs", {}).values():
        model["type"] = ["object", "null"]  # `orders:` alone declares a queue
    anchors: dict[str, Any] = {} if inventory else {"patternProperties": {"^x-": {}}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema | anchors
