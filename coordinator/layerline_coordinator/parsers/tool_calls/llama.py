"""Llama 3's calls: `{"name": ..., "parameters": ...}`, as the whole answer or after `<|python_tag|>`."""

from layerline_coordinator.chat_template.messages import Message, one_call_each
from layerline_coordinator.interface.output_format import OutputConstraint, Tool, ToolUse
from layerline_coordinator.parsers.cursor import Wait
from layerline_coordinator.parsers.streaming_parser import ParserState
from layerline_coordinator.parsers.tool_calls.base import ToolCallFormat, open_object, quoted
from layerline_coordinator.parsers.tool_calls.json_call import give_up, read_members, read_object
from layerline_coordinator.structured_output.grammar_builder import GAP, JSON_SPACE, GrammarBuilder, literal

# Not in the template, but the models often begin so.
_TYPE = ('"type"', ":", '"function"', ",")
_NAME = ('"name"', ":")
_KEY = '"parameters"'
_ANY_SPACE = r" /[ \t\r\n]*/ "
_SPACE = f" /{JSON_SPACE}/? "


class LlamaToolCalls(ToolCallFormat):
    """An unmarked call differs from an answer in JSON only by how it begins.

    So `_read_bare` and `_bare` must decide at the same place: after a tool's name, or, where the answer has
    a shape, after the key that follows it.
    """

    opener = "<|python_tag|>"
    markers = (opener,)

    def read(self, turn: ParserState) -> Wait[None]:
        if (yield from read_object(turn, self.markers)):
            yield from self._read_more(turn)

    def read_unmarked(self, turn: ParserState) -> Wait[None]:
        if not turn.constrained:
            yield from turn.cursor.spaces()
        if (yield from self._read_bare(turn)):
            yield from self._read_more(turn)

    def _read_more(self, turn: ParserState) -> Wait[None]:
        while True:
            yield from turn.cursor.expect(";")
            yield from turn.cursor.spaces()
            if not (yield from turn.cursor.peek()):
                turn.cursor.release()
            if not (yield from self._read_bare(turn)):
                return

    def _read_bare(self, turn: ParserState) -> Wait[bool]:
        cursor = turn.cursor
        if not (yield from cursor.take("{")):
            turn.flush_held_as_content()
            return False
        if (name := (yield from self._read_name(turn))) is not None:
            if not turn.constrained and (yield from cursor.expect("}")):
                turn.call(name, "{}")
                return True
            if (yield from cursor.expect(",")):
                yield from cursor.spaces()
                if not turn.constrained or (yield from cursor.sees(_KEY)):
                    return (yield from read_members(turn, self.markers, name))
        yield from give_up(turn, () if turn.constrained else self.markers)
        return False

    def _read_name(self, turn: ParserState) -> Wait[str | None]:
        cursor = turn.cursor
        yield from cursor.spaces()
        typed = not turn.constrained and (yield from cursor.sees(_TYPE[0]))
        if not (yield from cursor.expect(*(_TYPE if typed else ()), *_NAME)):
            return None
        yield from cursor.spaces()
        names = {quoted(name): name for name in turn.callable}
        return names.get((yield from cursor.take(*names)))

    def rule(self, grammar: GrammarBuilder, use: ToolUse) -> str:
        """One call, since the template knows no way to write more."""
        return f"{GAP} {self._object(grammar, use)}"

    def _object(self, grammar: GrammarBuilder, use: ToolUse) -> str:
        return f'{grammar.any_call(use, lambda tool: open_object(grammar, tool, "parameters"))} "}}"'

    def unmarked_rules(
        self, grammar: GrammarBuilder, use: ToolUse, shape: OutputConstraint | None
    ) -> list[str]:
        if use.required:
            return [self._object(grammar, use)]
        return [f'{self._bare(grammar, tool, shape)} {grammar.arguments(tool)} "}}"' for tool in use.tools]

    def _bare(self, grammar: GrammarBuilder, tool: Tool, shape: OutputConstraint | None) -> str:
        """Up to the arguments."""
        name = [literal(piece) for piece in (*_NAME, quoted(tool.name))]
        if shape is None:
            typed = f"({_ANY_SPACE.join(map(literal, _TYPE))})?"
            head = grammar.decisive(_ANY_SPACE + _ANY_SPACE.join(['"{"', typed, *name]))
            return f"{head} {literal(f', {_KEY}: ')}"
        head = _SPACE.join(['"{"', *name, '","', ""])
        # The lexer never goes back, so the pieces must be the shape's own: JSON's tokens, or a whole regex.
        if shape.kind == "regex":
            return f'{grammar.decisive(head + literal(_KEY))} ": "'
        return f'{head} {grammar.decisive(literal(_KEY))} ": "'

    def history(self, messages: list[Message]) -> list[Message]:
        return list(one_call_each(messages))
