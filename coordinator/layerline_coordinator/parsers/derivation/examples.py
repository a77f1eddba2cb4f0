"""Writes calls in a layout: to show to a model, and to check that the parser can read the layout."""

import json
from collections.abc import Mapping, Sequence

from layerline_coordinator.interface.output_format import Tool, ToolUse
from layerline_coordinator.parsers.derivation.prober import Underivable
from layerline_coordinator.parsers.derived_format import DerivedFormat
from layerline_coordinator.parsers.layout import CallLayout, TurnLayout
from layerline_coordinator.structured_output.markup import ID, INDEX, KEY, NAME, VALUE

Call = tuple[str, Mapping[str, str | int]]

_EXAMPLE = {NAME: "function_name", ID: "a1b2c3d4e", INDEX: "0", KEY: "parameter", VALUE: "value"}
_TRIAL: list[Call] = [("first", {"count": 1, "text": "a b"}), ("second", {}), ("first", {"count": 2})]


def filled(pattern: str, holes: Mapping[str, str] = {}) -> str:
    return pattern.translate({ord(hole): text for hole, text in (_EXAMPLE | dict(holes)).items()})


def example(layout: CallLayout) -> str:
    """Returns a call with one argument."""
    return _written(layout, [(_EXAMPLE[NAME], {_EXAMPLE[KEY]: _EXAMPLE[VALUE]})]).strip()


def check_readable(layout: TurnLayout) -> None:
    """Raises `Underivable` if calls in the layout are misread, as when a name runs on into a key."""
    assert layout.calls
    use = ToolUse([Tool(name, None) for name, _ in _TRIAL])
    for calls in [[call] for call in _TRIAL] if layout.calls.link is None else [_TRIAL]:
        parser = DerivedFormat(layout, {}, ()).new_parser("", use, None)
        assert parser
        parts = parser.push(_written(layout.calls, calls)) + parser.finish(cut=False)
        if "".join(part.text for part in parts) != "".join(name + json.dumps(given) for name, given in calls):
            raise Underivable("the parts of a call cannot be told apart")


def _written(layout: CallLayout, calls: Sequence[Call]) -> str:
    texts = [
        filled(layout.head, {NAME: name}) + _arguments(layout, given) + filled(layout.tail, {NAME: name})
        for name, given in calls
    ]
    return layout.opener + (layout.link or "").join(texts) + layout.closer


def _arguments(layout: CallLayout, given: Mapping[str, str | int]) -> str:
    if not (syntax := layout.syntax):
        return json.dumps(given)
    quote, texts = "" if syntax.raw_strings else syntax.quotes[0], []
    for key, value in given.items():
        kind, text = ("string", quote + value + quote) if isinstance(value, str) else ("number", str(value))
        texts.append(filled(syntax.leads[kind] + text + syntax.end, {KEY: key}))
    return syntax.separator.join(texts)
