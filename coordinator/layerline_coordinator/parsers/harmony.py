"""Handles Harmony, the format of gpt-oss.

A turn is several messages, each with a header that names a channel and perhaps a tool.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from layerline_coordinator.chat_template.messages import Message, one_call_each
from layerline_coordinator.interface.output_format import (
    ContinuedPart,
    OutputConstraint,
    Tool,
    ToolUse,
    invalid,
)
from layerline_coordinator.parsers.base import OutputFormat
from layerline_coordinator.parsers.cursor import Wait
from layerline_coordinator.parsers.streaming_parser import ParserState, StreamingParser
from layerline_coordinator.structured_output.grammar_builder import TEXT, GrammarBuilder, either, literal

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN = "<|constrain|>"
_ASSISTANT = f"{START}assistant"
_FINAL = f"{CHANNEL}final{MESSAGE}"
_ANALYSIS = f"{CHANNEL}analysis{MESSAGE}"
_EMPTY_ANALYSIS = f"{_ANALYSIS}{END}{_ASSISTANT}"
_USUAL_HEADERS = [
    f"{role}{CHANNEL}{channel}{MESSAGE}"
    for role in ("", _ASSISTANT)
    for channel in ("analysis", "commentary", "final", f"final {_CONSTRAIN}json")
]
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=((?:(?!<\|)\S)*)")
_FUNCTIONS = "functions."
_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high"}


class HarmonyFormat(OutputFormat):
    """Takes the analysis channel for reasoning. A tool call ends the turn, so there is at most one."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        super().__init__((START, CHANNEL, _CONSTRAIN, MESSAGE, END), controls)

    def history(self, messages: list[Message]) -> list[Message]:
        return list(one_call_each(super().history(messages)))

    def thought_opening(self, prompt: str) -> tuple[int, str]:
        return len(prompt), _ANALYSIS

    def _variables(self, effort: str) -> dict[str, Any]:
        return {"reasoning_effort": _LEVELS.get(effort, effort)}

    def _past_reasoning(self, prompt: str, has_tools: bool) -> str:
        if not prompt.endswith(_ASSISTANT):
            return ""
        # No call can be made from the final channel.
        return _EMPTY_ANALYSIS if has_tools else _FINAL

    def _new_parser(
        self, prompt: str, use: ToolUse | None, continued: ContinuedPart, *, constrained: bool
    ) -> StreamingParser:
        return StreamingParser(
            ParserState(use, constrained, continued), partial(_read, _open_header(prompt, continued))
        )

    def _start_rule(
        self,
        grammar: GrammarBuilder,
        prompt: str,
        use: ToolUse | None,
        constraint: OutputConstraint | None,
        continued: ContinuedPart,
    ) -> str:
        channel, message = grammar.marker(CHANNEL), grammar.marker(MESSAGE)
        as_json = f'(" "? {grammar.marker(_CONSTRAIN)} " "? "json" | " json")?'
        required = use is not None and use.required

        def content() -> str:
            # Nothing may follow an end marker, since the parser would find calls in it.
            return grammar.constrained(constraint) if constraint else either([TEXT, grammar.through(END)])

        def rest_of_aside() -> str:
            return f'{grammar.through(END)} {grammar.marker(START)} "assistant"'

        def aside(name: str) -> str:
            return f'({channel} "{name}" {message} {rest_of_aside()})?'

        def call(tool: Tool) -> str:
            to = literal(f" to={_FUNCTIONS}{tool.name}")
            header = either([f'{to} {channel} "commentary"', f'{channel} "commentary" {to}'])
            return f"{header} {as_json} {message} {grammar.arguments(tool)}"

        if _open_header(prompt, continued) == _FINAL:
            if required:
                raise invalid("a tool call is required, but the prompt has already begun the content")
            return content()
        endings = [grammar.any_call(use, call)] if use else []
        if not required:
            endings.append(f'{channel} "final" {as_json} {message} {content()}')
        if continued:
            analysis = rest_of_aside()
        else:
            analysis = "" if prompt.endswith(_EMPTY_ANALYSIS) else aside("analysis")
        preamble = "" if required or constraint else aside("commentary")
        return f"{analysis} {preamble} {either(endings)}"


def _open_header(prompt: str, continued: ContinuedPart) -> str:
    """Returns the header of the message in which the prompt ends, or ""."""
    if continued == "reasoning":
        return _ANALYSIS
    return _FINAL if continued or prompt.endswith(_FINAL) else ""


def _read(header: str, state: ParserState) -> Wait[None]:
    """Parses a turn, message by message. `header` is the one that the prompt ends with, if any."""
    cursor = state.cursor
    while header or (yield from cursor.peek()):
        header = header or (yield from _read_header(state))
        yield from _read_body(state, header)
        yield from cursor.take(END)
        cursor.release()
        header = ""


def _read_header(state: ParserState) -> Wait[str]:
    """Returns the next header. If there is none, the cursor holds what it took, which is content."""
    cursor = state.cursor
    yield from cursor.spaces()
    if (yield from cursor.sees(START, CHANNEL, _CONSTRAIN, MESSAGE, "to=")):
        yield from cursor.until([MESSAGE, END], cursor.hold)
        whole = yield from cursor.take(MESSAGE)
        header = cursor.release()
        if whole or any(usual.startswith(header.lstrip()) for usual in _USUAL_HEADERS):
            return header
        cursor.hold(header)
    return ""


def _read_body(state: ParserState, header: str) -> Wait[None]:
    """Parses one message's body as a tool call, reasoning or content, as its header says."""
    cursor, target = state.cursor, state.content
    channel = found[1] if (found := _CHANNEL_NAME.search(header)) else ""
    if recipient := _RECIPIENT.search(header):
        cursor.hold(header)
        yield from cursor.spaces()
        name = recipient[1].removeprefix(_FUNCTIONS)
        given = yield from cursor.sees("{")
        absent = not (yield from cursor.peek()) or (yield from cursor.sees(END))
        if name in state.callable and (given or absent):
            state.call(name, "" if given else "{}")
            if given:
                yield from cursor.nested([END], state.arguments)
    elif channel == "analysis":
        target = state.reasoning
    elif channel == "final" and state.constrained:
        yield from cursor.rest(target.write)
    target.paragraph()
    state.flush_held_as_content()
    yield from cursor.until([END], target.write)
