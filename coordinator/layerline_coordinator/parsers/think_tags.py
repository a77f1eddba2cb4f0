"""Models that write one text: perhaps `<think>...</think>`, and then content and calls."""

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
# Fixed in a grammar, so that a reader knows where a shape's own white space begins.
_AFTER_THOUGHT = "\n\n"

ReasoningState: TypeAlias = Literal["never", "possible", "open", "closed"]


class ThinkTagFormat(OutputFormat):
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
        if self._thought(prompt) != "possible":
            kept = prompt.rstrip().removesuffix(END_THINK)
            if kept.rstrip().endswith(THINK):
                kept = kept.rstrip().removesuffix(THINK)
        return len(kept), THINK

    def _thought(self, prompt: str, continued: ContinuedPart = None) -> ReasoningState:
        if not self.thinks or continued == "content":
            return "never"
        if continued == "reasoning":
            return "open"
        end = prompt.rstrip()
        return "open" if end.endswith(THINK) else "closed" if end.endswith(END_THINK) else "possible"

    def _variables(self, effort: str) -> dict[str, Any]:
        return dict.fromkeys(self._switches, effort != "none")

    def _past_reasoning(self, prompt: str, has_tools: bool) -> str:
        closing = f"\n{END_THINK}{_AFTER_THOUGHT}"
        return {"open": closing, "possible": f"{THINK}\n{closing}"}.get(self._thought(prompt), "")

    def _reader(
        self, prompt: str, use: ToolUse | None, continued: ContinuedPart, *, constrained: bool
    ) -> StreamingParser | None:
        thought = self._thought(prompt, continued)
        if thought == "closed" and (constrained or not prompt.endswith(END_THINK)):
            thought = "never"  # no white space is left to trim
        if thought == "never" and use is None:
            return None
        return StreamingParser(
            ParserState(use, constrained, continued), partial(_read, thought, self._calls if use else None)
        )

    def _start(
        self,
        grammar: GrammarBuilder,
        prompt: str,
        use: ToolUse | None,
        shape: OutputConstraint | None,
        continued: ContinuedPart,
    ) -> str:
        required = use is not None and use.required
        free = shape is None and not required
        answers = [] if required else [grammar.shape(shape) if shape else TEXT]
        if use and (calls := self._calls):
            opener = grammar.through(calls.opener) if free else grammar.leading(calls.opener, shape)
            answers += [f"{opener} {calls.rule(grammar, use)}", *calls.unmarked_rules(grammar, use, shape)]
        answer = either(answers)

        thought = self._thought(prompt, continued)
        if thought in ("never", "closed"):
            return answer
        rest = f"{grammar.through(END_THINK)} {'' if free else literal(_AFTER_THOUGHT)}"
        if thought == "possible":
            rest = f"({grammar.leading(THINK, shape)} {rest})?"
        return f"{rest} {answer}"


def _read(thought: ReasoningState, calls: ToolCallFormat | None, turn: ParserState) -> Wait[None]:
    cursor, content = turn.cursor, turn.content
    content.awaits_marker = calls is not None and not turn.constrained
    yield from _read_thought(thought, turn)
    if calls:
        yield from calls.read_unmarked(turn)
        if not turn.constrained or (not content.begun and (yield from cursor.sees(calls.opener))):
            while (yield from cursor.until([calls.opener], content.write)):
                yield from cursor.take(calls.opener)
                yield from calls.read(turn)
    yield from cursor.rest(content.write)


def _read_thought(thought: ReasoningState, turn: ParserState) -> Wait[None]:
    cursor = turn.cursor
    if thought == "possible":
        if not turn.constrained:
            yield from cursor.spaces()
        if not (yield from cursor.take(THINK)):
            turn.flush_held_as_content()
            return
    if thought in ("possible", "open"):
        turn.reasoning.awaits_marker = True
        if not turn.continued:
            turn.reasoning.frame()
        if (yield from cursor.until([END_THINK], turn.reasoning.write)):
            turn.reasoning.frame()
            yield from cursor.take(END_THINK)
        if turn.constrained:
            yield from cursor.close(_AFTER_THOUGHT)
        cursor.release()
    if thought != "never" and not turn.constrained:
        turn.content.frame()
