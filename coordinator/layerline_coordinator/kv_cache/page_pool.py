"""Which pages of the KV pool are in use, cached or free. A page's number means the same on every shard."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence


class PagePool:
    """A page with a name keeps its contents after its last user has gone, until its room is needed."""

    def __init__(self) -> None:
        self.size = 0
        self._blank: list[int] = []  # lowest first, so that few must move when the pool shrinks
        self._touched: set[int] = set()  # blank, but still taking memory on the shards
        self._users: Counter[int] = Counter()
        self._cached: OrderedDict[int, None] = OrderedDict()  # named and unused; the next to go comes first
        self._names: dict[int, bytes] = {}
        self._named: dict[bytes, int] = {}
        # Last pages of imported states: by the name of the page before, their own names and tokens.
        self._tails: dict[bytes, dict[bytes, list[int]]] = {}
        self._before: dict[bytes, bytes] = {}

    @property
    def num_free(self) -> int:
        """Those that are not in use, cached ones included."""
        return len(self._blank) + len(self._cached)

    @property
    def cached(self) -> Collection[int]:
        return self._cached.keys()

    def ref_count(self, page: int) -> int:
        return self._users[page]

    def allocate(self, count: int) -> list[int]:
        while len(self._blank) < count:
            self._unname(next(iter(self._cached)))
        pages = [heapq.heappop(self._blank) for _ in range(count)]
        self._touched.difference_update(pages)
        self._users.update(pages)
        return pages

    def share(self, pages: Sequence[int]) -> None:
        self._users.update(pages)
        for page in pages:
            self._cached.pop(page, None)

    def free(self, pages: Sequence[int]) -> None:
        # The end of a text goes first, since it is of no use without the start.
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._names:
                    self._cached[page] = None
                else:
                    self._make_blank(page)

    def name(self, page: int, name: bytes) -> None:
        """A page keeps its first name, and a name its first page."""
        if page not in self._names and self._named.setdefault(name, page) == page:
            self._names[page] = name

    def find(self, name: bytes) -> int | None:
        return self._named.get(name)

    def mark_tail(self, before: bytes, name: bytes, tokens: list[int]) -> None:
        self._tails.setdefault(before, {})[name], self._before[name] = tokens, before

    def tails_after(self, before: bytes) -> list[tuple[int, list[int]]]:
        """Returns the last pages of imported states that follow the page of that name, and their tokens."""
        return [(self._named[name], tokens) for name, tokens in self._tails.get(before, {}).items()]

    def clear_prefix_cache(self) -> None:
        for page in list(self._names):
            self._unname(page)

    def resize(self, size: int) -> dict[int, int]:
        """Pages in use that lie past the new end get other numbers, which it returns. They must fit."""
        for page in [page for page in self._cached if page >= size]:
            self._unname(page)
        self._blank = sorted([*(page for page in self._blank if page < size), *range(self.size, size)])
        # On a new ring any of them may take memory: by a copy, a lost step or an earlier coordinator.
        self._touched = set(self._blank)
        self.size = size
        outside = sorted(page for page in self._users if page >= size)
        moves = dict(zip(outside, self.allocate(len(outside)), strict=True))
        for old, new in moves.items():
            self._users[new] = self._users.pop(old)
            if name := self._names.pop(old, None):
                self._names[new], self._named[name] = name, new
        return moves

    def take_dirty_free_pages(self) -> list[int]:
        touched, self._touched = sorted(self._touched), set()
        return touched

    def _unname(self, page: int) -> None:
        name = self._names.pop(page)
        del self._named[name]
        if (before := self._before.pop(name, None)) is not None:
            del self._tails[before][name]
            if not self._tails[before]:
                del self._tails[before]
        if page in self._cached:
            del self._cached[page]
            self._make_blank(page)

    def _make_blank(self, page: int) -> None:
        heapq.heappush(self._blank, page)
        self._touched.add(page)
