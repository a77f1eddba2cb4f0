"""Writes the text of grammars for llguidance. It compiles nothing."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark

from layerline_coordinator.interface.output_format import OutputConstraint, Tool, ToolUse, invalid
from layerline_coordinator.structured_output.gbnf import gbnf_to_lark, is_gbnf

# This is enough white space to indent, and too little for a model to get lost in.
JSON_SPACE = r" |\n[ \t]{0,32}"
TEXT = "/(?s:.*)/"
GAP = r"/[ \n]/?"

_LARK_START = re.compile(r"^[ \t]*[?!]?start\b", re.MULTILINE)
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
        self._rules: list[str] = []
        self._documents: list[dict[str, Any]] = []
        self._arguments: dict[int, str] = {}

    def rule(self, body: str, options: str = "") -> str:
        """Defines a rule and returns its name."""
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def decisive(self, text: str) -> str:
        """Defines a rule that, once it matches, rules out all else that began alike, as the parser does."""
        return self.rule(text, "[lazy]")

    def marker(self, text: str) -> str:
        """Matches the control token with this name, or the plain text if there is no such token."""
        return f"<[{self._controls[text]}]>" if text in self._controls else literal(text)

    def leading(self, marker: str, constraint: OutputConstraint | None) -> str:
        """Matches a marker at a place where the constrained content could begin too.

        Unless that content is JSON, it could even spell the marker, and the spelling then counts as the
        marker.
        """
        options = [self.marker(marker)] if marker in self._controls else []
        if not options or (constraint and constraint.kind != "json_schema"):
            options.append(self.decisive(literal(marker)))
        return either(options)

    def through(self, marker: str) -> str:
        """Matches any text and then the marker, as a control token or spelled out.

        The parser cannot tell a control token from its spelling, so either must end the text.
        """
        spelled = self.decisive(f"{TEXT} {literal(marker)}")
        return either([spelled, f"{TEXT} {self.marker(marker)}"]) if marker in self._controls else spelled

    def constrained(self, constraint: OutputConstraint) -> str:
        """Matches what the user's schema, regular expression or grammar allows."""
        return self._refer(_document(constraint))

    def arguments(self, tool: Tool) -> str:
        """Matches the JSON object of a tool's arguments."""
        if id(tool) not in self._arguments:
            self._arguments[id(tool)] = self._refer(_json(_arguments_schema(tool), strict=tool.strict))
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
        return _serialized({"lark_grammar": "\n".join([f"start: {start}", *self._rules])}, *self._documents)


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
