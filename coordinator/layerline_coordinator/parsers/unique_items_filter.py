"""Enforces `uniqueItems`, which no grammar can, by leaving out any item that the model repeats."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from layerline.errors import LayerlineError
from layerline_coordinator.parsers.cursor import SPACES, Cursor, Sink, Wait
from layerline_coordinator.structured_output.json_schema.references import (
    Schema,
    applicable_schemas,
    item_schemas,
    mapping_at,
)


def has_unique_items(schema: object) -> bool:
    return b'"uniqueItems":true' in to_json(schema)


class UniqueItemsFilter:
    """Passes on JSON that a grammar has governed, and holds back each item of a set until it is whole."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._root = schema
        self._cursor = Cursor()
        self._passed: list[str] = []
        self._parser = self._document()

    def push(self, text: str, *, is_last: bool) -> str:
        """Takes more text, and returns what may be sent now.

        Raises `GrammarFailed` if the output would break the schema without the repeated items.
        """
        self._cursor.feed(text)
        self._cursor.ended = is_last
        try:
            next(self._parser, None)
        except (RecursionError, ValueError):
            raise LayerlineError(
                "GrammarFailed", "uniqueItems cannot be checked: the output is too deep, or is no JSON"
            ) from None
        passed = "".join(self._passed)
        self._passed.clear()
        return passed

    def _document(self) -> Wait[None]:
        yield from self._value([self._root], self._passed.append)
        yield from self._cursor.rest(self._passed.append)

    def _value(self, candidates: list[Any], write: Sink) -> Wait[None]:
        """Filters one JSON value, which any of the candidate schemas may describe.

        Held text is written first.
        """
        cursor, schemas = self._cursor, applicable_schemas(self._root, candidates)
        yield from cursor.spaces()
        write(cursor.release())
        if schemas and (yield from cursor.take("{")):
            yield from self._members(schemas, write)
        elif schemas and (yield from cursor.take("[")):
            yield from self._items(schemas, write)
        elif (yield from cursor.sees('"', "{", "[")):
            yield from cursor.nested((), write)
        else:
            yield from cursor.value(())
        write(cursor.release())

    def _members(self, schemas: list[Schema], write: Sink) -> Wait[None]:
        cursor = self._cursor
        while (key := (yield from cursor.value(()))) and (yield from cursor.expect(":")):
            name = str(json.loads(key))
            yield from self._value(
                [each for schema in schemas for each in _member_schemas(schema, name)], write
            )
            yield from cursor.expect(",")
        yield from cursor.take("}")

    def _items(self, schemas: list[Schema], write: Sink) -> Wait[None]:
        cursor, inner = self._cursor, [each for schema in schemas for each in item_schemas(schema)]
        is_set, seen, count = any(schema.get("uniqueItems") is True for schema in schemas), set(), 0
        write(cursor.release())
        while not (closed := (yield from cursor.expect("]"))) and (
            not count or (yield from cursor.take(","))
        ):
            count += 1
            pieces: list[str] = []  # They include the comma before the item.
            yield from self._value(inner, pieces.append if is_set else write)
            if is_set and (identity := _identity(text := "".join(pieces))) not in seen:
                seen.add(identity)
                write(text)
        if closed and is_set and len(seen) < count and any(_needs_more(each, len(seen)) for each in schemas):
            raise LayerlineError(
                "GrammarFailed",
                "the model repeated an item in spite of uniqueItems, and the array needs them all",
            )


def _member_schemas(schema: Schema, name: str) -> list[Any]:
    own = mapping_at(schema, "properties").get(name, schema.get("additionalProperties"))
    return [own, *mapping_at(schema, "patternProperties").values()]


def _needs_more(schema: Schema, count: int) -> bool:
    """Returns whether an array breaks the schema once it is cut down to `count` items.

    In a tuple, the items after one that was left out would be in the wrong places.
    """
    return (
        count < schema.get("minItems", 0) or "prefixItems" in schema or isinstance(schema.get("items"), list)
    )


def _identity(text: str) -> str:
    """Returns the same text for values that JSON Schema calls equal, such as 1 and 1.0."""
    try:
        value = json.loads(text.lstrip(f"{SPACES},"), parse_float=_number)
    except ValueError:  # The output was cut off.
        return text
    return json.dumps(value, sort_keys=True)


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number
