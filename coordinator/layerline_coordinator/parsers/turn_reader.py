"""Parses a turn that a `TurnLayout` describes."""

from typing import Literal, TypeAlias

from layerline_coordinator.parsers.cursor import Wait
from layerline_coordinator.parsers.layout import ReasoningMarkers, TurnLayout
from layerline_coordinator.parsers.streaming_parser import ParserState, StreamingParser
from layerline_coordinator.parsers.tool_calls.base import ToolCallFormat
from layerline_coordinator.structured_output.markup import TAG, trailing_space

# A prompt ends where reasoning may begin, within it, after it, or within the content.
Stage: TypeAlias = Literal["start", "reasoning", "after reasoning", "content"]


def stray_markers(layout: TurnLayout) -> list[str]:
    """Returns the markers of reasoning that count even amid content, since no prose has a bar in a tag."""
    markers = layout.reasoning
    if not (markers and "|" in markers.start and "|" in markers.end):
        return []
    # Gemma 4 sometimes writes the tag of `<|channel>thought` once too often.
    tag = None if layout.content_opener else TAG.match(markers.start)
    return [markers.start, markers.end, *([tag[0]] if tag else [])]


class TurnReader:
    """Reads one completion. `calls` is None if the request has no tools."""

    def __init__(self, layout: TurnLayout, calls: ToolCallFormat | None, state: ParserState) -> None:
        self._layout, self._calls, self._state, self._cursor = layout, calls, state, state.cursor
        self._triggers = calls.triggers(state) if calls else []
        # Some models leave out a header's words, such as its recipient, and write only its last tag.
        opener = layout.content_opener.lstrip()
        tags = TAG.findall(opener)
        self._content_openers = [opener.rstrip(), *tags[-1:]] if tags else [opener]

    def read(self, stage: Stage) -> Wait[None]:
        state, markers = self._state, self._layout.reasoning
        state.content.awaits_marker = not state.constrained and bool(
            self._calls or self._layout.content_closer
        )
        if markers and (stage == "reasoning" or (stage == "start" and (yield from self._opens(markers)))):
            yield from self._read_reasoning(markers, begun=bool(state.continued))
            stage = "after reasoning"
        if stage == "after reasoning" and not state.constrained:
            state.content.frame()
        if stage != "content" or not self._layout.content_opener:
            yield from self._read_message_start()
        state.flush_held_as_content()
        yield from self._read_constrained() if state.constrained else self._read_free()

    def _opens(self, markers: ReasoningMarkers) -> Wait[bool]:
        """Consumes the opener of reasoning if it comes. Some models write the closer alone instead."""
        state, cursor = self._state, self._cursor
        if self._layout.content_opener or not state.constrained:
            yield from cursor.spaces()
        if (yield from cursor.take(markers.start)):
            return True
        if not (state.constrained or self._layout.content_opener) and (yield from cursor.take(markers.end)):
            self._drop_held()
        cursor.rewind(0)
        return False

    def _drop_held(self) -> None:
        self._cursor.release()
        self._state.content.frame()

    def _read_reasoning(self, markers: ReasoningMarkers, *, begun: bool) -> Wait[None]:
        state, cursor, reasoning = self._state, self._cursor, self._state.reasoning
        cursor.release()
        reasoning.awaits_marker = True
        if not begun:
            reasoning.frame()
        others = []
        if not (state.constrained or state.enforced):
            others = [*self._triggers, *filter(TAG.search, self._content_openers[:1])]
        while (found := (yield from cursor.until([markers.end, *others], reasoning.write))) in self._triggers:
            if (yield from self._ends_in_calls(markers, found)):
                break
            reasoning.write(cursor.release())
        if found:
            reasoning.frame()
        if (yield from cursor.take(markers.end)) and state.constrained:
            yield from cursor.close(trailing_space(markers.closer))
        cursor.release()

    def _ends_in_calls(self, markers: ReasoningMarkers, trigger: str) -> Wait[bool]:
        """Returns whether the rest of the turn is calls, as when a model forgets to close its reasoning.

        If it is not, the cursor holds some text, which is reasoning: the model only thought about a call.
        """
        state, cursor = self._state, self._cursor
        if not (self._calls and (yield from self._calls.begins(state))):
            yield from cursor.take(trigger)
            return False
        if (yield from cursor.until([markers.end], cursor.hold)) or cursor.cut:
            return False
        trial = StreamingParser(
            ParserState(state.use, False, None),
            lambda other: TurnReader(self._layout, self._calls, other).read("content"),
        )
        kinds = {part.kind for part in trial.push(cursor.held_since(0)) + trial.finish(cut=False)}
        if ends_in_calls := kinds == {"call", "arguments"}:
            cursor.rewind(0)
        return ends_in_calls

    def _read_message_start(self) -> Wait[None]:
        """Parses unmarked calls or the content's opener, if either comes."""
        state, cursor = self._state, self._cursor
        is_addressed = False  # A message to the user, or to the model itself, is no call whatever it has.
        if self._layout.content_opener and not (state.use and state.use.required):
            yield from cursor.spaces()
            is_addressed = bool(
                (yield from cursor.sees(*self._content_openers, *stray_markers(self._layout)[:1]))
            )
        if not is_addressed and self._calls and (yield from self._calls.read_unmarked(state)):
            return
        if not self._layout.content_opener:
            return
        yield from cursor.spaces()
        if not (found := (yield from cursor.take(*self._content_openers))):
            return
        if state.constrained:
            yield from cursor.close(self._layout.content_opener.lstrip().removeprefix(found))
            cursor.release()
        else:
            self._drop_held()
            state.content.paragraph()

    def _read_free(self) -> Wait[None]:
        """Parses content that no grammar governs, and the calls and markers in it."""
        state, cursor, layout = self._state, self._cursor, self._layout
        strays = stray_markers(layout)
        framing = [*filter(None, (layout.content_closer.strip(), layout.ending.strip())), *strays]
        boundary = self._calls.boundary if self._calls else ""
        markers = [*self._triggers, *framing, *filter(None, [boundary])]
        while found := (yield from cursor.until(markers, state.content.write)):
            if found in self._triggers and self._calls and (yield from self._calls.read(state)):
                continue
            yield from cursor.take(found)
            if found in strays[:1] and layout.reasoning:
                state.reasoning.paragraph()
                yield from self._read_reasoning(layout.reasoning, begun=False)
            if found in framing:
                self._drop_held()
            if found == boundary or (found in strays and layout.content_opener):
                yield from self._read_message_start()
            state.flush_held_as_content()

    def _read_constrained(self) -> Wait[None]:
        """Parses either calls, or content that is passed on exactly as its grammar has it."""
        state, cursor, layout = self._state, self._cursor, self._layout
        if self._calls and self._triggers and not state.content.begun:
            if layout.always_has_content:
                yield from cursor.take(layout.content_closer)
            if not ((yield from cursor.sees(*self._triggers)) and (yield from self._calls.read(state))):
                cursor.rewind(0)
        if state.called:
            yield from self._read_free()
        closing = list(filter(None, [layout.content_closer + layout.ending, layout.content_closer]))
        while found := (yield from cursor.until(closing, state.content.write)):
            yield from cursor.take(found)
            if (yield from cursor.peek()):
                state.flush_held_as_content()
