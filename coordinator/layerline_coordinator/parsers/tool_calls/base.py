"""What the formats have in common whose calls stand in the answer's own text."""

import json
from abc import ABC, abstractmethod

from layerline_coordinator.chat_template.messages import Message
from layerline_coordinator.interface.output_format import OutputConstraint, Tool, ToolUse
from layerline_coordinator.parsers.cursor import Wait
from layerline_coordinator.parsers.streaming_parser import ParserState
from layerline_coordinator.structured_output.grammar_builder import GrammarBuilder, literal


class ToolCallFormat(ABC):
    opener: str
    markers: tuple[str, ...]

    @abstractmethod
    def read(self, turn: ParserState) -> Wait[None]:
        """From after the opener, which the cursor holds. It must hold nothing afterwards."""

    @abstractmethod
    def rule(self, grammar: GrammarBuilder, use: ToolUse) -> str:
        """All that follows the first opener."""

    def read_unmarked(self, turn: ParserState) -> Wait[None]:
        """Calls without an opener, which can only begin an answer."""
        yield from ()

    def unmarked_rules(
        self, grammar: GrammarBuilder, use: ToolUse, shape: OutputConstraint | None
    ) -> list[str]:
        return []

    def call_id(self) -> str | None:
        """None if the template takes any."""
        return None

    def history(self, messages: list[Message]) -> list[Message]:
        return messages


def quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def open_object(grammar: GrammarBuilder, tool: Tool, key: str) -> str:
    """A call as the templates write it, but for the last brace."""
    head = f'{{"name": {quoted(tool.name)}, "{key}": '
    return f"{literal(head)} {grammar.arguments(tool)}"
