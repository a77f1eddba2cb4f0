"""Derives the syntax of arguments that are not JSON, from calls with no, one and two of them."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from layerline_coordinator.parsers.derivation.prober import FIRST_KEY, NUMBER, SECOND_KEY, STRING, Underivable
from layerline_coordinator.structured_output.argument_syntax import ESCAPED_QUOTES, KINDS, ArgumentSyntax
from layerline_coordinator.structured_output.markup import HOLE, KEY, MARKER, VALUE, common_end, common_start

_AWKWARD = f"{STRING}<&\n{STRING}"
# Each of these values may have a lead of its own. The expression matches the value as it may be written.
_OTHER_KINDS: Mapping[str, tuple[Any, str]] = {
    "boolean": (True, "[Tt]rue"),
    "null": (None, "null|None"),
    "array": ([NUMBER], rf"\[\s*{VALUE}\s*\]"),
    "object": ({SECOND_KEY: NUMBER}, rf"\{{[^{{}}]*{VALUE}\s*\}}"),
}


def derive_syntax(written: Callable[[dict[str, Any]], str]) -> tuple[ArgumentSyntax, str]:
    """Returns the syntax, and the pattern of an argument that is a string. `written` renders one call."""
    bare, one = written({}), written({FIRST_KEY: STRING})
    after = common_end(bare, one)
    before = common_start(bare.removesuffix(after), one.removesuffix(after))

    def argument(arguments: dict[str, Any]) -> str:
        text = written(arguments)
        return text[len(before) : len(text) - len(after)] if text.startswith(before) else ""

    string, number = argument({FIRST_KEY: STRING}), argument({FIRST_KEY: NUMBER})
    pair = argument({FIRST_KEY: STRING, SECOND_KEY: STRING})
    separator = pair[len(string) : -len(string)]
    shape = re.compile(f"[^{VALUE}]*{KEY}[^{VALUE}]*[^{KEY}]{VALUE}[^{VALUE}]*")
    if pair != string + separator + string or not (shape.fullmatch(string) and shape.fullmatch(number)):
        raise Underivable("each argument must have its key and then its value")
    if set(HOLE.findall(pair + number)) != {KEY, VALUE} or HOLE.search(separator):
        raise Underivable("an argument repeats a part of its call")
    (string_lead, string_end), (lead, end) = string.split(VALUE), number.split(VALUE)
    quote = string_end.removesuffix(end)
    if not (string_end.endswith(end) and string_lead.endswith(quote) and (quote or MARKER.search(end))):
        raise Underivable("nothing marks the end of a string")
    if re.search(rf"{KEY}\s*\w", lead):
        raise Underivable("nothing marks the end of a key")
    leads = dict.fromkeys(KINDS, lead) | {"string": string_lead.removesuffix(quote)}
    if leads["string"] != lead:
        for kind, (value, spelling) in _OTHER_KINDS.items():
            found = re.fullmatch(f"(?s)(.*)(?:{spelling}){re.escape(end)}", argument({FIRST_KEY: value}))
            leads[kind] = found[1] if found else lead
    syntax = ArgumentSyntax(leads, end, separator, raw_strings=not quote, quotes=[quote or '"'])

    def value_text(value: Any, kind: str) -> str:
        return argument({FIRST_KEY: value}).removeprefix(leads[kind]).removesuffix(end)

    syntax = _with_nesting(syntax, value_text({SECOND_KEY: STRING}, "object"), value_text([STRING], "array"))
    return (syntax if quote else _with_guard(syntax, value_text(_AWKWARD, "string"))), string


def _with_nesting(syntax: ArgumentSyntax, mapping: str, items: str) -> ArgumentSyntax:
    """Adds how values nest, from the patterns of an object and an array that each have one string."""
    string = syntax.leads["string"] + VALUE + syntax.end
    if mapping == string:
        first, *others = map(re.escape, string.split(KEY))
        if found := re.fullmatch(first + r"(\w+)" + r"(?:\1)".join(others), items):
            return replace(syntax, item=found[1])
    entry = re.fullmatch(rf"\{{\s*(\S*){KEY}\1\s*:\s*(\S+){VALUE}\2\s*\}}", mapping)
    item = re.fullmatch(rf"\[\s*(\S+){VALUE}\1\s*\]", items)
    if not (entry and item):
        raise Underivable("objects and arrays must be literals, or be nested like the arguments")
    quotes = {entry[2], item[1], *([] if syntax.raw_strings else syntax.quotes)}
    quotes |= {'"'} if quotes & set(ESCAPED_QUOTES) else set()
    return replace(syntax, quotes=sorted(quotes), bare_keys=not entry[1])


def _with_guard(syntax: ArgumentSyntax, awkward: str) -> ArgumentSyntax:
    """Adds what encloses a raw string that has markup in it. One that is escaped could not be read back."""
    opener, found, closer = awkward.partition(_AWKWARD.replace(STRING, VALUE))
    if not found or bool(opener) != bool(closer):
        raise Underivable(f"it escapes a string as {json.dumps(HOLE.sub('a', awkward)):.60}")
    return replace(syntax, guard=(opener, closer) if opener else ())
