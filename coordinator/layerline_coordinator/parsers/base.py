"""What the server asks of any model's way of writing."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

from layerline_coordinator.chat_template.messages import Message, normalized_message, random_id
from layerline_coordinator.interface.output_format import ContinuedPart, OutputConstraint, ToolUse, invalid
from layerline_coordinator.parsers.streaming_parser import StreamingParser
from layerline_coordinator.structured_output.grammar_builder import GrammarBuilder

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")
_SWITCHES = ("enable_thinking", "thinking")


class OutputFormat(ABC):
    """Never changes once built. A `prompt` is the whole of one, with the opening if there is any."""

    thinks = True  # whether the model can reason before it answers
    thinks_inline = False  # whether it does so between `<think>` and `</think>`

    def __init__(self, markers: Collection[str], controls: Mapping[str, int], *, calls_tools: bool) -> None:
        self._controls = {marker: controls[marker] for marker in markers if marker in controls}
        # The control tokens whose text a reader must be given.
        self.markers: Collection[str] = frozenset(self._controls)
        self.frames: Collection[str] = frozenset(markers)  # whether or not they are control tokens
        self.calls_tools = calls_tools

    def variables(self, reasoning_effort: str | None) -> dict[str, Any]:
        """For the template."""
        if reasoning_effort is None:
            return {}
        if reasoning_effort not in EFFORTS:
            raise invalid(f"reasoning_effort must be one of {', '.join(EFFORTS)}")
        return self._variables(reasoning_effort)

    def effort_meant_by(self, variables: Mapping[str, Any]) -> str | None:
        """Clients turn thinking off by another template's variable, which this one may not read."""
        unread = (name for name in _SWITCHES if name not in self._variables("none"))
        return "none" if any(variables.get(name) is False for name in unread) else None

    @abstractmethod
    def thought_opening(self, prompt: str) -> tuple[int, str]:
        """How much of the rendered prompt to keep, and what to append, so that it ends in an open thought."""

    def opening(self, prompt: str, reasoning_effort: str | None, *, has_tools: bool = False) -> str:
        """To append to the rendered prompt."""
        return self._past_reasoning(prompt, has_tools) if reasoning_effort == "none" else ""

    def new_parser(
        self,
        prompt: str,
        use: ToolUse | None,
        shape: OutputConstraint | None,
        continued: ContinuedPart = None,
    ) -> StreamingParser | None:
        """None if all text is content as it stands."""
        return self._reader(prompt, self._checked(use), continued, constrained=shape is not None)

    def grammar(
        self,
        prompt: str,
        use: ToolUse | None,
        shape: OutputConstraint | None,
        continued: ContinuedPart = None,
    ) -> str | None:
        """For llguidance. None if nothing is to be enforced."""
        use = self._checked(use)
        if shape is None and not (use and use.enforced):
            return None
        grammar = GrammarBuilder(self._controls)
        return grammar.finish(self._start(grammar, prompt, use, shape, continued))

    def call_id(self) -> str:
        return f"call_{random_id(24)}"

    def history(self, messages: list[Message]) -> list[Message]:
        """The messages in a form that the template renders."""
        return [normalized_message(message) for message in messages]

    def _checked(self, use: ToolUse | None) -> ToolUse | None:
        if use is None or not (use.tools or use.required):
            return None
        if not use.tools:
            raise invalid("a tool call is required, but there are no tools")
        if not self.calls_tools:
            raise invalid("the model's chat template has no known format for tool calls")
        return use

    @abstractmethod
    def _variables(self, effort: str) -> dict[str, Any]: ...

    @abstractmethod
    def _past_reasoning(self, prompt: str, has_tools: bool) -> str: ...

    @abstractmethod
    def _reader(
        self, prompt: str, use: ToolUse | None, continued: ContinuedPart, *, constrained: bool
    ) -> StreamingParser | None: ...

    @abstractmethod
    def _start(
        self,
        grammar: GrammarBuilder,
        prompt: str,
        use: ToolUse | None,
        shape: OutputConstraint | None,
        continued: ContinuedPart,
    ) -> str: ...
