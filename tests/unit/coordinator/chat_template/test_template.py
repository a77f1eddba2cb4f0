"""Checks that templates render as in transformers, and that a hostile one harms nothing else."""

import errno
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from layerline.errors import LayerlineError
from layerline_coordinator.chat_template import renderer_pool
from layerline_coordinator.chat_template.template import ChatTemplate
from layerline_coordinator.tokenizer.tokenizer import Tokenizer
from support.requirements import public_data
from support.vocabularies import sentencepiece


def turns(*roles):
    return [{"role": role, "content": f" <b>é</b> & 'turn' {i}\n"} for i, role in enumerate(roles)]


CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"z": "<é>", "a": 1.5}}}
RESULT = {"role": "tool", "content": "2", "tool_call_id": CALL["id"]}
PARAMETERS = {
    "z": {"type": "string", "description": "<é>", "enum": ["x", "y"], "default": "x"},
    "a": {"type": "array", "items": {"type": "object", "properties": {"n": {"type": ["number", "null"]}}}},
}
SCHEMA = {"type": "object", "properties": PARAMETERS, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "It's f", "parameters": SCHEMA}}]
CONVERSATIONS = [
    turns("user"),
    turns("system", "user"),
    turns("system", "user", "assistant", "user"),
    turns("user", "assistant", "user"),
    turns("user", "user"),
    [*turns("user"), {"role": "assistant", "content": "", "tool_calls": [CALL]}, RESULT],
    [*turns("user"), {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [CALL]}, RESULT],
    [
        *turns("user"),
        {"role": "assistant", "content": "<think>a</think>b", "tool_calls": None},
        *turns("user"),
    ],
]
VARIABLES = [{}, {"enable_thinking": False, "reasoning_effort": "low", "add_generation_prompt": False}]
TOKENIZER = Tokenizer(sentencepiece())
JUDGE = PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()),
    bos_token="<s>",
    eos_token="</s>",
    unk_token="<unk>",
)


def template(source):
    return ChatTemplate({"tokenizer.chat_template": source}, TOKENIZER)


def judged(source, messages, tools=None, variables=None):
    options = {"add_generation_prompt": True} | (variables or {})
    return JUDGE.apply_chat_template(messages, tools, chat_template=source, tokenize=False, **options)


def refusal(chat, messages, **options):
    with pytest.raises(LayerlineError) as raised:
        chat.render(messages, **options)
    assert raised.value.reason == "InvalidRequest"
    return str(raised.value)


@pytest.mark.parametrize("tools", [None, TOOLS], ids=["without tools", "with tools"])
def test_published_templates_render_and_refuse_as_in_transformers(tools):
    paths = sorted(public_data("templates").glob("*.jinja"))
    assert paths
    for path in paths:
        source = path.read_text()
        chat = template(source)
        assert "'turn' 0" in chat.render(turns("user"), tools=tools), path.name
        for messages in CONVERSATIONS:
            for variables in VARIABLES:
                try:
                    expected = judged(source, messages, tools, variables)
                except (TemplateError, TypeError) as error:
                    assert str(error) in refusal(chat, messages, tools=tools, variables=variables), path.name
                else:
                    assert chat.render(messages, tools=tools, variables=variables) == expected, path.name


FEATURES = """{{ bos_token }}{{ strftime_now('%Y') }}{{ tools is none }}{{ '=' * 2 ** 2 }}
{{ unk_token }}{{ pad_token is defined }}{{ 'a b' | wordwrap(1) }}{{ [1] | pprint }}{{ '\\N{BULLET}' }}
{% for message in messages %}
    {% if loop.index > 2 %}{% break %}{% endif %}
    {% generation %}{{ message.content }}{{ eos_token }}{% endgeneration %}
    {{ message | tojson }}{{ message | tojson(indent=2) }}
{% endfor %}
{% if add_generation_prompt %}go{% endif %}
"""


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(contents=st.lists(st.text(), min_size=1, max_size=4))
def test_transformers_extensions_and_any_content(contents):
    messages = [{"role": "user", "content": content} for content in contents]
    assert template(FEATURES).render(messages) == judged(FEATURES, messages)


@pytest.mark.parametrize("source", [None, "", 7, "{% if %}", "{{ " + "(" * 2000 + " }}"], ids=range(5))
def test_without_a_working_template_the_user_is_told_what_to_do(source):
    assert not template(source).available
    message = refusal(template(source), turns("user"))
    assert "/v1/completions" in message
    assert "--raw" in message


def test_a_template_for_tools_is_chosen_when_there_are_tools():
    chat = ChatTemplate({"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b"}, TOKENIZER)
    assert (chat.render(turns("user")), chat.render(turns("user"), tools=TOOLS)) == ("a", "b")


SILENT_LOOP = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = "{% set s = namespace(s='a') %}{% for i in range(99) %}{% set s.s = s.s ~ s.s %}{% endfor %}"
FORKING = "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}"


def only_when_asked(source):
    return template("{% if messages[0].role == 'user' %}" + source + "{% endif %}fine")


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ 1 // 0 }}", "zero"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ namespace(a=1)._Namespace__attrs.a }}", "unsafe"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% for i in range(20) %}{{ messages[0].role * 250000 }}{% endfor %}", "output is longer"),
        ("{% set unused = messages[0].role * 10 ** 9 %}", "MiB of memory"),
        ("{% set unused = messages[0].role | center(10 ** 9) %}", "MiB of memory"),
        (DOUBLING, "MiB of memory"),
    ],
)
def test_a_failing_template_is_a_refusal_and_harms_no_later_request(source, named):
    chat = only_when_asked(source)
    assert named in refusal(chat, turns("user"))
    assert chat.render(turns("system")) == "fine"


@pytest.mark.parametrize("source", [SILENT_LOOP, FORKING, "{{ (messages | length + 8) ** (9 ** 9) > 0 }}"])
@pytest.mark.slow
def test_a_template_that_never_ends_is_ended(source, monkeypatch):
    monkeypatch.setattr(renderer_pool, "CPU_SECONDS", 0.1)  # Opening the template renders a chat too.
    chat = only_when_asked(source)
    assert "longer than 0.1 s" in refusal(chat, turns("user"))
    monkeypatch.undo()
    assert chat.render(turns("system")) == "fine"


def test_arithmetic_that_jinja_does_while_compiling_is_limited_too(monkeypatch):
    monkeypatch.setattr(renderer_pool, "CPU_SECONDS", 0.1)
    assert "broken (it takes longer" in refusal(template("{{ 9 ** (9 ** 9) }}"), turns("user"))


def renderers():
    children = psutil.Process().children()
    return [
        c for c in children if c.status() != psutil.STATUS_ZOMBIE and "sandboxed_renderer" in str(c.cmdline())
    ]


@pytest.mark.slow
def test_other_requests_are_rendered_while_one_runs_on(monkeypatch):
    monkeypatch.setattr(renderer_pool, "CPU_SECONDS", 0.1)
    chat = only_when_asked(SILENT_LOOP)
    monkeypatch.setattr(renderer_pool, "CPU_SECONDS", 1)
    with ThreadPoolExecutor(1) as pool:
        endless = pool.submit(refusal, chat, turns("user"))
        rounds = 0
        while not endless.done():
            assert chat.render(turns("system")) == "fine"
            rounds += 1
            time.sleep(0.005)
    assert "longer than" in endless.result()
    assert rounds > 5


def test_a_process_that_was_killed_while_idle_costs_no_request():
    chat = template("fine")
    assert renderers()
    for process in renderers():
        process.kill()
    assert chat.render(turns("user")) == "fine"


def test_the_confined_process_can_open_nothing():
    script = (
        "import socket, layerline_coordinator.chat_template.sandboxed_renderer as r; r._confine()\n"
        "for attempt in (lambda: open(r.__file__), socket.socket):\n"
        "    try: attempt()\n"
        "    except OSError as error: print(error.errno)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"%d" % errno.EMFILE] * 2
