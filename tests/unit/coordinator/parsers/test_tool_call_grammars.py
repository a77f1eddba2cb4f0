"""Checks that the parser makes a valid completion of whatever a grammar lets a model write."""

import json
import random
import re
import time

import jsonschema
import pytest
from llguidance import LLMatcher

from layerline.errors import LayerlineError
from layerline_coordinator.interface.output_format import OutputConstraint, Tool, ToolUse
from layerline_coordinator.structured_output.grammar_builder import grammar_of
from support.output_formats import (
    MARKERS,
    SMALL,
    TOOLS,
    accepts,
    calls_of,
    format_of,
    matcher,
    read,
    text_of,
    walk,
)

CALLERS = list(SMALL)
SCHEMAS = {tool.name: tool.parameters or {"const": {}} for tool in TOOLS}
# It allows whatever is mistaken for a call.
OBJECT = OutputConstraint("json_schema", {"type": "object"})
SPACED = OutputConstraint("regex", r"[ \n]{1,3}a[^b]{0,9} |[<{][^b]{0,60}b")
BRACES = OutputConstraint("grammar", 'root ::= "{" (root | "\\"a\\"")? "}"')
NEXT = "<|end|><|start|>assistant"
LURES = {
    "hermes": [
        "<think>",
        "</think>",
        "</think>\n\n",
        "<tool_call>",
        '<tool_call>{"name": "get", "arguments": 1}',
    ],
    "llama": [
        "<|python_tag|>",
        '{"name": "get", "parameters": {"x": 1}}',
        '{ "name":\n"now", "parameters": {"x": 1}}',
        '{"name":"get" ,"parameters":{}}',
        '{"type": "function", "name": "get", "arguments": {}}',
        '{"name": "get"}',
    ],
    "list": ["[TOOL_CALLS]", '[TOOL_CALLS][{"name": "get"}]'],
    "named": ["[TOOL_CALLS]", "[TOOL_CALLS]get[ARGS]{}"],
    "harmony": [
        NEXT,
        "<|channel|>final<|message|>",
        f"{NEXT} to=functions.get<|message|>{{}}",
        " to=functions.",
    ],
}


def walks(name, special, use, constraint):
    output_format = format_of(SMALL[name], special)
    made, rng = matcher(output_format.grammar("", use, constraint), special), random.Random(0)
    lures = [*LURES[name], '"', '"}', '":1}', "}", "]", " ", "b"]
    for i in range(20):
        text = walk(made, rng, lures, MARKERS if i % 4 else ())
        parts = read(output_format, text, use, constraint)
        found = calls_of(parts)
        for tool, arguments in found:
            jsonschema.Draft202012Validator(SCHEMAS[tool]).validate(arguments)
        yield found, text_of(parts, "content")


both = pytest.mark.parametrize("special", [False, True], ids=["text", "control tokens"])


@both
@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("name", CALLERS)
def test_required_gives_only_valid_calls(name, parallel, special):
    results = list(walks(name, special, ToolUse(TOOLS, required=True, parallel=parallel), None))
    assert all(found and not content for found, content in results)
    several = any(len(found) > 1 for found, _ in results)
    assert several == (parallel and name not in ("llama", "harmony"))


@both
@pytest.mark.parametrize("name", CALLERS)
def test_free_text_leads_to_no_invalid_call(name, special):
    results = list(walks(name, special, ToolUse(TOOLS, parallel=False), None))
    assert {len(found) for found, _ in results} == {0, 1}


@both
@pytest.mark.parametrize("constraint", [OBJECT, SPACED, BRACES], ids=lambda constraint: constraint.kind)
@pytest.mark.parametrize("name", CALLERS)
def test_tools_and_a_constraint_give_one_or_the_other(name, constraint, special):
    results = list(walks(name, special, ToolUse(TOOLS), constraint))
    assert {bool(found) for found, _ in results} == {False, True}
    for found, content in results:
        if found:
            assert not content
        elif constraint is OBJECT:
            assert isinstance(json.loads(content), dict)
        else:
            assert re.fullmatch(SPACED.value if constraint is SPACED else r'(\{+)("a")?\}+', content)


@pytest.mark.parametrize("text", ['{"n": 1}', '{\n  "name": "Bob"\n}', '{"name": "get", "p": 1}', "{ }"])
def test_llamas_calls_take_no_other_content_away(text):
    output_format = format_of(SMALL["llama"])
    assert accepts(output_format.grammar("", ToolUse(TOOLS), OBJECT), text)
    assert accepts(output_format.grammar("", ToolUse(TOOLS, parallel=False), None), text) == (
        "get" not in text
    )


@pytest.mark.parametrize("marker", ["<think>", "<tool_call>"])
def test_a_constraint_cannot_begin_with_the_spelling_of_a_control_token(marker):
    grammar = format_of(SMALL["hermes"], special=True).grammar(
        "", ToolUse(TOOLS), OutputConstraint("regex", ".*")
    )
    for text, is_content in [(marker, False), (marker[:-1], True)]:
        made = matcher(grammar, special=True)
        assert made.consume_tokens(list(text.encode()))
        assert made.is_accepting() == is_content


@pytest.mark.parametrize("name", CALLERS)
def test_a_tools_name_stays_text(name):
    def forced(tool):
        use = ToolUse([Tool(tool, None)], required=True, parallel=False)
        return use, walk(
            matcher(format_of(SMALL[name]).grammar("", use, None)), random.Random(0), LURES[name]
        )

    assert '"|/.*/' in forced('é"|/.*/\\@a#\x7f🦙')[1]
    use, text = forced("a.b:0-_")
    assert calls_of(read(format_of(SMALL[name]), text, use)) == [("a.b:0-_", {})]


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        (OutputConstraint("json_schema", True), "[1, null]", "[1,]"),
        (OBJECT, json.dumps({"a": {"b": [1]}}, indent=4), "{" + "\n" * 3 + "}"),
        (OBJECT, '{ "a" : 1 }', "{\n" + " " * 40 + "}"),
        (
            OutputConstraint("json_schema", {"type": "array", "x-guidance": {"item_separator": ";"}}),
            "[1,2]",
            "[1;2]",
        ),
        (OutputConstraint("regex", 'a/ | "b"\n\\d'), ' "b"\n1', ' "b"\n\u0663'),
        (OutputConstraint("regex", ""), "", "a"),
        (OutputConstraint("grammar", 'start: rule_0 "b"\nrule_0: "a"+\n%ignore " "'), "a a b", "b"),
        (OutputConstraint("grammar", '# start: a comment\nroot ::= x "b"\nx ::= [a]+'), "aab", "a b"),
        (OutputConstraint("grammar", r'root ::= "\u00e9\u0022\\u0041" [\U0001F999]'), 'é"\\u0041🦙', 'é"A🦙'),
        (OutputConstraint("grammar", 'root ::= x y\nx ::= "(" x? ")"\ny ::= "a" root?'), "(())a()a", "(()a"),
    ],
)
def test_a_constraint_means_the_same_alone_and_after_reasoning(constraint, good, bad):
    thinking = format_of(SMALL["hermes"]).grammar("", None, constraint)
    for grammar, before in [(grammar_of(constraint), ""), (thinking, ""), (thinking, "<think>a</think>\n\n")]:
        assert accepts(grammar, before + good)
        assert not accepts(grammar, before + bad)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        {"oneOf": [{"type": "number"}, {"type": "integer"}], "x-guidance": {"coerce_one_of": True}},
    ],
)
def test_a_schema_cannot_turn_its_checks_off(schema):
    assert not LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_json_schema(schema))[0]
    assert LLMatcher.validate_grammar_with_warnings(grammar_of(OutputConstraint("json_schema", schema)))[0]


@pytest.mark.parametrize(
    ("kind", "value", "named"),
    [
        ("json_schema", False, "no output"),
        ("json_schema", "{}", "an object or a boolean"),
        ("json_schema", {"const": float("nan")}, "cannot be used"),
        ("json_schema", {"const": "\ud800"}, "cannot be used"),
        ("regex", 1, "a string"),
        ("regex", "a\\", "half an escape"),
        ("regex", "\ud800", "Unicode"),
        ("grammar", "words", "neither"),
        ("grammar", "root ::= absent", "'absent' not found"),
        ("grammar", 'root ::= "a\\', "not valid GBNF"),
        pytest.param("grammar", "root ::= " + "(" * 5000, "not valid GBNF", id="deep"),
        pytest.param("grammar", 'root ::= "a"\n' * 6000, "limited", id="long"),
    ],
)
def test_a_bad_constraint_is_refused(kind, value, named):
    with pytest.raises(LayerlineError, match=named) as raised:
        grammar_of(OutputConstraint(kind, value))
    assert raised.value.reason == "InvalidRequest"


@pytest.mark.parametrize(
    ("tools", "named"), [([], "no tools"), ([Tool("f", {"type": "string"}, strict=True)], "object")]
)
def test_calls_that_cannot_be_made_are_refused(tools, named):
    with pytest.raises(LayerlineError, match=named):
        format_of(SMALL["hermes"]).grammar("", ToolUse(tools, required=True), None)


def test_a_long_chain_of_gbnf_rules_is_converted_quickly():
    chain = "".join(f"r{i} ::= r{i + 1}\n" for i in range(500))
    text = f'root ::= r0\nwide ::= {"." * 5000} root\n{chain}r500 ::= "a"'
    began = time.process_time()
    grammar = grammar_of(OutputConstraint("grammar", text))
    assert time.process_time() - began < 0.5
    assert "R499: R500" in grammar
