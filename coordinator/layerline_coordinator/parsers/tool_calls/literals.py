"""Reads a literal of JSON, of Python or of Gemma's syntax, and writes it as JSON."""

import json
import re
import sys
from collections.abc import Sequence

from layerline_coordinator.parsers.cursor import Cursor, Sink, Wait
from layerline_coordinator.structured_output.argument_syntax import (
    ESCAPED_QUOTES,
    INTEGER,
    NUMBER,
    PUNCTUATION,
    WORDS,
)
from layerline_coordinator.structured_output.markup import MAX_KEY_CHARACTERS

MAX_DEPTH = 100
_SCALAR = re.compile(r"[A-Za-z0-9.+-]+")
_BARE_KEY = re.compile(f'[^<>"\n{re.escape(PUNCTUATION)}]+')
_HEX = re.compile("[0-9a-fA-F]+")
_DIGITS = {"x": 2, "u": 4, "U": 8}
_ESCAPES = {"'": "'", "\n": "", **{char: f"\\{char}" for char in '"\\/bfnrt'}}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}


def escaped(text: str) -> str:
    """Returns text as it stands between JSON's quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class LiteralReader:
    """Reads literals, in which any of `quotes` and of the usual ones may enclose a string."""

    def __init__(self, cursor: Cursor, quotes: Sequence[str]) -> None:
        self._cursor = cursor
        self.quotes = (*quotes, *ESCAPED_QUOTES)

    def value(self, write: Sink, depth: int = 0) -> Wait[str]:
        """Returns the next value's type, or "" if it is malformed. The cursor holds what was consumed."""
        cursor = self._cursor
        if quote := (yield from cursor.take(*self.quotes)):
            write('"')
            closed = yield from self.string(quote, write)
            write('"')
            return "string" if closed else ""
        if opener := (yield from cursor.take(*_CLOSERS)):
            whole = depth < MAX_DEPTH and (yield from self._container(opener, write, depth + 1))
            return "" if not whole else "object" if opener == "{" else "array"
        word = yield from cursor.word(_SCALAR)
        write(WORDS.get(word, word))
        if word in WORDS:
            return "null" if WORDS[word] == "null" else "boolean"
        return "integer" if re.fullmatch(INTEGER, word) else "number" if re.fullmatch(NUMBER, word) else ""

    def string(self, quote: str, write: Sink) -> Wait[bool]:
        """Writes a string's characters, from after its quote. Returns whether the closing quote came."""
        cursor = self._cursor

        def characters(text: str) -> None:
            cursor.hold(text)
            write(escaped(text))

        stops = [quote, "\\"] if quote in ESCAPED_QUOTES else [quote]
        while found := (yield from cursor.until(stops, characters)):
            yield from cursor.take(found)
            if found != quote:
                write((yield from self._escape()))
            elif quote == "'" and (yield from cursor.peek()).isalnum():
                write(quote)  # It is an apostrophe, which some templates do not escape.
            else:
                return True
        return False

    def _escape(self) -> Wait[str]:
        """Returns the JSON for what follows a backslash. As in Python, an unknown escape is itself."""
        cursor, mark = self._cursor, self._cursor.mark()
        if char := (yield from cursor.take(*_ESCAPES)):
            return _ESCAPES[char]
        if char := (yield from cursor.take(*_DIGITS)):
            digits = yield from cursor.word(_HEX, _DIGITS[char])
            if len(digits) == _DIGITS[char] and (code := int(digits, 16)) <= sys.maxunicode:
                return json.dumps(chr(code))[1:-1]
        cursor.rewind(mark)
        return "\\\\"

    def _container(self, opener: str, write: Sink, depth: int) -> Wait[bool]:
        cursor, is_object, comma = self._cursor, opener == "{", ""
        write("{" if is_object else "[")
        while not (yield from cursor.expect(_CLOSERS[opener])):
            write(comma)
            if is_object and not (yield from self._key(write)):
                return False
            if not (yield from self.value(write, depth)):
                return False
            if not (yield from cursor.expect(",")) and not (yield from cursor.sees(_CLOSERS[opener])):
                return False
            comma = ", "
        write("}" if is_object else "]")
        return True

    def _key(self, write: Sink) -> Wait[bool]:
        cursor = self._cursor
        if (yield from cursor.sees(*self.quotes)):
            found = yield from self.value(write)
        else:
            found = (yield from cursor.word(_BARE_KEY, MAX_KEY_CHARACTERS)).strip()
            write(f'"{escaped(found)}"')
        write(": ")
        if not (found and (yield from cursor.expect(":"))):
            return False
        yield from cursor.spaces()
        return True
