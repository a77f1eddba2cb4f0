"""Flattens a schema's references and combinations into a list of alternatives, each of one type."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from layerline_coordinator.structured_output.arguments.value_types import ALL_TYPES, own_types, type_of
from layerline_coordinator.structured_output.json_schema.references import Schema, as_list, resolve_reference
from layerline_coordinator.structured_output.regex.syntax import Unenforceable

_MAX_STEPS = 500_000


class Alternative(NamedTuple):
    """Stands for the values of one type that match the own keywords of all the schemas."""

    type: str
    schemas: Sequence[Schema]
    values: Sequence[Any] | None  # If it is set, only these are allowed.

    def all(self, keyword: str) -> list[Any]:
        """Returns each schema's value for a keyword."""
        return [schema[keyword] for schema in self.schemas if keyword in schema]

    def bounds(self, least: str, most: str) -> tuple[int, int | None]:
        """Returns the tightest values of two keywords, such as `minItems` and `maxItems`."""
        highest = min(self.all(most), default=None)
        return int(max(self.all(least), default=0)), None if highest is None else int(highest)


class Flattener:
    """Flattens the subschemas of one root, with a bound on all the work."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = 0

    def alternatives(self, schemas: Sequence[Any]) -> list[Alternative]:
        """Returns the ways to match all of the schemas, or raises `Unenforceable` if there are too many.

        `oneOf` counts as `anyOf`, since llguidance has refused a strict one whose branches overlap.
        """
        return [each for plain in self._conjunctions(list(schemas), {}) for each in _by_type(plain)]

    def _conjunctions(self, pending: list[Any], plain: dict[int, Schema]) -> Iterator[list[Schema]]:
        """Yields the schemas that apply together, for each choice of branches. A list is such a choice."""
        while pending:
            self._steps += 1 + len(plain)
            if self._steps > _MAX_STEPS:
                raise Unenforceable("it has too many alternatives")
            schema = pending.pop(0)
            if schema is False:
                return
            if isinstance(schema, list):
                for branch in schema:
                    yield from self._conjunctions([branch, *pending], dict(plain))
                return
            if isinstance(schema, dict) and id(schema) not in plain:
                plain[id(schema)] = schema
                pending += as_list(schema.get("allOf"))
                pending += [as_list(schema[keyword]) for keyword in ("anyOf", "oneOf") if keyword in schema]
                if "$ref" in schema:
                    pending.append(self._target(schema["$ref"]))
        yield list(plain.values())

    def _target(self, reference: object) -> Any:
        if (target := resolve_reference(self._root, reference)) is None:
            raise Unenforceable(f"the reference {reference!r:.80} is not a pointer into the schema")
        return target


def _by_type(schemas: list[Schema]) -> Iterator[Alternative]:
    # A schema's `type` counts even beside its `enum`.
    demands = [*schemas, *({"type": schema["type"]} for schema in schemas if "type" in schema)]
    types = ALL_TYPES.intersection(*filter(None, map(own_types, demands)))
    lists = [as_list(s["enum"]) for s in schemas if "enum" in s] + [
        [s["const"]] for s in schemas if "const" in s
    ]
    if not lists:
        yield from (Alternative(name, schemas, None) for name in sorted(types - _narrower(types)))
        return
    others = [set(map(repr, each)) for each in lists[1:]]
    listed = [value for value in lists[0] if all(repr(value) in other for other in others)]
    for name in sorted(types):
        if values := [value for value in listed if type_of(value) == name]:
            yield Alternative(name, schemas, values)


def _narrower(types: frozenset[str]) -> set[str]:
    return {"integer"} if "number" in types else set()
