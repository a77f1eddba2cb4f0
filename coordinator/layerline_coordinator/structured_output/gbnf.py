"""Turns llama.cpp's GBNF into Lark with llguidance's converter, avoiding a slow step and a bug in it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from llguidance.gbnf_to_lark import ASTNode, GrammarParser, RuleNode, RuleRefNode, resolve

from layerline_coordinator.interface.output_format import invalid

# GBNF is converted in Python, in the serving process, so its length must be bounded.
MAX_CHARACTERS = 1 << 16

_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")


def is_gbnf(text: str) -> bool:
    return _RULE.search(text) is not None


def gbnf_to_lark(text: str) -> str:
    """Returns the same grammar in Lark. Raises `InvalidRequest` if it is too long or not valid."""
    if len(text) > MAX_CHARACTERS:
        raise invalid(f"GBNF is limited to {MAX_CHARACTERS:,} characters: use Lark")
    try:
        rules = GrammarParser().parse(_ESCAPE.sub(_respelled, text))
        _mark_terminals(rules)
        resolve(rules)
        return "\n".join(map(str, rules.values()))
    except Exception as error:  # The converter raises a bare `Exception`.
        raise invalid(f"the grammar is not valid GBNF: {error!s:.300}") from None


def _respelled(escape: re.Match[str]) -> str:
    """Respells a Unicode escape, because the converter drops the leading zeros that Lark needs."""
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    code = int(digits, 16)
    return rf"\x{code:02x}" if code < 0x80 else chr(code)


def _mark_terminals(rules: Mapping[str, RuleNode]) -> None:
    """Marks the rules that lead to no recursion as terminals.

    `resolve` would do so too, but with a pass over all the rules for each one that it finds.
    """
    order = TopologicalSorter({name: _references(rule) for name, rule in rules.items()})
    order.add("root", "root")  # This false cycle keeps the root a rule.
    with suppress(CycleError):
        order.prepare()
    while ready := order.get_ready():
        for name in rules.keys() & ready:
            rules[name].rule_is_terminal = True
        order.done(*ready)


def _references(rule: RuleNode) -> set[str]:
    nodes: list[ASTNode] = [rule]
    for node in nodes:
        nodes += node.children()
    return {node.name for node in nodes if isinstance(node, RuleRefNode)}
