"""Which tokens the draft's KV pool holds. Sequences have no names here: each is found by its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

from layerline.models.draft_model import MAX_SEQUENCES
from layerline.protocol.plan import PAGE_TOKENS, pages_for

# Rounds for which a trail is safe from eviction. Otherwise too many sequences would evict each other in turn.
_FRESH_ROUNDS = 16


@dataclass(eq=False)
class DraftSequence:
    given: list[int] = field(default_factory=list)  # the sequence, when it was last seen
    computed: list[int] = field(default_factory=list)  # what has KV: a part of that, or all and some guesses
    pages: list[int] = field(default_factory=list)
    round: int = 0
    scope: bytes = b""  # that of the prefix cache, since the time saved would tell one key of another's text

    @property
    def backlog(self) -> list[int]:
        return self.given[len(self.computed) :]


class DraftKvCache:
    def __init__(self, pages: int) -> None:
        self._pages = pages
        self._trails: list[DraftSequence] = []  # the least recently used first
        self._round = 0

    def next_round(self) -> None:
        self._round += 1

    def follow(self, tokens: list[int], room: int, scope: bytes = b"") -> DraftSequence | None:
        """A trail with pages for `room` more tokens, and at least the last token left to compute."""
        own = [sequence for sequence in self._trails if sequence.scope == scope]
        continued = (t for t in own if t.round != self._round and tokens[: len(t.given)] == t.given)
        sequence = max(continued, key=lambda sequence: len(sequence.given), default=None) or self._branch(
            own, tokens
        )
        if not self._make_room(sequence, pages_for(len(tokens) + room)):
            return None
        # Only guesses can differ.
        sure = min(len(sequence.given), len(sequence.computed))
        kept = sure + _common_length(sequence.computed[sure:], tokens[sure:])
        del sequence.computed[min(kept, len(tokens) - 1) :]
        sequence.given, sequence.round, sequence.scope = tokens, self._round, scope
        self._trails = [*(other for other in self._trails if other is not sequence), sequence]
        return sequence

    def _branch(self, sequences: list[DraftSequence], tokens: list[int]) -> DraftSequence:
        """It shares the whole pages that begin alike, which neither trail will change again."""
        best = DraftSequence()
        for sequence in sequences:
            pages = min(_common_length(sequence.given, tokens[:-1]), len(sequence.computed)) // PAGE_TOKENS
            if pages > len(best.pages):
                best = DraftSequence(computed=tokens[: pages * PAGE_TOKENS], pages=sequence.pages[:pages])
        return best

    def _make_room(self, sequence: DraftSequence, pages: int) -> bool:
        if sequence in self._trails and len(sequence.pages) >= pages:
            return True
        others = [other for other in self._trails if other is not sequence]
        while True:
            free = set(range(self._pages)).difference(sequence.pages, *(other.pages for other in others))
            if len(sequence.pages) + len(free) >= pages and len(others) < MAX_SEQUENCES:
                break
            if not others or self._round - others.pop(0).round < _FRESH_ROUNDS:
                return False
        self._trails = others
        # The lowest, since a page takes memory from its first use.
        sequence.pages += sorted(free)[: max(0, pages - len(sequence.pages))]
        return True


def fit_to_window(tokens: list[int], window: int) -> list[int]:
    """A longer sequence keeps its first tokens, which attention leans on, and loses half a window at once."""
    if len(tokens) <= window:
        return tokens
    first, stride = min(PAGE_TOKENS, window // 4), max(1, window // 2)
    return tokens[:first] + tokens[first - (window - len(tokens)) // stride * stride :]


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))
