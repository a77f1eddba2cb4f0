"""Lets a parser be written as if it had the whole text. It is a generator, and yields to wait for more.

Nothing is decided by where the text was cut, and text is scanned again only after a `rewind`.
"""

import json
import re
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Wait: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], None]

SPACES = " \t\r\n"
_SPACES = re.compile(f"[{SPACES}]+")
_ANYTHING = re.compile(".+", re.DOTALL)
_IN_STRING = re.compile(r'[^"\\]+')
_CONTROL_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_SCALAR = re.compile(r"[\w.+-]+")
# A stop within JSON is a tag, and so begins with "<" or "[".
_OUTSIDE_STRING = re.compile(r'[^"{}\[\]<]+|.')


class Cursor:
    """Reads through text that arrives in pieces. Call the methods that return `Wait` with `yield from`.

    Text that is consumed without a sink is held, until the parser knows whether it was framing or content.
    """

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._held: list[str] = []
        self.ended = False
        self.cut = False  # The text has ended, though not by the model's choice.

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def hold(self, text: str) -> None:
        """Adds text to what is held."""
        self._held.append(text)

    def release(self) -> str:
        """Returns the held text and forgets it."""
        text = "".join(self._held)
        self._held.clear()
        return text

    def mark(self) -> int:
        """Returns a place to come back to. It is void once text has gone to a sink or been released."""
        return len(self._held)

    def held_since(self, mark: int) -> str:
        return "".join(self._held[mark:])

    def rewind(self, mark: int) -> None:
        """Puts back the text that has been held since the mark, to be read again."""
        text = self.held_since(mark)
        del self._held[mark:]
        if self._text.endswith(text, 0, self._at):
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def _advance(self, end: int, sink: Sink) -> None:
        if end > self._at:
            sink(self._text[self._at : end])
            self._at = end

    def peek(self) -> Wait[str]:
        """Returns the next character without consuming it, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def _begins(self, literal: str, at: int) -> bool:
        """Returns whether the text from `at` is the start of the literal, and not yet all of it."""
        return len(self._text) - at < len(literal) and literal.startswith(self._text[at:])

    def sees(self, *literals: str) -> Wait[str]:
        """Returns the first of the literals that comes next without consuming it, or ""."""
        for literal in literals:
            while not self.ended and self._begins(literal, self._at):
                yield
            if self._text.startswith(literal, self._at):
                return literal
        return ""

    def take(self, *literals: str) -> Wait[str]:
        """Consumes and returns the literal that comes next, or returns ""."""
        found = yield from self.sees(*literals)
        self._advance(self._at + len(found), self.hold)
        return found

    def spaces(self) -> Wait[None]:
        """Consumes any white space."""
        yield from self._run(_SPACES, self.hold)

    def expect(self, *sequence: str) -> Wait[bool]:
        """Consumes the literals in order, each after any white space, and returns whether all came."""
        for literal in sequence:
            yield from self.spaces()
            if not (yield from self.take(literal)):
                return False
        return True

    def close(self, marker: str) -> Wait[bool]:
        """Consumes the marker, or as much of it as came before the end, and returns whether it did."""
        if (yield from self.take(marker)):
            return True
        if cut := self._begins(marker, self._at):
            self._advance(len(self._text), self.hold)
        return cut

    def _run(self, characters: re.Pattern[str], sink: Sink) -> Wait[None]:
        while (yield from self.peek()) and (found := characters.match(self._text, self._at)):
            self._advance(found.end(), sink)

    def word(self, characters: re.Pattern[str], limit: int = sys.maxsize) -> Wait[str]:
        """Consumes and returns a run of the characters, up to `limit` of them."""
        mark = self.mark()
        while limit and (yield from self.peek()):
            if not (found := characters.match(self._text, self._at, min(self._at + limit, len(self._text)))):
                break
            limit -= len(found[0])
            self._advance(found.end(), self.hold)
        return self.held_since(mark)

    def rest(self, sink: Sink) -> Wait[None]:
        """Passes all remaining text to the sink, as it arrives."""
        yield from self._run(_ANYTHING, sink)

    def until(self, markers: Sequence[str], sink: Sink) -> Wait[str]:
        """Passes text to the sink up to the first marker.

        Returns that marker unconsumed, or "" at the end. Of two that begin together, the longer counts.
        """
        whole, first, longest = _finders(tuple(markers))
        while True:
            found, end = whole.search(self._text, self._at), len(self._text)
            # A marker that is still arriving may turn out to come first.
            last = max(self._at, end - longest + 1)
            if not self.ended and not (found and found.start() < last):
                starts = (each.start() for each in first.finditer(self._text, last))
                end = next((at for at in starts if any(self._begins(m, at) for m in markers)), end)
            if found and found.start() < end:
                self._advance(found.start(), sink)
                return found[0]
            self._advance(end, sink)
            if self.ended:
                return ""
            yield

    def _string(self, sink: Sink, escapes: Mapping[int, str]) -> Wait[None]:
        self._advance(self._at + 1, sink)
        while True:
            yield from self._run(_IN_STRING, lambda text: sink(text.translate(escapes)))
            char = yield from self.peek()
            self._advance(self._at + len(char), sink)
            if char != "\\":
                return
            escaped = yield from self.peek()
            self._advance(self._at + len(escaped), sink)

    def nested(self, stops: Sequence[str], sink: Sink, depth: int = 0, *, mend: bool = False) -> Wait[None]:
        """Passes JSON to the sink up to the bracket that closes it, or else up to a stop outside its strings.

        `depth` says how many brackets are open already. With `mend`, a line break or other control character
        in a string gets the escape that JSON demands.
        """
        while (char := (yield from self.peek())) and not (yield from self.sees(*stops)):
            if char == '"':
                yield from self._string(sink, _CONTROL_ESCAPES if mend else {})
            elif found := _OUTSIDE_STRING.match(self._text, self._at):
                self._advance(found.end(), sink)
                depth += (char in "{[") - (char in "}]")
            if not depth:
                return

    def value(self, stops: Sequence[str]) -> Wait[str]:
        """Consumes and returns the text of the next JSON value, which may be malformed."""
        yield from self.spaces()
        mark = self.mark()
        if (yield from self.peek()) in ('"', "{", "["):
            yield from self.nested(stops, self.hold)
        else:
            yield from self._run(_SCALAR, self.hold)
        return self.held_since(mark)


@lru_cache(256)
def _finders(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Returns expressions for the markers and for their first characters, and the length of the longest."""
    ordered = sorted(markers, key=len, reverse=True)
    whole, first = ("|".join(re.escape(marker[:end]) for marker in ordered) or "(?!)" for end in (None, 1))
    return re.compile(whole), re.compile(first), max(map(len, markers), default=0)
