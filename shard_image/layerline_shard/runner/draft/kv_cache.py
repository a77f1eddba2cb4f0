"""Tracks which tokens the draft model's KV pool holds.

A sequence is recognised by its tokens, since it may have no slot, or another one after a preemption.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

from layerline.models.draft_model import MAX_SEQUENCES
from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk, StateSlots

# A sequence cannot be evicted for this many rounds after its last use. Otherwise more sequences than fit
# would evict each other in turn.
_FRESH_ROUNDS = 16


@dataclass(eq=False)
class DraftSequence:
    """One sequence's tokens and pages in the draft model's KV pool."""

    tokens: list[int] = field(default_factory=list)  # the whole sequence, as it was last seen
    # These tokens have KV. They are a prefix of `tokens`, or all of them and some draft tokens.
    computed: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    round: int = 0  # the round in which it was last used
    # The scope is the prefix cache's. KV is never shared across scopes, because the time saved would tell one
    # API key about another's text.
    scope: bytes = b""
    # With recurrent layers, this slot has the state after the computed ones of `tokens`. The next slot runs
    # ahead through the draft tokens, since a state cannot be cut back.
    slot: int | None = None

    @property
    def backlog(self) -> list[int]:
        """The tokens whose KV is still to be computed."""
        return self.tokens[len(self.computed) :]

    def advance(self, piece: list[int]) -> SequenceChunk:
        """Counts `piece` as computed, and returns its chunk. It is backlog, or else draft tokens."""
        position = len(self.computed)
        self.computed += piece
        pages, state = self.pages[: pages_for(len(self.computed))], None
        if self.slot is not None:
            source, target = (self.slot + (end > len(self.tokens)) for end in (position, len(self.computed)))
            state = StateSlots(source=source, target=target, position=position)
        return SequenceChunk(position=position, length=len(piece), pages=pages, state=state)


class DraftKvCache:
    """Allocates the draft model's KV pages, shares prefixes, and evicts the least recently used sequence.

    A model with recurrent layers has `state_slots`, and shares no prefixes.
    """

    def __init__(self, pages: int, state_slots: int = 0) -> None:
        self._pages = pages
        self._slots = range(0, state_slots, 2)
        self._max_sequences = len(self._slots) or MAX_SEQUENCES
        self._sequences: list[DraftSequence] = []  # the least recently used comes first
        self._round = 0

    def next_round(self) -> None:
        """Starts a step. Within one round, each cached sequence continues at most one request."""
        self._round += 1

    def allocate_for(self, tokens: list[int], room: int, scope: bytes = b"") -> DraftSequence | None:
        """Returns the sequence for `tokens`, with pages for `room` more, or None if the pool is full.

        It continues the longest cached sequence that `tokens` extend, or else starts a new one. At least the
        last token is left to compute, so that there are logits to sample from.
        """
        own = [sequence for sequence in self._sequences if sequence.scope == scope]
        continued = (s for s in own if s.round != self._round and tokens[: len(s.tokens)] == s.tokens)
        longest = max(continued, key=lambda sequence: len(sequence.tokens), default=None)
        sequence = longest or self._branch([] if self._slots else own, tokens)
        if not self._make_room(sequence, pages_for(len(tokens) + room)):
            return None
        # Of the computed tokens, only the draft tokens can differ from `tokens`.
        num_verified = min(len(sequence.tokens), len(sequence.computed))
        if self._slots:
            kept = num_verified if num_verified < len(tokens) else 0
        else:
            kept = num_verified + _common_length(sequence.computed[num_verified:], tokens[num_verified:])
        del sequence.computed[min(kept, len(tokens) - 1) :]
        sequence.tokens, sequence.round, sequence.scope = tokens, self._round, scope
        self._sequences = [*(other for other in self._sequences if other is not sequence), sequence]
        return sequence

    def _branch(self, sequences: list[DraftSequence], tokens: list[int]) -> DraftSequence:
        """Returns a new sequence that shares the whole pages of the longest common prefix.

        Neither sequence writes to those pages again.
        """
        best = DraftSequence()
        for sequence in sequences:
            pages = min(_common_length(sequence.tokens, tokens[:-1]), len(sequence.computed)) // PAGE_TOKENS
            if pages > len(best.pages):
                best = DraftSequence(computed=tokens[: pages * PAGE_TOKENS], pages=sequence.pages[:pages])
        return best

    def _make_room(self, sequence: DraftSequence, pages: int) -> bool:
        """Gives `sequence` at least `pages` pages, evicting idle sequences. Returns False if it cannot."""
        if sequence in self._sequences and len(sequence.pages) >= pages:
            return True
        others = [other for other in self._sequences if other is not sequence]
        while True:
            free = set(range(self._pages)).difference(sequence.pages, *(other.pages for other in others))
            if len(sequence.pages) + len(free) >= pages and len(others) < self._max_sequences:
                break
            if not others or self._round - others.pop(0).round < _FRESH_ROUNDS:
                return False
        self._sequences = others
        if self._slots and sequence.slot is None:
            sequence.slot = min(set(self._slots).difference(other.slot for other in others))
        # Take the lowest page numbers, because a page occupies memory from its first use.
        sequence.pages += sorted(free)[: max(0, pages - len(sequence.pages))]
        return True


def fit_to_window(tokens: list[int], window: int) -> list[int]:
    """Shortens `tokens` to at most `window` by dropping some from the middle.

    The first tokens stay, because attention relies on them. Half a window is dropped at once, so that the KV
    seldom has to be recomputed.
    """
    if len(tokens) <= window:
        return tokens
    first, stride = min(PAGE_TOKENS, window // 4), max(1, window // 2)
    return tokens[:first] + tokens[first - (window - len(tokens)) // stride * stride :]


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))
