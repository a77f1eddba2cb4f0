"""Writes the rules for an object's members and an array's items, with a separator between any two."""

from collections.abc import Sequence
from typing import NamedTuple

from layerline_coordinator.structured_output.grammar_builder import GrammarBuilder, either

NOTHING = '""'
_GROUP = 64  # A rule's parameter has this many bits.


class Member(NamedTuple):
    """Holds the expression for one declared property, with its key."""

    expression: str
    required: bool


def repeated(item: str | None, separator: str, least: int, most: int | None) -> str | None:
    """Matches between `least` and `most` items. Returns None if nothing can."""
    if most is not None and most < least:
        return None
    if item is None or most == 0:
        return None if least else NOTHING
    more = f"({separator} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
    return f"({item} {'' if most == 1 else more})" + "?" * (not least)


def in_any_order(
    grammar: GrammarBuilder, members: Sequence[Member], other: str | None, separator: str
) -> str:
    """Matches each member at most once, and then any number of `other`.

    Models differ in the order that they choose, and one that was held to the schema's would silently lose
    the optional members that it passed. A parameter of the rules has a bit for each member that has come.
    """
    alone = repeated(other, separator, 0, None) or NOTHING
    after = f"({separator} {other})*" if other else NOTHING
    ordered = sorted(members, key=lambda member: not member.required)
    for start in reversed(range(0, len(ordered), _GROUP)):
        group = ordered[start : start + _GROUP]
        required = sum(member.required for member in group)
        one, rest = grammar.new_name(), grammar.new_name()
        choices = (
            f"{member.expression} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(group)
        )
        grammar.define(one, " | ".join(choices), "::_ ")
        done = grammar.rule(after) + (f" %if is_ones([0:{required}])" if required else "")
        grammar.define(rest, f"{separator} {one}::_ %if not(is_ones([0:{len(group)}])) | {done}", "::_ ")
        alone = grammar.rule(either([f"{one}::0x0", *([] if required else [alone])]))
        after = either([f"{separator} {one}::0x0", *([] if required else [after])])
    return alone
