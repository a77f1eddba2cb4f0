"""Checks what is derived from templates that nobody has published, and from those that lack something."""

import json
import random
import re
from functools import cache
from pathlib import Path

import pytest

import layerline_coordinator
from layerline.errors import LayerlineError
from layerline_coordinator.chat_template import renderer_pool, template
from layerline_coordinator.interface.output_format import ToolUse
from layerline_coordinator.parsers.derivation import prober
from support.chats import Prompter, called, markers_in, said, tool
from support.completions import allows, judged_turn, matcher_for, understood
from support.invented_templates import INVENTED
from support.output_formats import each_call, read, writing
from support.published_templates import prompter_of, prompter_with, source_of
from support.tool_cases import CALLS, TOOLS

ASK = [said("user", "Tides?")]
TIDE = [tool({"type": "object", "properties": {"port": {"type": "string"}}})]
HISTORY = [
    *ASK,
    said("assistant", None, tool_calls=[called("tide", {"port": "Brest"}, "a"), called("tide", {}, "b")]),
    said("tool", "Noon.", tool_call_id="b"),
    said("tool", "Dusk.", tool_call_id="a"),
]


@cache
def invented(name, special):
    return prompter_with(INVENTED[name], special=special)


def test_the_invented_markers_are_not_in_the_source():
    source = "".join(path.read_text() for path in Path(layerline_coordinator.__file__).parent.rglob("*.py"))
    markers = {marker for text in INVENTED.values() for marker in markers_in(text)} - set(markers_in("</s>"))
    assert len(markers) > 20 and not [marker for marker in markers if marker in source]


@pytest.mark.parametrize(
    "special", [pytest.param(True, marks=pytest.mark.long), False], ids=["control tokens", "text"]
)
@pytest.mark.parametrize("name", INVENTED)
def test_next_months_model_works_untouched(name, special):
    prompter, thought = invented(name, special), "Hm." * ("{{ m.reasoning_content }}" in INVENTED[name])
    prompt = judged_turn(prompter, content="a")[0]
    matchers = [
        matcher_for(prompter, prompt, ToolUse(TOOLS, required=required)) for required in (True, False)
    ]
    for calls in (CALLS[:1], CALLS[1:3], CALLS[3:]):
        tokens = judged_turn(prompter, calls, reasoning=thought)[1]
        assert understood(prompter, prompt, tokens, ToolUse(TOOLS)) == (thought, "", calls)
        assert calls == CALLS[3:] or all(allows(matcher, tokens) for matcher in matchers)
    tokens = judged_turn(prompter, [("edit_file", {"path": "a"})], reasoning=thought)[1]
    assert not any(allows(matcher, tokens) for matcher in matchers)
    tokens = judged_turn(prompter, content="At noon.", reasoning=thought)[1]
    assert understood(prompter, prompt, tokens, ToolUse(TOOLS)) == (thought, "At noon.", [])
    assert [allows(matcher, tokens) for matcher in matchers] == [False, True]


_EACH = "<go>{{{{ c.name }}}}{{% for key, value in c.arguments.items() %}}{}{{% endfor %}}</go>"


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (_EACH.format(" {{ key }}={{ value }}"), "nothing marks the end of a string"),
        (_EACH.format("<v>{{ value }}</v>"), "its key and then its value"),
        (
            _EACH.format("<{{ key }}>{{ value | e if value is string else value | tojson }}</>"),
            "escapes a string",
        ),
        ("<go>{{ c.arguments | tojson }} by {{ c.name }}</go>", "its name and then its arguments"),
        ("</s>{{ c.name }}{{ c.arguments | tojson }}", "which ends the completion"),
    ],
)
def test_a_form_that_cannot_be_read_is_refused_by_name_and_chats_still_work(call, why):
    prompter = Prompter(writing(each_call(call), reasoning="<hm>{{ m.reasoning_content }}</hm>"))
    with pytest.raises(LayerlineError, match=f"{why}.*function_name") as raised:
        prompter.prompt(ASK, tools=TIDE)
    assert raised.value.reason == "InvalidRequest"
    parts = read(prompter.output_format, "<hm>a</hm>b", prompt=prompter.prompt(ASK).text)
    assert parts == [("reasoning", "a"), ("content", "b")]


@pytest.mark.parametrize("count", [25, pytest.param(1000, marks=pytest.mark.long)])
def test_a_jumbled_template_gives_a_format_that_works_or_a_refusal(count):
    rng, accepted = random.Random(0), 0
    texts = [
        "",
        "",
        " ",
        "\n",
        "<a>",
        "</a>",
        "<|b|>",
        "[",
        "]",
        "(",
        ":",
        '"',
        "do ",
        "</s>",
        "{{ c.name }}",
    ]
    use = ToolUse(TOOLS, required=True)

    def among_texts(*parts):
        return "".join("".join(rng.choices(texts, k=rng.randint(0, 2))) + part for part in (*parts, ""))

    for _ in range(count):
        argument = among_texts("{{ key }}", rng.choice(["{{ value }}", "{{ value | tojson }}"]))
        tagged = f"{{% for key, value in c.arguments.items() %}}{argument}{{% endfor %}}"
        call = among_texts("{{ c.name }}", rng.choice([tagged, "{{ c.arguments | tojson }}"]))
        reasoning = among_texts("{{ m.reasoning_content }}").replace("c.name", "''")
        reasoning = reasoning.replace("a>", "r>").replace("|b|", "|r|")
        prompter = Prompter(writing(rng.choice(texts[:-1]) + each_call(call), reasoning=reasoning))
        if not prompter.output_format.refusal:
            prompt, tokens = judged_turn(prompter, CALLS[1:3])
            assert understood(prompter, prompt, tokens, use)[2] in (CALLS[1:3], CALLS[1:2]), prompter.source
            assert allows(matcher_for(prompter, prompt, use), tokens), prompter.source
            accepted += 1
    assert accepted > count // 10


def test_a_template_that_passes_a_limit_or_takes_long_is_not_probed_further(monkeypatch):
    runs = []
    monkeypatch.setattr(
        template, "run_template", lambda *given: runs.append(1) or renderer_pool.run_template(*given)
    )
    assert "MiB of memory" in Prompter("{{ messages[0].role * 10 ** 9 }}").output_format.refusal
    assert len(runs) == 4  # One compiles it, and two look for the tokens that frame a turn.
    assert "8,192 characters" in Prompter("{{ messages[0].content }}{{ 'a' * 9000 }}").output_format.refusal
    monkeypatch.setattr(prober, "MAX_SECONDS", -1)
    assert "takes longer" in Prompter(INVENTED["recipients"]).output_format.refusal


@pytest.mark.parametrize("name", ["microsoft-Phi-3.5-mini-instruct", "google-gemma-2-2b-it"])
def test_a_template_with_no_tools_is_shown_them_in_the_generic_form(name):
    prompter = prompter_of(name)
    for system in ([], [said("system", "Be brief.")]):
        text = prompter.prompt([*system, *HISTORY], tools=TIDE).text
        shown = [
            *(message["content"] for message in system),
            json.dumps(TIDE[0]["function"]),
            '<tool_call>\n{"name": "function_name", "arguments": {"parameter": "value"}}\n</tool_call>',
            '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>\n<tool_call>\n',
            "user.{1,3}<tool_response>\nDusk.\n</tool_response>\n<tool_response>\nNoon.",
        ]
        assert all(each in text for each in shown[:-1]) and re.search(shown[-1], text, re.DOTALL)
    assert prompter.prompt(ASK).text == prompter.judged(ASK)


def test_a_template_that_writes_calls_but_lists_no_tools_is_shown_an_example_in_its_own_form():
    prompter = prompter_of("deepseek-ai-DeepSeek-V3.1")
    tokens = prompter.tokens(ASK, tools=TIDE)
    assert json.dumps(TIDE[0]["function"]) in prompter.spelled(tokens)
    assert "<\uff5ctool\u2581sep\uff5c>" in prompter.controls(tokens)


# These calls are as these models are known to write them, since the templates write none.
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("LFM2-8B-A1B", '<|tool_call_start|>[search.v2-beta(query="a", limit=2)]<|tool_call_end|>'),
        ("LFM2.5-Instruct", '<|tool_call_start|>[search.v2-beta(query="a", limit=2)]<|tool_call_end|>'),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            '<|tool_call|>[{"name": "search.v2-beta", "arguments": {"query": "a", "limit": 2}}]',
        ),
    ],
)
def test_a_template_that_lists_tools_but_writes_no_calls_gets_its_models_form(name, text):
    prompter, arguments = prompter_of(name), {"query": "a", "limit": 2}
    tokens = prompter.tokenizer.encode_sequel(text)
    assert understood(prompter, "", tokens, ToolUse(TOOLS)) == ("", "", [("search.v2-beta", arguments)])
    prompt = prompter.prompt(
        [*ASK, said("assistant", "", tool_calls=[called("search.v2-beta", arguments)])], tools=TIDE
    )
    assert text in prompt.text and not prompt.literal
    assert prompter.prompt(ASK, tools=TIDE).text == prompter.judged(ASK, TIDE)


@pytest.mark.parametrize("own_ids", [True, False])
def test_kimi_gets_back_the_ids_that_it_writes(own_ids):
    source = source_of("moonshotai-Kimi-K2")
    if not own_ids:  # The publisher's later templates show the client's id, and the name only within it.
        source = source.replace("'functions.' + func_name + ':' + loop.index0|string", "tool_call['id']")
    prompter = Prompter(source)
    text = prompter.prompt([*HISTORY, *HISTORY], tools=TIDE).text
    numbers = [0, 1, 0, 1] + ([0, 1, 0, 1] if own_ids else [2, 3, 2, 3])
    assert re.findall(r"functions\.tide:(\d)", text) == list(map(str, numbers))
    prompt, tokens = judged_turn(prompter_of("moonshotai-Kimi-K2"), CALLS)
    text = b"".join(map(prompter_of("moonshotai-Kimi-K2").tokenizer.token_name, tokens)).decode()
    assert understood(prompter, prompt, prompter.tokenizer.encode_sequel(text), ToolUse(TOOLS))[2] == CALLS


def test_a_turn_that_the_template_closes_after_a_result_is_opened_again():
    messages = [*ASK, HISTORY[1] | {"content": "I will look."}, *HISTORY[2:]]
    prompter = prompter_of("google-gemma-4-31B-it")
    assert prompter.prompt(messages, tools=TIDE).text.endswith("I will look.<turn|>\n<|turn>model\n")
    assert prompter.prompt(HISTORY, tools=TIDE).text.endswith("<tool_response|>")


@pytest.mark.parametrize(
    ("name", "off", "low", "most"),
    [
        ("Qwen3.5-4B", r"<think>\n\n</think>\n\n$", r"<think>\n$", r"<think>\n$"),
        ("GLM-4.7-Flash", r"\|></think>$", "<think>$", "<think>$"),
        ("google-gemma-4-31B-it", r"<\|channel>thought\n<channel\|>$", r"<\|think\|>", r"model\n$"),
        ("MiniMax-M2", r"<think>\n\n</think>\n\n$", r"<think>\n$", r"<think>\n$"),
        ("MiniMax-M3", r"\n</mm:think>$", "<mm:think>$", "<mm:think>$"),
        ("deepseek-ai-DeepSeek-V4", "></think>$", "<think>$", "Absolute maximum"),
        ("DeepSeek-V4.1", "></think>$", "Effort: 50.*<think>$", "Effort: 100.*<think>$"),
        ("GLM-5.3", "<think></think>$", "Effort: low.*<think>$", "Effort: max.*<think>$"),
        ("Kimi-K3", r"response<\|sep\|>$", "thinking_effort=low", "thinking_effort=max"),
        (
            "muse-glimmer",
            r"to=self<\|message\|><\|eom\|><\|start\|>assistant$",
            "strength: low",
            "strength: high",
        ),
        ("tencent-Hy3", "</think:opensource>$", "effort:low", "effort:high"),
        ("ByteDance-Seed-OSS", "budget is 0.*</seed:think>", r"assistant\n$", r"assistant\n$"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", r"\[THINK\]\[/THINK\]$", r"INST\]$", r"INST\]$"),
    ],
)
def test_the_apis_switches_reach_the_template(name, off, low, most):
    prompter = prompter_of(name)
    texts = [prompter.prompt(ASK, reasoning_effort=effort).text for effort in ("none", "low", "max")]
    assert all(
        re.search(expected, text, re.DOTALL) for expected, text in zip((off, low, most), texts, strict=True)
    )
    assert not any(re.search(off, text, re.DOTALL) for text in texts[1:])
    assert prompter.prompt(ASK, enable_thinking=False).text == texts[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("GLM-5.2", "high high high high max"),
        ("GLM-5.3", "low low high high max"),
        ("DeepSeek-V4.1", "50 50 75 75 100"),
    ],
)
def test_an_effort_that_the_template_lacks_becomes_the_next_higher_and_not_its_default(name, expected):
    efforts = ("minimal", "low", "medium", "high", "xhigh")
    texts = [prompter_of(name).prompt(ASK, reasoning_effort=effort).text for effort in efforts]
    assert [re.search(r"Effort: ([a-z0-9]+)", text)[1] for text in texts] == expected.split()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK]Yes"),
        ("google-gemma-4-31B-it", "<|channel>thought\nHm.\n<channel|>Yes"),
        ("MiniMax-M3", "Hm.</mm:think>Yes"),
        ("muse-glimmer", " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes"),
        ("Apertus-8B-Instruct", "<|inner_prefix|>Hm.<|inner_suffix|>Yes"),
    ],
)
def test_reasoning_comes_apart_and_can_be_continued(name, text):
    prompter = prompter_of(name)
    prompt, tokens = prompter.prompt(ASK, reasoning_effort="low").text, prompter.tokenizer.encode_sequel(text)
    assert understood(prompter, prompt, tokens, None) == ("Hm.", "Yes", [])
    continued = prompter.prompt([*ASK, said("assistant", "", reasoning="Hm.")], reasoning_effort="low")
    assert (continued.text, continued.continued) == (prompt + text.partition("Hm.")[0] + "Hm.", "reasoning")


def test_earlier_reasoning_reaches_a_template_that_takes_it_only_as_a_part():
    messages = [*ASK, said("assistant", "Noon.", reasoning="Hm."), *ASK]
    assert (
        "[THINK]Hm.[/THINK]Noon."
        in prompter_of("mistralai-Ministral-3-14B-Reasoning-2512").prompt(messages).text
    )
