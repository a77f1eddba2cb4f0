"""Makes the parser, the grammar and the prompt's changes for a layout that was derived from a template."""

from collections.abc import Collection, Mapping
from typing import Any

from layerline_coordinator.chat_template.message_repairs import arguments_as_text
from layerline_coordinator.chat_template.messages import (
    Message,
    one_call_each,
    random_id,
    with_named_results,
    with_numbered_ids,
    with_short_ids,
)
from layerline_coordinator.interface.output_format import ContinuedPart, OutputConstraint, ToolUse
from layerline_coordinator.parsers.base import OutputFormat
from layerline_coordinator.parsers.layout import TurnLayout
from layerline_coordinator.parsers.streaming_parser import ParserState, StreamingParser
from layerline_coordinator.parsers.tool_calls.bare import BareCalls
from layerline_coordinator.parsers.tool_calls.base import ToolCallFormat
from layerline_coordinator.parsers.tool_calls.framed import FramedCalls
from layerline_coordinator.parsers.turn_reader import Stage, TurnReader, stray_markers
from layerline_coordinator.structured_output.grammar_builder import TEXT, GrammarBuilder, either, literal
from layerline_coordinator.structured_output.markup import INDEX, NAME, leading_space, trailing_space

_LAST_BREAK = r'"\n"?'  # A model may write one after its last call, though its template does not.
_SOME_SPACE = r"/[ \n]{1,4}/?"


class DerivedFormat(OutputFormat):
    """Interprets a `TurnLayout`. `ends` are the tokens that end a completion."""

    def __init__(
        self, layout: TurnLayout, controls: Mapping[str, int], ends: Collection[str], refusal: str = ""
    ) -> None:
        self.layout, self._ends = layout, tuple(ends)
        self._calls = _call_format(layout)
        texts = [*(layout.reasoning or ()), layout.content_opener, layout.content_closer, layout.ending]
        super().__init__([*texts, *(self._calls.texts if self._calls else ())], controls, refusal=refusal)
        self.thinks, self.inline_reasoning = layout.reasoning is not None, layout.reasoning

    def call_id(self) -> str:
        return (
            random_id(9) if self.layout.calls and self.layout.calls.history.short_ids else super().call_id()
        )

    def history(self, messages: list[Message]) -> list[Message]:
        messages = super().history(messages)
        if not (calls := self.layout.calls):
            return messages
        needs = calls.history

        def id_of(name: str, number: int) -> str:
            return needs.id_pattern.replace(INDEX, str(number)).replace(NAME, name)

        if needs.named_results:
            messages = list(with_named_results(messages))
        if calls.link is None:
            messages = list(one_call_each(messages))
        if needs.short_ids:
            messages = list(map(with_short_ids, messages))
        if needs.id_pattern:
            messages = list(with_numbered_ids(messages, id_of, restart=needs.restarts_numbers))
        return list(arguments_as_text(messages)) if needs.arguments_as_text else messages

    def opening(self, prompt: str, reasoning_effort: str | None, *, has_tools: bool = False) -> str:
        # Some templates close the turn after a tool's result, and forget to open the next.
        is_closed = prompt.rstrip().endswith(self._ends) and not prompt.endswith(self.layout.header)
        header = self.layout.header if is_closed else ""
        return header + super().opening(prompt + header, reasoning_effort, has_tools=has_tools)

    def thought_opening(self, prompt: str) -> tuple[int, str]:
        assert self.layout.reasoning
        markers, kept = self.layout.reasoning, prompt
        for marker in (self.layout.content_opener.strip(), markers.end, markers.start):
            if marker and kept.rstrip().endswith(marker):
                kept = kept.rstrip().removesuffix(marker)
        space = "" if kept[-1:].isspace() else leading_space(markers.opener)
        return len(kept), space + markers.start

    def _stage(self, prompt: str, continued: ContinuedPart = None) -> Stage:
        """Returns where in the assistant's turn the prompt ends."""
        markers, opener, end = self.layout.reasoning, self.layout.content_opener.strip(), prompt.rstrip()
        if continued:
            return continued
        if opener and end.endswith(opener):
            return "content"
        if markers and end.endswith(markers.start):
            return "reasoning"
        if not (markers and end.endswith(markers.end)):
            return "start"
        # Where a turn is several messages, the user's may end as the reasoning does.
        is_closed = not opener or end.removesuffix(markers.end).rstrip().endswith(markers.start)
        return "after reasoning" if is_closed else "start"

    def _variables(self, effort: str) -> dict[str, Any]:
        return dict(self.layout.efforts.get(effort, {}))

    def _past_reasoning(self, prompt: str, has_tools: bool) -> str:
        if not (markers := self.layout.reasoning):
            return ""
        texts = {"reasoning": markers.closer, "start": markers.empty or markers.opener + markers.closer}
        return texts.get(self._stage(prompt), "")

    def _new_parser(
        self, prompt: str, use: ToolUse | None, continued: ContinuedPart, *, constrained: bool
    ) -> StreamingParser | None:
        layout, stage = self.layout, self._stage(prompt, continued)
        if (
            stage == "after reasoning"
            and (constrained or prompt[-1:].isspace())
            and not layout.content_opener
        ):
            stage = "content"  # No white space is left to trim.
        may_reason = layout.reasoning and stage != "content"
        if not (use or may_reason or layout.content_opener or layout.ending or stray_markers(layout)):
            return None
        return StreamingParser(
            ParserState(use, constrained, continued),
            lambda state: TurnReader(layout, self._calls if use else None, state).read(stage),
        )

    def _start_rule(
        self,
        grammar: GrammarBuilder,
        prompt: str,
        use: ToolUse | None,
        constraint: OutputConstraint | None,
        continued: ContinuedPart,
    ) -> str:
        layout, stage = self.layout, self._stage(prompt, continued)
        constraint = None if use and use.required else constraint
        body = self._body(grammar, use, constraint, in_content=stage == "content")
        body += f" ({grammar.pattern(layout.ending)})?" if layout.ending else ""
        if not (markers := layout.reasoning) or stage in ("after reasoning", "content"):
            return body
        # The white space is fixed, so that the parser knows where the constrained content's own begins.
        space = trailing_space(markers.closer) if constraint else ""
        thought = f"{grammar.through(markers.end)} {literal(space) if space else ''}"
        if stage == "reasoning":
            return f"{thought} {body}"
        if layout.content_opener:
            opener = grammar.leading(markers.start, constraint)
            return f"({grammar.pattern(leading_space(markers.opener))} {opener} {thought})? {body}"
        if constraint:
            return f"({grammar.leading(markers.start, constraint)} {thought})? {body}"

        def after_space(marker: str) -> str:
            options = [f"{_SOME_SPACE} {grammar.leading(marker, None)}"]
            if not (use and use.required):  # Free text could begin alike, and the parser skips any space.
                options.append(grammar.decisive(rf"/[ \t\r\n]*/ {literal(marker)}"))
            return either(options)

        return f"({after_space(markers.start)} {thought} | {after_space(markers.end)})? {body}"

    def _body(
        self,
        grammar: GrammarBuilder,
        use: ToolUse | None,
        constraint: OutputConstraint | None,
        *,
        in_content: bool,
    ) -> str:
        """Returns the expression for content, calls or both."""
        layout, calls, options = self.layout, self._calls, []
        opener = "" if in_content else layout.content_opener
        opener = f"{grammar.pattern(leading_space(opener))} {grammar.marker(opener.lstrip())}"
        closer = grammar.marker(layout.content_closer)
        if constraint:
            options.append(f"{opener} {grammar.constrained(constraint)} {closer}")
        if not (use and calls):
            return either(options)
        first = either(calls.first_rules(grammar, use, constraint))
        if layout.always_has_content or (in_content and layout.content_closer):
            first = f"{opener} {closer} {first}"
        elif in_content and layout.content_opener and calls.boundary:
            first = f"{grammar.marker(calls.boundary)} {first}"
        elif use.required and not layout.content_opener:
            first = f"{_SOME_SPACE} {first}"
        options.append(f"{first} {_LAST_BREAK}")
        if not (use.required or constraint):
            texts = [f"{rule} {_LAST_BREAK}" for rule in calls.after_text(grammar, use)]
            if layout.content_closer:
                after = either(calls.first_rules(grammar, use, None))
                texts.append(f"{grammar.through(layout.content_closer)} {after}?")
            else:
                texts.append(TEXT if layout.content_opener else calls.free_text(grammar) or TEXT)
            options.append(f"{opener} {either(texts)}")
        return either(options)


def _call_format(layout: TurnLayout) -> ToolCallFormat | None:
    calls = layout.calls
    if calls and calls.keys and not (calls.opener.strip() or layout.content_opener):
        return BareCalls(calls.keys)
    return FramedCalls(calls, layout) if calls else None
