"""Handles the tool calls of Llama 3."""

from layerline_coordinator.chat_template.messages import Message, one_call_each
from layerline_coordinator.interface.output_format import OutputConstraint, Tool, ToolUse
from layerline_coordinator.parsers.cursor import Wait
from layerline_coordinator.parsers.streaming_parser import ParserState
from layerline_coordinator.parsers.tool_calls.base import ToolCallFormat, open_object, quoted
from layerline_coordinator.parsers.tool_calls.json_call import give_up, read_members, read_object
from layerline_coordinator.structured_output.grammar_builder import GAP, JSON_SPACE, GrammarBuilder, literal

# This is not in the template, but the models often begin a call so.
_TYPE = ('"type"', ":", '"function"', ",")
_NAME = ('"name"', ":")
_KEY = '"parameters"'
_ANY_SPACE = r" /[ \t\r\n]*/ "
_SPACE = f" /{JSON_SPACE}/? "


class LlamaToolCalls(ToolCallFormat):
    """Handles `{"name": ..., "parameters": ...}`, as the whole content or after `<|python_tag|>`.

    An unmarked call differs from content in JSON only by how it begins. So `_read_bare` and `_bare` must
    decide at the same place: after a tool's name or, where the content is constrained, after the key that
    follows it.
    """

    opener = "<|python_tag|>"
    markers = (opener,)

    def read(self, state: ParserState) -> Wait[None]:
        if (yield from read_object(state, self.markers)):
            yield from self._read_more(state)

    def read_unmarked(self, state: ParserState) -> Wait[None]:
        if not state.constrained:
            yield from state.cursor.spaces()
        if (yield from self._read_bare(state)):
            yield from self._read_more(state)

    def _read_more(self, state: ParserState) -> Wait[None]:
        while True:
            yield from state.cursor.expect(";")
            yield from state.cursor.spaces()
            if not (yield from state.cursor.peek()):
                state.cursor.release()
            if not (yield from self._read_bare(state)):
                return

    def _read_bare(self, state: ParserState) -> Wait[bool]:
        cursor = state.cursor
        if not (yield from cursor.take("{")):
            state.flush_held_as_content()
            return False
        if (name := (yield from self._read_name(state))) is not None:
            if not state.constrained and (yield from cursor.expect("}")):
                state.call(name, "{}")
                return True
            if (yield from cursor.expect(",")):
                yield from cursor.spaces()
                if not state.constrained or (yield from cursor.sees(_KEY)):
                    return (yield from read_members(state, self.markers, name))
        yield from give_up(state, () if state.constrained else self.markers)
        return False

    def _read_name(self, state: ParserState) -> Wait[str | None]:
        cursor = state.cursor
        yield from cursor.spaces()
        typed = not state.constrained and (yield from cursor.sees(_TYPE[0]))
        if not (yield from cursor.expect(*(_TYPE if typed else ()), *_NAME)):
            return None
        yield from cursor.spaces()
        names = {quoted(name): name for name in state.callable}
        return names.get((yield from cursor.take(*names)))

    def rule(self, grammar: GrammarBuilder, use: ToolUse) -> str:
        """Allows only one call, since the template knows no way to write more."""
        return f"{GAP} {self._object(grammar, use)}"

    def _object(self, grammar: GrammarBuilder, use: ToolUse) -> str:
        return f'{grammar.any_call(use, lambda tool: open_object(grammar, tool, "parameters"))} "}}"'

    def unmarked_rules(
        self, grammar: GrammarBuilder, use: ToolUse, constraint: OutputConstraint | None
    ) -> list[str]:
        if use.required:
            return [self._object(grammar, use)]
        return [
            f'{self._bare(grammar, tool, constraint)} {grammar.arguments(tool)} "}}"' for tool in use.tools
        ]

    def _bare(self, grammar: GrammarBuilder, tool: Tool, constraint: OutputConstraint | None) -> str:
        """Returns the grammar expression for an unmarked call, up to its arguments."""
        name = [literal(piece) for piece in (*_NAME, quoted(tool.name))]
        if constraint is None:
            typed = f"({_ANY_SPACE.join(map(literal, _TYPE))})?"
            head = grammar.decisive(_ANY_SPACE + _ANY_SPACE.join(['"{"', typed, *name]))
            return f"{head} {literal(f', {_KEY}: ')}"
        head = _SPACE.join(['"{"', *name, '","', ""])
        # The lexer never goes back, so the pieces must be the constraint's own: JSON's tokens, or a whole
        # regex.
        if constraint.kind == "regex":
            return f'{grammar.decisive(head + literal(_KEY))} ": "'
        return f'{head} {grammar.decisive(literal(_KEY))} ": "'

    def history(self, messages: list[Message]) -> list[Message]:
        return list(one_call_each(messages))
