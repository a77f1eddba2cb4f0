"""Finds a request's stop strings in a completion while it is being generated."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

# Decoded text never has surrogates, so they can stand for control tokens, which have no text.
_STAND_INS = range(0xD800, 0xE000)
_ERASED = dict.fromkeys(_STAND_INS)


@dataclass(frozen=True)
class StopConditions:
    """Says what ends a completion, apart from the model's own end tokens."""

    anywhere: Sequence[str] = ()
    in_content: Sequence[str] = ()  # These end neither reasoning nor a tool call.
    token_ids: Collection[int] = ()
    # They stand for the control tokens in `anywhere`.
    stand_ins: Mapping[int, str] = field(default_factory=dict)
    kept: bool = False  # If it is set, the stop stays in the text.

    @classmethod
    def of(
        cls,
        strings: Sequence[str],
        token_ids: Collection[int],
        controls: Mapping[str, int],
        frames: Collection[str],
        *,
        kept: bool,
    ) -> "StopConditions":
        """Sorts a request's stop strings into those that apply anywhere and those for content alone.

        A string that spells a control token or one of the output format's `frames` can never be in content,
        so it applies anywhere.
        """
        joined = "\0".join(strings)
        named = sorted((name for name in controls if name and name in joined), key=len, reverse=True)
        marks = dict(zip(named, map(chr, _STAND_INS), strict=False))
        anywhere = [string for string in strings if any(name in string for name in (*marks, *frames))]
        in_content = [string for string in strings if string not in anywhere]
        if marks:
            names = re.compile("|".join(map(re.escape, marks)))
            anywhere += [names.sub(lambda name: marks[name[0]], string) for string in anywhere]
        stand_ins = {controls[name]: mark for name, mark in marks.items()}
        return cls(anywhere, in_content, frozenset(token_ids), stand_ins, kept)


class StopScanner:
    """Passes text on up to the first stop string, and holds back whatever may turn out to begin one."""

    def __init__(self, strings: Sequence[str], *, kept: bool) -> None:
        self._strings = [string for string in strings if string]
        self._kept = kept
        self._held = ""  # If the stop is kept, this text has been sent already.
        self.stopped = False

    def push(self, text: str) -> str:
        """Takes more text, and returns what may be sent now. After a stop it returns nothing."""
        if self.stopped:
            return ""
        return self._scan(text).translate(_ERASED) if self._strings else text

    def flush(self) -> str:
        """Returns what is held back, once nothing can complete it."""
        held, self._held = self._held, ""
        return "" if self._kept else held.translate(_ERASED)

    def _scan(self, text: str) -> str:
        sent, text = len(self._held), self._held + text
        found = [(start + len(stop), start) for stop in self._strings if (start := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            # The first to end wins, so that the result does not depend on where tokens are cut.
            end, start = min(found)
            return text[sent:end] if self._kept else text[:start]
        safe = min(_possible_start(text, stop) for stop in self._strings)
        self._held = text[safe:]
        return text[sent:] if self._kept else text[:safe]


def _possible_start(text: str, stop: str) -> int:
    """Returns where the longest end of `text` that begins `stop` starts, or else the text's length."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
