"""Derives what frames a turn's content and calls, by comparing turns with the prompt and with each other."""

import re
from collections.abc import Collection
from dataclasses import replace

from layerline_coordinator.parsers.derivation.calls import CallWriter, derive_calls
from layerline_coordinator.parsers.derivation.prober import ANSWER, Prober, Underivable, assistant
from layerline_coordinator.parsers.layout import CallLayout, ReasoningMarkers, TurnLayout
from layerline_coordinator.structured_output.markup import (
    CONTENT,
    HOLE,
    HOLES,
    TAG,
    atoms,
    common_end,
    common_start,
    units,
)


class TurnDeriver:
    """Compares the turns that one template writes. `ends` are the tokens that end a completion."""

    def __init__(self, prober: Prober, reasoning: ReasoningMarkers | None, ends: Collection[str]) -> None:
        self._prober, self._reasoning = prober, reasoning
        self._end = re.compile("|".join(map(re.escape, ends)) or "(?!)")
        self._opening = prober.opening()
        before, found, self._after_content = (prober.turn(assistant(ANSWER)) or "").partition(CONTENT)
        self._before_content = self._without_reasoning(before) if found else ""

    def without_calls(self) -> TurnLayout:
        """Returns the layout of a turn that has only reasoning and content."""
        opener = self._after_prompt(self._before_content) or ""
        opener = opener if opener.strip() and not HOLE.search(opener) else ""
        end = self._end.search(self._after_content)
        first = "".join(units(self._after_content)[:1])
        closer = self._after_content[: end.start()].rstrip() if end else first if TAG.match(first) else ""
        closed = self._prober.opening(add_generation_prompt=False)
        header = self._opening.removeprefix(closed) if self._opening.startswith(closed) else ""
        reasoning = self._reasoning
        if reasoning and opener:  # The white space after the reasoning is the opener's own.
            reasoning = reasoning._replace(closer=reasoning.closer.rstrip())
        header = self._without_reasoning(header).rstrip(" ") if header.strip() else ""
        return TurnLayout(reasoning, opener, closer if opener else "", header=header)

    def with_calls(self, writer: CallWriter) -> TurnLayout:
        """Returns the whole layout, or raises `Underivable`."""
        layout, ending = self.without_calls(), ""

        def body_of(turn: str) -> str:
            nonlocal ending
            turn = self._without_reasoning(turn)
            body = self._after_prompt(turn)
            if body is None:
                body = turn.removeprefix(common_start(turn, self._before_content))
            last = max(map(body.rfind, HOLES)) + 1
            shared = common_end(body[last:], self._after_content)
            own = body[last : len(body) - len(shared)]
            ends_in_shared = self._end.search(shared) and not self._end.search(
                own + self._after_content.removesuffix(shared)
            )
            # A tag that also begins a call is spelled out for the parser, which must then know it here too.
            begins_calls = shared.strip() and body.startswith(shared.strip())
            ending = self._end.split(shared)[0] if ends_in_shared or begins_calls else ""
            return body[:last] + self._end.split(own)[0]

        calls = derive_calls(writer, body_of)
        if calls.link and self._end.search(calls.link):  # The model could never get to a second call.
            calls = replace(calls, link=None)
        if not ending.strip():
            calls, ending = replace(calls, closer=calls.closer + ending), ""
        closer = layout.content_closer.removesuffix(ending.rstrip())
        empty_content = (layout.content_opener + closer).strip()
        always = bool(closer) and calls.opener.lstrip().startswith(empty_content)
        if always:
            calls = replace(calls, opener=calls.opener.lstrip().removeprefix(empty_content))
        self._check(calls, layout)
        return replace(layout, content_closer=closer, always_has_content=always, calls=calls, ending=ending)

    def _check(self, calls: CallLayout, layout: TurnLayout) -> None:
        syntax = calls.syntax
        inner = [*syntax.leads.values(), syntax.end, syntax.separator] if syntax else []
        if end := self._end.search("".join([calls.opener, calls.head, *inner])):
            raise Underivable(f"a call has {end[0]}, which ends the completion")
        if not (calls.keys or layout.content_opener or atoms(calls.opener)):
            raise Underivable("nothing tells a call from content")

    def _after_prompt(self, turn: str) -> str | None:
        """Returns what a turn adds to the prompt, or None if the template does not write it after that."""
        opening = self._without_reasoning(self._opening)
        if turn.startswith(opening):
            return turn.removeprefix(opening)
        if turn.startswith(opening.rstrip()):
            rest = turn.removeprefix(opening.rstrip())
            return rest.lstrip()
        return None

    def _without_reasoning(self, text: str) -> str:
        """Removes the markers of empty reasoning, which templates write in some turns and not in others."""
        if markers := self._reasoning:
            text = re.sub(
                rf"{re.escape(markers.start)}\s*(?:{re.escape(markers.end)}\s*)?", "", text, count=1
            )
            front, *rest = HOLE.split(text, maxsplit=1)
            text = re.sub(rf"{re.escape(markers.end)}\s*", "", front) + "".join(rest)
        return text
