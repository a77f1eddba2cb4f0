"""Checks what models write and their templates do not, where arguments are no JSON or turns have parts."""

import json
import random
import sys

import pytest
from pydantic_core import from_json

from layerline_coordinator.interface.output_format import Tool, ToolUse
from support.completions import allows, judged_turn, matcher_for, text_for_parser, understood
from support.output_formats import joined, read, text_of
from support.published_templates import prompter_of
from support.tool_cases import EDIT, TOOLS

NAMES = {
    "qwen": "Qwen3.5-4B",
    "glm": "GLM-4.7-Flash",
    "dsml": "deepseek-ai-DeepSeek-V4",
    "spaced dsml": "DeepSeek-V4.1",
    "m3": "MiniMax-M3",
    "gemma": "google-gemma-4-31B-it",
    "python": "LFM2.5-8B-A1B",
    "kimi": "Kimi-K2-Thinking",
    "k3": "Kimi-K3",
    "muse": "muse-glimmer",
    "cpm": "openbmb-MiniCPM5-1B",
    "functionary": "meetkai-functionary-medium-v3.2",
    "generic": "google-gemma-2-2b-it",
}
USE = ToolUse([Tool(tool.name, tool.parameters) for tool in TOOLS])
NOW = [("call", "edit"), ("arguments", "{}")]
QWEN_NOW = "<tool_call>\n<function=edit>\n</function>\n</tool_call>"
SPACED_DSML = (
    '<@ calls>\n<@ invoke name="edit_file">\n<@ parameter name="path" string="true">7</@ parameter>\n'
    '<@ parameter name="line" string="false">7</@ parameter>\n</@ invoke>\n</@ calls>'
).replace("@", "\uff5cDSML\uff5c")
NEXT = "<|eom|><|start|>assistant"
MUSE_NOW = '<atem:function_calls>\n<atem:invoke name="edit">\n</atem:invoke>\n</atem:function_calls>'


def parsed(name, text, use=USE, **options):
    return read(prompter_of(NAMES[name]).output_format, text, use, **options)


def edit(**arguments):
    return [("call", EDIT.name), ("arguments", json.dumps(arguments, ensure_ascii=False))]


def qwen(end="</function>\n</tool_call>", **texts):
    arguments = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function=edit_file>\n{arguments}{end}"


def python(arguments):
    return f"<|tool_call_start|>[edit_file({arguments})]<|tool_call_end|>"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen", qwen(force="True", note="None", line=" 7 "), edit(force=True, note=None, line=7)),
        ("qwen", qwen(place="{'zip': 'a\"', 'open': False,}"), edit(place={"zip": 'a"', "open": False})),
        (
            "qwen",
            qwen(line="seven", places="[1, ", size="1.5"),
            edit(line="seven", places="[1, ", size="1.5"),
        ),
        ("qwen", qwen(new="[1]", other="a", quoted='"a"'), edit(new=[1], other="a", quoted='"a"')),
        ("qwen", qwen(code="a\n</parameter>\nb</function>"), edit(code="a\n</parameter>\nb</function>")),
        ("qwen", qwen(places='["</parameter></function>"]'), edit(places=["</parameter></function>"])),
        ("qwen", "<function=edit_file><parameter=path>a</parameter></function></tool_call>", edit(path="a")),
        ("qwen", qwen("</tool_call>b", path="a"), [*edit(path="a"), ("content", "b")]),
        ("qwen", qwen("<parameter=code>\nb\n</function>\n</tool_call>\n"), edit(code="b")),
        ("qwen", qwen(new='["a', other='"]'), edit(new='["a', other='"]')),
        ("qwen", qwen("", path="a"), edit(path="a")),
        ("qwen", qwen("<parameter=code>\nb", path="a"), edit(path="a", code="b")),
        ("qwen", qwen("<parameter=<a>"), [*edit(), ("content", "<parameter=<a>")]),
        ("qwen", f"<think>Hm.\n{QWEN_NOW}\n{QWEN_NOW}", [("reasoning", "Hm."), *NOW, *NOW]),
        ("qwen", f"<think>Say <tool_call>. {QWEN_NOW}", [("reasoning", "Say <tool_call>."), *NOW]),
        ("qwen", f"<think>{QWEN_NOW}</think>a", [("reasoning", QWEN_NOW), ("content", "a")]),
        ("qwen", f"<think>{QWEN_NOW} or not", [("reasoning", f"{QWEN_NOW} or not")]),
        (
            "glm",
            "<tool_call>edit_file\n<arg_key>path</arg_key>\n<arg_value> a\n</arg_value>\n",
            edit(path=" a\n"),
        ),
        ("qwen", qwen(new="(1)", other="()", places="(1, 2)"), edit(new="(1)", other="()", places=[1, 2])),
        ("qwen", qwen("<parameter=line>\n7\n</function>\n</tool_call>"), edit(line=7)),
        ("qwen", qwen(line="7\n<parameter=path>\na"), edit(line=7, path="a")),
        (
            "gemma",
            '<|tool_call>call:edit_file{<|"|>path<|"|>:<|"|>a<|"|>, "line": 1,}<tool_call|>',
            edit(path="a", line=1),
        ),
        ("gemma", "<|channel><|channel>thought\na<channel|>b", [("reasoning", "a"), ("content", "b")]),
        ("python", python("line=1, "), edit(line=1)),
        (
            "kimi",
            '<|tool_call_begin|>functions.edit_file:0<|tool_call_argument_begin|>{"code": "a\n\tb\\n"}',
            edit(code="a\n\tb\n"),
        ),
        (
            "generic",
            '<tool_call>{"name": "edit_file", "arguments": {"code": "a\nb"}}</tool_call>',
            edit(code="a\nb"),
        ),
        ("spaced dsml", f"<think>Hm.\n\n{SPACED_DSML}", [("reasoning", "Hm."), *edit(path="7", line=7)]),
        ("m3", "</mm:think>a", [("content", "a")]),
        (
            "gemma",
            '<|tool_call>call:edit_file{path: "a\\n", line: 1e3}<tool_call|>',
            [("call", "edit_file"), ("arguments", '{"path": "a\\n", "line": 1e3}')],
        ),
        (
            "gemma",
            "<|tool_call>call:edit_file{line:1,path:a b}<tool_call|>",
            [*edit(line=1), ("content", ",path:a b}<tool_call|>")],
        ),
        ("gemma", "a<|channel>thought\n<channel|>", [("content", "a")]),
        ("gemma", "<|channel>thought\na<channel|>b<channel|>", [("reasoning", "a"), ("content", "b")]),
        (
            "python",
            python(r"""path='it's', code="\"a\"\n\d\x41\u00e9" """),
            [("call", "edit_file"), ("arguments", r"""{"path": "it's", "code": "\"a\"\n\\dA\u00e9"}""")],
        ),
        ("python", python("force=true, places=(1, None)"), edit(force=True, places=[1, None])),
        (
            "kimi",
            "<think>a<|tool_call_begin|>functions.edit:7<|tool_call_argument_begin|>{}",
            [("reasoning", "a"), *NOW],
        ),
        ("k3", "<|open|>think<|sep|>a<|open|>response<|sep|>b", [("reasoning", "a"), ("content", "b")]),
        ("muse", f" to=user<|message|>a{NEXT} to=edit<|message|>{MUSE_NOW}", [("content", "a"), *NOW]),
        ("muse", f"<|message|>a{NEXT} to=user<|message|>b", [("content", "a\n\nb")]),
        ("muse", f" to=user<|message|>{MUSE_NOW}", [("content", MUSE_NOW)]),
        ("functionary", "all\n>>> 1 + 1\n2>>>edit\n{}", [("content", ">>> 1 + 1\n2"), *NOW]),
        (
            "generic",
            '<tool_call>[{"name": "edit", "arguments": {}}, {"name": "edit"}]</tool_call>',
            NOW + NOW,
        ),
    ],
)
def test_variants_are_understood(name, text, expected):
    assert parsed(name, text) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen", qwen(code=QWEN_NOW[:20]).replace("edit_file", "other")),
        ("qwen", "#include <functional>\n<function=other> <tool_call> a"),
        ("cpm", '<functional> <function name="other"></function>'),
        ("gemma", '<|tool_call>call:other{a:<|"|>b<|"|>}<tool_call|>'),
        ("python", "[edit()] is [a link](to)"),
        ("muse", f" to=other<|message|>{MUSE_NOW.replace('edit', 'other')}"),
    ],
)
def test_what_is_no_call_is_content_as_it_stands(name, text):
    assert parsed(name, text) == [("content", text)]


@pytest.mark.parametrize("special", [True, False])
def test_a_strict_tools_call_is_read_and_enforced_without_its_outer_tag(special):
    prompter, use = prompter_of("Qwen3-Coder", special), ToolUse(TOOLS)
    right, wrong = (
        prompter.tokenizer.encode_sequel(qwen(path="a", code="b", line=line).replace("<tool_call>", "Now:"))
        for line in ("7", "seven")
    )
    assert [allows(matcher_for(prompter, "", use), tokens) for tokens in (right, wrong)] == [True, False]
    call = (EDIT.name, {"path": "a", "code": "b", "line": 7})
    assert understood(prompter, "", right, use) == ("", "Now:", [call])


def written(name, calls):
    prompter = prompter_of(NAMES[name])
    prompt, tokens = judged_turn(prompter, calls)
    return prompt, text_for_parser(prompter, tokens)


QUICK = ("qwen", "m3", "gemma", "python")
TAGGED = ["qwen", "glm", "dsml", "spaced dsml", "m3", "gemma", "python", "k3", "cpm"]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (n not in QUICK)) for n in TAGGED]
)
def test_a_call_that_is_cut_off_is_the_start_of_json_and_loses_no_text(name):
    arguments = {"code": "§ <\n§", "line": 123, "places": [{"zip": "§"}, {"zip": "§"}]}
    prompt, text = written(name, [(EDIT.name, arguments)])
    for end in range(len(text) + 1):
        parser = prompter_of(NAMES[name]).output_format.new_parser(prompt, USE, None)
        parts = parser.push(text[:end]) + parser.finish(cut=True)
        assert "".join(part.text for part in parts).count("§") == text[:end].count("§")
        if given := text_of(parts, "arguments"):
            assert isinstance(from_json(given, allow_partial=True), dict)
            try:
                assert json.loads(given) == arguments
            except json.JSONDecodeError:
                assert end < len(text)


@pytest.mark.parametrize("name", TAGGED)
def test_a_string_is_passed_on_while_it_is_written(name):
    prompt, text = written(name, [(EDIT.name, {"note": 'no "a"§'})])
    parser = prompter_of(NAMES[name]).output_format.new_parser(prompt, USE, None)
    parts = joined(part for char in text[: text.index("§")] for part in parser.push(char))
    assert parts == [("call", EDIT.name), ("arguments", r'{"note": "no \"a\"')]


@pytest.mark.parametrize("count", [15, pytest.param(500, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", [*TAGGED, "muse"])
def test_any_jumble_is_read_alike_however_it_is_cut_and_gives_valid_json(name, count):
    rng, (prompt, text) = (
        random.Random(0),
        written(name, [(EDIT.name, {"size": 1, "place": {"zip": "a"}, "code": "b"})]),
    )
    for _ in range(count):
        places = sorted(rng.choices(range(len(text)), k=4))
        pieces = [text[a:b] for a, b in zip([0, *places], [*places, None], strict=True)]
        pieces += [" § ", " § ", *rng.sample(" \n\"'\\{}[],<", 2)]
        jumble = pieces[0] + "".join(rng.choices(pieces, k=6))
        parts = parsed(name, jumble, prompt=prompt, cuts=rng.choices(range(len(jumble)), k=5))
        assert all(isinstance(json.loads(part.text), dict) for part in parts if part.kind == "arguments")
        assert "".join(part.text for part in parts).count("§") == jumble.count("§"), jumble


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("qwen", qwen("<parameter=code>\n"), "a\n</parameter>\n "),
        ("qwen", qwen("<parameter=places>\n["), '"a", '),
        ("qwen", qwen(""), '<parameter=places>\n["\n</parameter>\n'),
        ("qwen", qwen("<parameter=places>\n"), "["),
        ("qwen", "<think>", QWEN_NOW),
        ("m3", ']<]minimax[>[<tool_call>]<]minimax[>[<invoke name="edit">', "]<]minimax[>[<a>"),
        ("gemma", "", "<|tool_call>call:edit{a:[1"),
        ("gemma", "", '<|tool_call>call:edit{a:[<|"|>'),
        ("python", "<|tool_call_start|>[edit(a='", "\\n"),
    ],
)
def test_the_work_grows_no_faster_than_the_text(name, start, unit):
    def steps(repeats):
        parser, count = prompter_of(NAMES[name]).output_format.new_parser("", USE, None), 0

        def counted(*_):
            nonlocal count
            count += 1

        sys.setprofile(counted)
        try:
            for text in (start, *[unit] * repeats):
                parser.push(text)
            parser.finish(cut=False)
        finally:
            sys.setprofile(None)
        return count

    assert steps(300) < 2.5 * steps(150)
