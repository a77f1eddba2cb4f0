"""Translates a tool's schema into a grammar for its arguments in an `ArgumentSyntax`.

The grammar may allow fewer values than the schema, and never more.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from llguidance import LLMatcher

from layerline_coordinator.structured_output.argument_syntax import ESCAPED_QUOTES, ArgumentSyntax
from layerline_coordinator.structured_output.arguments.alternatives import Alternative, Flattener
from layerline_coordinator.structured_output.arguments.sequences import (
    NOTHING,
    Member,
    in_any_order,
    repeated,
)
from layerline_coordinator.structured_output.arguments.strings import found_in, none_of
from layerline_coordinator.structured_output.arguments.value_types import (
    ValueTypes,
    item_schema,
    tuple_schemas,
)
from layerline_coordinator.structured_output.arguments.values import ScalarRules
from layerline_coordinator.structured_output.grammar_builder import GrammarBuilder, either, literal
from layerline_coordinator.structured_output.json_schema.references import Schema, mapping_at
from layerline_coordinator.structured_output.markup import KEY
from layerline_coordinator.structured_output.regex.syntax import Unenforceable

_COMMA, _COLON = '"," " "?', '":" " "?'
_NEVER = "/a/ & /b/"  # This stands for a recursive schema that turned out to allow nothing.


class _Others(str):
    """Is the terminal for keys that a schema does not declare, where a key is expected."""


# It writes one member or item. It takes the key, the value's schemas, and the types that the parser allows.
_Writer: TypeAlias = Callable[[str, Sequence[Any], frozenset[str]], str | None]


def arguments_grammar(
    schema: Schema, syntax: ArgumentSyntax, controls: Mapping[str, int], *, strict: bool
) -> str:
    """Returns a document of Lark for a valid, rewritten schema. Raises `Unenforceable`."""
    return _Translator(schema, syntax, controls, strict).document()


class _Translator:
    """Writes the rules for one schema. A method returns None where no value can match."""

    def __init__(
        self, root: Schema, syntax: ArgumentSyntax, controls: Mapping[str, int], strict: bool
    ) -> None:
        self._root, self._syntax, self._strict = root, syntax, strict
        self._grammar = GrammarBuilder(controls)
        self._scalars = ScalarRules(self._grammar, syntax)
        self._flattener, self._types = Flattener(root), ValueTypes(root)
        self._separator = self._grammar.pattern(syntax.separator)
        self._containers: dict[object, str | None] = {}
        self._listed: list[Schema] = []  # Schemas are known by their ids, so those made here must live on.

    def document(self) -> str:
        objects = [each for each in self._alternatives([self._root]) if each.type == "object"]
        options = [self._members(each, [self._root], self._argument, self._separator) for each in objects]
        if not any(options):
            raise Unenforceable("no arguments that match it can be written in the model's format")
        return self._grammar.lark(either(filter(None, options)))

    def _alternatives(self, schemas: Sequence[Any]) -> list[Alternative]:
        """Flattens the schemas, and gives each array or object that they list a schema of its own."""
        found = []
        for each in self._flattener.alternatives(schemas):
            if each.values is None or each.type not in ("array", "object"):
                found.append(each)
                continue
            self._listed += (exact := [_exactly(value) for value in each.values])
            found += [Alternative(each.type, [*each.schemas, schema], None) for schema in exact]
        return found

    def _argument(self, key: str, schemas: Sequence[Any], rivals: frozenset[str]) -> str | None:
        """Matches a member in the syntax of arguments: its lead, its value and its end."""
        syntax, options = self._syntax, []
        if isinstance(key, _Others) and KEY in syntax.end:
            return None  # No grammar can make an end repeat a key that the model chose.
        if not (isinstance(key, _Others) or syntax.can_write(key)):
            return None

        def lead_of(value: Alternative) -> str:
            return syntax.leads["number" if value.type == "integer" else value.type]

        for lead, run in groupby(sorted(self._alternatives(schemas), key=lead_of), lead_of):
            alike, values = list(run), []
            alike_rivals = rivals if lead == syntax.leads["number"] else frozenset()
            for value in alike:
                if value.type == "string" and syntax.raw_strings:
                    values.append(self._scalars.raw_string(value, alike, alike_rivals, syntax.end, key))
                elif written := self._value(value, schemas, nested=bool(syntax.item)):
                    values.append(f"{written} {self._scalars.text(syntax.end, key)}")
            if values:
                head = self._grammar.pattern(
                    lead, lambda _: key if isinstance(key, _Others) else literal(key)
                )
                options.append(f"{head} {either(values)}")
        return self._grammar.rule(either(options)) if options else None

    def _literal(self, _key: str, schemas: Sequence[Any], _rivals: frozenset[str]) -> str | None:
        """Matches a literal that stands alone, as an array's item does."""
        options = [self._value(value, schemas, nested=False) for value in self._alternatives(schemas)]
        return self._grammar.rule(either(filter(None, options))) if any(options) else None

    def _entry(self, key: str, schemas: Sequence[Any], rivals: frozenset[str]) -> str | None:
        """Matches a member of an object in a literal."""
        syntax, quotes = self._syntax, self._syntax.quotes
        if isinstance(key, _Others):
            escaped = [literal(quote) for quote in quotes if quote in ESCAPED_QUOTES]
            keys = [key] if syntax.bare_keys else [self._grammar.terminal(f"{q} {key} {q}") for q in escaped]
        elif syntax.bare_keys and syntax.can_write(key):
            keys = [literal(key)]
        else:
            keys = [self._scalars.as_literal(Alternative("string", (), [key]))]
        value = self._literal(key, schemas, rivals)
        return self._grammar.rule(f"{either(keys)} {_COLON} {value}") if keys and value else None

    def _value(self, value: Alternative, schemas: Sequence[Any], *, nested: bool) -> str | None:
        """Matches a literal or, if `nested` is set, an array or object in the syntax of arguments."""
        if value.type not in ("array", "object"):
            return self._scalars.as_literal(value)
        identity = value.type, nested, *map(id, value.schemas)
        if identity not in self._containers:
            name = self._containers[identity] = self._grammar.new_name()
            separator = self._separator if nested else _COMMA
            if value.type == "array":
                body = self._items(value, schemas, self._argument if nested else self._literal, separator)
            else:
                body = self._members(value, schemas, self._argument if nested else self._entry, separator)
            if body and not nested:
                body = f'"[" {body} "]"' if value.type == "array" else f'"{{" {body} "}}"'
            self._grammar.define(name, body or self._grammar.terminal(_NEVER))
            self._containers[identity] = body and name
        return self._containers[identity]

    def _items(
        self, array: Alternative, schemas: Sequence[Any], write: _Writer, separator: str
    ) -> str | None:
        least, most = array.bounds("minItems", "maxItems")
        num_first = max((len(tuple_schemas(schema)[0]) for schema in array.schemas), default=0)
        *first, rest = (
            write(
                self._syntax.item,
                [item_schema(schema, index) for schema in array.schemas],
                self._types.at((index,), schemas).types,
            )
            for index in range(num_first + 1)
        )
        if not first:
            return repeated(rest, separator, least, most)
        room = None if most is None else max(most - num_first, 0)
        following = repeated(rest and f"{separator} {rest}", "", max(least - num_first, 0), room)
        for index, item in reversed(list(enumerate(first))):
            fits = item and following and (most is None or index < most)
            options = [f"{separator if index else ''} {item} {following}"] if fits else []
            options += [NOTHING] if index >= least else []
            following = self._grammar.rule(either(options)) if options else None
        return following

    def _members(
        self, value: Alternative, schemas: Sequence[Any], write: _Writer, separator: str
    ) -> str | None:
        required = dict.fromkeys(key for keys in value.all("required") for key in keys)
        declared = dict.fromkeys(key for keys in [*value.all("properties"), required] for key in keys)
        members = []
        for key in declared:
            own = [each for schema in value.schemas for each in _property_schemas(schema, key)]
            if written := write(key, own, self._types.at((key,), schemas).types):
                members.append(Member(written, key in required))
            elif key in required:
                return None
        rivals = self._types.at(("",), schemas).types
        others = [write(keys, own, rivals) for keys, own in self._undeclared(value, list(declared))]
        other = self._grammar.rule(either(filter(None, others))) if any(others) else None
        least, most = value.bounds("minProperties", "maxProperties")
        if not members and (least <= 1 or not self._strict):  # A model could reach more by repeating a key.
            return repeated(other, separator, least, most)
        if self._strict and (least > len(required) or (most is not None and most < len(members))):
            raise Unenforceable(
                "this minProperties or maxProperties cannot be enforced in the model's format"
            )
        return in_any_order(self._grammar, members, other if most is None else None, separator)

    def _undeclared(self, value: Alternative, declared: list[str]) -> Iterator[tuple[_Others, list[Any]]]:
        """Yields each kind of key that the schemas allow beside the declared ones, with its value's schemas.

        An object that declares properties gets no others, unless it says that it takes them.
        """
        patterns = [pattern for each in value.all("patternProperties") for pattern in each]
        if value.all("properties") and not patterns and not value.all("additionalProperties"):
            return
        excluded = self._syntax.not_in_keys + "'\\"
        inner, edge = none_of(excluded), none_of(f"{excluded} /")
        unknown = [f"/{edge}({inner}{{0,62}}{edge})?/", r"~/\s(?s:.*)|(?s:.*)\s/"]
        unknown += [f"~{either(map(literal, declared))}"] if declared else []
        for chosen in [*patterns, None]:
            matches = [("" if each == chosen else "~") + found_in(each) for each in patterns]
            own = [
                mapping_at(schema, "patternProperties").get(str(chosen), schema.get("additionalProperties"))
                for schema in value.schemas
            ]
            if not any(each is False for each in own):
                yield _Others(self._grammar.terminal(" & ".join([*unknown, *matches]))), own


def _property_schemas(schema: Schema, key: str) -> list[Any]:
    found = [own for pattern, own in mapping_at(schema, "patternProperties").items() if _finds(pattern, key)]
    if key in (properties := mapping_at(schema, "properties")):
        return [properties[key], *found]
    return found or [schema.get("additionalProperties")]


def _finds(pattern: str, key: str) -> bool:
    """Returns whether a client's pattern is found in a key. llguidance judges, since it never backtracks."""
    schema = {"const": key, "pattern": pattern}
    return not LLMatcher.validate_grammar_with_warnings(json.dumps({"grammars": [{"json_schema": schema}]}))[
        0
    ]


def _exactly(value: list[Any] | dict[str, Any]) -> Schema:
    """Returns the schema that only this array or object matches."""
    if isinstance(value, list):
        return {"prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}
