"""Handles the models that write one text: perhaps `<think>...</think>`, and then content and tool calls."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, Literal, TypeAlias

from layerline_coordinator.chat_template.messages import Message
from layerline_coordinator.interface.output_format import ContinuedPart, OutputConstraint, ToolUse
from layerline_coordinator.parsers.base import OutputFormat
from layerline_coordinator.parsers.cursor import Wait
from layerline_coordinator.parsers.streaming_parser import ParserState, StreamingParser
from layerline_coordinator.parsers.tool_calls.base import ToolCallFormat
from layerline_coordinator.structured_output.grammar_builder import TEXT, GrammarBuilder, either, literal

THINK, END_THINK = "<think>", "</think>"
# A grammar fixes this text, so that the parser knows where the constrained content's own white space begins.
_AFTER_REASONING = "\n\n"

ReasoningState: TypeAlias = Literal["never", "possible", "open", "closed"]


class ThinkTagFormat(OutputFormat):
    """Combines optional reasoning between think tags with an optional `ToolCallFormat`."""

    def __init__(
        self,
        controls: Mapping[str, int],
        calls: ToolCallFormat | None,
        *,
        thinks: bool,
        switches: Collection[str],
    ) -> None:
        """`switches` are the template's variables that turn thinking on and off."""
        markers = [*(calls.markers if calls else ()), *((THINK, END_THINK) if thinks else ())]
        super().__init__(markers, controls, calls_tools=calls is not None)
        self._calls = calls
        self.thinks = self.thinks_inline = thinks
        self._switches = switches

    def call_id(self) -> str:
        return (self._calls and self._calls.call_id()) or super().call_id()

    def history(self, messages: list[Message]) -> list[Message]:
        messages = super().history(messages)
        return self._calls.history(messages) if self._calls else messages

    def thought_opening(self, prompt: str) -> tuple[int, str]:
        kept = prompt
        if self._reasoning_state(prompt) != "possible":
            kept = prompt.rstrip().removesuffix(END_THINK)
            if kept.rstrip().endswith(THINK):
                kept = kept.rstrip().removesuffix(THINK)
        return len(kept), THINK

    def _reasoning_state(self, prompt: str, continued: ContinuedPart = None) -> ReasoningState:
        """Returns where the end of the prompt stands with respect to the think tags."""
        if not self.thinks or continued == "content":
            return "never"
        if continued == "reasoning":
            return "open"
        end = prompt.rstrip()
        return "open" if end.endswith(THINK) else "closed" if end.endswith(END_THINK) else "possible"

    def _variables(self, effort: str) -> dict[str, Any]:
        return dict.fromkeys(self._switches, effort != "none")

    def _past_reasoning(self, prompt: str, has_tools: bool) -> str:
        closing = f"\n{END_THINK}{_AFTER_REASONING}"
        return {"open": closing, "possible": f"{THINK}\n{closing}"}.get(self._reasoning_state(prompt), "")

    def _new_parser(
        self, prompt: str, use: ToolUse | None, continued: ContinuedPart, *, constrained: bool
    ) -> StreamingParser | None:
        reasoning = self._reasoning_state(prompt, continued)
        if reasoning == "closed" and (constrained or not prompt.endswith(END_THINK)):
            reasoning = "never"  # No white space is left to trim.
        if reasoning == "never" and use is None:
            return None
        return StreamingParser(
            ParserState(use, constrained, continued), partial(_read, reasoning, self._calls if use else None)
        )

    def _start_rule(
        self,
        grammar: GrammarBuilder,
        prompt: str,
        use: ToolUse | None,
        constraint: OutputConstraint | None,
        continued: ContinuedPart,
    ) -> str:
        required = use is not None and use.required
        free = constraint is None and not required
        options = [] if required else [grammar.constrained(constraint) if constraint else TEXT]
        if use and (calls := self._calls):
            opener = grammar.through(calls.opener) if free else grammar.leading(calls.opener, constraint)
            options += [
                f"{opener} {calls.rule(grammar, use)}",
                *calls.unmarked_rules(grammar, use, constraint),
            ]
        body = either(options)

        reasoning = self._reasoning_state(prompt, continued)
        if reasoning in ("never", "closed"):
            return body
        rest = f"{grammar.through(END_THINK)} {'' if free else literal(_AFTER_REASONING)}"
        if reasoning == "possible":
            rest = f"({grammar.leading(THINK, constraint)} {rest})?"
        return f"{rest} {body}"


def _read(reasoning: ReasoningState, calls: ToolCallFormat | None, state: ParserState) -> Wait[None]:
    """Parses a completion: any reasoning, and then content and tool calls."""
    cursor, content = state.cursor, state.content
    content.awaits_marker = calls is not None and not state.constrained
    yield from _read_reasoning(reasoning, state)
    if calls:
        yield from calls.read_unmarked(state)
        if not state.constrained or (not content.begun and (yield from cursor.sees(calls.opener))):
            while (yield from cursor.until([calls.opener], content.write)):
                yield from cursor.take(calls.opener)
                yield from calls.read(state)
    yield from cursor.rest(content.write)


def _read_reasoning(reasoning: ReasoningState, state: ParserState) -> Wait[None]:
    cursor = state.cursor
    if reasoning == "possible":
        if not state.constrained:
            yield from cursor.spaces()
        if not (yield from cursor.take(THINK)):
            state.flush_held_as_content()
            return
    if reasoning in ("possible", "open"):
        state.reasoning.awaits_marker = True
        if not state.continued:
            state.reasoning.frame()
        if (yield from cursor.until([END_THINK], state.reasoning.write)):
            state.reasoning.frame()
            yield from cursor.take(END_THINK)
        if state.constrained:
            yield from cursor.close(_AFTER_REASONING)
        cursor.release()
    if reasoning != "never" and not state.constrained:
        state.content.frame()
