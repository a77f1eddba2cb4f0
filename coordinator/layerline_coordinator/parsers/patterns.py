"""Matches patterns against a model's text, whatever white space it puts between their pieces."""

import re
from collections.abc import Mapping
from typing import TypeAlias

from layerline_coordinator.parsers.cursor import Cursor, Wait
from layerline_coordinator.structured_output.markup import ID, INDEX, KEY, MAX_KEY_CHARACTERS, NAME, atoms

Holes: TypeAlias = Mapping[str, re.Pattern[str]]

_WORD = re.compile(r"[\w.:-]+")
_HOLES: Holes = {NAME: _WORD, ID: _WORD, INDEX: re.compile("[0-9]+")}


def holes_with_key(not_in_keys: str) -> Holes:
    return {**_HOLES, KEY: re.compile(f"[^{re.escape(not_in_keys)}]+")}


def match(cursor: Cursor, pattern: str, holes: Holes = _HOLES) -> Wait[dict[str, str] | None]:
    """Consumes the pattern and returns the texts of its holes, or consumes nothing and returns None."""
    mark, found, pieces = cursor.mark(), {}, atoms(pattern)
    for at, piece in enumerate(pieces):
        yield from cursor.spaces()
        if piece in holes:
            text = found[piece] = yield from _hole(cursor, holes[piece], "".join(pieces[at + 1 : at + 2]))
        else:
            text = yield from cursor.take(piece)
        if not text:
            cursor.rewind(mark)
            return None
    return found


def follows(cursor: Cursor, pattern: str, holes: Holes = _HOLES) -> Wait[bool]:
    """Returns whether the pattern comes next, and consumes nothing."""
    mark = cursor.mark()
    found = yield from match(cursor, pattern, holes)
    cursor.rewind(mark)
    return found is not None


def skip(cursor: Cursor, pattern: str) -> Wait[None]:
    """Consumes those pieces of a closing pattern that come. Models leave some out, or are cut off."""
    for piece in atoms(pattern):
        mark = cursor.mark()
        yield from cursor.spaces()
        if not (yield from cursor.word(_HOLES[piece]) if piece in _HOLES else cursor.close(piece)):
            cursor.rewind(mark)


def _hole(cursor: Cursor, characters: re.Pattern[str], following: str) -> Wait[str]:
    """Consumes a hole's text. It stops before the last `following`, as a name does in `functions.NAME:0`."""
    mark = cursor.mark()
    text = yield from cursor.word(characters, MAX_KEY_CHARACTERS)
    if following and following[0] in text and not (yield from cursor.sees(following)):
        cursor.rewind(mark)
        text = yield from cursor.word(characters, text.rindex(following[0]))
    # Where a key is expected, a slash begins a closing tag.
    return "" if text.startswith("/") else text.strip()
