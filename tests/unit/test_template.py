from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from layerline.errors import LayerlineError
from layerline_coordinator.text.template import ChatTemplate
from support.requirements import public_data


def turns(*roles):
    return [{"role": role, "content": f" <b>é</b> & 'turn' {i}\n"} for i, role in enumerate(roles)]


CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"z": "<é>", "a": 1}}}
CONVERSATIONS = [
    turns("user"),
    turns("system", "user"),
    turns("user", "assistant", "user"),
    turns("user", "user"),
    [
        *turns("user"),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "2", "tool_call_id": CALL["id"]},
    ],
]


def template(source):
    return ChatTemplate({"tokenizer.chat_template": source}, SimpleNamespace(bos_text="<s>", eos_text="</s>"))


def judged(source, messages):
    rendered, _ = render_jinja_template(
        [messages], chat_template=source, add_generation_prompt=True, bos_token="<s>", eos_token="</s>"
    )
    return rendered[0]


def refusal(chat, messages):
    with pytest.raises(LayerlineError) as raised:
        chat.render(messages)
    assert raised.value.reason == "InvalidRequest"
    return str(raised.value)


def test_published_templates_render_and_refuse_as_in_transformers():
    paths = sorted(public_data("templates").glob("*.jinja"))
    assert paths
    for path in paths:
        source = path.read_text()
        chat = template(source)
        assert "'turn' 0" in chat.render(turns("user")), path.name
        for messages in CONVERSATIONS:
            try:
                expected = judged(source, messages)
            except (TemplateError, TypeError) as error:
                assert str(error) in refusal(chat, messages), path.name
            else:
                assert chat.render(messages) == expected, path.name


FEATURES = """{{ bos_token }}{{ strftime_now('%Y') }}{{ tools is none }}{{ '=' * 2 ** 2 }}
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
    message = refusal(template(source), turns("user"))
    assert "/v1/completions" in message
    assert "--raw" in message


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ 1 // 0 }}", "zero"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% for i in range(20) %}{{ 'a' * 1000000 }}{% endfor %}", "longer than"),
        ("{% set unused = 'a' * 20000000 %}", "longer than"),
        ("{% set unused = 9 ** 99999 %}", "too large"),
    ],
)
def test_a_failing_template_is_a_refusal(source, named):
    assert named in refusal(template(source), turns("user"))
