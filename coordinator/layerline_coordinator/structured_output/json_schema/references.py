"""Follows a JSON Schema's references to other places in itself."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
COMBINERS = ("anyOf", "oneOf", "allOf")


def resolve_reference(root: object, reference: object) -> Any:
    """Returns what a JSON Pointer names in the document, or None for any other reference."""
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        try:
            found = found[
                int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")
            ]
        except (LookupError, TypeError, ValueError):
            return None
    return found


def as_list(value: object) -> list[Any]:
    """Returns the values of a keyword that takes one value or several."""
    return value if isinstance(value, list) else [] if value is None else [value]


def applicable_schemas(root: object, schemas: Iterable[object]) -> list[Schema]:
    """Returns these schemas and all that they refer to or combine, which may describe the same value."""
    found: dict[int, Schema] = {}
    pending = list(schemas)
    for schema in pending:
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending.append(resolve_reference(root, schema.get("$ref")))
            pending += [branch for keyword in COMBINERS for branch in as_list(schema.get(keyword))]
    return list(found.values())


def item_schemas(schema: Schema) -> list[Any]:
    """Returns every schema that may describe an item of the array."""
    return [
        item
        for keyword in ("prefixItems", "items", "additionalItems")
        for item in as_list(schema.get(keyword))
    ]


def mapping_at(schema: Schema, keyword: str) -> Schema:
    """Returns the keyword's object, or an empty one.

    A value of another type is left for llguidance to refuse.
    """
    return value if isinstance(value := schema.get(keyword), dict) else {}
