"""Handles tool calls that are a JSON object with no marker, as Llama 3's are."""

from layerline_coordinator.interface.output_format import OutputConstraint, Tool, ToolUse
from layerline_coordinator.parsers.cursor import Wait
from layerline_coordinator.parsers.layout import ObjectKeys
from layerline_coordinator.parsers.patterns import follows
from layerline_coordinator.parsers.streaming_parser import ParserState
from layerline_coordinator.parsers.tool_calls.base import ToolCallFormat
from layerline_coordinator.parsers.tool_calls.json_call import (
    ObjectSyntax,
    give_up,
    quoted,
    read_members,
    read_object,
)
from layerline_coordinator.structured_output.grammar_builder import GAP, JSON_SPACE, GrammarBuilder, literal

# Llama's models often begin a call with either of these, though their templates do not.
_TAG = "<|python_tag|>"
_TYPE = ('"type"', ":", '"function"', ",")
_ANY_SPACE = r" /[ \t\r\n]*/ "
_SPACE = f" /{JSON_SPACE}/? "


class BareCalls(ToolCallFormat):
    """Handles `{"name": ..., "parameters": ...}`, as the whole content or after `<|python_tag|>`.

    An unmarked call differs from content in JSON only by how it begins. So `_read_bare` and `_bare` must
    decide at the same place: after a tool's name or, where the content is constrained, after the key that
    follows it. A grammar allows only one call.
    """

    trigger = _TAG
    texts = (_TAG,)

    def __init__(self, keys: ObjectKeys) -> None:
        self._syntax = ObjectSyntax.of(keys, self.texts)
        self._name, self._key = (self._syntax.name, ":"), quoted(keys.arguments)

    def begins(self, state: ParserState) -> Wait[bool]:
        return follows(state.cursor, _TAG + "{")

    def read(self, state: ParserState) -> Wait[bool]:
        yield from state.cursor.take(_TAG)
        if (yield from read_object(state, self._syntax)):
            yield from self._read_more(state)
        return True

    def read_unmarked(self, state: ParserState) -> Wait[bool]:
        if not state.constrained:
            yield from state.cursor.spaces()
        if not (yield from state.cursor.sees("{")):
            return False
        if (yield from self._read_bare(state)):
            yield from self._read_more(state)
        return True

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
                if not state.constrained or (yield from cursor.sees(self._key)):
                    return (yield from read_members(state, self._syntax, name))
        yield from give_up(state, () if state.constrained else self.texts)
        return False

    def _read_name(self, state: ParserState) -> Wait[str | None]:
        cursor = state.cursor
        yield from cursor.spaces()
        typed = not state.constrained and (yield from cursor.sees(_TYPE[0]))
        if not (yield from cursor.expect(*(_TYPE if typed else ()), *self._name)):
            return None
        yield from cursor.spaces()
        names = {quoted(name): name for name in state.callable}
        return names.get((yield from cursor.take(*names)))

    def first_rules(
        self, grammar: GrammarBuilder, use: ToolUse, constraint: OutputConstraint | None
    ) -> list[str]:
        call = self._object(grammar, use)
        bare = (
            f'{self._bare(grammar, tool, constraint)} {grammar.arguments(tool)} "}}"' for tool in use.tools
        )
        return [f"{grammar.leading(_TAG, constraint)} {GAP} {call}", *([call] if use.required else bare)]

    def after_text(self, grammar: GrammarBuilder, use: ToolUse) -> list[str]:
        return [f"{grammar.through(_TAG)} {GAP} {self._object(grammar, use)}"]

    def _object(self, grammar: GrammarBuilder, use: ToolUse) -> str:
        def opened(tool: Tool) -> str:
            head = f"{{{self._syntax.name}: {quoted(tool.name)}, {self._key}: "
            return f"{literal(head)} {grammar.arguments(tool)}"

        return f'{grammar.any_call(use, opened)} "}}"'

    def _bare(self, grammar: GrammarBuilder, tool: Tool, constraint: OutputConstraint | None) -> str:
        """Returns the grammar expression for an unmarked call, up to its arguments."""
        name = [literal(piece) for piece in (*self._name, quoted(tool.name))]
        if constraint is None:
            typed = f"({_ANY_SPACE.join(map(literal, _TYPE))})?"
            head = grammar.decisive(_ANY_SPACE + _ANY_SPACE.join(['"{"', typed, *name]))
            return f"{head} {literal(f', {self._key}: ')}"
        head = _SPACE.join(['"{"', *name, '","', ""])
        # The lexer never goes back, so the pieces must be the constraint's own: JSON's tokens, or a whole
        # regex.
        if constraint.kind == "regex":
            return f'{grammar.decisive(head + literal(self._key))} ": "'
        return f'{head} {grammar.decisive(literal(self._key))} ": "'
