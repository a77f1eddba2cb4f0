"""Checks what models write that no template does: variants, mistakes, and completions that are cut off."""

import random
import time

import pytest

from layerline_coordinator.interface.output_format import OutputConstraint, ToolUse
from support.output_formats import MARKERS, SMALL, TOOLS, format_of, joined, read, text_of

FORMATS = {name: format_of(source) for name, source in SMALL.items()}
USE = ToolUse(TOOLS)
ANY = OutputConstraint("regex", "(?s:.*)")
NOW = [("call", "now"), ("arguments", "{}")]
GET = [("call", "get"), ("arguments", '{"a": 1}')]
OBJECT = '{"name": "get", "arguments": {"a": 1}}'
CALLS = {
    "hermes": f"<tool_call>\n{OBJECT}\n</tool_call>",
    "llama": '{"name": "get", "parameters": {"a": 1}}',
    "list": '[TOOL_CALLS][{"name": "get", "arguments": {"a": 1}, "id": "abcdefghi"}]',
    "named": '[TOOL_CALLS]get[CALL_ID]abcdefghi[ARGS]{"a": 1}',
    "harmony": '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"a": 1}',
}
NEXT = "<|end|><|start|>assistant"


def content(text):
    return [("content", text)]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        *[(name, text, GET) for name, text in CALLS.items()],
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "get"}</tool_call>', GET),
        ("hermes", r'<tool_call>{"name": "get", "arguments": "{\"a\": 1}"}</tool_call>', GET),
        ("hermes", '<tool_call>{"name":"now"}<tool_call>{"name":"now","arguments":null}', NOW + NOW),
        ("hermes", f" a \n{CALLS['hermes']}\n b ", [*content(" a"), *GET, *content(" \nb ")]),
        ("hermes", f"\n<think>\n a\n</think>\n\n{CALLS['hermes']}\n", [("reasoning", "a"), *GET]),
        ("hermes", f"<think>{CALLS['hermes']}</think>", [("reasoning", CALLS["hermes"])]),
        ("hermes", f"<tool_call>{CALLS['hermes']}", [*content("<tool_call>"), *GET]),
        (
            "hermes",
            f"<tool_call>{OBJECT[:-2]}</tool_call>b",
            [GET[0], ("arguments", '{"a": 1'), *content("b")],
        ),
        ("hermes", f'<tool_call>{OBJECT[:-1]}, "b": 2}}', [*GET, *content(', "b": 2}')]),
        ("llama", f"So <|python_tag|>{OBJECT}", [*content("So"), *GET]),
        ("llama", ' {"type": "function", "name": "get", "parameters": {"a": 1}}', GET),
        ("llama", f'{CALLS["llama"]}; {{"name": "now"}}\nDone', [*GET, *NOW, *content("Done")]),
        ("list", f'[TOOL_CALLS] [{OBJECT} , {{"name": "now"}} ]\nb', [*GET, *NOW, *content("b")]),
        ("list", f'[TOOL_CALLS][{{"name": "x"}}, {OBJECT}]', [*content('[TOOL_CALLS][{"name": "x"}'), *GET]),
        ("named", 'a[TOOL_CALLS]now[ARGS][TOOL_CALLS]get[ARGS] {"a": 1}', [*content("a"), *NOW, *GET]),
        ("harmony", " to=functions.now<|channel|>commentary<|message|>", NOW),
        ("harmony", '<|channel|>analysis to=functions.get code<|message|>{"a": 1}', GET),
        ("harmony", f"<|channel|>commentary<|message|>So{NEXT}{CALLS['harmony']}", [*content("So"), *GET]),
        (
            "harmony",
            f"<|channel|>commentary<|message|>a{NEXT}<|channel|>final<|message|>b<|end|>",
            content("a\n\nb"),
        ),
        ("harmony", f"<|channel|>analysis<|message|>a{NEXT}<|channel|>fin", [("reasoning", "a")]),
    ],
)
def test_variants_are_understood(name, text, expected):
    assert read(FORMATS[name], text, USE) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *[(name, text.replace("get", "other")) for name, text in CALLS.items()],
        *[(name, text.replace('{"a": 1}', "[1]")) for name, text in CALLS.items()],
        *[(name, " \n plain <text> [and] {more} \n") for name in CALLS],
        ("hermes", "a <think>b</think> <tool_call> is a tag </tool_call> <tool_"),
        ("hermes", '<tool_call>{"name": "get", "args": {"a": 1}}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": ["get"]}</tool_call>'),
        ("hermes", r'<tool_call>{"name": "get", "arguments": "\ud800"}</tool_call>'),
        ("llama", '{"name": "get", "age": 3}'),
        ("llama", f"Write {CALLS['llama']}"),
        ("llama", "<|python_tag|>print(1)"),
        ("list", "[TOOL_CALLS][] [TOOL_CALLS]get"),
        ("named", '[TOOL_CALLS]other[ARGS]{"a": "[TOOL_CALLS]now[ARGS]{}"}'),
        ("harmony", "<|channel|>Hello there"),
        ("harmony", '<|channel|>analysis to=browser.search<|message|>{"q": 1}'),
    ],
)
def test_what_is_no_call_is_content_as_it_stands(name, text):
    assert read(FORMATS[name], text, USE) == content(text)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_is_cut_off_is_content_or_a_call_so_far(name):
    text = CALLS[name]
    start = text.index('{"a"')
    for end in range(len("<|channel|>commentary ") if name == "harmony" else 1, len(text)):
        parts = read(FORMATS[name], text[:end], USE)
        if end > start:
            assert parts == [GET[0], ("arguments", GET[1][1][: end - start])]
        elif end == start and name in ("named", "harmony"):
            assert parts == [GET[0], NOW[1]]
        else:
            assert parts == content(text[:end])


@pytest.mark.parametrize("name", CALLS)
def test_a_second_call_is_content_if_only_one_is_wanted(name):
    text = CALLS[name] + (NEXT if name == "harmony" else "") + CALLS[name]
    assert read(FORMATS[name], text, USE) == GET + GET
    parts = read(FORMATS[name], text, ToolUse(TOOLS, parallel=False))
    assert parts[:-1] == GET
    assert text_of(parts, "content").endswith(CALLS[name])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        *[(name, text[: text.index(": 1")], [GET[0], ("arguments", '{"a"')]) for name, text in CALLS.items()],
        ("hermes", "<think>a b </th", [("reasoning", "a b")]),
        ("hermes", "a <b <tool", content("a <b")),
        ("llama", '{"a', content('{"a')),
        ("llama", '{"name": "B', content('{"name": "B')),
        ("harmony", "<|channel|>final<|message|>a <|e", content("a ")),
    ],
)
def test_text_is_given_as_soon_as_it_is_safe(name, text, expected):
    parser = FORMATS[name].new_parser("", USE, None)
    assert joined(part for char in text for part in parser.push(char)) == expected


@pytest.mark.parametrize(
    ("name", "use", "before", "text"),
    [
        ("hermes", USE, "", f" \n{CALLS['hermes']} "),
        ("hermes", None, "", " <think>a</think>"),
        ("hermes", USE, "<think></think>\n\n", "\n a \n"),
        ("llama", None, "", CALLS["llama"]),
        ("llama", USE, "", '{"name": "now"}'),
        ("llama", USE, "", '{"name": "get", "arguments": {"a": "<|python_tag|>"}}'),
        ("harmony", USE, "<|channel|>final <|constrain|>json<|message|>", f" a{NEXT}{CALLS['harmony']}"),
    ],
)
def test_constrained_content_is_untouched(name, use, before, text):
    assert read(FORMATS[name], before + text, use, ANY) == content(text)


@pytest.mark.parametrize("name", CALLS)
def test_any_jumble_is_read_alike_however_it_is_cut_and_keeps_its_text(name):
    rng = random.Random(0)
    text = CALLS[name]
    for _ in range(300):
        starts = rng.choices(range(len(text)), k=4)
        pieces = [text, "§", "§", *rng.sample([*MARKERS, *' \n"\\{}[],;'], 4)]
        pieces += [text[:start] for start in starts[:2]] + [text[start:] for start in starts[2:]]
        jumble = "".join(rng.choices(pieces, k=6))
        constraint = rng.choice([None, ANY])
        parts = read(FORMATS[name], jumble, USE, constraint, cuts=rng.choices(range(len(jumble)), k=5))
        # An id or a header is a frame, whatever it has in it.
        if name in ("hermes", "llama") or (name != "harmony" and not text_of(parts, "call")):
            assert "".join(part.text for part in parts).count("§") == jumble.count("§")


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("hermes", "a", " "),
        ("hermes", "", '<tool_call>{"name'),
        ("hermes", '<tool_call>{"arguments": {"a": "', "\\n"),
        ("llama", '{"name": "get", "parameters": {"a": ', "[ "),
        ("named", "[TOOL_CALLS]", "ab"),
        ("harmony", "<|channel|>", "to"),
    ],
)
def test_a_piece_takes_no_longer_after_much_text(name, start, unit):
    def seconds(length):
        parser = FORMATS[name].new_parser("", USE, None)
        parser.push(start + unit * (length // len(unit)))
        began = time.process_time()
        for _ in range(1000):
            parser.push(unit)
        return time.process_time() - began

    assert seconds(100_000) < 5 * seconds(0) + 0.01
