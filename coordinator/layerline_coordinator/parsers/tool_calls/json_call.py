"""Reads a call that is written as one JSON object, with a name and arguments."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from layerline_coordinator.parsers.cursor import Wait
from layerline_coordinator.parsers.layout import ObjectKeys
from layerline_coordinator.parsers.streaming_parser import ParserState


class ObjectSyntax(NamedTuple):
    """Holds the keys of a call's object, in their quotes, and the tags at which malformed JSON ends."""

    name: str
    arguments: Sequence[str]
    labels: Sequence[str]  # Their values are passed over.
    stops: Sequence[str]

    @classmethod
    def of(cls, keys: ObjectKeys, stops: Sequence[str]) -> "ObjectSyntax":
        """Adds the usual keys to the template's, since models mix them up."""
        arguments = {keys.arguments, "arguments", "parameters"} - {keys.name, *keys.others}
        labels = {*keys.others, "id", "type"} - {keys.name, keys.arguments}
        return cls(quoted(keys.name), sorted(map(quoted, arguments)), sorted(map(quoted, labels)), stops)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def read_object(state: ParserState, syntax: ObjectSyntax) -> Wait[bool]:
    """Parses an object, and returns whether it was a tool call.

    If it was not, it has become content, along with whatever the cursor held.
    """
    if (yield from state.cursor.expect("{")):
        return (yield from read_members(state, syntax))
    state.flush_held_as_content()
    return False


def read_members(state: ParserState, syntax: ObjectSyntax, name: str | None = None) -> Wait[bool]:
    """Does what `read_object` does, starting from a key inside the object."""
    cursor, stops = state.cursor, syntax.stops
    arguments = None
    while True:
        yield from cursor.spaces()
        key = yield from cursor.take(syntax.name, *syntax.arguments, *syntax.labels)
        if not key or not (yield from cursor.expect(":")):
            break
        yield from cursor.spaces()
        if key in syntax.labels:
            yield from cursor.value(stops)
        elif key == syntax.name:
            if name is not None or (name := _string((yield from cursor.value(stops)))) not in state.callable:
                break
        elif arguments is not None:
            break
        elif name is not None and (yield from cursor.sees("{")):
            state.call(name)
            yield from cursor.nested(stops, state.arguments, mend=True)
            yield from _read_end(state, syntax)
            return True
        elif (arguments := _as_object((yield from cursor.value(stops)))) is None:
            break
        if (yield from cursor.expect("}")):
            if name is None:
                state.flush_held_as_content()
            else:
                state.call(name, arguments or "{}")
            return name is not None
        if not (yield from cursor.take(",")):
            break
    yield from give_up(state, stops)
    return False


def give_up(state: ParserState, stops: Sequence[str]) -> Wait[None]:
    """Makes content of the object that the cursor is in."""
    state.flush_held_as_content()
    yield from state.cursor.nested(stops, state.content.write, depth=1)


def _read_end(state: ParserState, syntax: ObjectSyntax) -> Wait[None]:
    """Consumes the rest of a call's object after its arguments."""
    cursor, stops = state.cursor, syntax.stops
    while (yield from cursor.expect(",")):
        yield from cursor.spaces()
        for label in syntax.labels:
            if (yield from cursor.close(label)):
                break
        else:
            yield from give_up(state, stops)
            return
        yield from cursor.expect(":")
        yield from cursor.value(stops)
    yield from cursor.take("}")
    cursor.release()


def _string(text: str) -> str | None:
    """Returns the value of a JSON string, or None if the text is not a valid one."""
    try:
        value: str | None = json.loads(text) if text.startswith('"') else None
        if value:
            value.encode()  # This raises if an escape spelled half a character.
    except ValueError:
        return None
    return value


def _as_object(text: str) -> str | None:
    """Returns the text of the arguments' object, or None. Some models quote it, as OpenAI's API does."""
    if text in ("null", '""'):
        return "{}"
    text = _string(text) or text
    return text if text.lstrip().startswith("{") else None
