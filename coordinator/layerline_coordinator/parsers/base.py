"""Defines what the server needs to know about how a model writes reasoning and tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

from layerline_coordinator.chat_template.messages import (
    Message,
    normalized_message,
    random_id,
    results_in_order,
)
from layerline_coordinator.interface.output_format import ContinuedPart, OutputConstraint, ToolUse, invalid
from layerline_coordinator.parsers.layout import ReasoningMarkers
from layerline_coordinator.parsers.streaming_parser import StreamingParser
from layerline_coordinator.structured_output.grammar_builder import GrammarBuilder
from layerline_coordinator.structured_output.markup import TAG

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")
_SWITCHES = ("enable_thinking", "thinking")


class OutputFormat(ABC):
    """Describes how one family of models frames reasoning, content and tool calls. It never changes.

    It makes the parser for that framing, the grammar that enforces it, and the changes that a prompt needs.
    Wherever a method takes a `prompt`, that is the whole of one, with its `opening` if there is any.
    """

    thinks = True  # It says whether the model can reason before its content.
    inline_reasoning: ReasoningMarkers | None = None  # These enclose reasoning in the content's own text.

    def __init__(self, markers: Collection[str], controls: Mapping[str, int], *, refusal: str = "") -> None:
        """`markers` are the texts that frame a completion, and `refusal` says why it can have no calls."""
        framing = "\0".join(markers)
        self._controls = {name: token for name, token in controls.items() if name and name in framing}
        # The detokenizer must spell out these control tokens, for the parser to see them.
        self.markers: Collection[str] = frozenset(self._controls)
        self.frames: Collection[str] = frozenset(TAG.findall(framing))  # They may be control tokens or not.
        self.refusal = refusal

    def variables(self, reasoning_effort: str | None) -> dict[str, Any]:
        """Returns the template's variables for a reasoning effort, or raises if that is unknown."""
        if reasoning_effort is None:
            return {}
        if reasoning_effort not in EFFORTS:
            raise invalid(f"reasoning_effort must be one of {', '.join(EFFORTS)}")
        return self._variables(reasoning_effort)

    def effort_meant_by(self, variables: Mapping[str, Any]) -> str | None:
        """Returns "none" if the variables turn thinking off by a switch that this template lacks.

        Clients often send another template's variable for that.
        """
        unread = (name for name in _SWITCHES if name not in self._variables("none"))
        return "none" if any(variables.get(name) is False for name in unread) else None

    @abstractmethod
    def thought_opening(self, prompt: str) -> tuple[int, str]:
        """Returns how much of the prompt to keep and what to append, to end it in open reasoning."""

    def opening(self, prompt: str, reasoning_effort: str | None, *, has_tools: bool = False) -> str:
        """Returns the text to append to the prompt, which skips reasoning if the effort is "none"."""
        return self._past_reasoning(prompt, has_tools) if reasoning_effort == "none" else ""

    def new_parser(
        self,
        prompt: str,
        use: ToolUse | None,
        constraint: OutputConstraint | None,
        continued: ContinuedPart = None,
    ) -> StreamingParser | None:
        """Returns a parser for one completion, or None if all its text is content as it stands."""
        constrained = constraint is not None and not (use and use.required)
        return self._new_parser(prompt, self._checked(use), continued, constrained=constrained)

    def grammar(
        self,
        prompt: str,
        use: ToolUse | None,
        constraint: OutputConstraint | None,
        continued: ContinuedPart = None,
    ) -> str | None:
        """Returns the completion's grammar for llguidance, or None if nothing is to be enforced."""
        use = self._checked(use)
        if constraint is None and not (use and use.enforced):
            return None
        grammar = GrammarBuilder(self._controls)
        return grammar.finish(self._start_rule(grammar, prompt, use, constraint, continued))

    def call_id(self) -> str:
        """Returns a new id for a tool call, in a form that the template accepts."""
        return f"call_{random_id(24)}"

    def history(self, messages: list[Message]) -> list[Message]:
        """Returns the messages in a form that the template renders."""
        return list(results_in_order([normalized_message(message) for message in messages]))

    def _checked(self, use: ToolUse | None) -> ToolUse | None:
        """Returns None if no tool can be called. Raises `InvalidRequest` if the use is impossible."""
        if use is None or not (use.tools or use.required):
            return None
        if not use.tools:
            raise invalid("a tool call is required, but there are no tools")
        if self.refusal:
            raise invalid(self.refusal)
        return use

    @abstractmethod
    def _variables(self, effort: str) -> dict[str, Any]:
        """Returns the template's variables for a valid effort."""

    @abstractmethod
    def _past_reasoning(self, prompt: str, has_tools: bool) -> str:
        """Returns the text that takes the prompt past the place where the model would reason."""

    @abstractmethod
    def _new_parser(
        self, prompt: str, use: ToolUse | None, continued: ContinuedPart, *, constrained: bool
    ) -> StreamingParser | None:
        """Implements `new_parser`. If `constrained` is set, a grammar governs the content."""

    @abstractmethod
    def _start_rule(
        self,
        grammar: GrammarBuilder,
        prompt: str,
        use: ToolUse | None,
        constraint: OutputConstraint | None,
        continued: ContinuedPart,
    ) -> str:
        """Returns the expression for a whole completion. It must agree with the parser."""
