"""Tracks which pages of one cache group's pool are in use, cached or empty.

A page's number means the same on every shard, and in every layer of its group.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Collection, Container, Sequence
from itertools import chain


class PagePool:
    """Allocates reference-counted pages, and finds cached pages by their prefix hash.

    A page with a hash keeps its contents after its last user has gone, until its room is needed.
    """

    def __init__(self) -> None:
        self.size = 0
        # This heap yields the lowest page first, so that few pages must move when the pool shrinks.
        self._empty: list[int] = []
        self._dirty: set[int] = set()  # These empty pages still take memory on the shards.
        self._ref_counts: Counter[int] = Counter()
        # These pages have a hash and no user. The next to be evicted comes first.
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._demoted: OrderedDict[int, None] = OrderedDict()  # These cached pages go before the others.
        self._hash_of: dict[int, bytes] = {}
        self._page_of: dict[bytes, int] = {}
        # A tail is the last page of an imported conversation, which need not be full. This maps the hash of
        # the page before a tail to the hashes and tokens of the tails that follow it.
        self._tails: dict[bytes, dict[bytes, list[int]]] = {}
        self._parent_of: dict[bytes, bytes] = {}

    @property
    def num_free(self) -> int:
        """How many pages are not in use, cached ones included."""
        return len(self._empty) + len(self._cached)

    @property
    def num_empty(self) -> int:
        """How many pages can be allocated without evicting any."""
        return len(self._empty)

    @property
    def cached(self) -> Collection[int]:
        """The pages that the prefix cache keeps although no sequence uses them."""
        return self._cached.keys()

    def ref_count(self, page: int) -> int:
        return self._ref_counts[page]

    def allocate(self, count: int) -> list[int]:
        """Returns pages for one user, and evicts cached pages if too few are empty.

        The caller must not ask for more than `num_free`.
        """
        while len(self._empty) < count:
            self._evict(next(iter(self._demoted or self._cached)))
        pages = [heapq.heappop(self._empty) for _ in range(count)]
        self._dirty.difference_update(pages)
        self._ref_counts.update(pages)
        return pages

    def allocate_sparing(self, spared: Container[int]) -> int | None:
        """Returns one page without evicting any of `spared`, or None if there is no such page."""
        if not self._empty:
            victim = next((page for page in chain(self._demoted, self._cached) if page not in spared), None)
            if victim is None:
                return None
            self._evict(victim)
        return self.allocate(1)[0]

    def share(self, pages: Sequence[int]) -> None:
        """Adds a user to each of these pages, which protects it from eviction."""
        self._ref_counts.update(pages)
        for page in pages:
            self._cached.pop(page, None)
            self._demoted.pop(page, None)

    def free(self, pages: Sequence[int]) -> None:
        """Takes a user from each page. A page with no user left stays cached if it has a hash."""
        # The end of a text is to be evicted first, since it is of no use without the start.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                del self._ref_counts[page]
                if page in self._hash_of:
                    self._cached[page] = None
                else:
                    self._make_empty(page)

    def set_hash(self, page: int, prefix_hash: bytes) -> None:
        """Enters a page in the prefix cache, unless the page or the hash is there already."""
        if page not in self._hash_of and self._page_of.setdefault(prefix_hash, page) == page:
            self._hash_of[page] = prefix_hash

    def set_hash_or_swap(self, page: int, prefix_hash: bytes) -> int:
        """Enters a page in the prefix cache, or frees it for the one with that hash. Returns the page to use.

        Beside a duplicate in use the cached page would age, and its eviction would cut off all after it.
        """
        self.set_hash(page, prefix_hash)
        if page in self._hash_of:
            return page
        self.share([known := self._page_of[prefix_hash]])
        self.free([page])
        return known

    def touch(self, page: int) -> None:
        """Makes a cached page the last to be evicted. Like the next two, it leaves a page in use alone."""
        if page in self._cached:
            self._cached.move_to_end(page)
            self._demoted.pop(page, None)

    def demote(self, page: int) -> None:
        """Has a cached page evicted before all that are not demoted, since a hit is unlikely to need it."""
        if page in self._cached:
            self._demoted[page] = None

    def discard(self, page: int) -> None:
        """Evicts a cached page now."""
        if page in self._cached:
            self._evict(page)

    def find(self, prefix_hash: bytes) -> int | None:
        """Returns the page with that hash, whether it is in use or cached."""
        return self._page_of.get(prefix_hash)

    def mark_tail(self, parent_hash: bytes, prefix_hash: bytes, tokens: list[int]) -> None:
        """Records that the page with `prefix_hash` is a tail, which follows the page with `parent_hash`."""
        self._tails.setdefault(parent_hash, {})[prefix_hash], self._parent_of[prefix_hash] = (
            tokens,
            parent_hash,
        )

    def tails_after(self, parent_hash: bytes) -> list[tuple[int, list[int]]]:
        """Returns each tail that follows the page with that hash, with the tail's tokens."""
        return [
            (self._page_of[prefix_hash], tokens)
            for prefix_hash, tokens in self._tails.get(parent_hash, {}).items()
        ]

    def clear_prefix_cache(self) -> None:
        """Forgets every hash. The pages in use stay with their sequences."""
        for page in list(self._hash_of):
            self._evict(page)

    def resize(self, size: int) -> dict[int, int]:
        """Changes the number of pages. Those in use must fit.

        Pages in use that lie past the new end get other numbers. Returns a map from the old numbers to the
        new.
        """
        for page in [page for page in self._cached if page >= size]:
            self._evict(page)
        self._empty = sorted([*(page for page in self._empty if page < size), *range(self.size, size)])
        # On a new pipeline any empty page may take memory, from a copy, a lost step or an earlier
        # coordinator.
        self._dirty = set(self._empty)
        self.size = size
        outside = sorted(page for page in self._ref_counts if page >= size)
        moves = dict(zip(outside, self.allocate(len(outside)), strict=True))
        for old, new in moves.items():
            self._ref_counts[new] = self._ref_counts.pop(old)
            if prefix_hash := self._hash_of.pop(old, None):
                self._hash_of[new], self._page_of[prefix_hash] = prefix_hash, new
        return moves

    def take_dirty_free_pages(self) -> list[int]:
        """Returns the empty pages whose memory the shards should release, and counts them as released."""
        dirty, self._dirty = sorted(self._dirty), set()
        return dirty

    def _evict(self, page: int) -> None:
        """Removes a page from the prefix cache, and empties it if it has no user."""
        prefix_hash = self._hash_of.pop(page)
        del self._page_of[prefix_hash]
        if (parent_hash := self._parent_of.pop(prefix_hash, None)) is not None:
            del self._tails[parent_hash][prefix_hash]
            if not self._tails[parent_hash]:
                del self._tails[parent_hash]
        if page in self._cached:
            del self._cached[page]
            self._demoted.pop(page, None)
            self._make_empty(page)

    def _make_empty(self, page: int) -> None:
        heapq.heappush(self._empty, page)
        self._dirty.add(page)
