"""Reads a call that is written as one JSON object, with a name and arguments."""

import json
from collections.abc import Sequence

from layerline_coordinator.parsers.cursor import Wait
from layerline_coordinator.parsers.streaming_parser import ParserState

# Models mix up the two.
_ARGUMENTS = ('"arguments"', '"parameters"')
_LABELS = ('"id"', '"type"')


def read_object(turn: ParserState, stops: Sequence[str]) -> Wait[bool]:
    """Whether it was a call. If not, it has become content, with whatever the cursor held."""
    if (yield from turn.cursor.expect("{")):
        return (yield from read_members(turn, stops))
    turn.flush_held_as_content()
    return False


def read_members(turn: ParserState, stops: Sequence[str], name: str | None = None) -> Wait[bool]:
    """The same, from a key inside the object."""
    cursor = turn.cursor
    arguments = None
    while True:
        yield from cursor.spaces()
        key = yield from cursor.take('"name"', *_ARGUMENTS, *_LABELS)
        if not key or not (yield from cursor.expect(":")):
            break
        yield from cursor.spaces()
        if key in _LABELS:
            yield from cursor.value(stops)
        elif key == '"name"':
            if name is not None or (name := _string((yield from cursor.value(stops)))) not in turn.callable:
                break
        elif arguments is not None:
            break
        elif name is not None and (yield from cursor.sees("{")):
            turn.call(name)
            yield from cursor.nested(stops, turn.arguments)
            yield from _read_end(turn, stops)
            return True
        elif (arguments := _as_object((yield from cursor.value(stops)))) is None:
            break
        if (yield from cursor.expect("}")):
            if name is None:
                turn.flush_held_as_content()
            else:
                turn.call(name, arguments or "{}")
            return name is not None
        if not (yield from cursor.take(",")):
            break
    yield from give_up(turn, stops)
    return False


def give_up(turn: ParserState, stops: Sequence[str]) -> Wait[None]:
    """Makes content of the object that the cursor is in."""
    turn.flush_held_as_content()
    yield from turn.cursor.nested(stops, turn.content.write, depth=1)


def _read_end(turn: ParserState, stops: Sequence[str]) -> Wait[None]:
    cursor = turn.cursor
    while (yield from cursor.expect(",")):
        yield from cursor.spaces()
        if not ((yield from cursor.close('"id"')) or (yield from cursor.close('"type"'))):
            yield from give_up(turn, stops)
            return
        yield from cursor.expect(":")
        yield from cursor.value(stops)
    yield from cursor.take("}")
    cursor.release()


def _string(text: str) -> str | None:
    try:
        value: str | None = json.loads(text) if text.startswith('"') else None
        if value:
            value.encode()  # an escape can spell half a character
    except ValueError:
        return None
    return value


def _as_object(text: str) -> str | None:
    """Some models quote their arguments, as OpenAI's API does."""
    if text in ("null", '""'):
        return "{}"
    text = _string(text) or text
    return text if text.lstrip().startswith("{") else None
