"""Writes the text of grammars for llguidance. It compiles nothing."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from itertools import count
from typing import Any

from llguidance import regex_to_lark

from layerline_coordinator.interface.output_format import OutputConstraint, Tool, ToolUse, invalid
from layerline_coordinator.structured_output.argument_syntax import ArgumentSyntax
from layerline_coordinator.structured_output.gbnf import gbnf_to_lark, is_gbnf
from layerline_coordinator.structured_output.markup import HOLE, NAME, TAG

# This is enough white space to indent, and too little for a model to get lost in.
JSON_SPACE = r" |\n[ \t]{0,32}"
TEXT = "/(?s:.*)/"
GAP = r"/[ \n]/?"

_LARK_START = re.compile(r"^[ \t]*[?!]?start\b", re.MULTILINE)
_BOUNDARY = re.compile(rf"(\s+|{TAG.pattern})")
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def literal(text: str) -> str:
    """Returns the Lark expression that matches exactly this text."""
    return json.dumps(text)


def either(options: Iterable[str]) -> str:
    """Returns the Lark expression that matches any one of the options."""
    return f"({' | '.join(options)})"


class GrammarBuilder:
    """Assembles one grammar. Its methods return expressions in Lark, and `finish` returns the whole.

    Each schema or grammar of the user's stays a document of its own, so that its names and references mean
    what they meant alone.
    """

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        longest_first = sorted(controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._rules: list[str] = []
        self._numbers = count()
        self._terminals: dict[str, str] = {}
        self._documents: list[dict[str, Any]] = []
        self._arguments: dict[int, str] = {}

    def rule(self, body: str, options: str = "") -> str:
        """Defines a rule and returns its name."""
        return self.define(self.new_name(), body, options)

    def terminal(self, body: str) -> str:
        """Defines a terminal, in which `&` and `~` may be used, and returns its name."""
        if body not in self._terminals:
            self._terminals[body] = self.define(self.new_name().upper(), body)
        return self._terminals[body]

    def new_name(self) -> str:
        """Returns a name for a rule that is used before it is defined."""
        return f"rule_{next(self._numbers)}"

    def define(self, name: str, body: str, options: str = "") -> str:
        self._rules.append(f"{name}{options}: {body}")
        return name

    def decisive(self, text: str) -> str:
        """Defines a rule that, once it matches, rules out all else that began alike, as the parser does."""
        return self.rule(text, "[lazy]")

    def marker(self, text: str) -> str:
        """Matches a text of the template's, in which the name of a control token stands for the token."""
        pieces = filter(None, self._control.split(text))
        return " ".join(f"<[{self._controls[p]}]>" if p in self._controls else literal(p) for p in pieces)

    def before_control(self, text: str) -> str:
        """Returns a text of the template's up to its first control token."""
        return self._control.split(text, maxsplit=1)[0]

    def pattern(
        self, pattern: str, fill: Callable[[str], str] = literal, *, name: str = NAME, loose: bool = False
    ) -> str:
        """Matches a pattern. `fill` returns the expression for a hole, and `name` is a tool's.

        The lexer never goes back, so patterns that begin alike must be cut alike: at tags and white space.
        If `loose` is set, the white space beside a tag may be left out.
        """
        parts = [
            part
            for text in self._control.split(pattern)
            for part in ([text] if text in self._controls else _BOUNDARY.split(text))
            if part
        ]
        expressions = []
        for at, part in enumerate(parts):
            if part in self._controls:
                expressions.append(self.marker(part))
            elif loose and part.isspace() and any(map(TAG.fullmatch, parts[max(at - 1, 0) : at + 2])):
                expressions.append(f"{literal(part)}?")
            else:
                pieces = filter(None, HOLE.split(part.replace(NAME, name)))
                expressions += [(fill if HOLE.match(piece) else literal)(piece) for piece in pieces]
        return " ".join(expressions)

    def leading(self, marker: str, constraint: OutputConstraint | None) -> str:
        """Matches a marker at a place where the constrained content could begin too.

        Unless that content is JSON, it could even spell the marker, and the spelling then counts as the
        marker.
        """
        options = [self.marker(marker)] if self._control.search(marker) else []
        if not options or (constraint and constraint.kind != "json_schema"):
            options.append(self.decisive(literal(marker)))
        return either(options)

    def through(self, marker: str) -> str:
        """Matches any text and then the marker, as a control token or spelled out.

        The parser cannot tell a control token from its spelling, so either must end the text.
        """
        spelled = self.decisive(f"{TEXT} {literal(marker)}")
        if (plain := self.before_control(marker)) == marker:
            return spelled
        text = self.terminal(f"{TEXT} {literal(plain)}") if plain else TEXT
        return either([spelled, f"{text} {self.marker(marker[len(plain) :])}"])

    def constrained(self, constraint: OutputConstraint) -> str:
        """Matches what the user's schema, regular expression or grammar allows."""
        return self._refer(_document(constraint))

    def arguments(self, tool: Tool, syntax: ArgumentSyntax | None = None) -> str:
        """Matches a tool's arguments, as a JSON object or else in the given syntax."""
        if id(tool) not in self._arguments:
            document = _json(_arguments_schema(tool), strict=tool.strict)
            if syntax:  # `compile_grammar` translates it, in a process whose time is bounded.
                document |= {"syntax": asdict(syntax), "controls": dict(self._controls)}
            self._arguments[id(tool)] = self._refer(document)
        return self._arguments[id(tool)]

    def any_call(self, use: ToolUse, call: Callable[[Tool], str]) -> str:
        """Matches a call of any of the tools. `call` returns the expression for one tool."""
        return self.rule(either(map(call, use.tools)))

    def _refer(self, document: dict[str, Any]) -> str:
        name = f"document_{len(self._documents)}"
        self._documents.append({"name": name, **document})
        return f"@{name}"

    def finish(self, start: str) -> str:
        """Returns the text of the whole grammar, with `start` as its start rule."""
        return _serialized({"lark_grammar": self.lark(start)}, *self._documents)

    def lark(self, start: str) -> str:
        """Returns the rules alone, as one document."""
        return "\n".join([f"start: {start}", *self._rules])


def grammar_of(constraint: OutputConstraint) -> str:
    """Returns the text of a grammar that enforces the constraint on the whole output."""
    return _serialized(_document(constraint))


def _serialized(*documents: dict[str, Any]) -> str:
    try:
        text = json.dumps({"grammars": documents}, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise invalid(f"the schema or grammar cannot be used: {error}") from None
    return text


def _document(constraint: OutputConstraint) -> dict[str, Any]:
    if constraint.kind == "json_schema":
        return _json(constraint.value)
    if not isinstance(constraint.value, str):
        raise invalid(f"a {constraint.kind} must be a string")
    return {
        "lark_grammar": _regex(constraint.value) if constraint.kind == "regex" else _lark(constraint.value)
    }


def _json(schema: Any, *, strict: bool = True) -> dict[str, Any]:
    if schema is False:
        raise invalid("no output can match the schema `false`")
    if schema is not True and not isinstance(schema, Mapping):
        raise invalid("a JSON schema must be an object or a boolean")
    # These replace the schema's own options, which could turn checks off and even redefine the comma.
    options = {
        "x-guidance": {"whitespace_pattern": JSON_SPACE, "lenient": not strict, "coerce_one_of": not strict}
    }
    return {"json_schema": options if schema is True else {**schema, **options}}


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    schema = tool.parameters or _NO_ARGUMENTS
    kinds = schema.get("type", "object")
    if "object" in (kinds if isinstance(kinds, list) else [kinds]):
        return {**schema, "type": "object"}
    if tool.strict:
        raise invalid(f"the parameters of the tool {tool.name!r:.80} must be of the type object")
    return {"type": "object"}


def _regex(pattern: str) -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise invalid("the regex ends in half an escape")  # llguidance would silently drop it.
    try:
        return f"start: /{regex_to_lark(pattern, 'dw')}/" if pattern else 'start: ""'
    except UnicodeError:
        raise invalid("the regex is not valid Unicode") from None


def _lark(text: str) -> str:
    if is_gbnf(text):
        return gbnf_to_lark(text)
    if not _LARK_START.search(text):
        raise invalid("the grammar has neither Lark's rule `start:` nor GBNF's `root ::=`")
    return text
