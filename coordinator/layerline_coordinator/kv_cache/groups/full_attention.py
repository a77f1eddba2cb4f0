"""Manages the pages of layers that attend to every earlier position."""

from collections.abc import Collection, Iterable, Mapping

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import Decodes, SequenceChunk
from layerline_coordinator.kv_cache import prefix_cache
from layerline_coordinator.kv_cache.groups.base import Demand, GroupManager, packed
from layerline_coordinator.sequence.sequence import Sequence


class FullAttentionManager(GroupManager):
    """Keeps `Sequence.pages`, which has a page for all of a running sequence's tokens from its admission on.

    Every model has this group, since its prefix hashes say how far two sequences are alike.
    """

    group = CacheGroup.FULL

    def __init__(self) -> None:
        super().__init__()
        # Beside other groups a hit may stop short of the cached pages, which are then computed again.
        self.deduplicates = False

    def pages_of(self, sequence: Sequence) -> list[int]:
        return sequence.pages

    def written_pages(self, sequence: Sequence) -> list[int]:
        return sequence.pages[: pages_for(sequence.num_scheduled_tokens)]

    def pages_at(self, sequence: Sequence, positions: range) -> list[int]:
        return sequence.pages[positions.start // PAGE_TOKENS : pages_for(positions.stop)]

    def footprint(self, sequence: Sequence) -> int:
        return pages_for(len(sequence.tokens))

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        first = sequence.num_scheduled_tokens // PAGE_TOKENS
        return first + len(prefix_cache.find_cached_pages(self.pool, sequence, limit))

    def demand(self, sequence: Sequence, hit: int) -> Demand:
        hits = set(prefix_cache.find_cached_pages(self.pool, sequence, hit))
        return Demand(self.footprint(sequence) - sum(page not in self.pool.cached for page in hits), hits)

    def start(self, sequence: Sequence, hit: int) -> None:
        """Shares the cached pages. A tail may follow them, so `extend` allocates the rest."""
        self.adopt(sequence, hit)

    def adopt(self, sequence: Sequence, hit: int) -> None:
        hits = prefix_cache.find_cached_pages(self.pool, sequence, hit)
        prefix_cache.adopt_cached_pages(self.pool, sequence, hits)

    def extend(self, sequence: Sequence, tokens: int, running: Collection[Sequence]) -> int:
        if (missing := pages_for(tokens) - len(sequence.pages)) > 0:
            sequence.pages += self.pool.allocate(min(missing, self.pool.num_free))
        return min(tokens, len(sequence.pages) * PAGE_TOKENS)

    def add_to_chunk(self, sequence: Sequence, chunk: SequenceChunk, num_kept: int) -> list[int]:
        pages = sequence.pages[num_kept : pages_for(chunk.position + chunk.length)]
        chunk.pages.extend(pages)
        return pages[chunk.position // PAGE_TOKENS - num_kept :]

    def add_to_decodes(self, sequences: list[Sequence], positions: list[int], decodes: Decodes) -> list[int]:
        pages = [s.pages[position // PAGE_TOKENS] for s, position in zip(sequences, positions, strict=True)]
        decodes.pages = packed(pages)
        return pages

    def commit(self, sequence: Sequence) -> None:
        full = sequence.num_computed_tokens // PAGE_TOKENS
        if not sequence.uses_prefix_cache or full <= sequence.num_hashed_pages:
            return
        for index in range(sequence.num_hashed_pages, full):
            page, prefix_hash = sequence.pages[index], prefix_cache.page_hash(sequence, index)
            if not self.deduplicates:
                self.pool.set_hash(page, prefix_hash)
            elif (kept := self.pool.set_hash_or_swap(page, prefix_hash)) != page:
                sequence.pages[index] = kept
                sequence.outdate_pages(index)
        sequence.num_hashed_pages = full

    def free(self, sequence: Sequence) -> None:
        self.pool.free(sequence.pages)
        sequence.pages, sequence.num_hashed_pages = [], 0

    def renumber(self, moves: Mapping[int, int], running: Iterable[Sequence]) -> None:
        for sequence in running:
            sequence.pages = [moves.get(page, page) for page in sequence.pages]
