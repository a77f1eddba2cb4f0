"""Sorts a model's text into content, reasoning and calls while it is being written."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

from layerline_coordinator.interface.output_format import ContinuedPart, OutputPart, PartKind, ToolUse
from layerline_coordinator.parsers.cursor import SPACES, Cursor, Sink, Wait


class TextChannel:
    """Content or reasoning, less the white space that only frames a marker."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._pending: list[str] = []
        self._framed = False
        self.begun = False
        self.awaits_marker = False

    def write(self, text: str) -> None:
        if self._framed:
            text = text.lstrip(SPACES)
            self._framed = not text
        body = text.rstrip(SPACES) if self.awaits_marker else text
        if body:
            self._sink("".join(self._pending) + body)
            self._pending, self.begun = [], True
        if len(body) < len(text):
            self._pending.append(text[len(body) :])

    def frame(self) -> None:
        """A marker came. White space before it is kept only to part two pieces of text."""
        self._framed = True
        if not self.begun:
            self._pending = []

    def paragraph(self) -> None:
        self._pending = ["\n\n"] if self.begun else []

    def finish(self) -> None:
        if self.awaits_marker and not self._framed:
            self._sink("".join(self._pending))
        self._pending = []


class ParserState:
    """What a parser reads from and writes to. If `shaped`, a grammar makes the content."""

    def __init__(self, use: ToolUse | None, constrained: bool, continued: ContinuedPart) -> None:
        self.cursor = Cursor()
        self.constrained = constrained
        self.content = TextChannel(partial(self._emit, "content"))
        self.reasoning = TextChannel(partial(self._emit, "reasoning"))
        self.continued = continued
        self.callable = frozenset(tool.name for tool in use.tools) if use else frozenset()
        self.called = False
        self._parallel = use is not None and use.parallel
        self._parts: list[OutputPart] = []

    def _emit(self, kind: PartKind, text: str) -> None:
        if text:
            self._parts.append(OutputPart(kind, text))

    def call(self, name: str, arguments: str = "") -> None:
        """What the cursor holds was this call's frame."""
        self.cursor.release()
        self.content.frame()
        self._parts.append(OutputPart("call", name))
        self.arguments(arguments)
        self.called = True
        if not self._parallel:
            self.callable = frozenset()

    def arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def flush_held_as_content(self) -> None:
        """What the cursor holds was no frame after all."""
        self.content.write(self.cursor.release())

    def drain(self) -> list[OutputPart]:
        parts, self._parts = self._parts, []
        joined: list[OutputPart] = []
        for kind, run in groupby(parts, lambda part: part.kind):
            texts = [part.text for part in run]
            joined += [OutputPart(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
        return joined


class StreamingParser:
    """For one answer. The parts add up to the same, however the text is cut."""

    def __init__(self, turn: ParserState, parser: Callable[[ParserState], Wait[None]]) -> None:
        self._turn = turn
        self._parser = parser(turn)

    def push(self, text: str) -> list[OutputPart]:
        self._turn.cursor.feed(text)
        next(self._parser, None)
        return self._turn.drain()

    def finish(self) -> list[OutputPart]:
        """What was held back, when the model has ended its turn or been cut off."""
        self._turn.cursor.ended = True
        next(self._parser, None)
        self._turn.reasoning.finish()
        self._turn.content.finish()
        return self._turn.drain()
