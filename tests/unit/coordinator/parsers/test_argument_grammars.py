"""Walks at random under the masks of forced and strict calls. jsonschema judges what the parser reads."""

import json
import random
from functools import cache

import jsonschema
import pytest

from layerline.errors import LayerlineError
from layerline_coordinator.interface.output_format import OutputConstraint, Tool, ToolUse
from support.chats import Prompter, called, said, tool
from support.completions import allows, judged_turn, matcher_for, random_walk, text_for_parser, understood
from support.invented_templates import INVENTED
from support.published_templates import prompter_of, prompter_with, source_of
from support.requirements import llama_cpp_models
from support.tool_cases import CALLS, TOOLS
from support.vocabularies import metadata_of

pytestmark = pytest.mark.slow

SYNTAXES = ["Qwen3.5-4B", "google-gemma-4-31B-it", "deepseek-ai-DeepSeek-V4", "MiniMax-M3", "LFM2.5-8B-A1B"]
OTHERS = [
    *["GLM-4.7-Flash", "Kimi-K3", "moonshotai-Kimi-K2", "muse-glimmer", "openbmb-MiniCPM5-1B", "Cohere2MoE"],
    *["meetkai-functionary-medium-v3.2", "MiniMax-M2", "Apertus-8B-Instruct", "DeepSeek-V4.1", *INVENTED],
]
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
# Each schema comes with a value that matches it, and one that does not.
SCHEMAS = [
    ({"type": "string", "pattern": r"^[a-c]{2}\d?$|z"}, "ab1", "abc"),
    ({"type": "string", "pattern": r"^(?=.*\d)[a-z0-9]{2,4}$"}, "a1", "ab"),
    ({"type": "string", "minLength": 2, "maxLength": 3}, "é🦙", "abcd"),
    ({"type": "string", "pattern": "^(abc)*$", "maxLength": 4}, "abc", "abcabc"),
    ({"type": "string", "format": "date"}, "2024-02-29", "2023-02-29"),
    ({"type": "string", "format": "uuid4"}, "0a1b2c3d-0000-4000-8000-00000000000a", "0"),
    ({"enum": ["a b", "10", 7, True, [1, "x"], {"k": "v"}]}, "10", "a"),
    ({"const": {"k": [1, "x"]}}, {"k": [1, "x"]}, {"k": [1]}),
    ({"type": "integer", "exclusiveMinimum": 3, "maximum": 20, "multipleOf": 2}, 4, 5),
    ({"anyOf": [{"type": "integer", "minimum": 100}, TEXT]}, 120, 12),
    ({"type": ["string", "boolean", "null"], "maxLength": 1}, False, "ab"),
    ({"anyOf": [TEXT, {"type": "array", "items": INTEGER, "minItems": 1}]}, "a", [True]),
    ({"type": "array", "items": TEXT, "minItems": 1, "maxItems": 2}, ["1", "b"], ["a", "b", "c"]),
    ({"type": "array", "prefixItems": [INTEGER, TEXT], "items": False, "minItems": 1}, [1, "2"], ["a"]),
    (
        {"allOf": [{"properties": {"a": TEXT}, "required": ["a"]}, {"properties": {"b": INTEGER}}]},
        {"a": "1"},
        {},
    ),
    ({"$ref": "#/$defs/tree"}, {"kids": [{"kids": [{"n": 1}]}]}, {"kids": [{"n": "a"}]}),
    (
        {
            "oneOf": [
                {"type": "object", "properties": {"is": {"const": "a"}, "v": TEXT}, "required": ["v"]},
                {"type": "object", "properties": {"is": {"const": "b"}, "v": INTEGER}, "required": ["v"]},
            ]
        },
        {"is": "b", "v": 1},
        {"is": "b", "v": "x"},
    ),
    ({"type": "object", "additionalProperties": INTEGER}, {"any key": 1}, {"a": "b"}),
    (
        {"type": "object", "propertyNames": {"pattern": "^x"}, "additionalProperties": TEXT},
        {"xa": "1"},
        {"a": "1"},
    ),
]
TREE = {
    "type": "object",
    "properties": {"n": INTEGER, "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
}
PARAMETERS = {
    "properties": {f"p{n}": each[0] for n, each in enumerate(SCHEMAS)} | {"any": {}},
    "$defs": {"tree": TREE},
}
ODD = Tool("odd", PARAMETERS, strict=True)


@cache
def prompter_named(name, special=True):
    return prompter_with(INVENTED[name], special=special) if name in INVENTED else prompter_of(name, special)


@cache
def real(name):
    vocabulary = {"Qwen3.5-4B": "qwen35", "google-gemma-4-31B-it": "gemma-4"}[name]
    return Prompter(source_of(name), metadata_of(llama_cpp_models() / f"ggml-vocab-{vocabulary}.gguf"))


def walks(prompter, use, constraint=None, count=8):
    """Yields the content and calls of each walk. Its lures are pieces of right and wrong turns."""
    rng, as_text = random.Random(0), ">>>" in prompter.source
    calls = [*CALLS, *(("odd", {f"p{n}": value}) for n, each in enumerate(SCHEMAS) for value in each[1:])]
    calls.append(("odd", {"any": "a"}))
    prompt, thoughtful = judged_turn(prompter, CALLS[1:3], reasoning="Hm.", as_text=as_text)
    turns = [thoughtful, judged_turn(prompter, calls, as_text=as_text)[1]]
    turns.append(judged_turn(prompter, content='{"a": 1}', reasoning="Hm.")[1])
    lures = [turn[at : at + rng.choice([4, 12, 60])] for turn in turns for at in range(0, len(turn), 2)]
    # The same again as text, since the parser cannot tell a control token from its spelling.
    spelled = text_for_parser(prompter, thoughtful)
    encode = prompter.tokenizer.encode_prompt
    lures += [
        encode(spelled[at : at + 40], range(len(spelled[at : at + 40]))) for at in range(0, len(spelled), 3)
    ]
    lures += [*turns[::2], *(turn[at:] for turn in turns[::2] for at in range(len(turn)))] * 3
    lures += list(map(prompter.tokenizer.encode_sequel, sorted(prompter.output_format.frames))) * 5
    matcher = matcher_for(prompter, prompt, use, constraint)
    for _ in range(count):
        tokens = random_walk(matcher, rng, lures, prompter.tokenizer.stop_ids)
        _, content, found = understood(prompter, prompt, tokens, use, constraint)
        for name, arguments in found:
            schema = next(each.parameters for each in use.tools if each.name == name) or {"const": {}}
            jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).validate(
                arguments
            )
        yield content, found


def cases():
    for name in SYNTAXES + OTHERS:
        for special in (True, False):
            yield pytest.param(
                name, special, marks=[pytest.mark.long] * (not special or name not in SYNTAXES[:2])
            )


@pytest.mark.parametrize(("name", "special"), list(cases()))
def test_any_walk_under_a_grammar_gives_valid_calls(name, special):
    prompter, tools = prompter_named(name, special), [*TOOLS, ODD]
    assert all(found and not content for content, found in walks(prompter, ToolUse(tools, required=True)))
    results = walks(prompter, ToolUse([ODD], required=True, parallel=False))
    assert all(len(found) == 1 and not content for content, found in results)
    assert all(len(found) <= 1 for _, found in walks(prompter, ToolUse(tools, parallel=False)))
    for content, found in walks(
        prompter, ToolUse(tools), OutputConstraint("json_schema", {"type": "object"}), 4
    ):
        assert not content if found else isinstance(json.loads(content), dict)


@pytest.mark.long
@pytest.mark.parametrize("name", ["Qwen3.5-4B", "google-gemma-4-31B-it"])
def test_a_real_vocabulary_can_write_its_templates_calls_and_only_valid_ones(name):
    prompter, use = real(name), ToolUse([*TOOLS, ODD], required=True)
    prompt, tokens = judged_turn(prompter, CALLS, reasoning="Hm.")
    assert allows(matcher_for(prompter, prompt, use), tokens)
    assert understood(prompter, prompt, tokens, use) == ("Hm.", "", CALLS)
    assert all(found and not content for content, found in walks(prompter, use, count=4))


def test_gemmas_markers_stay_text_in_all_that_a_client_sends():
    prompter = real("google-gemma-4-31B-it")
    markers = [
        '<|"|>',
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        "<tool_response|>",
        "<|channel>",
        "<turn|>",
    ]
    ids = [token for marker in markers for token in prompter.tokenizer.encode_sequel(marker)]

    def framing(text):
        call = said("assistant", "", tool_calls=[called("tide", {"port": text})], reasoning_content=text)
        messages = [said("user", text), call, said("tool", text, tool_call_id="call00001")]
        port = {"type": "string", "description": text, "enum": [text]}
        tokens = prompter.tokens(
            messages, tools=[tool({"type": "object", "properties": {"port": port}}, text)]
        )
        return [token for token in tokens if token in ids]

    assert len(ids) == len(markers) and framing("".join(markers)) == framing("a")


@pytest.mark.parametrize("name", SYNTAXES)
def test_each_keyword_allows_its_value_and_forbids_the_other(name):
    prompter = prompter_named(name)
    prompt = judged_turn(prompter, CALLS[1:2], reasoning="Hm.")[0]
    use = ToolUse([ODD], required=True)
    matcher = matcher_for(prompter, prompt, use)
    for number, (schema, good, bad) in enumerate(SCHEMAS):
        calls = [[("odd", {f"p{number}": value})] for value in (good, bad)]
        right, wrong = (judged_turn(prompter, each, reasoning="Hm.")[1] for each in calls)
        assert understood(prompter, prompt, right, use)[2] == calls[0]
        # No grammar can make a closing tag repeat a key that the model chose.
        writable = not ("M3" in name and "additionalProperties" in schema)
        assert (allows(matcher, right), allows(matcher, wrong)) == (writable, False), schema


@pytest.mark.parametrize("name", [*SYNTAXES[1:3], "Kimi-K3", "nested tags"])
def test_a_mask_can_be_computed_where_only_a_control_token_can_end_a_value(name):
    prompter = prompter_named(name)
    for schema, good, _ in [(TEXT, "a", None), *SCHEMAS[:12]]:
        prompt, tokens = judged_turn(prompter, [("f", {"p": good})])
        use = ToolUse([Tool("f", {"properties": {"p": schema}}, True)], required=True)
        matcher = matcher_for(prompter, prompt, use)
        for token in tokens:
            assert matcher.compute_logit_bias()[token] and matcher.consume_token(token), schema


@pytest.mark.parametrize("name", SYNTAXES[:2])
def test_arguments_come_in_any_order_but_each_only_once(name):
    prompter = prompter_named(name)
    wide = Tool(
        "wide", {"properties": {f"p{n:02}": INTEGER for n in range(70)}, "required": ["p69", "p01"]}, True
    )
    prompt = judged_turn(prompter, CALLS[1:2], reasoning="Hm.")[0]
    matcher = matcher_for(prompter, prompt, ToolUse([wide], required=True))

    def allowed(*numbers):
        tokens = judged_turn(
            prompter, [("wide", {f"p{n:02}": n for n in range(len(numbers))})], reasoning="Hm."
        )[1]
        text = text_for_parser(prompter, tokens)
        for place, number in enumerate(numbers):
            text = text.replace(f"p{place:02}", f"P{number:02}")
        return allows(matcher, prompter.tokenizer.encode_sequel(text.replace("P", "p")))

    assert allowed(69, 1) and allowed(5, 1, 3, 69) and allowed(1, 69, 68, 66)
    assert not (allowed(1) or allowed(1, 69, 1) or allowed(1, 5, 69, 5))


def test_a_schemas_text_is_never_a_control_token_or_a_piece_of_grammar():
    prompter, text = prompter_named("deepseek-ai-DeepSeek-V4"), "\uff5cDSML\uff5c /.*/ @x \\"
    use = ToolUse(
        [Tool("f", {"properties": {text: {"const": f'"{text}'}}, "required": [text]}, True)], True, False
    )
    tokens = random_walk(
        matcher_for(prompter, "</think>", use), random.Random(0), [[]], prompter.tokenizer.stop_ids
    )
    assert understood(prompter, "</think>", tokens, use)[2] == [("f", {text: f'"{text}'})]
    assert prompter.spelled(tokens).count(text) == 2


@pytest.mark.parametrize(
    ("schema", "why"),
    [
        ({"properties": {"a": {"type": "array", "contains": TEXT}}}, "contains"),
        ({"properties": {"a": TEXT, "b": TEXT}, "minProperties": 1}, "Properties"),
        ({"properties": {"a>b": TEXT}, "required": ["a>b"]}, "model's format"),
        (
            {
                "properties": {
                    "a": {"allOf": [{"anyOf": [{"minLength": n}, {"maxLength": n}]} for n in range(30)]}
                }
            },
            "",
        ),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_strict(schema, why):
    prompter = prompter_named("Qwen3.5-4B")
    with pytest.raises(LayerlineError, match=f"cannot be used.*{why}"):
        matcher_for(prompter, "", ToolUse([Tool("f", schema, True)], required=True))
    matcher = matcher_for(prompter, "<think>\n", ToolUse([Tool("f", schema)], required=True))
    assert allows(matcher, judged_turn(prompter, [("f", {})])[1])


@pytest.mark.parametrize(("key", "allowed"), [("a b", True), ("«·a«·b", False)])
def test_a_bare_key_cannot_begin_with_the_templates_quote(key, allowed):
    prompter = prompter_named("quotes of its own", special=False)
    prompt, tokens = judged_turn(prompter, [("odd", {"any": {key: 1}})])
    assert allows(matcher_for(prompter, prompt, ToolUse([ODD], required=True)), tokens) == allowed
