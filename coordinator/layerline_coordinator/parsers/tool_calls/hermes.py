"""Handles the tool calls of Qwen and Hermes."""

from layerline_coordinator.interface.output_format import ToolUse
from layerline_coordinator.parsers.cursor import Wait
from layerline_coordinator.parsers.streaming_parser import ParserState
from layerline_coordinator.parsers.tool_calls.base import ToolCallFormat, open_object
from layerline_coordinator.parsers.tool_calls.json_call import read_object
from layerline_coordinator.structured_output.grammar_builder import GAP, GrammarBuilder

_CLOSER = "</tool_call>"


class HermesToolCalls(ToolCallFormat):
    """Handles `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

    opener = "<tool_call>"
    markers = (opener, _CLOSER)

    def read(self, state: ParserState) -> Wait[None]:
        if (yield from read_object(state, self.markers)):
            yield from state.cursor.spaces()
            yield from state.cursor.close(_CLOSER)
            state.cursor.release()

    def rule(self, grammar: GrammarBuilder, use: ToolUse) -> str:
        body = grammar.any_call(use, lambda tool: open_object(grammar, tool, "arguments"))
        call = f'{GAP} {body} "}}" {GAP} {grammar.marker(_CLOSER)} {GAP}'
        return f"{call} ({grammar.marker(self.opener)} {call})*" if use.parallel else call
