"""Reads a call's arguments in an `ArgumentSyntax`, and streams them as JSON."""

from typing import NamedTuple

from layerline_coordinator.interface.output_format import Tool
from layerline_coordinator.parsers.cursor import Sink, Wait
from layerline_coordinator.parsers.layout import CallLayout
from layerline_coordinator.parsers.patterns import follows, holes_with_key, match
from layerline_coordinator.parsers.streaming_parser import ParserState
from layerline_coordinator.parsers.tool_calls.literals import MAX_DEPTH, LiteralReader, escaped
from layerline_coordinator.structured_output.argument_syntax import ArgumentSyntax
from layerline_coordinator.structured_output.arguments.value_types import Allowed, Path, ValueTypes
from layerline_coordinator.structured_output.markup import HOLE, KEY, TAG, atoms, trailing_space, units

_EMPTY = {"array": "[]", "object": "{}", "null": "null"}


class _Lead(NamedTuple):
    """Holds what an argument's lead has said."""

    key: str
    types: frozenset[str]


class ArgumentReader:
    """Reads the arguments of one call. What it has written is always the start of a valid JSON object.

    A string is passed on as it arrives, and any other value when it is whole, since a value that turns out
    to be malformed is passed on as a string. Arguments that were cut off are left open.
    """

    def __init__(self, state: ParserState, layout: CallLayout, syntax: ArgumentSyntax, tool: Tool) -> None:
        closers = [layout.tail + (layout.link or ""), layout.tail + layout.closer]
        # If the turn ends with this, the model has only forgotten to end its last argument.
        self._last = [closers[1].rstrip()] if closers[1].strip() and not state.enforced else []
        self._state, self._cursor, self._syntax = state, state.cursor, syntax
        self._types = ValueTypes(tool.parameters)
        self._literals = LiteralReader(state.cursor, syntax.quotes)
        self._holes = holes_with_key(syntax.not_in_keys)
        self._leads: dict[str, frozenset[str]] = {}
        for kind, lead in syntax.leads.items():
            types = {kind, "integer"} if kind == "number" else {kind}
            self._leads[lead] = self._leads.get(lead, frozenset()) | types
        if not syntax.raw_strings:  # A model may quote a key, as it does in a nested object.
            self._leads |= {
                lead.replace(KEY, quote + KEY + quote): types
                for lead, types in self._leads.items()
                for quote in (*syntax.quotes, '"')
                if lead.lstrip().startswith(KEY)
            }
        self._tail = layout.tail
        # The start of an unfinished tag, such as `<invoke name="`, is only told from a lead by its word.
        starts = [atoms(closer) for closer in closers if closer.strip()]
        firsts = ["".join(start[: 1 + (start[0] == "<")]) for start in starts]
        tags = [
            unit for closer in closers for unit in units(closer) if TAG.match(unit) and not HOLE.search(unit)
        ]
        lead = syntax.leads["string"].lstrip()
        self._closers = [text for text in dict.fromkeys([*firsts, *tags]) if not lead.startswith(text)]

    def read(self) -> Wait[None]:
        """Reads up to the end of the last argument that is well formed."""
        cursor, write, comma = self._cursor, self._state.arguments, ""
        whole: bool | None
        write("{")
        while lead := (yield from self._lead()):
            key = f'{comma}"{escaped(lead.key)}": '
            if self._syntax.raw_strings:
                cursor.release()
                write(key)
                whole = yield from self._raw_value(lead, (lead.key,), write)
            elif (whole := (yield from self._literal_value(lead, key))) is None:
                cursor.rewind(0)
                break
            cursor.release()
            if not whole and cursor.cut:
                return
            comma = ", "
        separator = self._syntax.separator.strip()
        if separator and self._tail.strip() and (yield from follows(cursor, separator + self._tail)):
            yield from match(cursor, separator)  # It is a comma after the last argument.
        # If it took the end of the text to rule out a further argument, one may have been cut off.
        write("" if cursor.cut else "}")

    def _lead(self) -> Wait[_Lead | None]:
        """Consumes any separator and the next argument's lead, or else nothing."""
        cursor, mark = self._cursor, self._cursor.mark()
        yield from match(cursor, self._syntax.separator)
        if not (yield from self._at_closer()):
            for lead, types in self._leads.items():
                if found := (yield from match(cursor, lead, self._holes)):
                    yield from cursor.take(trailing_space(lead))
                    return _Lead(found[KEY], types)
        cursor.rewind(mark)
        return None

    def _at_closer(self) -> Wait[bool]:
        cursor, mark = self._cursor, self._cursor.mark()
        yield from cursor.spaces()
        found = yield from cursor.sees(*self._closers)
        cursor.rewind(mark)
        return bool(found)

    def _literal_value(self, lead: _Lead, key: str) -> Wait[bool | None]:
        """Reads a value that shows its own type. Returns whether it was whole, or None if malformed."""
        cursor, write = self._cursor, self._state.arguments
        yield from cursor.spaces()
        if quote := (yield from cursor.take(*self._literals.quotes)):
            write(f'{key}"')
            whole = yield from self._literals.string(quote, write)
            write('"' if whole or not cursor.cut else "")
        else:
            pieces = [key]
            if not (whole := bool((yield from self._literals.value(pieces.append)))):
                return None
            write("".join(pieces))
        yield from match(cursor, self._syntax.end.replace(KEY, lead.key))
        return whole

    def _raw_value(self, lead: _Lead, path: Path, write: Sink) -> Wait[bool]:
        """Reads a value as the type that the schema asks for, and its end. Returns whether that came."""
        allowed = self._types.at(path)
        allowed = allowed._replace(types=allowed.types & lead.types or allowed.types)
        end = self._syntax.end.replace(KEY, lead.key)
        if allowed.types != {"string"}:
            nests = self._syntax.item and len(path) < MAX_DEPTH and allowed.types & {"array", "object"}
            if nests and (whole := (yield from self._nested(allowed, path, end, write))) is not None:
                return whole
            if text := (yield from self._typed(allowed, end)):
                write(text)
                return True
        write('"')
        whole = yield from self._raw_string(end, lambda text: write(escaped(text)))
        write('"' if whole or not self._cursor.cut else "")
        return whole

    def _typed(self, allowed: Allowed, end: str) -> Wait[str]:
        """Consumes a literal and the end, and returns the JSON. If the value is a string it returns ""."""
        cursor, mark, pieces = self._cursor, self._cursor.mark(), list[str]()
        # Where a string is allowed too, only the exact spelling of another allowed type is no string.
        exact = "string" in allowed.types
        if not exact:
            yield from cursor.spaces()
        first = yield from cursor.peek()
        # Text in parentheses is a tuple only where it cannot be a string.
        opens = "string" if first in "\"'(" else {"[": "array", "{": "object"}.get(first)
        if not exact or opens is None or opens in allowed.types - {"string"}:
            kind = yield from self._literals.value(pieces.append)
            text = cursor.held_since(mark)
            fits = kind in allowed.types - {"string"} and not (text in allowed.strings or end.strip() in text)
            if not kind and not exact and not text.strip():
                kind = next((name for name in _EMPTY if name in allowed.types), "")
                pieces = [_EMPTY.get(kind, "")]
            if not exact:
                yield from cursor.spaces()
            if kind and (fits or not exact) and (yield from self._ends(end)):
                return "".join(pieces)
            if kind and not exact and (yield from self._lacks_end()):
                return "".join(pieces)
        cursor.rewind(mark)
        return ""

    def _nested(self, allowed: Allowed, path: Path, end: str, write: Sink) -> Wait[bool | None]:
        """Reads an array or object whose parts are written like arguments, or returns None if none begins."""
        cursor, count = self._cursor, 0
        # A grammar keeps a string only from beginning exactly as a lead does.
        if (
            self._state.enforced
            and "string" in allowed.types
            and not (yield from cursor.sees(self._syntax.before_key))
        ):
            return None
        if not (lead := (yield from self._lead())):
            return None
        is_array = "array" in allowed.types and (
            lead.key == self._syntax.item or "object" not in allowed.types
        )
        write("[" if is_array else "{")
        while lead:
            cursor.release()
            write((", " if count else "") + ("" if is_array else f'"{escaped(lead.key)}": '))
            if not (yield from self._raw_value(lead, (*path, count if is_array else lead.key), write)):
                break
            lead, count = (yield from self._lead()), count + 1
        whole = (yield from match(cursor, end)) is not None
        cursor.release()
        write("" if not whole and cursor.cut else "]" if is_array else "}")
        return whole

    def _raw_string(self, end: str, write: Sink) -> Wait[bool]:
        cursor, guard = self._cursor, self._syntax.guard
        if guard and (yield from cursor.take(guard[0])):
            end = guard[1] + end
        cursor.release()
        while found := (yield from cursor.until([end.rstrip(), end.strip(), *self._last], write)):
            if (yield from self._ends(end)) or (found in self._last and (yield from self._ends_turn(found))):
                return True
            write((yield from cursor.take((yield from cursor.peek()))))
            cursor.release()
        return False

    def _ends(self, end: str) -> Wait[bool]:
        """Consumes an argument's end, unless what follows shows it to be part of the value, as in XML."""
        cursor, mark = self._cursor, self._cursor.mark()
        if not (yield from cursor.take(end.rstrip(), end.strip())):
            return False
        if self._syntax.item or (yield from self._at_closer()) or (yield from self._continues()):
            return True
        cursor.rewind(mark)
        return False

    def _lacks_end(self) -> Wait[bool]:
        """Returns whether another argument or the call's end comes where this argument's end should."""
        syntax = self._syntax
        if syntax.item or self._state.enforced:
            return False
        for lead in self._leads:
            if (yield from follows(self._cursor, syntax.separator + lead, self._holes)):
                return True
        return bool(self._tail.strip()) and (yield from follows(self._cursor, self._tail))

    def _ends_turn(self, text: str) -> Wait[bool]:
        """Returns whether nothing but the text comes before the end. It consumes nothing."""
        cursor, mark = self._cursor, self._cursor.mark()
        yield from cursor.take(text)
        yield from cursor.spaces()
        is_last = not (yield from cursor.peek())
        cursor.rewind(mark)
        return is_last

    def _continues(self) -> Wait[bool]:
        """Returns whether another argument comes next, or the text ends before anything else is whole."""
        cursor, syntax = self._cursor, self._syntax
        start = syntax.separator + syntax.before_key
        if (yield from follows(cursor, start)):
            return True
        mark = cursor.mark()
        yield from cursor.spaces()
        for rival in (start.strip(), *self._closers):
            if (yield from cursor.close(rival)):
                break
        ended = not (yield from cursor.peek())
        cursor.rewind(mark)
        return ended
