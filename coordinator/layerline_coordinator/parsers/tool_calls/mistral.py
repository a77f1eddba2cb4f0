"""Handles the two formats of Mistral's tool calls."""

from layerline_coordinator.chat_template.messages import Message, random_id, with_short_ids
from layerline_coordinator.interface.output_format import ToolUse
from layerline_coordinator.parsers.cursor import Wait
from layerline_coordinator.parsers.streaming_parser import ParserState
from layerline_coordinator.parsers.tool_calls.base import ToolCallFormat, open_object
from layerline_coordinator.parsers.tool_calls.json_call import read_object
from layerline_coordinator.structured_output.grammar_builder import GAP, GrammarBuilder, literal

_OPENER, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID = "/[A-Za-z0-9]{9}/"


class _MistralToolCalls(ToolCallFormat):
    """Gives calls the ids of nine letters and digits that Mistral's templates demand."""

    opener = _OPENER

    def call_id(self) -> str:
        return random_id(9)

    def history(self, messages: list[Message]) -> list[Message]:
        return [with_short_ids(message) for message in messages]


class MistralListToolCalls(_MistralToolCalls):
    """Handles `[TOOL_CALLS][{"name": ..., "arguments": ...}]`, which the earlier models write."""

    markers = (_OPENER,)

    def read(self, state: ParserState) -> Wait[None]:
        cursor = state.cursor
        yield from cursor.spaces()
        called = False
        more = not (yield from cursor.sees(_OPENER)) and (yield from cursor.expect("["))
        while more:
            called = yield from read_object(state, self.markers)
            more = yield from cursor.expect(",")
        if called:
            yield from cursor.take("]")
            cursor.release()
        state.flush_held_as_content()

    def rule(self, grammar: GrammarBuilder, use: ToolUse) -> str:
        body = grammar.any_call(use, lambda tool: open_object(grammar, tool, "arguments"))
        call = rf'{body} (", \"id\": \"" {_ID} "\"")? "}}"'
        more = f'(", " {call})*' if use.parallel else ""
        return f'{GAP} "[" {call} {more} "]"'


class MistralNamedToolCalls(_MistralToolCalls):
    """Handles `[TOOL_CALLS]name[ARGS]{...}`, which the later models write."""

    markers = (_OPENER, _CALL_ID, _ARGS)

    def __init__(self, *, writes_ids: bool) -> None:
        self._writes_ids = writes_ids

    def read(self, state: ParserState) -> Wait[None]:
        cursor = state.cursor
        pieces: list[str] = []
        yield from cursor.until(self.markers, pieces.append)
        written = "".join(pieces)
        cursor.hold(written)
        name = written if written in state.callable else written.strip()
        if (yield from cursor.take(_CALL_ID)):
            yield from cursor.until(self.markers, cursor.hold)
        marked = yield from cursor.take(_ARGS)
        yield from cursor.spaces()
        given = yield from cursor.sees("{")
        absent = not (yield from cursor.peek()) or (yield from cursor.sees(_OPENER))
        if marked and name in state.callable and (given or absent):
            state.call(name, "" if given else "{}")
            sink = state.arguments
        else:
            state.flush_held_as_content()
            sink = state.content.write
        if given:
            yield from cursor.nested([_OPENER], sink)

    def rule(self, grammar: GrammarBuilder, use: ToolUse) -> str:
        call_id = f"({grammar.marker(_CALL_ID)} {_ID})?" if self._writes_ids else ""
        between = f"{call_id} {grammar.marker(_ARGS)}"
        call = grammar.any_call(use, lambda tool: f"{literal(tool.name)} {between} {grammar.arguments(tool)}")
        return f"{call} ({grammar.marker(_OPENER)} {call})*" if use.parallel else call
