"""Writes what a schema demands of a string as regular expressions over its own, unescaped characters."""

import re
from collections.abc import Iterable

from llguidance import regex_to_lark

from layerline_coordinator.structured_output.arguments.alternatives import Alternative
from layerline_coordinator.structured_output.grammar_builder import either, literal
from layerline_coordinator.structured_output.json_schema import formats
from layerline_coordinator.structured_output.regex.lookarounds import without_assertions
from layerline_coordinator.structured_output.regex.syntax import Anchor, Atom, Node, Repeat, parse_pattern

_ANY = "(?s:.*)"


def string_demands(string: Alternative) -> list[str]:
    """Returns terminals of Lark that the string must all match. Raises `Unenforceable`."""
    demands = [found_in(pattern) for pattern in string.all("pattern")]
    demands += [regex(formats.UNQUOTED[name]) for name in string.all("format") if name in formats.UNQUOTED]
    least, most = string.bounds("minLength", "maxLength")
    if least or most is not None:
        demands.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
    if string.values is not None:
        demands.append(either(map(literal, string.values)))
    return demands


def regex(pattern: str) -> str:
    """Returns the terminal for whole matches of a regular expression."""
    return f"/{regex_to_lark(pattern, 'dw')}/"


def found_in(pattern: str) -> str:
    """Returns the terminal for the strings in which a schema's `pattern` is found."""
    parsed = parse_pattern(pattern)
    try:
        return regex("|".join(map(_whole, parsed.branches)))
    except _InnerAssertion:
        return regex(without_assertions(parsed)[1:-1])


def without(text: str) -> str:
    """Returns the terminal for all that does not contain the text. It may match half a character."""
    return f"~(/{_ANY}/ {literal(text)} /{_ANY}/)"


def none_of(characters: str) -> str:
    """Returns a regular expression for one character that is not among these, nor a control character."""
    return "[^\\x00-\\x1f" + "".join(f"\\x{{{ord(char):x}}}" for char in characters) + "]"


class _InnerAssertion(Exception):
    """A pattern has an anchor or a look-around elsewhere than at its ends."""


def _whole(branch: list[Node]) -> str:
    starts, ends = branch[:1] == [Anchor("^")], branch[-1:] == [Anchor("$")]
    body = _source(branch[starts : len(branch) - ends])
    return f"{'' if starts else _ANY}(?:{body}){'' if ends else _ANY}"


def _source(nodes: Iterable[Node]) -> str:
    pieces = []
    for node in nodes:
        if isinstance(node, Atom):
            pieces.append(re.escape(node.source) if node.source in "{}" else node.source)
        elif isinstance(node, Repeat):
            pieces.append(
                f"(?:{_source([node.body])}){{{node.least},{'' if node.most is None else node.most}}}"
            )
        elif isinstance(node, Anchor) or node.looks:
            raise _InnerAssertion
        else:
            pieces.append(f"(?:{'|'.join(map(_source, node.branches))})")
    return "".join(pieces)
