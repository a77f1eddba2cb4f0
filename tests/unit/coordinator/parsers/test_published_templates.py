"""Checks that whatever the publishers' templates render is parsed back, and is allowed by the grammars."""

import copy
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerline.errors import LayerlineError
from layerline_coordinator.interface.output_format import OutputConstraint, Tool, ToolUse
from layerline_coordinator.parsers.derived_format import DerivedFormat
from support.output_formats import (
    MADE_UP,
    MARKERS,
    SMALL,
    TOOLS,
    WEATHER,
    accepts,
    call,
    calls_of,
    family,
    format_of,
    read,
    text_of,
)

pytestmark = pytest.mark.slow

CALLERS = ["qwen2.5", "qwen3", "llama", "nemo", "gpt-oss", *MADE_UP]
SINGLE = {"llama", "gpt-oss"}
THINKERS = {"qwen3", "gpt-oss"}
WITH_PREFACE = {"qwen2.5", "qwen3", *MADE_UP}
OSLO = ("get_weather", {"city": "Oslo é", "days": 3})
JSON_OUTPUT = OutputConstraint(
    "json_schema", {"properties": {"name": {"type": "string"}, "n": {"type": "integer"}}}
)

strings = st.lists(st.sampled_from([*MARKERS, *'"\\{}[] \n']) | st.text(max_size=3), max_size=4).map("".join)
values = st.recursive(
    strings | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(strings, inner, max_size=2),
    max_leaves=4,
)
calls = st.tuples(
    st.sampled_from([tool.name for tool in TOOLS]), st.dictionaries(strings, values, max_size=2)
)
prose = st.lists(st.sampled_from(["a", "é🦙", " ", "\n\n", "<", "<tool_", "</thi", "[TOOL", "{", '"'])).map(
    lambda pieces: "".join(pieces).strip()
)


@pytest.mark.parametrize("name", CALLERS)
@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(content=prose, reasoning=prose, made=st.lists(calls, max_size=3), cuts=st.lists(st.integers(0, 200)))
def test_a_rendered_turn_is_read_back(name, content, reasoning, made, cuts):
    made = made[:1] if name in SINGLE else made
    content = content if name in WITH_PREFACE or not made else ""
    reasoning = reasoning if name in THINKERS else ""
    prompt, text = family(name).written(TOOLS, content, reasoning, made)
    parts = read(family(name).output_format, text, ToolUse(TOOLS), prompt=prompt, cuts=cuts)
    assert (text_of(parts, "content"), text_of(parts, "reasoning")) == (content, reasoning)
    assert calls_of(parts) == made


@pytest.mark.parametrize("special", [False, True], ids=["text", "control tokens"])
@pytest.mark.parametrize("name", CALLERS)
def test_grammars_allow_what_the_template_renders_and_no_wrong_turn(name, special):
    output_format = format_of(family(name).source, special)
    turns = {
        "text": {"content": "It rains."},
        "json": {"content": '{"name": "get", "n": 1}'},
        "call": {"calls": [OSLO]},
        "bare": {"calls": [("now", {})]},
        "tree": {"calls": [("get", {"leaf": "a", "next": {"leaf": "b"}})]},
        "bad value": {"calls": [("get_weather", {"city": "Oslo", "days": "a"})]},
        "missing": {"calls": [("get_weather", {})]},
        "extra": {"calls": [("now", {"a": 1})]},
    }
    if name not in SINGLE:
        turns["two"] = {"calls": [OSLO, OSLO]}
    if name != "llama":  # For Llama, that is content in JSON.
        turns["unknown"] = {"calls": [("other", {})]}
    good = {"call", "bare", "tree"}
    # To Llama's parser, "json" begins a call unless the content is constrained.
    free = {"text"} if name == "llama" else {"text", "json"}
    strict = [Tool(WEATHER.name, WEATHER.parameters, strict=True), *TOOLS[1:]]
    cases = [
        (ToolUse(TOOLS, required=True), None, good | {"two"}),
        (ToolUse(TOOLS, required=True), JSON_OUTPUT, good | {"two"}),
        (ToolUse([WEATHER], required=True, parallel=False), None, {"call"}),
        (ToolUse(TOOLS), JSON_OUTPUT, good | {"two", "json"}),
        (ToolUse(strict), None, good | free | {"two"}),
        (ToolUse(TOOLS, parallel=False), None, good | free),
        (None, OutputConstraint("regex", r"It \w+\."), {"text"}),
    ]
    reasoning = "Let me see." if name in THINKERS else None
    written = {key: family(name).written(TOOLS, reasoning=reasoning, **turn) for key, turn in turns.items()}
    prompt = family(name).prompt(TOOLS)
    for use, constraint, expected in cases:
        grammar = output_format.grammar(prompt, use, constraint)
        allowed = {key for key, (_, text) in written.items() if accepts(grammar, text, special)}
        assert allowed == expected & set(turns), (use, constraint)
    assert output_format.grammar(prompt, ToolUse(TOOLS), None) is None


@pytest.mark.parametrize("name", ["qwen2.5", "llama", "nemo", "gemma", "phi"])
def test_a_plain_completion_needs_neither_parser_nor_grammar(name):
    output_format, prompt = family(name).output_format, family(name).prompt(effort="none")
    assert prompt == family(name).prompt(effort="high") == family(name).prompt()
    assert output_format.new_parser(prompt, None, JSON_OUTPUT) is None
    assert output_format.grammar(prompt, None, None) is None


def test_markers_are_the_formats_own_control_tokens():
    controls = {"<think>": 1, "[TOOL_CALLS]": 2, "</tool_call>": 3, "<|im_start|>": 4}
    assert set(DerivedFormat(format_of(SMALL["hermes"]).layout, controls, ()).markers) == {
        "<think>",
        "</tool_call>",
    }


def test_a_thought_that_the_prompt_opened_is_read_and_allowed():
    output_format, prompt = family("r1").output_format, family("r1").prompt(effort="low")
    text = 'Hm.\n</think>\n\n{"n": 1}'
    assert read(output_format, text, prompt=prompt) == [("reasoning", "Hm."), ("content", '{"n": 1}')]
    assert accepts(output_format.grammar(prompt, None, JSON_OUTPUT), text)
    assert not accepts(output_format.grammar(prompt, None, JSON_OUTPUT), '{"n": 1}')


@pytest.mark.parametrize("name", ["qwen3", "r1", "gpt-oss"])
def test_without_effort_the_content_begins_at_once(name):
    output_format, prompt = family(name).output_format, family(name).prompt(effort="none")
    assert prompt.count("</think>") == (name != "gpt-oss")
    assert read(output_format, "Yes", prompt=prompt) == [("content", "Yes")]
    grammar = output_format.grammar(prompt, None, OutputConstraint("regex", "Yes"))
    assert accepts(grammar, "Yes")
    assert not accepts(grammar, "<think>a</think>\n\nYes")


@pytest.mark.parametrize("end", ["", "<think>\n"])
def test_a_template_without_a_switch_has_its_thought_closed_as_qwen3_closes_it(end):
    output_format = format_of("{{ messages[-1].content.split('</think>')[-1] }}")
    prompt = family("qwen3").prompt() + end
    assert output_format.variables("none") == {}
    assert prompt + output_format.opening(prompt, "none") == family("qwen3").prompt(effort="none")
    assert output_format.opening(prompt, "minimal") == ""


def test_gpt_oss_can_call_without_effort():
    model = family("gpt-oss")
    prompt, use = model.prompt(TOOLS, "none"), ToolUse(TOOLS, required=True)
    _, text = model.written(TOOLS, calls=[OSLO])
    assert calls_of(read(model.output_format, text, use, prompt=prompt)) == [OSLO]
    grammar = model.output_format.grammar(prompt, use, None)
    assert accepts(grammar, text)
    assert not accepts(grammar, model.written(TOOLS, reasoning="Hm.", calls=[OSLO])[1])


def test_gpt_oss_is_told_one_of_its_three_efforts():
    efforts = [None, "none", "minimal", "low", "medium", "high", "xhigh"]
    told = [re.search(r"Reasoning: (\w+)", family("gpt-oss").prompt(effort=effort))[1] for effort in efforts]
    assert told == ["medium", "low", "low", "low", "medium", "high", "high"]
    with pytest.raises(LayerlineError, match="reasoning_effort"):
        family("gpt-oss").output_format.variables("some")


@pytest.mark.parametrize("said", [{}, {"content": None}, {"content": ""}, {"content": "So"}])
@pytest.mark.parametrize("name", [*CALLERS, "r1"])
def test_any_clients_history_is_rendered_whole(name, said):
    made = [call("get_weather", {"city": "Oslo"}, "call_1"), call("get", {"leaf": "Rome"}, "call_2")]
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello", "tool_calls": []},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "tool_calls": made, **said},
        {"role": "tool", "tool_call_id": "call_2", "content": "sunny"},
        {"role": "tool", "tool_call_id": "call_1", "content": "snowy"},
    ]
    before = copy.deepcopy(messages)
    text = family(name).render(messages, TOOLS)
    assert messages == before
    order = ["Oslo", "snowy", "Rome", "sunny"] if name in SINGLE else ["Oslo", "Rome", "snowy", "sunny"]
    assert re.findall("Hello|Oslo|Rome|sunny|snowy", text) == ["Hello", *order]
    if name == "nemo":
        oslo, rome, snowy, sunny = re.findall(r'id": "([A-Za-z0-9]{9})"', text)
        assert oslo == snowy != rome == sunny
        assert text == family(name).render(messages, TOOLS)


def test_mistral_gets_its_own_call_ids_back_unchanged():
    model = family("nemo")
    own = model.output_format.call_id()
    assert own != model.output_format.call_id()
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [call("now", "", own)]},
    ]
    assert json.dumps({"name": "now", "arguments": {}, "id": own}) in model.render(messages, TOOLS)
