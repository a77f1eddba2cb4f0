"""Has transformers write turns with every template that llama.cpp collects, and reads them back."""

import re
from functools import cache

import pytest

from layerline.errors import LayerlineError
from layerline_coordinator.interface.output_format import OutputConstraint, Tool, ToolUse
from support.chats import Prompter, called, said, tool
from support.completions import allows, judged_turn, matcher_for, understood
from support.published_templates import NAMES, UNREADABLE, prompter_of, source_of
from support.tool_cases import CALLS, EDIT, SEARCH, TOOLS

pytestmark = pytest.mark.slow

# These templates write no call, so there is no turn of theirs to read back.
WRITE_NO_CALLS = re.compile("SmolLM3|LFM2-8B|LFM2.5-Instruct|Distill-Llama|gemma-2|granite-3.3|rwkv|Phi-3.5")
CALLERS = [name for name in NAMES if not WRITE_NO_CALLS.search(name)]
ONE_CALL = re.compile("Llama-3.[123]-\\d+B-Instruct|GigaChat|gpt-oss|llm-jp")
VARIABLES = {"reasoning_effort": "high", "functions": "", "datetime": ""}
# The quick tests of more than the round trip take one template of each kind.
EACH_KIND = re.compile("Qwen3.5|gemma-4|GLM-5.3|V4$|V4.1|M3$|Kimi-K3|moonshot|glimmer|Cohere2|Ministral")


def each(names, quick=EACH_KIND):
    """Runs a test with the markers as control tokens and, in the long tests, as text."""
    cases = [
        pytest.param(name, special, marks=[] if special and quick.search(name) else pytest.mark.long)
        for name in names
        for special in (True, False)
    ]
    return pytest.mark.parametrize(("name", "special"), cases)


@cache
def judge_of(name):
    """transformers refuses three templates as they stand, and one follows every turn with instructions.

    The changes touch nothing that a model writes.
    """
    source = re.sub(r"{%- set _ = tool_response_queue.*?%}", "", source_of(name))
    source = re.sub(r"(?s){{-'<.START_OF_TURN_TOKEN.><.SYSTEM_TOKEN.>Write.*?'}}", "", source)
    return Prompter(source.replace("map(attribute='function') |", "map(attribute='function') | list |"))


def turn(name, special, calls=(), **message):
    as_text = "functionary-medium-v3.2" in name
    judge = judge_of(name) if re.search("Kimi-K2-|r-plus|llama-cpp-deepseek", name) else None
    return judged_turn(
        prompter_of(name, special), calls, judge=judge, as_text=as_text, **message, **VARIABLES
    )


def writable(name, calls):
    """Leaves out the values that a template loses."""
    if "MiniMax-M3" in name:
        return [
            (tool, {key: value for key, value in given.items() if value is not None}) for tool, given in calls
        ]
    if re.search("LFM2.5-(8B|VL)", name):  # They write Python's strings without escaping them.
        lost = r'[\\"]' if "VL" in name else r"[\\']"
        return [
            (tool, {k: re.sub(lost, "", v) if isinstance(v, str) else v for k, v in given.items()})
            for tool, given in calls
        ]
    return calls


def turns_of(name):
    calls = writable(name, CALLS)
    return [[call] for call in calls] if ONE_CALL.search(name) else [calls[:1], calls[1:3], calls[3:]]


def test_only_the_listed_templates_write_no_calls():
    assert (len(NAMES), len(CALLERS)) == (77, 69)
    for name in set(NAMES) - set(CALLERS):
        messages = [said("user", "Tides?"), said("assistant", "", tool_calls=[called("ebb", {})])]
        assert "ebb" not in prompter_of(name).judged(messages, [tool({})])


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_template_whose_calls_cannot_be_read_is_refused_tools_and_still_chats(name):
    messages = [said("user", "Tides?"), said("assistant", "At noon."), said("user", "Sure?")]
    assert all(message["content"] in prompter_of(name).prompt(messages).text for message in messages)
    with pytest.raises(LayerlineError, match="tool calls in a form that cannot be read"):
        prompter_of(name).prompt(messages, tools=[tool({})])


@each(CALLERS, quick=re.compile(""))
def test_calls_are_read_back(name, special):
    use = ToolUse([Tool(tool.name, tool.parameters) for tool in TOOLS])
    for calls in turns_of(name):
        prompt, tokens = turn(name, special, calls)
        assert understood(prompter_of(name, special), prompt, tokens, use) == ("", "", calls)


@each(NAMES)
def test_reasoning_and_content_are_read_back(name, special):
    prompter, thought, text = prompter_of(name, special), "So a < b.\n\nHm [1]", "It is <b>high</b>\n\n{now}."
    for calls in [[]] + [CALLS[2:3]] * (name in CALLERS):
        if calls and re.search("gpt-oss|llm-jp|Nano-v2|Mistral-Small", name):
            continue  # These cannot write text and a call as one turn.
        if calls and name == "muse-spark":
            continue  # The header of its text before a call is not derived, and stays in the content.
        prompt, tokens = turn(name, special, writable(name, calls), content=text, reasoning=thought)
        written = prompter.spelled(tokens)
        if "Nano-v2" in name:  # It writes the content where its prompt opens the reasoning.
            prompt = prompt.removesuffix("<think>\n")
        reasoning, content, found = understood(prompter, prompt, tokens, ToolUse(TOOLS))
        assert (reasoning, content.strip()) == (thought * (thought in written), text * (text in written))
        assert found == (writable(name, calls) if SEARCH.name in written else [])


@each(CALLERS)
def test_grammars_allow_the_templates_calls_and_no_wrong_ones(name, special):
    prompter = prompter_of(name, special)
    prompt = turn(name, special, CALLS[1:2], reasoning="Hm.")[0]
    uses = [ToolUse(TOOLS, required=True), ToolUse(TOOLS)]
    matchers = [matcher_for(prompter, prompt, use) for use in uses]
    # In JSON, properties come in the schema's order.
    right = [calls for calls in turns_of(name) if CALLS[3][1]["code"] not in str(calls)]
    wrong = [
        (EDIT.name, {"path": "a"}),
        (EDIT.name, {"path": "a", "code": "b", "line": -10}),
        (EDIT.name, {"path": "a", "code": "b", "force": "no"}),
        (EDIT.name, {"path": "a", "code": "b", "mode": "3"}),
        (EDIT.name, {"path": "a", "code": "b", "place": {"open": True}}),
        (SEARCH.name, {"query": "a", "other": "b"}),
    ]
    # No grammar lets a model write the first call as these do. Reka escapes all that is not ASCII, and
    # LFM2.5-VL leaves line breaks in a quoted string.
    if re.search("Reka|LFM2.5-VL", name):
        right = right[1:]
    if "Inkling" in name:  # It sorts the keys, where a grammar keeps the schema's order.
        right = [[CALLS[1], (SEARCH.name, {"query": "a"})]]
    for calls, expected in [*((calls, True) for calls in right), *(([call], False) for call in wrong)]:
        tokens = turn(name, special, calls, reasoning="Hm.")[1]
        assert [allows(matcher, tokens) for matcher in matchers] == [expected] * 2, (
            calls,
            prompter.spelled(tokens),
        )


@each(NAMES)
def test_constrained_content_keeps_the_templates_framing(name, special):
    prompter, constraint = prompter_of(name, special), OutputConstraint("regex", r"\s*Yes\s*")
    prompt, tokens = turn(name, special, content="Yes", reasoning="Hm.")
    if "Nano-v2" in name:
        prompt = prompt.removesuffix("<think>\n")
    if "V3.1" in name:  # It never writes reasoning, so the usual blank line is expected after that.
        prompt, tokens = f"{prompt}</think>", tokens[-3:]
    if "GLM-4.6" in name:  # Constrained content may begin with white space, so reasoning may not.
        tokens = tokens[1:]
    for use in (None, ToolUse(TOOLS)):
        assert allows(matcher_for(prompter, prompt, use, constraint), tokens), prompter.spelled(tokens)
        assert understood(prompter, prompt, tokens, use, constraint)[1].strip() == "Yes"
