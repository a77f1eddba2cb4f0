"""Says which types a tool's schema allows for an argument, so that a text like 42 is read rightly."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from layerline_coordinator.structured_output.json_schema.references import (
    Schema,
    as_list,
    mapping_at,
    resolve_reference,
)

ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_TYPES_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
# A schema with no type is taken to mean the one that its keywords are about.
_IMPLIED_BY = {
    "object": ("properties", "patternProperties", "additionalProperties", "required"),
    "array": ("items", "prefixItems"),
    "string": ("pattern", "minLength", "maxLength"),
}
_MAX_DEPTH = 64
_MAX_VISITS = 2000  # A parser looks up each key between two tokens, while other streams wait.

Path = tuple[str | int, ...]


class Allowed(NamedTuple):
    """Holds the types that a value may have, and the strings that its schema lists."""

    types: frozenset[str]
    strings: frozenset[str] = frozenset()


def type_of(value: object) -> str:
    return _TYPES_OF.get(type(value), "null")


def own_types(schema: Schema) -> frozenset[str] | None:
    """Returns the types that a schema's own keywords allow, or None if they say nothing of that."""
    if listed := [schema["const"]] if "const" in schema else as_list(schema.get("enum")):
        types = set(map(type_of, listed))
    elif not (types := {name for name in as_list(schema.get("type")) if name in tuple(ALL_TYPES)}):
        types = {name for name, keywords in _IMPLIED_BY.items() if not schema.keys().isdisjoint(keywords)}
    if types and schema.get("nullable") is True:
        types.add("null")
    return frozenset(types | {"integer"} if "number" in types else types) or None


def item_schema(schema: Schema, index: int) -> Any:
    """Returns the schema of an array's item, or None if there is none."""
    first, rest = tuple_schemas(schema)
    return first[index] if index < len(first) else rest


def tuple_schemas(schema: Schema) -> tuple[list[Any], Any]:
    """Returns the schemas of an array's first items, and that of the rest, in either draft's keywords."""
    if isinstance(items := schema.get("items"), list):
        return items, schema.get("additionalItems")
    return as_list(schema.get("prefixItems")), items


class ValueTypes:
    """Looks up types in one schema, which need not be valid. No subschema is visited twice for one path."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._visits = 0
        self._known: dict[tuple[int, Path], Allowed | None] = {}

    def at(self, path: Path, schemas: Sequence[object] | None = None) -> Allowed:
        """Returns what is allowed at a path of keys and indices, from the root or from all of `schemas`."""
        self._visits = 0
        found = _all_of(self._of(schema, path, 0) for schema in schemas or [self._root])
        return found if found and found.types else Allowed(ALL_TYPES)

    def _of(self, schema: object, path: Path, depth: int) -> Allowed | None:
        self._visits += bool(path)
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or (path and self._visits > _MAX_VISITS):
            return None
        if (key := (id(schema), path)) not in self._known:
            self._known[key] = None  # This ends a cycle of references.
            joined = [resolve_reference(self._root, schema.get("$ref")), *as_list(schema.get("allOf"))]
            demands = [self._own(schema, path, depth), *(self._of(each, path, depth + 1) for each in joined)]
            for keyword in ("anyOf", "oneOf"):
                branches = [self._of(each, path, depth + 1) for each in as_list(schema.get(keyword))]
                # A branch that lacks a property says nothing of it, but one with no type allows any.
                demands.append(_any_of(branches) if path or all(branches) else None)
            self._known[key] = _all_of(demands)
        return self._known[key]

    def _own(self, schema: Schema, path: Path, depth: int) -> Allowed | None:
        if not path:
            types, listed = own_types(schema), [schema.get("const"), *as_list(schema.get("enum"))]
            return Allowed(types, frozenset(s for s in listed if isinstance(s, str))) if types else None
        step, properties = path[0], mapping_at(schema, "properties")
        if isinstance(step, int):
            inner = [item_schema(schema, step)]
        elif step in properties:
            inner = [properties[step]]
        else:  # A client's patterns are never run here, where they could take any time.
            inner = [schema.get("additionalProperties"), *mapping_at(schema, "patternProperties").values()]
        return _any_of(self._of(each, path[1:], depth + 1) for each in inner)


def _any_of(options: Iterable[Allowed | None]) -> Allowed | None:
    known = [option for option in options if option]
    return Allowed(*(frozenset().union(*sets) for sets in zip(*known, strict=True))) if known else None


def _all_of(demands: Iterable[Allowed | None]) -> Allowed | None:
    known = [demand for demand in demands if demand]
    if not (union := _any_of(known)):
        return None
    return union._replace(types=ALL_TYPES.intersection(*(demand.types for demand in known)))
