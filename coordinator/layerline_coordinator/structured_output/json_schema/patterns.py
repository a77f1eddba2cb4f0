"""Turns a JSON Schema's `pattern` into patterns that llguidance takes, which have no look-around."""

import functools
import json

from llguidance import LLMatcher

from layerline_coordinator.structured_output.regex.lookarounds import without_assertions
from layerline_coordinator.structured_output.regex.syntax import Anchor, Group, Unenforceable, parse_pattern


def plain_patterns(pattern: str) -> list[str]:
    """Returns patterns that a string can all match only if it matches this one, or raises `Unenforceable`.

    Look-aheads at the start become patterns of their own, since one automaton for all could be huge.
    """
    if is_supported(pattern):
        return [pattern]
    parts, rest = [], 1
    match _parsed(pattern).branches:
        case [[Anchor("^"), *nodes]] if pattern.startswith("^"):
            for node in nodes:
                if not (isinstance(node, Group) and node.looks == "ahead" and node.span[0] == rest):
                    break
                look, rest = pattern[rest : node.span[1]], node.span[1]
                parts.append(f"^{look}" if node.negated else f"^(?:{look[3:]}")
    return [plain_pattern(part) for part in ([*parts, f"^{pattern[rest:]}"] if parts else [pattern])]


@functools.lru_cache(256)
def plain_pattern(pattern: str) -> str:
    """Returns a single pattern with no look-around, as a property's name needs, or raises `Unenforceable`."""
    if is_supported(pattern):
        return pattern
    parsed = _parsed(pattern)
    try:
        return without_assertions(parsed)
    except Unenforceable as error:
        raise _about(pattern, error) from None


def _parsed(pattern: str) -> Group:
    try:
        return parse_pattern(pattern)
    except Unenforceable as error:
        raise _about(pattern, error) from None


def _about(pattern: str, error: Unenforceable) -> Unenforceable:
    return Unenforceable(f"the pattern {pattern!r:.100} cannot be enforced: {error}")


def is_supported(pattern: str, **keywords: str) -> bool:
    """Returns whether llguidance compiles the pattern as it stands, beside those other keywords."""
    grammar = json.dumps({"grammars": [{"json_schema": {"type": "string", "pattern": pattern, **keywords}}]})
    return not LLMatcher.validate_grammar_with_warnings(grammar)[0]
