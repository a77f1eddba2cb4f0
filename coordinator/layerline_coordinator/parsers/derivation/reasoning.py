"""Finds the markers around a model's reasoning, and the template's variables that turn it on, off and up."""

import re
from collections.abc import Iterator
from typing import Any

from layerline_coordinator.parsers.base import EFFORTS
from layerline_coordinator.parsers.derivation.prober import ANSWER, THOUGHT, Prober, assistant, call
from layerline_coordinator.parsers.layout import ReasoningMarkers
from layerline_coordinator.structured_output.markup import HOLE, MARKER, REASONING, TAG, leading_space, units

_VARIABLE = re.compile(
    r"(?<![\w.])(?:enable_|use_)?(?:think|thinking|reasoning)(_mode|_enabled|_effort|_strength|_level|_budget)?\b"
)
_SWITCHES = [
    (True, False),
    ("enabled", "disabled"),
    ("on", "off"),
    ("think", "no_think"),
    ("thinking", "chat"),
]
_USUAL_LEVELS = ("low", "medium", "high")
# An effort becomes the first of its levels that the template takes.
_LEVELS = {
    "none": ("none", "no_think", "minimal", *_USUAL_LEVELS),
    "minimal": ("minimal", *_USUAL_LEVELS),
    "low": _USUAL_LEVELS,
    "medium": ("medium", "high"),
    "high": ("high",),
    "xhigh": ("max", "xhigh", "high"),
}
_NAMED_TAG = re.compile(r"<(/?)([\w:]{0,20}think[\w:]{0,20})>|\[(/?)(THINK)\]")

_AS_FIELD = {"reasoning_content": THOUGHT}
AS_PARTS = assistant([{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}])
# Some templates show reasoning only beside a call, or only as a part of the content.
_THOUGHTFUL = [
    assistant(ANSWER, **_AS_FIELD),
    assistant("", call({}), **_AS_FIELD),
    AS_PARTS,
    assistant({"blocks": [{"type": "thoughts", "text": THOUGHT}, {"type": "response", "text": ANSWER}]}),
]


def derive_efforts(prober: Prober, source: str) -> dict[str, dict[str, Any]]:
    """Returns the variables for each effort. It tries those in the source that are named like a switch."""
    efforts: dict[str, dict[str, Any]] = {effort: {} for effort in EFFORTS}
    kinds = {found[0]: found[1] for found in _VARIABLE.finditer(source)}
    for name in (name for name, kind in kinds.items() if kind in (None, "_mode", "_enabled")):
        for on, off in _SWITCHES if kinds[name] == "_mode" else _SWITCHES[:1]:
            prompts = {prober.prompt((), **{name: value}) for value in (on, off)}
            if len(prompts - {None}) == 2:
                for effort in EFFORTS:
                    efforts[effort][name] = off if effort == "none" else on
                break
    switched_on = dict(efforts["high"])
    for name, kind in kinds.items():
        if kind == "_budget" and prober.prompt((), **{name: 0}) not in (None, prober.prompt()):
            efforts["none"][name] = 0
        elif kind in ("_effort", "_strength", "_level"):
            for effort, level in _levels(prober, source, name, switched_on):
                efforts[effort][name] = level
    return efforts


def _levels(prober: Prober, source: str, name: str, variables: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields each effort with its level. A template that prints any level is given only the usual ones."""
    known = {level for levels in _LEVELS.values() for level in levels}
    named = [level for level in known if level in _USUAL_LEVELS or re.search(f"['\"]{level}['\"]", source)]
    prompts = {level: prober.prompt((), **variables, **{name: level}) for level in named}
    # GLM 5's templates read any level that they lack as their highest, which is more than `high`.
    if (most := prompts.get("max")) != prompts["high"]:
        prompts = {level: text for level, text in prompts.items() if level == "max" or text != most}
    if len(set(prompts.values()) - {None}) > 1:
        for effort, levels in _LEVELS.items():
            yield from [(effort, level) for level in levels if prompts.get(level) is not None][:1]


def derive_reasoning(prober: Prober) -> tuple[ReasoningMarkers | None, bool]:
    """Returns the markers that the template writes, if any, and whether it takes reasoning only as a part."""
    opening = prober.opening()
    for message in _THOUGHTFUL:
        before, found, after = (prober.turn(message) or "").partition(REASONING)
        # A template that knows no parts may print them as Python does.
        if found and not before.endswith(("'", '"')):
            markers = ReasoningMarkers(_opener(before, opening), _closer(HOLE.split(after)[0], opening))
            if _are_distinct(markers, prober.turn(assistant(ANSWER)) or ""):
                return markers, message is AS_PARTS
    return None, False


def _are_distinct(markers: ReasoningMarkers, plain_turn: str) -> bool:
    """Returns whether the markers are no mere punctuation, and a turn with no reasoning leaves none open."""
    if HOLE.search(markers.opener) or not all(map(MARKER.search, (markers.start, markers.end))):
        return False
    return markers.start not in plain_turn or markers.end in plain_turn


def with_empty(markers: ReasoningMarkers, prober: Prober, switched_off: dict[str, Any]) -> ReasoningMarkers:
    """Adds the empty reasoning with which the prompt ends when reasoning is off, if it does."""
    empty = re.search(
        rf"{re.escape(markers.start)}\s*{re.escape(markers.end)}\s*$", prober.opening(**switched_off)
    )
    return markers._replace(empty=leading_space(markers.opener) + empty[0]) if empty else markers


def named_markers(source: str) -> ReasoningMarkers | None:
    """Returns the markers that a template only mentions, as one does that strips reasoning from content."""
    tags = sorted(_NAMED_TAG.finditer(source), key=lambda found: found[2] != "think")
    if not tags:
        return None
    if name := tags[0][2]:
        return ReasoningMarkers(f"<{name}>\n", f"\n</{name}>\n\n")
    return ReasoningMarkers("[THINK]", "[/THINK]")


def _opener(before: str, opening: str) -> str:
    """Returns what stands between the prompt and the reasoning, or else the last marker before it."""
    for shorter, longer in ((opening, before), (before, opening)):
        if longer.startswith(shorter) and longer[len(shorter) :].strip():
            return longer[len(shorter) :]
    pieces = units(before)
    tags = [at for at, piece in enumerate(pieces) if TAG.match(piece)]
    return "".join(pieces[tags[-1] :]) if tags else before[before.rstrip().rfind("\n") + 1 :]


def _closer(after: str, opening: str) -> str:
    """Returns the first marker after the reasoning, and the start of a new message if one follows."""
    text = after.lstrip()
    first = "".join(units(text)[:1])
    marker = first if TAG.match(first) else text.partition("\n")[0]
    rest = text.removeprefix(marker)
    pieces = units(opening)
    headers = ("".join(pieces[at:]) for at, piece in enumerate(pieces) if TAG.match(piece))
    header = next((header for header in headers if rest.lstrip().startswith(header)), "")
    return leading_space(after) + marker + leading_space(rest) + header
