"""Handles the tool calls that a `CallLayout` frames, and the ways in which models stray from it."""

import re
from collections.abc import Iterator
from dataclasses import replace

from layerline_coordinator.interface.output_format import OutputConstraint, Tool, ToolUse
from layerline_coordinator.parsers.cursor import T, Wait
from layerline_coordinator.parsers.layout import CallLayout, TurnLayout
from layerline_coordinator.parsers.patterns import follows, match, skip
from layerline_coordinator.parsers.streaming_parser import ParserState
from layerline_coordinator.parsers.tool_calls.arguments import ArgumentReader
from layerline_coordinator.parsers.tool_calls.base import ToolCallFormat
from layerline_coordinator.parsers.tool_calls.json_call import ObjectSyntax, read_object
from layerline_coordinator.structured_output.grammar_builder import TEXT, GrammarBuilder, either, literal
from layerline_coordinator.structured_output.markup import (
    HOLE,
    ID,
    INDEX,
    NAME,
    TAG,
    atoms,
    leading_space,
    trailing_space,
    units,
)

_SHORTEST_TRIGGER = 3
# These match an id that a call can do without: a member of its object, or a tag of its own after the name.
_ID_MEMBER = re.compile(rf',\s*"\w+":\s*"{ID}"')
_ID_TAG = re.compile(rf"(?<={NAME})(?:{TAG.pattern}){ID}(?={TAG.pattern})")


class FramedCalls(ToolCallFormat):
    """Interprets a layout.

    An opener that ordinary text could have, such as `[` or a recipient's ` to=`, is *anchored*: it counts
    only at the start of a message. Any other opener begins with a trigger, which counts anywhere.
    """

    def __init__(self, layout: CallLayout, turn: TurnLayout) -> None:
        opener, syntax, content_opener = layout.opener.strip(), layout.syntax, turn.content_opener
        self._anchored = len(opener) < _SHORTEST_TRIGGER or content_opener.strip().startswith(opener)
        self.trigger = "" if self._anchored else _trigger_of(opener)
        if self.trigger and self.trigger in turn.ending:
            self.trigger = layout.opener.lstrip()
        if self._anchored and content_opener and layout.link and not layout.closer:
            self.boundary = layout.link.removesuffix(layout.opener).strip()
        self._layout = layout
        self._written = _unique([layout, _without_id(layout)])  # A grammar allows these.
        self._usual = [*self._written, *_as_list(layout)]
        rest = opener.removeprefix(self.trigger.strip()).strip()
        # Models may skip the tag around all the calls, if each has a tag of its own.
        self._inner = [replace(layout, opener=rest)] if self.trigger and rest[:1] == "<" else []
        self.texts = [layout.opener, layout.head, layout.tail, layout.link or "", layout.closer]
        self._stops = sorted(
            {tag for text in self.texts for tag in TAG.findall(text) if not HOLE.search(tag)}
        )
        self._object = layout.keys and ObjectSyntax.of(layout.keys, self._stops)
        if syntax:
            self.texts += [
                *syntax.leads.values(),
                syntax.end,
                syntax.separator,
                *syntax.quotes,
                *syntax.guard,
            ]

    def _layouts(self, state: ParserState) -> list[CallLayout]:
        return self._usual if state.constrained else self._usual + self._inner

    def triggers(self, state: ParserState) -> list[str]:
        inner = [layout.opener for layout in self._layouts(state)[len(self._usual) :]]
        return super().triggers(state) + inner

    def begins(self, state: ParserState) -> Wait[bool]:
        for layout in self._layouts(state):
            if (yield from follows(state.cursor, layout.opener + ("{" if layout.keys else layout.head))):
                return True
        return False

    def read_unmarked(self, state: ParserState) -> Wait[bool]:
        return self._anchored and (yield from self.read(state))

    def read(self, state: ParserState) -> Wait[bool]:
        cursor = state.cursor
        for layout in self._layouts(state):
            if (called := (yield from self._read_call(state, layout, layout.opener))) is not None:
                break
        else:
            return False
        while layout.link is not None:
            if (further := (yield from self._read_call(state, layout, layout.link))) is None:
                break
            called = further
        if called:
            yield from skip(cursor, layout.closer)
            cursor.release()
        return True

    def _read_call(self, state: ParserState, layout: CallLayout, before: str) -> Wait[bool | None]:
        """Parses `before` and one call, and returns whether that was a call or has become content.

        Returns None, having consumed nothing, if no call begins here.
        """
        cursor, mark, called = state.cursor, state.cursor.mark(), None
        if self._object:
            if (yield from match(cursor, before)) is not None and (yield from follows(cursor, "{")):
                called = yield from read_object(state, self._object)
        elif found := (yield from match(cursor, before + layout.head)):
            called = yield from self._read_arguments(state, layout, found[NAME])
        if called is None:
            cursor.rewind(mark)
        elif called:
            yield from skip(cursor, layout.tail.partition("}")[2] if self._object else layout.tail)
            cursor.release()
        return called

    def _read_arguments(self, state: ParserState, layout: CallLayout, name: str) -> Wait[bool | None]:
        cursor, tool = state.cursor, state.callable.get(name)
        if tool is None and self._anchored:
            return None
        if layout.syntax:
            if tool is None:
                state.flush_held_as_content()
                yield from cursor.until(atoms(layout.tail)[-1:], state.content.write)
                return False
            state.call(name)
            yield from ArgumentReader(state, layout, layout.syntax, tool).read()
            return True
        yield from cursor.spaces()
        given = yield from cursor.sees("{")
        absent = not (yield from cursor.peek()) or (yield from cursor.sees(*self._stops))
        called = tool is not None and bool(given or absent)
        if called:
            state.call(name, "" if given else "{}")
        else:
            state.flush_held_as_content()
        if given:
            yield from cursor.nested(
                self._stops, state.arguments if called else state.content.write, mend=called
            )
        return called

    def first_rules(
        self, grammar: GrammarBuilder, use: ToolUse, constraint: OutputConstraint | None
    ) -> list[str]:
        if self._anchored:
            return [self._calls(grammar, use, self._layout.opener)]
        return [f"{grammar.leading(self.trigger, constraint)} {self._after_trigger(grammar, use)}"]

    def after_text(self, grammar: GrammarBuilder, use: ToolUse) -> list[str]:
        if self.trigger:
            space = grammar.pattern(trailing_space(self._layout.opener))
            inner = (
                f"{grammar.through(each.opener)} {space} {self._calls(grammar, use)}" for each in self._inner
            )
            return [f"{grammar.through(self.trigger)} {self._after_trigger(grammar, use)}", *inner]
        if self.boundary:
            return [f"{grammar.through(self.boundary)} {self._calls(grammar, use, self._layout.opener)}"]
        return []

    def free_text(self, grammar: GrammarBuilder) -> str | None:
        if not self._anchored:
            return None
        start = literal(atoms(self._layout.opener + self._layout.head)[0])
        return grammar.terminal(rf"{TEXT} & ~(/[ \t\r\n]*/ {start} {TEXT})")

    def _after_trigger(self, grammar: GrammarBuilder, use: ToolUse) -> str:
        rest = self._layout.opener.lstrip().removeprefix(self.trigger)
        if (space := leading_space(rest)) and TAG.fullmatch(self.trigger):
            return (
                f"{literal(space)}? {grammar.pattern(rest.lstrip(), loose=True)} {self._calls(grammar, use)}"
            )
        return f"{grammar.pattern(rest, loose=True)} {self._calls(grammar, use)}"

    def _calls(self, grammar: GrammarBuilder, use: ToolUse, opener: str = "") -> str:
        """Matches the calls and their closer. An `opener` joins the first name, as a rival's word would."""
        layout = self._layout
        ids = "/[A-Za-z0-9]{9}/" if layout.history.short_ids else "/[A-Za-z0-9_-]{1,40}/"
        fill = {ID: ids, INDEX: "/[0-9]{1,4}/"}.__getitem__

        def any_call(before: str) -> str:
            def call(tool: Tool) -> str:
                heads = _unique([before + each.head for each in self._written])
                tails = _unique([each.tail for each in self._written])
                head = either(grammar.pattern(each, fill, name=tool.name) for each in heads)
                tail = either(
                    grammar.pattern(each, fill, name=tool.name, loose=True) or '""' for each in tails
                )
                return f"{head} {grammar.arguments(tool, layout.syntax)} {tail}"

            return grammar.any_call(use, call)

        first = calls = any_call(opener)
        if use.parallel and layout.link is not None:
            calls += f" ({grammar.pattern(layout.link, loose=True)} {any_call('') if opener else first})*"
        return f"{calls} {grammar.pattern(layout.closer, loose=True)}"


def _trigger_of(opener: str) -> str:
    """Returns the opener up to the end of its first tag that is not itself in brackets, or else all of it."""
    pieces = units(opener)
    for at, piece in enumerate(pieces):
        if TAG.match(piece) and (at == 0 or at == len(pieces) - 1 or pieces[at + 1].isspace()):
            return "".join(pieces[:at]) + (piece if piece[-1] in ">]" else TAG.findall(piece)[0])
    return opener


def _without_id(layout: CallLayout) -> CallLayout:
    head, tail = (_ID_TAG.sub("", _ID_MEMBER.sub("", text)) for text in (layout.head, layout.tail))
    return replace(layout, head=head, tail=tail)


def _as_list(layout: CallLayout) -> Iterator[CallLayout]:
    """Yields the layout in which one pair of tags has a list of objects, if it has a pair for each."""
    if layout.keys and "[" not in atoms(layout.opener):
        inside, brace, outside = layout.tail.partition("}")
        closer = f"]{outside}{layout.closer}"
        yield replace(layout, opener=f"{layout.opener}[", tail=inside + brace, link=",", closer=closer)


def _unique(items: list[T]) -> list[T]:
    return [item for at, item in enumerate(items) if item not in items[:at]]
