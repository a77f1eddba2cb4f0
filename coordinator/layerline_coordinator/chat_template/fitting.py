"""Finds the least changed form of a conversation that a template renders whole.

It knows no template by name. It gives the template the conversation with a label in place of each text, and
sees which labels come out.
"""

import re
import secrets
from collections.abc import Callable, Collection
from typing import NamedTuple

from layerline.errors import LayerlineError
from layerline_coordinator.chat_template.message_repairs import MESSAGE_REPAIRS
from layerline_coordinator.chat_template.messages import Message
from layerline_coordinator.chat_template.template import TemplateRefused
from layerline_coordinator.chat_template.tool_repairs import TOOL_REPAIRS, Tools
from layerline_coordinator.interface.output_format import invalid

# It is random, so that no tool's description can pass for a message.
_PREFIX = f"label{secrets.token_hex(4)}"
_LABEL = re.compile(rf"{_PREFIX}\d+x", re.IGNORECASE)


class Conversation(NamedTuple):
    """Holds the messages and tools that a template is given."""

    messages: list[Message]
    tools: Tools


def fit_to_template(given: Conversation, render: Callable[[Conversation], str]) -> Conversation:
    """Returns the conversation with the fewest and mildest repairs that make the template show all of it.

    That is `given` itself if it needs none. If no repair helps, this raises the template's first fault.
    """
    fault = _fault_with(given, render)
    if fault is None:
        return given
    candidates: dict[object, int] = {repair: rank for rank, repair in MESSAGE_REPAIRS}
    if isinstance(fault, TemplateRefused):
        candidates |= {repair: rank for rank, repair in TOOL_REPAIRS}
    verdicts = [(given, False)]

    def suffices(repairs: Collection[object]) -> bool:
        repaired = _repaired(given, repairs)
        verdict = next((verdict for tried, verdict in verdicts if tried == repaired), None)
        if verdict is None:
            verdicts.append((repaired, verdict := _fault_with(repaired, render) is None))
        return verdict

    chosen: list[object] = []
    for repair in sorted(candidates, key=candidates.__getitem__):
        chosen.append(repair)
        if suffices(chosen):
            break
    else:
        raise fault
    for repair in reversed(chosen[:-1]):
        if suffices(fewer := [other for other in chosen if other is not repair]):
            chosen = fewer
    return _repaired(given, chosen)


def _repaired(given: Conversation, chosen: Collection[object]) -> Conversation:
    messages, tools = given
    for _, repair in MESSAGE_REPAIRS:
        if repair in chosen:
            messages = list(repair(messages))
    for _, tool_repair in TOOL_REPAIRS:
        if tool_repair in chosen:
            tools = tool_repair(tools)
    return Conversation(messages, tools)


def _renamed(call: Message, name: str) -> Message:
    """Changes a call's name, also within an id such as `functions.NAME:0`, which may be all that is shown."""
    renamed = call | {"function": call["function"] | {"name": name}}
    if isinstance(call_id := call.get("id"), str):
        renamed["id"] = call_id.replace(f".{call['function']['name']}:", f".{name}:")
    return renamed


def _fault_with(conversation: Conversation, render: Callable[[Conversation], str]) -> LayerlineError | None:
    """Returns the error if the template refuses the conversation or leaves a part out, and otherwise None."""
    owners: dict[str, int] = {}

    def label(index: int) -> str:
        owners[new := f"{_PREFIX}{len(owners)}x"] = index
        return new

    labelled = []
    for index, message in enumerate(conversation.messages):
        labelled.append(changed := dict(message))
        if message["content"].strip():
            changed["content"] = label(index)
        if "tool_calls" in message:
            changed["tool_calls"] = [_renamed(call, label(index)) for call in message["tool_calls"]]
    try:
        shown = {
            found.lower() for found in _LABEL.findall(render(Conversation(labelled, conversation.tools)))
        }
    except TemplateRefused as error:
        return error
    for expected, index in owners.items():
        if expected not in shown:
            role = conversation.messages[index]["role"]
            return invalid(
                f"the model's chat template leaves out a message of the {role}: supply another template"
            )
    return None
