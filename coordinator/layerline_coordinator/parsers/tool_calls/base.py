"""Defines what the formats have in common whose tool calls stand in the completion's own text."""

import json
from abc import ABC, abstractmethod

from layerline_coordinator.chat_template.messages import Message
from layerline_coordinator.interface.output_format import OutputConstraint, Tool, ToolUse
from layerline_coordinator.parsers.cursor import Wait
from layerline_coordinator.parsers.streaming_parser import ParserState
from layerline_coordinator.structured_output.grammar_builder import GrammarBuilder, literal


class ToolCallFormat(ABC):
    """Parses one family's tool calls, and writes the grammar for them.

    `opener` is the marker that begins a call, and `markers` are all that the format uses.
    """

    opener: str
    markers: tuple[str, ...]

    @abstractmethod
    def read(self, state: ParserState) -> Wait[None]:
        """Parses from after the opener, which the cursor holds. The cursor must hold nothing afterwards."""

    @abstractmethod
    def rule(self, grammar: GrammarBuilder, use: ToolUse) -> str:
        """Returns the grammar expression for all that follows the first opener."""

    def read_unmarked(self, state: ParserState) -> Wait[None]:
        """Parses any calls without an opener, which can only begin the content."""
        yield from ()

    def unmarked_rules(
        self, grammar: GrammarBuilder, use: ToolUse, constraint: OutputConstraint | None
    ) -> list[str]:
        """Returns the grammar expressions for calls without an opener."""
        return []

    def call_id(self) -> str | None:
        """Returns a new id in the form that the template demands, or None if it takes any."""
        return None

    def history(self, messages: list[Message]) -> list[Message]:
        """Returns the messages with their earlier calls in a form that the template renders."""
        return messages


def quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def open_object(grammar: GrammarBuilder, tool: Tool, key: str) -> str:
    """Returns the grammar expression for a call as the templates write it, but for its last brace."""
    head = f'{{"name": {quoted(tool.name)}, "{key}": '
    return f"{literal(head)} {grammar.arguments(tool)}"
