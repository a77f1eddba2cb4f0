"""Derives the layout of tool calls, from turns with one call and with two."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from layerline_coordinator.chat_template.messages import Message
from layerline_coordinator.parsers.derivation.arguments import derive_syntax
from layerline_coordinator.parsers.derivation.prober import (
    FIRST_KEY,
    STRING,
    TOOL,
    Prober,
    Underivable,
    assistant,
    call,
)
from layerline_coordinator.parsers.layout import CallHistory, CallLayout, ObjectKeys
from layerline_coordinator.structured_output.markup import (
    ARGUMENTS,
    HOLE,
    ID,
    INDEX,
    KEY,
    NAME,
    VALUE,
    common_start,
)

_ONE = {FIRST_KEY: STRING}
_JSON = re.compile(rf'\{{\s*"{KEY}"\s*:\s*"{VALUE}"\s*\}}')
_NUMBER = re.compile(r"(?<!\w)[0-9](?!\w)")
# A template that shows only a call's id leaves its form to the client. This one is Kimi's.
_USUAL_ID = f"functions.{NAME}:{INDEX}"
_NUMBERED_NAME = re.compile(rf"[\w.:-]*{NAME}[\w.:-]*{INDEX}")
_FLAT_OBJECT = re.compile(rf"\{{[^{{}}]*{ARGUMENTS}[^{{}}]*\}}")


class CallWriter(NamedTuple):
    """Has a template write calls, which it gives the form that the template needs."""

    prober: Prober
    history: CallHistory

    def turn(self, *arguments: dict[str, Any]) -> str:
        """Returns the turn with a call for each of the arguments, or "" if the template refuses it."""
        return self.prober.turn(self.message(*arguments)) or ""

    def message(self, *arguments: dict[str, Any]) -> Message:
        history, calls = self.history, []
        for index, each in enumerate(arguments):
            call_id = history.id_pattern.replace(NAME, TOOL).replace(INDEX, str(index))
            call_id = call_id or f"{'' if history.short_ids else 'call_'}zqid0000{index}"
            calls.append(call(json.dumps(each) if history.arguments_as_text else each, call_id))
        return assistant("", *calls)


def find_call_writer(prober: Prober) -> CallWriter | None:
    """Returns the writer with which the template shows a call, or None if it never does."""
    fallback = None
    for as_text in (False, True):
        for short_ids in (False, True):
            writer = CallWriter(prober, CallHistory(short_ids, arguments_as_text=as_text))
            if not (text := writer.turn(_ONE)):
                continue
            if ID in text and NAME not in text:
                writer = CallWriter(prober, writer.history._replace(id_pattern=_USUAL_ID))
            # A template that expects text prints a mapping as Python does.
            if VALUE in text and f"{{'{KEY}': '{VALUE}'}}" not in text:
                return writer
            fallback = fallback or (writer if VALUE in text else None)
            break
    return fallback


def derive_calls(writer: CallWriter, body_of: Callable[[str], str]) -> CallLayout:
    """Returns the layout. `body_of` takes from a turn what comes before and after its calls."""
    one, two = writer.turn(_ONE), writer.turn(_ONE, _ONE)
    if found := _JSON.search(one):
        syntax, arguments = None, found[0]
    else:
        syntax, arguments = derive_syntax(writer.turn)
    parallel = two.count(arguments) == 2
    one, text = (body_of(each.replace(arguments, ARGUMENTS)) for each in (one, two if parallel else one))
    if set(_NUMBER.findall(text)) != set(_NUMBER.findall(one)):
        text = _NUMBER.sub(INDEX, text)
    front, *between, back = text.split(ARGUMENTS) if ARGUMENTS in text else (text, "")
    start, keys = (None if syntax else _as_object(text)) or (len(HOLE.split(front)[0]), None)
    opener, head = front[:start], front[start:]
    if ARGUMENTS not in text or len(between) != parallel or not (keys or NAME in head):
        raise Underivable("a call must have its name and then its arguments")
    tail, link = back, None
    if between:
        if not between[0].endswith(head):
            raise Underivable("its calls do not begin alike")
        tail = common_start(back, between[0].removesuffix(head))
        link = between[0].removesuffix(head).removeprefix(tail)
    closer = back.removeprefix(tail)
    if HOLE.search(f"{link}{closer}") or re.search(f"[{KEY}{VALUE}]", head + tail):
        raise Underivable("it writes a part of a call twice")
    history = _history(writer, opener + head)._replace(named_results=_searches_for_names(writer))
    return CallLayout(opener, head, tail, link, closer, syntax, keys, history)


def _as_object(text: str) -> tuple[int, ObjectKeys] | None:
    """Returns where the first call begins and its keys, if it is a JSON object with the name as a value."""
    if not (found := _FLAT_OBJECT.search(text)) or HOLE.search(text, 0, found.start()):
        return None
    try:
        members = json.loads(found[0].replace(ARGUMENTS, f'"{ARGUMENTS}"').replace(INDEX, "0"))
    except ValueError:
        return None
    roles = {value: key for key, value in members.items() if value in (NAME, ARGUMENTS)}
    others = [key for key in members if key not in roles.values()]
    return (found.start(), ObjectKeys(roles[NAME], roles[ARGUMENTS], others)) if len(roles) == 2 else None


def _result_of(message: Message) -> Message:
    return {"role": "tool", "content": "Done.", "tool_call_id": message["tool_calls"][0]["id"]}


def _searches_for_names(writer: CallWriter) -> bool:
    """Returns whether the template shows a result's name, and finds it by the id if it is not given.

    A search through the whole chat takes quadratic time, and goes wrong if a client uses an id again.
    """
    message = writer.message(_ONE)
    unnamed, named, misnamed = (
        writer.prober.turn(message, _result_of(message) | name)
        for name in ({}, {"name": TOOL}, {"name": "other"})
    )
    return unnamed == named != misnamed


def _history(writer: CallWriter, start: str) -> CallHistory:
    """Adds the form of an id, if the template numbers the calls but shows the client's ids in results."""
    numbered = _NUMBERED_NAME.search(start)
    if writer.history.id_pattern or not numbered:
        return writer.history
    message = writer.message(_ONE)
    result = _result_of(message)
    text = writer.prober.turn(message, result, message, result) or ""
    if ID not in text:
        return writer.history
    restarts = numbered[0].replace(INDEX, "1") not in text
    return writer.history._replace(id_pattern=numbered[0], restarts_numbers=restarts)
