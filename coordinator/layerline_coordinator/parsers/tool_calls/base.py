"""Defines what a turn's parser and grammar need from a format of tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from layerline_coordinator.interface.output_format import OutputConstraint, ToolUse
from layerline_coordinator.parsers.cursor import Wait
from layerline_coordinator.parsers.streaming_parser import ParserState
from layerline_coordinator.structured_output.grammar_builder import GrammarBuilder


class ToolCallFormat(ABC):
    """Parses the calls in a completion's own text, and writes the grammar for them.

    The two must agree: wherever the parser would begin a call, the grammar allows only a valid one.
    """

    trigger: str  # This text begins calls wherever it comes. It may be empty.
    texts: Sequence[str]  # These are all the texts that frame calls.
    boundary = ""  # This text begins a new message, which may be a call. It may be empty.

    def triggers(self, state: ParserState) -> list[str]:
        """Returns the texts at which to call `read`."""
        return [self.trigger] if self.trigger else []

    @abstractmethod
    def begins(self, state: ParserState) -> Wait[bool]:
        """Returns whether the trigger that comes next seems to begin a call. It consumes nothing."""

    @abstractmethod
    def read(self, state: ParserState) -> Wait[bool]:
        """Parses from a trigger. Returns False, having consumed nothing, if no call begins there."""

    @abstractmethod
    def read_unmarked(self, state: ParserState) -> Wait[bool]:
        """Does the same for calls without a trigger, which can only begin a message."""

    @abstractmethod
    def first_rules(
        self, grammar: GrammarBuilder, use: ToolUse, constraint: OutputConstraint | None
    ) -> list[str]:
        """Returns the expressions for calls at a place where content could begin instead."""

    @abstractmethod
    def after_text(self, grammar: GrammarBuilder, use: ToolUse) -> list[str]:
        """Returns the expressions for any text and then calls."""

    def free_text(self, grammar: GrammarBuilder) -> str | None:
        """Returns the terminal for unmarked content, if some of it would be taken for a call."""
        return None
