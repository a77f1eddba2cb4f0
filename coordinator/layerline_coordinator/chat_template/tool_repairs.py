"""Rewrites a tool's parameters for templates that cannot render some JSON Schemas.

The repairs change only what the model is shown. Its calls are still held to the schema that the client sent.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

Schema: TypeAlias = dict[str, Any]
Tools: TypeAlias = Sequence[Mapping[str, Any]] | None

_SCALAR_TYPES = ("string", "number", "integer", "boolean")
_BASIC_TYPES = (*_SCALAR_TYPES, "array", "object")
_BY_NAME = ("properties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def _for_parameters(change: Callable[[Schema], Schema]) -> Callable[[Tools], Tools]:
    """Returns the repair that applies `change` to the schema of each tool's parameters."""

    def changed(tool: Mapping[str, Any]) -> Mapping[str, Any]:
        function = tool["function"]
        return {**tool, "function": function | {"parameters": change(function["parameters"])}}

    return lambda tools: tools and [changed(tool) for tool in tools]


def _throughout(change: Callable[[Schema], Schema]) -> Callable[[Tools], Tools]:
    """Returns the repair that applies `change` to each tool's schema and to all its subschemas."""

    def walk(schema: Any) -> Any:
        if isinstance(schema, list):
            return [walk(item) for item in schema]
        if not isinstance(schema, dict):
            return schema
        inner = {key: walk(schema[key]) for key in _NESTED if key in schema}
        for key in _BY_NAME:
            if isinstance(schema.get(key), dict):
                inner[key] = {name: walk(item) for name, item in schema[key].items()}
        return change(schema | inner)

    return _for_parameters(walk)


def _one_type(schema: Schema) -> Schema:
    """Turns several types into alternatives, and "null" into OpenAPI's `nullable`."""
    kinds = schema.get("type")
    if not isinstance(kinds, list) and kinds != "null":
        return schema
    listed = kinds if isinstance(kinds, list) else [kinds]
    others = [kind for kind in listed if kind != "null"]
    changed = {key: value for key, value in schema.items() if key != "type"}
    if len(others) == 1:
        changed = {"type": others[0], **changed}
    elif others:
        changed.setdefault("anyOf", [{"type": kind} for kind in others])
    return changed | {"nullable": True} if "null" in listed else changed


def _default_as_text(schema: Schema) -> Schema:
    """Turns the default of a choice into a string, which templates take it for."""
    if ("enum" in schema or "oneOf" in schema) and not isinstance(schema.get("default", ""), str):
        return schema | {"default": _json(schema["default"])}
    return schema


def _filled(schema: Schema) -> Schema:
    """Adds the keywords that templates take for granted."""
    if isinstance(properties := schema.get("properties"), dict):
        described = {
            name: item | {"description": item.get("description") or ""} if isinstance(item, dict) else item
            for name, item in properties.items()
        }
        return schema | {"properties": described, "required": schema.get("required") or []}
    return schema | {"properties": {}} if schema.get("type") == "object" else schema


def _described(parameters: Schema, types: Sequence[str] = _BASIC_TYPES) -> Schema:
    """Gives each parameter only a type, and a description that quotes its schema."""

    def plain(schema: Any) -> Schema:
        kind = schema.get("type") if isinstance(schema, dict) else None
        return {"type": kind if kind in types else "string", "description": _json(schema)}

    properties, required = parameters.get("properties"), parameters.get("required")
    return parameters | {
        "type": "object",
        "properties": {k: plain(v) for k, v in properties.items()} if isinstance(properties, dict) else {},
        "required": required if isinstance(required, list) else [],
    }


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


# These are ordered and numbered like `MESSAGE_REPAIRS`. A template that is only meant for tools may insist on
# a list of them.
TOOL_REPAIRS: list[tuple[int, Callable[[Tools], Tools]]] = [
    (10, _for_parameters(partial(_described, types=_SCALAR_TYPES))),
    (9, _for_parameters(_described)),
    (0, lambda tools: tools or []),
    (0, _throughout(_one_type)),
    (0, _throughout(_default_as_text)),
    (0, _throughout(_filled)),
]
