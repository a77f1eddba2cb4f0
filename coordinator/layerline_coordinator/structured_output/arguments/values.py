"""Writes the rules for single values that are neither arrays nor objects: as literals, or as raw text."""

import json
from collections.abc import Collection, Iterator, Sequence

from layerline_coordinator.structured_output.argument_syntax import INTEGER, NUMBER, WORDS, ArgumentSyntax
from layerline_coordinator.structured_output.arguments.alternatives import Alternative
from layerline_coordinator.structured_output.arguments.strings import regex, string_demands, without
from layerline_coordinator.structured_output.grammar_builder import TEXT, GrammarBuilder, either, literal
from layerline_coordinator.structured_output.markup import KEY

_NUMERIC = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = {
    "string": ("pattern", "format", "minLength", "maxLength"),
    "integer": _NUMERIC,
    "number": _NUMERIC,
}
_UNRESTRICTING = {"type", "title", "description", "default"}
_UNESCAPED = r"[^'\\]"
# A raw text that begins like a value of one of these types is read as that, if the schema allows the type.
_READ_AS = {
    **dict.fromkeys(["integer", "number"], "/-?[0-9](?s:.*)/"),
    "boolean": "/true|false|True|False/",
    "null": "/null|None/",
    "array": r"/[\[(](?s:.*)/",
    "object": r"/\{(?s:.*)/",
}


class ScalarRules:
    """Matches strings, numbers, booleans and null in one syntax."""

    def __init__(self, grammar: GrammarBuilder, syntax: ArgumentSyntax) -> None:
        self._grammar, self._syntax = grammar, syntax
        self._json: dict[str, str] = {}

    def as_literal(self, value: Alternative) -> str:
        if value.type == "string":
            return either(self._quoted(value, quote) for quote in self._syntax.quotes)
        return _plain(value) or self._as_json(value)

    def raw_string(
        self, string: Alternative, others: Sequence[Alternative], rivals: Collection[str], end: str, key: str
    ) -> str:
        """Matches a string with no quotes, and the `end` after it.

        The parser takes the text for one of the types in `rivals` if it can, so the string must not look
        like any that `others`, the value's other alternatives, restrict. Those that they do not restrict
        join the string's terminal, or the lexer would follow the string and never go back to them.
        """
        demands, guard = string_demands(string), self._syntax.guard
        free = {other.type for other in others if _is_free(other)}
        options = []
        if guard:
            guarded = self._delimited(string, demands, guard[1])
            options.append(f"{literal(guard[0])} {guarded} {self.text(end, key)}")
        if string.values is None:
            restricted = set(rivals) - free - ({"integer"} if "number" in free else set())
            demands += [f"~{_READ_AS[name]}" for name in sorted(restricted & _READ_AS.keys())]
            nested = self._syntax.item and self._syntax.before_key
            starts = [*guard[:1], *([nested] if nested and {"array", "object"} & set(rivals) else [])]
            demands += [f"~({literal(start)} {TEXT})" for start in starts]
        body = either([" & ".join([TEXT, *demands]), *filter(None, map(_plain, others))])
        return either([*options, self._delimited(string, [body], end, key)])

    def text(self, pattern: str, key: str) -> str:
        """Matches a pattern of the syntax. The key is a client's text, and never a control token."""
        return self._grammar.pattern(pattern, lambda _: literal(key))

    def _delimited(self, string: Alternative, demands: Sequence[str], end: str, key: str = "") -> str:
        """Matches a text that meets the demands and does not contain the end, and then that end.

        llguidance fails if only a control token can come next while its lexer still expects more, as it
        does of an intersection that has just run out. So a terminal is lazy if it can be, and a string that
        has several demands to intersect may also spell the end out.
        """
        grammar, spelled, plain = self._grammar, end.replace(KEY, key), self._grammar.before_control(end)
        body = grammar.terminal(" & ".join([TEXT, *demands, without(spelled.strip())]))
        options = []
        if (
            plain == end
            or sum(len(string.all(keyword)) for keyword in ("pattern", "format", "maxLength")) > 1
        ):
            options.append(grammar.decisive(f"{body} {literal(spelled)}"))
        if plain != end:
            text = grammar.terminal(f"{body} {literal(plain.replace(KEY, key))}") if plain else body
            options.append(f"{text} {self.text(end[len(plain) :], key)}")
        return either(options)

    def _quoted(self, string: Alternative, quote: str) -> str:
        if quote == '"':
            return self._as_json(string)
        demands = string_demands(string)
        if quote != "'":
            return f"{self._grammar.marker(quote)} {self._delimited(string, demands, quote)}"
        # Demands are on the characters that escapes stand for, so a string with any has no escapes.
        characters = f"/{_UNESCAPED}*/" if demands else rf"""/({_UNESCAPED}|\\[\\'"nrt])*/"""
        return self._grammar.terminal(f'''"'" ({" & ".join([characters, *demands])}) "'"''')

    def _as_json(self, value: Alternative) -> str:
        """Leaves a string or a number to llguidance, which knows all their keywords."""
        demands = list(_demands(value)) + ([] if value.values is None else [{"enum": value.values}])
        schema = {"type": value.type, "x-guidance": {"whitespace_flexible": False}}
        text = json.dumps(schema | {"allOf": demands} if demands else schema)
        if text not in self._json:
            self._json[text] = self._grammar.rule(f"%json {text}")
        return self._json[text]


def _demands(value: Alternative) -> Iterator[dict[str, object]]:
    for schema in value.schemas:
        if own := {
            keyword: schema[keyword] for keyword in _KEYWORDS.get(value.type, ()) if keyword in schema
        }:
            yield own


def _is_free(value: Alternative) -> bool:
    """Returns whether every value of the alternative's type is allowed."""
    if value.type in ("array", "object"):
        return value.values is None and all(schema.keys() <= _UNRESTRICTING for schema in value.schemas)
    return value.values is None and not any(_demands(value))


def _plain(value: Alternative) -> str | None:
    """Returns the terminal for booleans, null or unrestricted numbers, and None for all else."""
    if value.type in ("boolean", "null"):
        listed = value.values or ([None] if value.type == "null" else [True, False])
        return either(literal(word) for word, meaning in WORDS.items() if json.loads(meaning) in listed)
    if value.type in ("integer", "number") and _is_free(value):
        return regex(INTEGER if value.type == "integer" else NUMBER)
    return None
