"""Checks schemas as pydantic and zod write them, against jsonschema, pydantic and `re`."""

import copy
import datetime
import decimal
import enum
import fractions
import ipaddress
import itertools
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from layerline.errors import LayerlineError
from layerline_coordinator.interface.output_format import OutputConstraint, Tool, ToolUse
from layerline_coordinator.parsers.unique_items_filter import UniqueItemsFilter
from layerline_coordinator.structured_output.compiled_grammar import compile_grammar
from layerline_coordinator.structured_output.grammar_builder import grammar_of
from layerline_coordinator.structured_output.regex import lookarounds
from layerline_coordinator.structured_output.regex.lookarounds import without_assertions
from layerline_coordinator.structured_output.regex.syntax import parse_pattern
from support.output_formats import SMALL, accepts, byte_vocabulary, format_of, matcher, walk

LURES = ['"', "}", "]", ",", "1", "a", "A", ".", "@", "-", '"a"', "D"]


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    children: list["Tree"] = pydantic.Field([], max_length=1)


Tree = Annotated[Leaf | Branch, pydantic.Field(discriminator="kind")]


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def text(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "boolean"}}


def compiled(schema):
    return compile_grammar(byte_vocabulary(), grammar_of(OutputConstraint("json_schema", schema))).text


ID = "123e4567-e89b-42d3-a456-426614174000"
EMAIL = r"^(?!\.)(?!.*\.\.)([\w'+.-]*)[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}$|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
# Each case has a schema, a value that the output must be able to have, and one that it must not.
ORDINARY = {
    "int64": (of(pydantic.conint(ge=-(2**63), le=2**63 - 1)), -1234567890123456789, 2**63),
    "an inexact bound": (of(pydantic.conint(ge=0, le=2**53 + 3)), 2**53, 2**53 + 4),
    "float32": ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, -1.5, 1e39),
    "the least float": ({"type": "number", "minimum": 5e-324}, 0.5, 0),
    "UUID4": (of(pydantic.UUID4), ID, ID.replace("-4", "-1")),
    "date": (of(datetime.date), "2000-02-29", "2023-02-29"),
    "datetime": (of(datetime.datetime), "2024-02-29T01:02:03Z", "1900-02-29T01:02:03Z"),
    "Path": (of(pathlib.Path), "a/b", 1),
    "SecretStr": (of(pydantic.SecretStr), "x", 1),
    "Base64Bytes": (of(pydantic.Base64Bytes), "YQ==", "Y"),
    "IPvAnyAddress": (of(pydantic.IPvAnyAddress), "fe80::1", "host"),
    "IPv4Interface": (of(ipaddress.IPv4Interface), "192.0.2.1/24", "192.0.2.1/33"),
    "Pattern": (of(re.Pattern), r"^[a-z]+\d{2}(x|y)?$", "(a"),
    "Fraction": (of(fractions.Fraction), "1/3", "1/0"),
    "Decimal": (of(decimal.Decimal), "1.50", None),
    "Decimal with digits": (text(DECIMAL), "-123.45", "1.234"),
    "keys of an enum": (of(dict[Colour, bool]), {"blue": True}, {"green": True}),
    "keys that are UUIDs": (of(dict[uuid.UUID, bool]), {ID: True}, {"a": True}),
    "short keys": (of(dict[pydantic.constr(max_length=2), bool]), {"ab": True}, {"abc": True}),
    "a tuple": (of(tuple[bool, Colour]), [True, "red"], [True]),
    "a tagged tree": (of(Tree), {"kind": "branch", "children": [{"kind": "leaf"}]}, {}),
    "z.record": (record({"type": "string"}), {"a": True}, {"a": 1}),
    "z.record of words": (record(text("^[a-z]+$", maxLength=3)), {"abc": True}, {"aB": True}),
    "z.email": (text(EMAIL, format="email"), "a.b@example.com", "a..b@example.com"),
    "z.nanoid": (text("^[a-zA-Z0-9_-]{3}$", format="nanoid"), "a_1", "a!1"),
    "z.optional": ({"anyOf": [{"not": {}}, {"type": "boolean"}]}, True, 1),
    "z.never": ({"type": "object", "properties": {"a": {"not": {}}}}, {}, {"a": 1}),
    "a password": (text(r"^(?=.*[A-Z])(?=.*\d)(?!.*\s).{4,64}$"), "aB3é", "ab3é"),
    "a label": (text(r"^(?!-)[a-z-]{1,20}(?<!-)$"), "a-b", "ab-"),
    "dependentRequired": ({"type": "object", "dependentRequired": {"a": ["b"]}}, {"c": 1}, {"a": 1}),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_schema_is_enforced(name):
    schema, good, bad = ORDINARY[name]
    grammar = compiled(schema)
    assert accepts(grammar, json.dumps(good, ensure_ascii=False))
    assert not accepts(grammar, json.dumps(bad, ensure_ascii=False))
    rng, start = random.Random(0), matcher(grammar)
    for _ in range(5):
        output = json.loads(walk(start, rng, LURES))
        jsonschema.validate(output, schema, format_checker=jsonschema.FormatChecker())


UNENFORCEABLE = [
    text(r"^(a+)b\1$"),
    text("("),
    text(r"(?=a)\U99999999"),
    {"type": "array", "contains": {"const": 1}},
    {"oneOf": [{"type": "number"}, {"type": "integer"}]},
    {"oneOf": [{"type": "object", "properties": {"k": {"enum": tags}}} for tags in (["a", "b"], ["b"])]},
    {"type": "integer", "minimum": 1e30},
    {"type": "text"},
    {"$ref": "#/$defs/absent"},
    {"type": "object", "required": True},
    record({"not": {"const": "a"}}),
]


def call_grammar(parameters, *, strict):
    use = ToolUse([Tool("f", parameters, strict)], required=True)
    return compile_grammar(byte_vocabulary(), format_of(SMALL["hermes"]).grammar("", use, None)).text


def call(arguments):
    return f'<tool_call>{{"name": "f", "arguments": {json.dumps(arguments)}}}</tool_call>'


@pytest.mark.parametrize("schema", UNENFORCEABLE, ids=lambda schema: str(schema)[:50])
def test_what_cannot_be_enforced_is_refused_only_if_strict_and_loosens_nothing_else(schema):
    parameters = {"properties": {"n": {"type": "integer"}, "odd": schema}, "required": ["n", "odd"]}
    with pytest.raises(LayerlineError, match="cannot be used"):
        call_grammar(parameters, strict=True)
    parameters["required"] = ["n"]
    grammar = call_grammar(parameters, strict=False)
    assert accepts(grammar, call({"n": 1}))
    assert not accepts(grammar, call({"n": "one"})) and not accepts(grammar, call({}))


def test_no_damage_to_its_schema_gets_a_loose_tool_refused():
    rng = random.Random(0)
    junk = [None, True, False, -1, 1e308, "a", "(?", [], [[]], [{}], {}, {"a": 1}, {"$ref": "#"}]
    keywords = "type $ref oneOf anyOf allOf not enum const pattern format propertyNames properties items"
    keywords += " patternProperties required minimum maxLength dependencies uniqueItems"

    def objects(value):
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return [value] * isinstance(value, dict) + [found for each in inner for found in objects(each)]

    for _ in range(150):
        schema = copy.deepcopy(rng.choice(list(ORDINARY.values()))[0])
        parameters = {"$defs": schema.pop("$defs", {}), "properties": {"v": schema}}
        for _ in range(2):
            rng.choice(objects(parameters))[rng.choice(keywords.split())] = copy.deepcopy(rng.choice(junk))
        start = matcher(call_grammar(parameters, strict=False))
        assert start.consume_tokens(list(b'<tool_call>{"name": "f", "arguments": {')), parameters


def random_pattern(rng, depth=0):
    def piece():
        if depth < 2 and rng.random() < 0.4:
            opener = rng.choice(["(", "(?=", "(?!"])
            return f"{opener}{random_pattern(rng, depth + 1)})" + rng.choice(["", "*", "?"]) * (opener == "(")
        if rng.random() < 0.3:
            return rng.choice(["^", "$", r"\b", "(?<!a)", "(?<=a|-)"])
        return rng.choice(["a", "é", ".", "[^a]", "[a-é]", r"\w"]) + rng.choice(["", "", "*", "+", "{1,2}"])

    return "|".join("".join(piece() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 2)))


def test_a_pattern_without_its_look_arounds_matches_the_same_strings():
    strings = ["".join(letters) for size in range(5) for letters in itertools.product("a-é字", repeat=size)]
    telling = 0
    for seed in range(80):
        pattern = random_pattern(random.Random(seed))
        theirs, ours = re.compile(pattern, re.ASCII), re.compile(without_assertions(parse_pattern(pattern)))
        expected = [string for string in strings if theirs.search(string)]
        assert [string for string in strings if ours.search(string)] == expected, pattern
        telling += 0 < len(expected) < len(strings)
    assert telling > 30


@pytest.mark.parametrize(
    "pattern",
    [r"\ba.{20}b", r"^\b[a-z]{1,5000}$", r"\b" + "".join(chr(0x4E00 + 2 * n) for n in range(6000))],
    ids=["states", "length", "letters"],
)
def test_the_work_on_a_pattern_is_bounded(pattern, monkeypatch):
    monkeypatch.setattr(lookarounds, "_MAX_STEPS", 200_000)
    with pytest.raises(LayerlineError, match="too complex"):
        compiled(text(pattern))


def test_a_time_with_no_zone_is_held_to_its_pattern_alone():
    local = compiled(text(r"^(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?$", format="time"))
    assert accepts(local, '"12:30"') and not accepts(local, '"24:30"')
    zoned = compiled(text("^12", format="time"))
    assert accepts(zoned, '"12:30:00Z"') and not accepts(zoned, '"12:30"')


class Sets(pydantic.BaseModel):
    tags: set[str]
    order: list[str]
    groups: dict[str, set[frozenset[float]] | None]


def filtered(schema, pieces):
    sets = UniqueItemsFilter(schema)
    return "".join(sets.push(piece, is_last=False) for piece in pieces) + sets.push("", is_last=True)


def test_only_the_repeated_items_of_sets_are_left_out_however_the_text_is_cut():
    written = (
        '{"tags": [ "a]", "b" , "\\u0061]",\n"b", "c" ], "order": ["a", "a"], '
        '"groups": {"x": [[1, 1.0], [], [1]], "y": null, "tags": []}}'
    )
    expected = {
        "tags": ["a]", "b", "c"],
        "order": ["a", "a"],
        "groups": {"x": [[1], []], "y": None, "tags": []},
    }
    output = filtered(of(Sets), [written])
    assert json.loads(output) == expected and filtered(of(Sets), written) == output
    jsonschema.validate(expected, of(Sets))
    for end in range(len(output)):
        cut = filtered(of(Sets), output[:end])
        assert cut == output[:end]


def test_a_set_that_is_left_too_small_is_an_error():
    schema = of(pydantic.conset(int, min_length=2))
    assert filtered(schema, "[1, 1, 2]") == "[1, 2]"
    with pytest.raises(LayerlineError, match="uniqueItems"):
        filtered(schema, "[1, 1]")
