"""Rewrites a conversation's messages for templates that refuse them or leave one out.

Each function keeps every message's text, and changes none of the messages that it is given.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, TypeAlias

from layerline_coordinator.chat_template.messages import Message, one_call_each, reasoning_of
from layerline_coordinator.chat_template.template import REASONING_KEYS

Repair: TypeAlias = Callable[[list[Message]], Iterable[Message]]

_FILLER = "..."  # This is the text of a turn that is only there to keep the roles alternating.


def _joined(messages: Iterable[Message]) -> Message:
    """Returns one message with the text of all, and the last one's other fields."""
    listed = list(messages)
    return {**listed[-1], "content": "\n\n".join(filter(None, (message["content"] for message in listed)))}


def _speaker(message: Message) -> str | None:
    """Returns the role of a turn of text, or None for a tool call or its result."""
    return None if "tool_calls" in message or message["role"] == "tool" else message["role"]


def _joining(role: str) -> Repair:
    """Returns the repair that joins neighbouring messages of one role."""

    def join(messages: list[Message]) -> Iterator[Message]:
        for speaker, run in groupby(messages, _speaker):
            alike = list(run)
            yield from [_joined(alike)] if speaker == role else alike

    return join


def _as_user(messages: list[Message], retold: Callable[[Message], str | None]) -> Iterator[Message]:
    """Makes each message that `retold` has a text for join the user's turn beside it, or become one."""
    for is_users, group in groupby(messages, lambda m: m["role"] == "user" or retold(m) is not None):
        run = list(group)
        if is_users and any(message["role"] != "user" for message in run):
            yield _joined(m if m["role"] == "user" else {"role": "user", "content": retold(m)} for m in run)
        else:
            yield from run


def _system_text(message: Message) -> str | None:
    return message["content"] if message["role"] == "system" else None


def _later_systems_as_user(messages: list[Message]) -> Iterator[Message]:
    start = next((i for i, message in enumerate(messages) if message["role"] != "system"), len(messages))
    yield from messages[:start]
    # A user's turn must not come between a call and its results.
    later: list[Message] = []
    for _, run in groupby(messages[start:], lambda message: message["role"] in ("system", "tool")):
        later += sorted(run, key=lambda message: message["role"] == "system")
    yield from _as_user(later, _system_text)


def _systems_as_user(messages: list[Message]) -> Iterator[Message]:
    return _as_user(list(_later_systems_as_user(messages)), _system_text)


def _without_blanks(messages: list[Message]) -> list[Message]:
    return [
        message for message in messages if message["content"].strip() or not _speaker(message)
    ] or messages


def _alternating(messages: list[Message]) -> Iterator[Message]:
    """Adds filler turns so that the user speaks first, and the assistant speaks after its tool calls."""
    previous = None
    for message in messages:
        if message["role"] == "system":
            yield message
            continue
        if previous is None and message["role"] != "user":
            yield {"role": "user", "content": _FILLER}
        elif previous and not _speaker(previous) and message["role"] == "user":
            yield {"role": "assistant", "content": _FILLER}
        yield (previous := message)


def _ending_with_a_user(messages: list[Message]) -> list[Message]:
    """Makes the user say the instructions, if the conversation has nothing else."""
    only_instructions = all(message["role"] == "system" for message in messages)
    return list(_systems_as_user(messages)) if only_instructions else messages


def _text_before_calls(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            yield {"role": "assistant", "content": message["content"]}
            yield {**message, "content": ""}
        else:
            yield message


def _one_preface(messages: list[Message]) -> Iterator[Message]:
    """Joins reasoning and content before a tool call, since gpt-oss's template has one place for both."""
    for message in messages:
        if (reasoning := reasoning_of(message)) and message["content"] and "tool_calls" in message:
            rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
            yield rest | {"content": f"{reasoning}\n\n{message['content']}"}
        else:
            yield message


def _one_text_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Joins the assistant's texts between two turns of the user into one, after or before its calls."""
    for _, group in groupby(messages, lambda message: message["role"] in ("assistant", "tool")):
        turn = list(group)
        texts = [message for message in turn if _speaker(message) == "assistant"]
        others = [message for message in turn if _speaker(message) != "assistant"]
        said = [_joined(texts)] if texts else []
        yield from others + said if _speaker(turn[-1]) else said + others


def _results_as_user(messages: list[Message]) -> Iterator[Message]:
    return _as_user(messages, lambda m: f"The tool's result: {m['content']}" if m["role"] == "tool" else None)


def _calls_as_text(messages: list[Message]) -> Iterator[Message]:
    """Writes tool calls into the content, for templates that offer tools and show no calls.

    It uses Hermes's format, which most of those ask for.
    """
    for message in messages:
        functions = (call["function"] for call in message.get("tool_calls", ()))
        calls = [f"<tool_call>\n{_json(function)}\n</tool_call>" for function in functions]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        yield rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _as_one_message(messages: list[Message]) -> Iterator[Message]:
    """Joins everything into one message, but for a final one of the assistant, which may be continued."""
    messages = list(_calls_as_text(messages))
    end = len(messages) - (messages[-1]["role"] == "assistant")
    yield {"role": "user", "content": "\n\n".join(f"{m['role']}: {m['content']}" for m in messages[:end])}
    yield from messages[end:]


def _arguments_as(kind: type, convert: Callable[[Any], Any]) -> Repair:
    """Returns the repair that converts each call's arguments to `kind`, unless they have that type."""

    def changed(call: Message) -> Message:
        arguments = call["function"]["arguments"]
        function = call["function"] | {"arguments": convert(arguments)}
        return call if isinstance(arguments, kind) else call | {"function": function}

    return lambda messages: (
        m | {"tool_calls": [changed(call) for call in m["tool_calls"]]} if "tool_calls" in m else m
        for m in messages
    )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


arguments_as_text = _arguments_as(str, _json)

# The repairs are applied in this order. The lower its number, the less a repair changes and the sooner it is
# tried.
MESSAGE_REPAIRS: list[tuple[int, Repair]] = [
    (3, _without_blanks),
    (5, _arguments_as(dict, lambda arguments: {"arguments": arguments})),
    (6, arguments_as_text),
    (4, one_call_each),
    (12, _calls_as_text),
    (4, _text_before_calls),
    (0, _one_preface),
    (2, _later_systems_as_user),
    (3, _ending_with_a_user),
    (8, _systems_as_user),
    (11, _results_as_user),
    (13, _as_one_message),
    (1, _joining("system")),
    (1, _joining("user")),
    (1, _joining("assistant")),
    (3, _alternating),
    (7, _one_text_a_turn),
]
