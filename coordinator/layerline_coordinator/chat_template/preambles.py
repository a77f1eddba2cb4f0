"""Holds Jinja that runs before a model's template, to show what that template leaves out.

A preamble only rewrites `messages` and `tools`. What it writes thus counts as the template's own text, and
what it quotes of a client's stays text.
"""

import json
import re

GENERIC_OPENER = "<tool_call>"

_FUNCTION = '{"name": {{ call.function.name | tojson }}, "arguments": {{ call.function.arguments | tojson }}}'
GENERIC_CALLS = (
    "{% for call in message.tool_calls %}{{ '' if loop.first and not message.content else '\\n' }}"
    "<tool_call>{{ '\\n' }}" + _FUNCTION + "{{ '\\n' }}</tool_call>{% endfor %}"
)
# These models know a form of calls that their templates do not write. Each is known by its token.
UNWRITTEN_CALLS = {
    "<|tool_call|>": (
        "<|tool_call|>[{% for call in message.tool_calls %}" + _FUNCTION + "{{ '' if loop.last else ', ' }}"
        "{% endfor %}]"
    ),
    "<|tool_call_start|>": (
        "<|tool_call_start|>[{% for call in message.tool_calls %}{{ call.function.name }}("
        "{% for key, value in call.function.arguments.items() %}"
        "{{ key }}={{ value | tojson if value is string else value }}{{ '' if loop.last else ', ' }}"
        "{% endfor %}){{ '' if loop.last else ', ' }}{% endfor %}]<|tool_call_end|>"
    ),
}

_REWRITING = """
{% set _rewritten = [] %}
{% for message in messages %}
  {% if CONDITION %}BODY{% else %}{% set _ = _rewritten.append(message) %}{% endif %}
{% endfor %}
{% set messages = _rewritten %}
"""
_CALLS = """
{% set text %}{{ message.content }}CALLS{% endset %}
{% set _ = _rewritten.append({"role": message.role, "content": text}) %}
"""
_RESULTS = r"""
{% set before = _rewritten.pop().content ~ "\n" if not loop.first and loop.previtem.role == "tool" else "" %}
{% set text = before ~ "<tool_response>\n" ~ message.content ~ "\n</tool_response>" %}
{% set _ = _rewritten.append({"role": "user", "content": text}) %}
"""
_REASONING = """
{% set thought = {"type": "thinking", "thinking": message.reasoning_content} %}
{% set parts = [thought] + ([{"type": "text", "text": message.content}] if message.content else []) %}
{% set _ = _rewritten.append(dict(message, content=parts)) %}
"""
_TOOLS = r"""
{{ "You can call these functions:\n\n" }}
{% for tool in tools %}{{ tool.function | tojson }}{{ "\n" }}{% endfor %}
{{ "\n" }}
"""
_INSTRUCTIONS = r"""
{% if tools %}
  {% set _usage %}
    TOOLS{{ "To call a function, write its name and arguments like this:\n" }}{{ EXAMPLE }}
  {% endset %}
  {% if messages[0].role == "system" %}
    {% set messages = [dict(messages[0], content=messages[0].content ~ "\n\n" ~ _usage)] + messages[1:] %}
  {% elif HAS_SYSTEM %}
    {% set messages = [{"role": "system", "content": _usage}] + messages %}
  {% else %}
    {% set messages = [dict(messages[0], content=_usage ~ "\n\n" ~ messages[0].content)] + messages[1:] %}
  {% endif %}
{% endif %}
"""


def _joined(source: str, **parts: str) -> str:
    """Puts the source on one line, so that the template's errors keep their lines, and fills in its parts."""
    line = re.sub(r"\s*\n\s*", "", source)
    return re.sub("|".join(parts), lambda found: parts[found[0]], line) if parts else line


def _rewriting(condition: str, body: str) -> str:
    return _joined(_REWRITING, CONDITION=condition, BODY=body)


def calls_in_content(calls: str) -> str:
    """Returns the preamble that writes a message's calls into its content, with the Jinja in `calls`."""
    return _rewriting("message.tool_calls", _joined(_CALLS, CALLS=calls))


def instructions(example: str, *, lists_tools: bool, has_system: bool) -> str:
    """Returns the preamble that says how to call a tool: as the system, or else in the first message."""
    return _joined(
        _INSTRUCTIONS,
        TOOLS=_joined(_TOOLS) if lists_tools else "",
        EXAMPLE=json.dumps(example, ensure_ascii=False),
        HAS_SYSTEM=json.dumps(has_system),
    )


HIDING_TOOLS = "{% set tools = none %}"
RESULTS_AS_USER = _rewriting('message.role == "tool"', _joined(_RESULTS))
REASONING_AS_PARTS = _rewriting(
    'message.role == "assistant" and message.reasoning_content', _joined(_REASONING)
)
