"""Manages the pages of layers that see only a sliding window, when those have a pool of their own."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline.protocol.pool_sizes import first_window_page, window_span_pages
from layerline.protocol.proto.layerline_pb2 import Decodes, SequenceChunk
from layerline_coordinator.kv_cache import prefix_cache
from layerline_coordinator.kv_cache.groups.base import Demand, GroupManager, packed
from layerline_coordinator.sequence.sequence import Sequence

# Cached pages take memory, so most of those that slide out of the window are not kept. A prompt of up to
# this many tokens keeps all of its own, and any prompt so many more pages before a resume point's window.
_SHORT_PROMPT_TOKENS = 4096
_TRAILING_PAGES = 16


@dataclass
class _Window:
    """Holds one running sequence's window pages."""

    first: int = 0  # It is the index of `pages[0]` among the sequence's pages.
    pages: list[int] = field(default_factory=list)
    hashed_until: int = 0
    # This sequence brought the pages at these indices into the prefix cache.
    own: set[int] = field(default_factory=set)


class SlidingWindowManager(GroupManager):
    """Allocates a sequence's pages chunk by chunk, and frees those that its window has passed.

    A page goes only when the step that passed it is complete, so a lost step can be sent again. A sequence is
    admitted for one window. The further pages of a long chunk are lent to it from what is owed to no other.
    """

    group = CacheGroup.WINDOW

    def __init__(self, window: int) -> None:
        super().__init__()
        self.step_tokens = 1
        self._window = window
        self._span = window_span_pages(window)
        self._held: dict[Sequence, _Window] = {}
        # While a step is made, this may hold how many pages are owed in all, which spares summing them again.
        self._claimed: int | None = None

    def first_page(self, position: int) -> int:
        """Returns the index of the first page that is needed to go on from the page of `position`."""
        return first_window_page(position - position % PAGE_TOKENS, self._window)

    def pages_of(self, sequence: Sequence) -> list[int]:
        return self._held[sequence].pages

    def written_pages(self, sequence: Sequence) -> list[int]:
        held = self._held[sequence]
        return held.pages[: max(0, pages_for(sequence.num_scheduled_tokens) - held.first)]

    def pages_at(self, sequence: Sequence, positions: range) -> list[int]:
        held = self._held[sequence]
        start = positions.start // PAGE_TOKENS - held.first
        return held.pages[start : pages_for(positions.stop) - held.first] if start >= 0 else []

    def footprint(self, sequence: Sequence) -> int:
        return min(self._span, pages_for(len(sequence.tokens)))

    def owed(self, sequence: Sequence) -> int:
        return self.footprint(sequence) - len(self._held[sequence].pages)

    def room(self, running: Collection[Sequence]) -> int:
        return self.pool.num_free - sum(map(self.owed, running))

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        hit, floor = limit, sequence.num_scheduled_tokens // PAGE_TOKENS
        index = hit - 1
        while hit > floor and index >= self.first_page(hit * PAGE_TOKENS):
            if prefix_cache.find_page(self.pool, sequence, index) is None:
                hit = index
            index -= 1
        return max(hit, floor)

    def demand(self, sequence: Sequence, hit: int) -> Demand:
        if sequence.parked == "importing":
            # It takes its pages at once, and cannot wait for those that are lent.
            lent = sum(max(0, -self.owed(other)) for other in self._held)
            return Demand(self.footprint(sequence) + lent)
        # Only the pages that are still in the window at the prompt's end stay shared.
        first, last = self.first_page(hit * PAGE_TOKENS), self.first_page(len(sequence.tokens) - 1)
        hits = set(self._find(sequence, range(last, hit)))
        shared = sum(page not in self.pool.cached for page in hits)
        # Without room for a whole chunk beside its window, a long prompt would go a page at a time. For a
        # stream that is still better than a pause.
        chunk = 0 if sequence.begun else min(last - first, pages_for(self.step_tokens))
        return Demand(self.footprint(sequence) - shared + chunk, hits)

    def start(self, sequence: Sequence, hit: int) -> None:
        self._held[sequence], self._claimed = _Window(), None
        if sequence.parked == "importing":
            first = self.first_page(len(sequence.tokens) - 1)
            self._held[sequence] = _Window(first, self.pool.allocate(self.footprint(sequence)), first)
        elif hit:
            self.adopt(sequence, hit)

    def adopt(self, sequence: Sequence, hit: int) -> None:
        first = self.first_page(hit * PAGE_TOKENS)
        hits = self._find(sequence, range(first, hit))
        self.pool.share(hits)
        self.pool.free(self._held[sequence].pages)
        self._held[sequence] = _Window(first, hits, hit)
        self._claimed = None

    def extend(self, sequence: Sequence, tokens: int, running: Collection[Sequence]) -> int:
        held = self._held[sequence]
        if (missing := pages_for(tokens) - held.first - len(held.pages)) > 0:
            allowed = self.pool.num_free
            if missing > (owed := max(0, self.owed(sequence))):
                allowed = min(allowed, max(owed, allowed - self._claimed_by(running) + owed))
            # A prompt's chunk in flight will free pages, which spares the step of a small chunk.
            start = sequence.num_scheduled_tokens
            if 2 * allowed <= missing and sequence.num_computed_tokens < start < len(sequence.tokens) - 1:
                return start
            held.pages += self.pool.allocate(min(missing, allowed))
            if owed:
                self._claimed = None
        return min(tokens, (held.first + len(held.pages)) * PAGE_TOKENS)

    def add_to_chunk(self, sequence: Sequence, chunk: SequenceChunk, num_kept: int) -> list[int]:
        held, first = self._held[sequence], self.first_page(chunk.position)
        if chunk.follows:
            chunk.window_start, first = first, max(first, num_kept)
        pages = held.pages[first - held.first : pages_for(chunk.position + chunk.length) - held.first]
        chunk.window_pages.extend(pages)
        return pages[chunk.position // PAGE_TOKENS - first :]

    def add_to_decodes(self, sequences: list[Sequence], positions: list[int], decodes: Decodes) -> list[int]:
        indices = [position // PAGE_TOKENS for position in positions]
        windows = map(self._held.__getitem__, sequences)
        pages = [held.pages[index - held.first] for held, index in zip(windows, indices, strict=True)]
        behind = self._span - 1
        decodes.window_pages = packed(pages)
        decodes.window_starts = packed([index - behind if index > behind else 0 for index in indices])
        return pages

    def end_step(self) -> None:
        self._claimed = None

    def commit(self, sequence: Sequence) -> None:
        held, full = self._held[sequence], sequence.num_computed_tokens // PAGE_TOKENS
        for index in range(held.hashed_until, full) if sequence.uses_prefix_cache else ():
            page = held.pages[index - held.first]
            kept = self.pool.set_hash_or_swap(page, prefix_cache.page_hash(sequence, index))
            held.pages[index - held.first] = kept
            if kept == page:
                held.own.add(index)
            else:
                sequence.outdate_pages(index)
        held.hashed_until = max(held.hashed_until, full)
        # Pages past the last chunk were for rejected draft tokens, or for a chunk that was lost or cut short.
        # Draft tokens do not count as scheduled, so while any may be in flight those pages must stay.
        count = pages_for(sequence.num_scheduled_tokens) - held.first
        if len(held.pages) > count and not sequence.num_samples_in_flight:
            self.pool.free(held.pages[count:])
            del held.pages[count:]
        if (first := self.first_page(sequence.num_computed_tokens)) > held.first:
            for index, page in zip(range(held.first, first), held.pages, strict=False):
                self._let_go(sequence, index, page)
            held.first, held.pages = first, held.pages[first - held.first :]

    def free(self, sequence: Sequence) -> None:
        self.pool.free(self._held.pop(sequence).pages)
        self._claimed = None

    def renumber(self, moves: Mapping[int, int], running: Iterable[Sequence]) -> None:
        for held in self._held.values():
            held.pages = [moves.get(page, page) for page in held.pages]

    def _claimed_by(self, running: Collection[Sequence]) -> int:
        if self._claimed is None:
            span, held = self._span, self._held
            self._claimed = sum([max(0, self.owed(s)) for s in running if len(held[s].pages) < span])
        return self._claimed

    def _find(self, sequence: Sequence, indices: range) -> list[int]:
        found = (prefix_cache.find_page(self.pool, sequence, index) for index in indices)
        return [page for page in found if page is not None]

    def _let_go(self, sequence: Sequence, index: int, page: int) -> None:
        """Frees a page that the window has passed, and ranks it by how likely a later hit is to need it."""
        self.pool.free([page])
        own = self._held[sequence].own
        if index not in own:
            return
        own.remove(index)
        later = (point for point in sequence.resume_points if index < point // PAGE_TOKENS)
        distance = min((self.first_page(point) - index for point in later), default=None)
        if distance is not None and distance <= 0:
            return
        trails = distance is not None and distance <= _TRAILING_PAGES
        if trails or index * PAGE_TOKENS < sequence.num_prompt_tokens <= _SHORT_PROMPT_TOKENS:
            self.pool.demote(page)
        else:
            self.pool.discard(page)
