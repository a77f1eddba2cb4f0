"""Rewrites what pydantic, zod and others put in a JSON Schema as keywords that llguidance enforces.

A rewritten schema may allow fewer values than the original, and never more. What has no rewriting is left
for llguidance, which refuses it in a strict schema and ignores it in a lenient one.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from layerline_coordinator.structured_output.json_schema import formats
from layerline_coordinator.structured_output.json_schema.patterns import (
    is_supported,
    plain_pattern,
    plain_patterns,
)
from layerline_coordinator.structured_output.json_schema.references import (
    COMBINERS,
    Schema,
    applicable_schemas,
    as_list,
    item_schemas,
    mapping_at,
    resolve_reference,
)
from layerline_coordinator.structured_output.regex.syntax import Unenforceable

# llguidance reads a bound as a float, counts in 64 bits, and nests a group for each of its digits.
_LARGEST_BOUND, _LARGEST_EXACT, _SMALLEST_BOUND = 9e18, 1 << 53, 1e-30
_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_NOTES = {"title", "description", "default", "examples", "$comment", "deprecated"}


def rewrite_schema(root: Schema, *, strict: bool) -> None:
    """Rewrites a schema and all its subschemas in place. Only a strict one raises `Unenforceable`."""
    schemas = list(_reachable(root))
    # `UniqueItemsFilter` enforces `uniqueItems`, provided that it can follow every reference.
    followed = all(
        resolve_reference(root, schema["$ref"]) is not None for schema in schemas if "$ref" in schema
    )
    for schema in schemas:
        if followed and isinstance(schema.get("uniqueItems"), bool):
            del schema["uniqueItems"]
        _drop_extensions(schema)
        _narrow_bounds(schema)
        _rewrite_format(schema)
        _drop_empty_branches(schema)
        _rewrite_dependencies(schema)
        _rewrite_tagged_union(root, schema)
        for rewrite, keyword in ((_rewrite_names, "propertyNames"), (_rewrite_pattern, "pattern")):
            try:
                if keyword in schema:
                    rewrite(root, schema)
            except Unenforceable:
                if strict:
                    raise
                del schema[keyword]


def _reachable(root: Schema) -> Iterator[Schema]:
    """Yields the root and each subschema that it uses, once."""
    pending: list[Any] = [root]
    seen = set()
    for schema in pending:
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            pending += [resolve_reference(root, schema.get("$ref")), schema.get("additionalProperties")]
            pending += [
                *item_schemas(schema),
                *(each for key in COMBINERS for each in as_list(schema.get(key))),
            ]
            for keyword in ("properties", "patternProperties"):
                pending += mapping_at(schema, keyword).values()


def _also(schema: Schema, condition: Schema | bool) -> None:
    """Adds a condition to the schema's `allOf`."""
    schema["allOf"] = [*as_list(schema.get("allOf")), condition]


def _drop_extensions(schema: Schema) -> None:
    """Removes keywords that forbid nothing. llguidance cannot follow a recursive reference beside one."""
    for keyword in list(schema):
        if keyword in ("discriminator", "nullable") or (keyword.startswith("x-") and keyword != "x-guidance"):
            del schema[keyword]


def _narrow_bounds(schema: Schema) -> None:
    """Moves numeric bounds that llguidance cannot represent inward, to ones that it can."""
    for keyword, inward in _INWARD.items():
        bound: Any = schema.get(keyword)
        if type(bound) not in (int, float):
            continue
        if bound * inward < -_LARGEST_BOUND:
            schema[keyword] = -inward * _LARGEST_BOUND
        elif _LARGEST_EXACT < abs(bound) < _LARGEST_BOUND:
            schema[keyword] = math.nextafter(bound, inward * math.inf)
        elif 0 < abs(bound) < _SMALLEST_BOUND:
            schema[keyword] = inward * _SMALLEST_BOUND if bound * inward > 0 else 0


def _rewrite_format(schema: Schema) -> None:
    """Replaces a format that llguidance lacks with a pattern or a narrower format, or else drops it."""
    name = schema.get("format")
    if name in ("time", "date-time") and _rules_out_its_format(schema):
        del schema["format"]
        return
    if name in ("date", "date-time"):  # llguidance gives every year a 29th of February.
        _also(schema, {"pattern": f"^{formats.DATE}"})
    if not isinstance(name, str) or name in formats.BUILT_IN:
        return
    del schema["format"]
    if name in formats.NARROWER:
        schema["format"] = formats.NARROWER[name]
    elif name in formats.PATTERNS:
        _also(schema, {"pattern": f"^(?:{formats.PATTERNS[name]})$"})


def _rules_out_its_format(schema: Schema) -> bool:
    """Returns whether no string can match both the schema's pattern and its format.

    zod gives a time with no zone the format that demands one. Its pattern then says what it means.
    """
    pattern = schema.get("pattern")
    return (
        isinstance(pattern, str)
        and is_supported(pattern)
        and not is_supported(pattern, format=schema["format"])
    )


def _rewrite_pattern(root: Schema, schema: Schema) -> None:
    if isinstance(schema["pattern"], str):
        schema["pattern"], *others = plain_patterns(schema["pattern"])
        for pattern in others:
            _also(schema, {"pattern": pattern})


def _drop_empty_branches(schema: Schema) -> None:
    """Rewrites the negation of everything, which is how zod writes `undefined` and `never`."""
    if schema.get("not") in ({}, True):
        del schema["not"]
        _also(schema, False)
    branches = as_list(schema.get("anyOf"))
    if others := [each for each in branches if not (isinstance(each, dict) and each.keys() == {"not"})]:
        schema["anyOf"] = others


def _rewrite_dependencies(schema: Schema) -> None:
    """Rewrites "A requires B" as "B is there, or A is not"."""
    for keyword in ("dependentRequired", "dependencies"):
        needs = mapping_at(schema, keyword)
        if needs and all(isinstance(names, list) for names in needs.values()):
            for name, names in schema.pop(keyword).items():
                _also(schema, {"anyOf": [{"required": names}, {"properties": {name: False}}]})


def _rewrite_tagged_union(root: Schema, schema: Schema) -> None:
    """Turns a `oneOf` of objects that differ in a tag into an `anyOf`, and makes the tag required.

    Such objects match only one branch once the tag is required, which in pydantic's schemas it may not be.
    """
    if not isinstance(schema.get("oneOf"), list) or "anyOf" in schema:
        return
    branches = [
        [
            each
            for each in applicable_schemas(root, [branch])
            if "$ref" not in each and not each.keys() & COMBINERS
        ]
        for branch in schema["oneOf"]
    ]
    members = [member for branch in branches for member in branch]
    if not (branches and all(branches) and all(member.get("type") == "object" for member in members)):
        return
    for name in mapping_at(members[0], "properties"):
        values = [
            [_values(root, mapping_at(member, "properties").get(name)) for member in b] for b in branches
        ]
        owners = Counter(value for branch in values for value in set().union(*branch))
        if all(map(all, values)) and max(owners.values()) == 1:
            for member in members:
                if name not in (required := as_list(member.get("required"))):
                    member["required"] = [*required, name]
            # The keyword stays in its place, since the order of keywords decides the order of properties.
            renamed = {"anyOf" if key == "oneOf" else key: value for key, value in schema.items()}
            schema.clear()
            schema.update(renamed)
            return


def _values(root: Schema, schema: object) -> list[Any]:
    """Returns the values that a schema allows, or none unless it lists only plain values."""
    if isinstance(schema, dict) and "$ref" in schema:
        schema = resolve_reference(root, schema["$ref"])
    if not isinstance(schema, dict):
        return []
    values = [schema["const"]] if "const" in schema else as_list(schema.get("enum"))
    return [] if any(isinstance(value, dict | list) for value in values) else values


def _rewrite_names(root: Schema, schema: Schema) -> None:
    """Moves the rule for the names of properties into `properties` or `patternProperties`."""
    rule = schema["propertyNames"]
    if isinstance(rule, dict) and rule.keys() - _NOTES == {"$ref"}:
        rule = resolve_reference(root, rule["$ref"])
    if not isinstance(rule, dict | bool):
        return
    rule = {"enum": []} if rule is False else {} if rule is True else rule
    own, patterns = mapping_at(schema, "properties"), mapping_at(schema, "patternProperties")
    others = schema.get("additionalProperties", True)
    if rule.keys() - _NOTES - {"type"} in ({"enum"}, {"const"}) and not patterns:
        names = [name for name in _values(root, rule) if isinstance(name, str)]
        schema["properties"] = {name: own.get(name, others) for name in names}
        schema["additionalProperties"] = False
    elif demands := _name_demands(rule):
        if own or len(patterns) > 1:
            raise Unenforceable("propertyNames cannot be enforced beside properties")
        pattern, value = next(iter(patterns.items()), (None, others))
        demands += [] if pattern is None else [pattern]
        joint = demands[0] if len(demands) == 1 else "^" + "".join(rf"(?=[\s\S]*(?:{d}))" for d in demands)
        schema["patternProperties"], schema["additionalProperties"] = {plain_pattern(joint): value}, False
    del schema["propertyNames"]


def _name_demands(rule: Schema) -> list[str]:
    """Returns the patterns that a name must match."""
    unknown = rule.keys() - _NOTES - {"type", "pattern", "format", "minLength", "maxLength"}
    name = formats.NARROWER.get(str(rule.get("format")), str(rule.get("format")))
    if unknown or rule.get("type", "string") != "string":
        raise Unenforceable(f"propertyNames cannot be enforced with {min(unknown, default='that type'):.40}")
    demands = [str(rule["pattern"])] if "pattern" in rule else []
    if name in formats.PATTERNS:
        demands.append(f"^(?:{formats.PATTERNS[name]})$")
    elif name in formats.BUILT_IN:
        raise Unenforceable(f"propertyNames cannot be enforced with the format {name}")
    if "minLength" in rule or "maxLength" in rule:
        demands.append(rf"^[\s\S]{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}}$")
    return demands
