"""Which pages of the KV pool are free. A page's number means the same on every shard."""

import heapq
from collections.abc import Iterable


class PageTable:
    def __init__(self) -> None:
        self.size = 0
        self._free: list[int] = []  # lowest first, so that a pool can shrink without disturbing anyone
        self._touched: set[int] = set()  # free, but still taking memory on the shards

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        pages = [heapq.heappop(self._free) for _ in range(count)]
        self._touched.difference_update(pages)
        return pages

    def give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            heapq.heappush(self._free, page)
            self._touched.add(page)

    def resize(self, size: int) -> None:
        """No page at or past `size` may be in use."""
        self._free = sorted([*(page for page in self._free if page < size), *range(self.size, size)])
        # On a new ring any of them may take memory: by a copy, a lost step or an earlier coordinator.
        self._touched = set(self._free)
        self.size = size

    def take_touched(self) -> list[int]:
        touched, self._touched = sorted(self._touched), set()
        return touched
