"""Notes which pages steps write, so that a live move can copy again what changed during its last copy."""

from collections import defaultdict
from collections.abc import Iterable

from layerline.models.cache_spec import CacheGroup
from layerline_coordinator.kv_cache.manager import KVCacheManager
from layerline_coordinator.scheduler.scheduled_batch import ScheduledBatch


class WrittenPages:
    """Collects each group's pages from the steps that are sent."""

    def __init__(self, kv_cache: KVCacheManager) -> None:
        self._kv_cache = kv_cache
        self._pages: defaultdict[CacheGroup, set[int]] = defaultdict(set)

    def add(self, batch: ScheduledBatch) -> None:
        for group, pages in batch.written.items():
            self._pages[group] |= pages

    def take(self, in_flight: Iterable[ScheduledBatch], *, everything: bool) -> dict[CacheGroup, list[int]]:
        """Returns the collected pages that are in use or cached, and starts again from those in flight."""
        taken = {}
        for manager in self._kv_cache.groups:
            kept = {page for sequence in self._kv_cache.running for page in manager.written_pages(sequence)}
            kept.update(manager.pool.cached)
            taken[manager.group] = sorted(kept if everything else kept & self._pages[manager.group])
        self._pages.clear()
        for batch in in_flight:
            self.add(batch)
        return taken
