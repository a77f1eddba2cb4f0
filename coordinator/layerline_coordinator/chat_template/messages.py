"""Adapts OpenAI's messages to what templates can render. The given messages are never changed."""

import hashlib
import re
import secrets
import string
from collections.abc import Callable, Iterator
from itertools import count, groupby, takewhile
from typing import Any, TypeAlias

from layerline_coordinator.chat_template.template import REASONING_KEYS

Message: TypeAlias = dict[str, Any]

_ID_CHARACTERS = string.ascii_letters + string.digits


def random_id(length: int) -> str:
    return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(length))


def normalized_message(message: Message) -> Message:
    """Returns the message with a string as its content, and with the key `tool_calls` only if it has calls.

    Templates add content to strings, and take the mere key for a call.
    """
    tidy = {key: value for key, value in message.items() if key != "tool_calls"}
    tidy["content"] = message.get("content") or ""
    if calls := message.get("tool_calls"):
        tidy["tool_calls"] = [{"type": "function", **call, "function": _function(call)} for call in calls]
    return tidy


def _function(call: Message) -> Message:
    """Returns a call's name and arguments in this order, because some templates print the object whole."""
    return {"name": call["function"]["name"], "arguments": call["function"].get("arguments") or {}}


def results_in_order(messages: list[Message]) -> Iterator[Message]:
    """Sorts the results that follow a message by its calls, since most templates pair them by position."""
    places: dict[object, int] = {}
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        alike = list(run)
        if not are_results:
            ids = [call.get("id") for call in alike[-1].get("tool_calls", ())]
            is_clear = len(set(ids)) == len(ids)
            places = {call_id: place for place, call_id in enumerate(ids) if is_clear}
        elif all(result.get("tool_call_id") in places for result in alike):
            alike.sort(key=lambda result: places[result.get("tool_call_id")])
        yield from alike


def with_named_results(messages: list[Message]) -> Iterator[Message]:
    """Gives each result that has no name that of the latest call with its id."""
    names: dict[object, str] = {}
    for message in messages:
        names |= {call.get("id"): call["function"]["name"] for call in message.get("tool_calls", ())}
        name = message["role"] == "tool" and names.get(message.get("tool_call_id"))
        yield {"name": name, **message} if name else message


def one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Splits a message with several tool calls into as many messages, each followed by its result."""
    at = 0
    while at < len(messages):
        message = messages[at]
        at += 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            yield message
            continue
        following = (messages[i] for i in range(at, len(messages)))
        results = list(takewhile(lambda result: result["role"] == "tool", following))
        at += len(results)
        waiting: dict[str | None, list[int]] = {}
        for i, result in reversed(list(enumerate(results))):
            waiting.setdefault(result.get("tool_call_id"), []).append(i)
        for call in calls:
            yield {**message, "tool_calls": [call]}
            message = {"role": message["role"], "content": ""}
            if own := waiting.get(call.get("id")):
                yield results[own.pop()]
        yield from (results[i] for i in sorted(i for strays in waiting.values() for i in strays))


def with_short_ids(message: Message) -> Message:
    """Returns the message with call ids of nine letters and digits, as Mistral's templates demand."""
    changed = dict(message)
    if "tool_calls" in message:
        changed["tool_calls"] = [{**call, "id": _short(call.get("id"))} for call in message["tool_calls"]]
    if message["role"] == "tool":
        changed["tool_call_id"] = _short(message.get("tool_call_id"))
    return changed


def _short(call_id: str | None) -> str:
    """Derives the same short id in every request, so that the prefix cache still matches."""
    if call_id and re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    digest = hashlib.sha256(ascii(call_id).encode()).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest[:9])


def with_numbered_ids(
    messages: list[Message], id_of: Callable[[str, int], str], *, restart: bool
) -> Iterator[Message]:
    """Gives each call, and its result, an id made of its name and its number, as Kimi's templates need.

    If `restart` is set, each message counts its calls from 0.
    """
    numbers, new_ids = count(), dict[object, list[str]]()
    for message in messages:
        if "tool_calls" in message:
            numbers, new_ids, calls = count() if restart else numbers, {}, []
            for call in message["tool_calls"]:
                calls.append({**call, "id": id_of(call["function"]["name"], next(numbers))})
                new_ids.setdefault(call.get("id"), []).append(calls[-1]["id"])
            yield {**message, "tool_calls": calls}
        elif waiting := new_ids.get(message.get("tool_call_id", ...)):
            yield {**message, "tool_call_id": waiting.pop(0)}
        else:
            yield message


def reasoning_of(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def split_inline_reasoning(message: Message, opener: str, closer: str) -> Message:
    """Moves reasoning that begins an assistant's content to the message's `reasoning_content`."""
    thought, closed, content = message["content"].lstrip().partition(closer)
    if message["role"] != "assistant" or reasoning_of(message) or not (closed and thought.startswith(opener)):
        return message
    reasoning = thought.removeprefix(opener).strip("\n")
    return {**message, "content": content.lstrip("\n"), "reasoning_content": reasoning}
