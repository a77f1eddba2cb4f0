"""Is the scheduler's side of saved conversations, whose caches a parked sequence holds meanwhile."""

from collections import deque
from typing import NamedTuple

from layerline.errors import LayerlineError
from layerline.models.cache_spec import CacheGroup, CacheId
from layerline.protocol.plan import PAGE_TOKENS
from layerline.protocol.proto.layerline_pb2 import KvRows
from layerline_coordinator.kv_cache import prefix_cache
from layerline_coordinator.kv_cache.manager import KVCacheManager
from layerline_coordinator.scheduler.scheduled_batch import ScheduledBatch
from layerline_coordinator.sequence.sequence import Sequence


class CachePart(NamedTuple):
    """Names some positions of one cache."""

    cache: CacheId
    group: CacheGroup
    positions: range


class _ImportedRows(NamedTuple):
    """Holds a part of one cache until a step takes it."""

    sequence: Sequence
    page_generation: int
    part: CachePart
    data: bytes


class Parking:
    """Says where a parked sequence's caches are, and brings imported ones to the shards.

    A parked sequence has the tokens that it holds, and one more. Once those are computed, it has all its full
    pages, its last window's pages, and a slot whose state covers exactly those tokens.
    """

    def __init__(self, kv_cache: KVCacheManager) -> None:
        self.pending_imports: deque[_ImportedRows] = deque()
        self._kv_cache = kv_cache

    def num_tokens_to_hold(self, num_tokens: int) -> int:
        """Returns for how many of a conversation's tokens the caches are worth saving or importing.

        A window or a state serves a hit at one position only. That must be a page's end, and come before the
        last token, which may merge with the text that follows.
        """
        return num_tokens if self._kv_cache.only_full_group else (num_tokens - 1) // PAGE_TOKENS * PAGE_TOKENS

    def first_window_position(self, num_held_tokens: int) -> int:
        """Returns the first position that windowed layers hold for a parked sequence."""
        return self._kv_cache.first_window_position(num_held_tokens)

    def pages_at(self, sequence: Sequence, group: CacheGroup, positions: range) -> list[int]:
        """Returns the pages that hold those positions of a group for a running sequence, or its slot.

        Raises `Unavailable` if a change of plan has left the group without those positions.
        """
        if not (pages := self._kv_cache.manager_of(group).pages_at(sequence, positions)):
            raise LayerlineError("Unavailable", "the plan has changed how the model's KV is kept; try again")
        return pages

    def all_pages(self, sequence: Sequence) -> list[list[int]]:
        """Returns a copy of the sequence's pages in each group, by which a caller can tell if any moves."""
        return [list(group.pages_of(sequence)) for group in self._kv_cache.groups] if sequence.pages else []

    def begin_import(self, sequence: Sequence) -> None:
        """Counts a running sequence's pages as computed, so that a move of layers takes them along."""
        sequence.num_computed_tokens = sequence.num_scheduled_tokens = len(sequence.tokens) - 1

    def import_rows(self, sequence: Sequence, part: CachePart, data: bytes) -> None:
        """Queues imported KV for a step, so that it cannot arrive after its pages have gone to another."""
        self.pages_at(sequence, part.group, part.positions)
        self.pending_imports.append(_ImportedRows(sequence, sequence.page_generation, part, data))

    def fill(self, batch: ScheduledBatch) -> bool:
        """Adds the next imported rows whose pages are still held, and returns whether there were any."""
        while self.pending_imports:
            sequence, page_generation, (cache, group, positions), data = self.pending_imports.popleft()
            if sequence.page_generation == page_generation:
                manager = self._kv_cache.manager_of(group)
                rows = KvRows(
                    layer=cache.layer,
                    cache=cache.number,
                    pages=manager.pages_at(sequence, positions),
                    position=positions.start,
                    tokens=len(positions),
                    data=data,
                )
                batch.import_rows(manager.group, rows)
                return True
        return False

    def publish(self, sequence: Sequence) -> None:
        """Enters a finished import in the prefix cache."""
        sequence.uses_prefix_cache = True
        self._kv_cache.commit(sequence)
        if self._kv_cache.only_full_group:
            prefix_cache.cache_tail_page(self._kv_cache.pages, sequence)
