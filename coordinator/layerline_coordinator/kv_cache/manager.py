"""Admits waiting sequences to the KV pool, and gives running sequences their pages."""

from collections.abc import Callable

from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline_coordinator.kv_cache import prefix_cache
from layerline_coordinator.kv_cache.batch_limits import BatchLimits
from layerline_coordinator.kv_cache.fair_share import Usage
from layerline_coordinator.kv_cache.page_pool import PagePool
from layerline_coordinator.kv_cache.preemption import Preemptor
from layerline_coordinator.kv_cache.waiting_queue import Eligible, WaitingQueue
from layerline_coordinator.sequence.sequence import Sequence


class KVCacheManager:
    """Decides which sequences hold pages of the KV pool, so that clients and requests share it evenly.

    A sequence is either in `running`, and has pages, or in `waiting`, and has none.
    """

    def __init__(self) -> None:
        self.pages = PagePool()
        self.running: list[Sequence] = []  # The oldest comes first.
        self.waiting = WaitingQueue()
        self.on_first_admission: Callable[[Sequence], object] = lambda _: None
        self._limits = BatchLimits(self.pages)
        self.preemptor = Preemptor(self.pages, self.running, self.waiting, self._limits, self._free_pages)
        # While the last refusal stands, this holds its `only_begun` and how many pages were free.
        self._refused: tuple[bool, int] | None = None

    def limit_batch(self, sequences: int | None, tokens: int | None) -> None:
        """Sets the `BatchLimits` for later admissions."""
        self._limits.max_sequences, self._limits.max_tokens = sequences, tokens
        self.reconsider()

    def reconsider(self) -> None:
        """Makes the next `admit` look at the queue again, although no page may have come free."""
        self._refused = None

    def add(self, sequence: Sequence) -> None:
        """Puts a new sequence in the waiting queue."""
        self.waiting.append(sequence)
        self.reconsider()

    def admit(self, *, only_begun: bool) -> dict[int, int]:
        """Admits as many waiting sequences as there is room for, which may preempt others.

        Returns the pages that the shards must copy before the next chunk, from source to target.
        """
        refused, self._refused = self._refused, None
        # Going through the queue and looking up a long prompt at every step would slow the running sequences.
        if refused and refused[0] == only_begun and self.pages.num_free <= refused[1]:
            self._refused = only_begun, self.pages.num_free
            return {}
        # Beside another model the pool may be smaller than the context. A longer sequence is passed over.
        pool_tokens = self.pages.size * PAGE_TOKENS

        def eligible(sequence: Sequence) -> bool:
            return (sequence.begun or not only_begun) and len(sequence.tokens) <= pool_tokens

        if not any(map(eligible, self.waiting)):
            return {}
        usage = Usage(self.running, self._limits.weigh)
        while (first := self.waiting.next(usage, eligible)) and not first.sampling_in_flight:
            num_running = len(self.running)
            fits = self.preemptor.make_room_for(first)
            if not (sequence := first if fits else self._overtake(first, usage, eligible)):
                self._refused = only_begun, self.pages.num_free
                break
            if len(self.running) < num_running:
                usage = Usage(self.running, self._limits.weigh)
            usage.add(sequence)
            if copies := self._start(sequence):
                return copies  # A step can copy a page to only one other, so the next sequence must wait.
        return {}

    def remove(self, sequence: Sequence) -> None:
        """Drops a running or waiting sequence, and frees its pages."""
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._free_pages(sequence)

    def extend(self, sequence: Sequence, tokens: int) -> int:
        """Allocates pages for a sequence to hold `tokens` in all, as far as pages are free.

        Returns how many of those tokens it has room for. It never preempts.
        """
        if (missing := pages_for(tokens) - len(sequence.pages)) > 0:
            sequence.pages += self.pages.allocate(min(missing, self.pages.num_free))
        return min(tokens, len(sequence.pages) * PAGE_TOKENS)

    def forget_contents(self) -> None:
        """Treats every page's KV as invalid, by preempting all sequences and clearing the prefix cache."""
        self.preemptor.preempt_all()
        self.pages.clear_prefix_cache()

    def resize(self, size: int, *, may_move: bool) -> dict[int, int]:
        """Resizes the pool, and preempts the sequences that no longer fit.

        Returns the pages that lay past the new end, each with the page that the shards must copy it to.
        There are none unless `may_move` is set.
        """
        self.preemptor.shrink_to(size, may_move=may_move)
        self.reconsider()
        moves = self.pages.resize(size)
        for sequence in self.running if moves else ():
            sequence.pages = [moves.get(page, page) for page in sequence.pages]
        return moves

    def _overtake(self, first: Sequence, usage: Usage, eligible: Eligible) -> Sequence | None:
        """Makes room for the shortest new request in place of `first`, which does not fit, and returns it.

        Others may take only as many pages ahead of `first` as it needs itself, so its turn does come. None
        may overtake a preempted sequence whose request has nothing else running.
        """
        paused = first.page_generation and first.request not in usage.of_request
        if paused or first.num_overtaken_pages >= pages_for(len(first.tokens)):
            return None
        new = (
            s
            for s in self.waiting.firsts(eligible)
            if not (s is first or s.page_generation or s.request in usage.of_request)
        )
        shortest = min(new, key=lambda sequence: len(sequence.tokens), default=None)
        if shortest is None or not self.preemptor.make_room_for(shortest):
            return None
        first.num_overtaken_pages += pages_for(len(shortest.tokens))
        return shortest

    def _start(self, sequence: Sequence) -> dict[int, int]:
        """Makes a waiting sequence run, with pages for all of its tokens. Returns any page copy to make."""
        self.waiting.take(sequence)
        self.running.append(sequence)
        if not sequence.page_generation:
            self.on_first_admission(sequence)
        prefix_cache.adopt_cached_pages(
            self.pages, sequence, prefix_cache.find_cached_pages(self.pages, sequence)
        )
        copies = prefix_cache.copy_tail_page(self.pages, sequence)
        sequence.pages += self.pages.allocate(pages_for(len(sequence.tokens)) - len(sequence.pages))
        return copies

    def _free_pages(self, sequence: Sequence) -> None:
        """Takes a sequence's pages away, which outdates its chunks in flight."""
        self.pages.free(sequence.pages)
        sequence.pages, sequence.stale_positions = [], range(0)
        sequence.num_computed_tokens = sequence.num_scheduled_tokens = sequence.num_hashed_pages = 0
        sequence.page_generation += 1
        self.reconsider()
