"""Sorts a model's text into content, reasoning and tool calls while it is being generated."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

from layerline_coordinator.interface.output_format import ContinuedPart, OutputPart, PartKind, ToolUse
from layerline_coordinator.parsers.cursor import SPACES, Cursor, Sink, Wait


class TextChannel:
    """Passes on content or reasoning, less the white space that only frames a marker."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._pending: list[str] = []
        self._framed = False
        self.begun = False
        self.awaits_marker = False  # While it is set, trailing white space is held back.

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
        """Notes that a marker came. White space before it is kept only to separate two pieces of text."""
        self._framed = True
        if not self.begun:
            self._pending = []

    def paragraph(self) -> None:
        """Makes any further text begin a new paragraph."""
        self._pending = ["\n\n"] if self.begun else []

    def finish(self) -> None:
        """Passes on the white space that was held back for a marker that never came."""
        if self.awaits_marker and not self._framed:
            self._sink("".join(self._pending))
        self._pending = []


class ParserState:
    """Holds what a parser reads from and writes to.

    If `constrained` is set, a grammar governs the content.
    """

    def __init__(self, use: ToolUse | None, constrained: bool, continued: ContinuedPart) -> None:
        self.cursor = Cursor()
        self.constrained = constrained
        self.content = TextChannel(partial(self._emit, "content"))
        self.reasoning = TextChannel(partial(self._emit, "reasoning"))
        self.continued = continued
        self.use = use
        self.enforced = use is not None and use.enforced  # A grammar governs the calls.
        self.callable = {tool.name: tool for tool in use.tools} if use else {}
        self.called = False
        self._parallel = use is not None and use.parallel
        self._parts: list[OutputPart] = []

    def _emit(self, kind: PartKind, text: str) -> None:
        if text:
            self._parts.append(OutputPart(kind, text))

    def call(self, name: str, arguments: str = "") -> None:
        """Starts a tool call, and drops what the cursor holds, which was the call's framing."""
        self.cursor.release()
        self.content.frame()
        self._parts.append(OutputPart("call", name))
        self.arguments(arguments)
        self.called = True
        if not self._parallel:
            self.callable = {}

    def arguments(self, text: str) -> None:
        """Adds text to the arguments of the latest call."""
        self._emit("arguments", text)

    def flush_held_as_content(self) -> None:
        """Makes content of what the cursor holds, which was no framing after all."""
        self.content.write(self.cursor.release())

    def drain(self) -> list[OutputPart]:
        """Returns the parts since the last call, with neighbouring texts of one kind joined."""
        parts, self._parts = self._parts, []
        joined: list[OutputPart] = []
        for kind, run in groupby(parts, lambda part: part.kind):
            texts = [part.text for part in run]
            joined += [OutputPart(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
        return joined


class StreamingParser:
    """Parses one completion. The parts add up to the same, however the text is cut."""

    def __init__(self, state: ParserState, parser: Callable[[ParserState], Wait[None]]) -> None:
        self._state = state
        self._parser = parser(state)

    def push(self, text: str) -> list[OutputPart]:
        """Takes more text, and returns the parts that are certain by now."""
        self._state.cursor.feed(text)
        next(self._parser, None)
        return self._state.drain()

    def finish(self, *, cut: bool) -> list[OutputPart]:
        """Returns what was held back. Call it when the model has ended its turn, or been `cut` off."""
        self._state.cursor.ended, self._state.cursor.cut = True, cut
        next(self._parser, None)
        self._state.reasoning.finish()
        self._state.content.finish()
        return self._state.drain()
