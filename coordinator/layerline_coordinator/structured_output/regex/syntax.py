"""Parses a JSON Schema's `pattern`, which is in JavaScript's syntax, or in practice in Python's."""

import re
from typing import Literal, NamedTuple, TypeAlias

_TOKEN = re.compile(
    r"\[\^?(?:\\.|[^\]\\])*\]|\((?:\?(?:[:=!]|<[=!]|P?<\w+>))?"
    r"|\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[pP]\{[^}]*\}|.)|.",
    re.DOTALL,
)
_QUANTIFIER = re.compile(r"(?:([*+?])|\{(\d{1,6})(,?)(\d{0,6})\})\??")
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_ANCHORS = {"^": "^", r"\A": "^", "$": "$", r"\Z": "$", r"\z": "$", r"\b": "b", r"\B": "B"}


class Unenforceable(ValueError):
    """A pattern, or a part of a schema, cannot be made into a grammar."""


class Atom(NamedTuple):
    """Matches one character."""

    source: str


class Anchor(NamedTuple):
    """Matches the start (^), the end ($), a word's edge (b) or no such edge (B)."""

    kind: str


class Repeat(NamedTuple):
    """Matches its body several times."""

    body: "Node"
    least: int
    most: int | None


class Group(NamedTuple):
    """Matches any of its branches, or only looks whether one would match."""

    branches: list[list["Node"]]
    looks: Literal["", "ahead", "behind"] = ""
    negated: bool = False
    span: tuple[int, int] = (0, 0)  # It locates the group in the pattern, with its parentheses.


Node: TypeAlias = Atom | Anchor | Repeat | Group


def parse_pattern(pattern: str) -> Group:
    """Returns the pattern's tree. Raises `Unenforceable` for bad syntax, flags and other extensions."""
    branches, end = _branches(pattern, 0)
    if end < len(pattern):
        raise Unenforceable("it closes a group that it has not opened")
    return Group(branches)


def _branches(pattern: str, at: int) -> tuple[list[list[Node]], int]:
    """Parses up to a closing parenthesis or the end, and returns the branches and that position."""
    branches: list[list[Node]] = [[]]
    while (found := _TOKEN.match(pattern, at)) and found[0] != ")":
        token, start, at = found[0], at, found.end()
        node: Node
        if token == "|":
            branches.append([])
            continue
        if token[0] == "(":
            inner, at = _branches(pattern, at)
            if (at := at + 1) > len(pattern):
                raise Unenforceable("it leaves a group open")
            looks: Literal["", "ahead", "behind"] = (
                "" if token[-1] not in "=!" else "behind" if "<" in token else "ahead"
            )
            node = Group(inner, looks, token[-1] == "!", (start, at))
        elif token in ("*", "+", "?", "[", "\\") or re.fullmatch(r"\\[1-9k]", token):
            raise Unenforceable(f"its {token} at {start} is misplaced, a flag or a back-reference")
        else:
            node = Anchor(_ANCHORS[token]) if token in _ANCHORS else Atom(token)
        if count := _QUANTIFIER.match(pattern, at):
            node, at = Repeat(node, *_counts(count)), count.end()
        branches[-1].append(node)
    return branches, at


def _counts(quantifier: re.Match[str]) -> tuple[int, int | None]:
    sign, least, comma, most = quantifier.groups()
    if sign:
        return _COUNTS[sign]
    return int(least), int(most) if most else None if comma else int(least)
