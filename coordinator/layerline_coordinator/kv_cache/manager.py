"""Which sequences have pages of the KV pool, and which wait for them."""

from collections import Counter
from collections.abc import Callable

from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline_coordinator.kv_cache import prefix_cache
from layerline_coordinator.kv_cache.page_pool import PagePool
from layerline_coordinator.kv_cache.waiting_queue import Eligible, WaitingQueue
from layerline_coordinator.scheduler.fair_share import Usage, preemption_victims
from layerline_coordinator.sequence.sequence import Sequence


class KVCacheManager:
    """Admits sequences to the KV pool and preempts them, so that keys and requests share it evenly."""

    def __init__(self) -> None:
        self.pages = PagePool()
        self.running: list[Sequence] = []  # oldest first
        self.waiting = WaitingQueue()
        self.on_admission: Callable[[Sequence], object] = lambda _: None  # its first
        self._most_sequences: int | None = None
        self._most_tokens: int | None = None  # that the running ones may come to
        self._refused: tuple[bool, int] | None = None  # `only_begun` and the free pages at the last refusal

    def limit_batch(self, sequences: int | None, tokens: int | None) -> None:
        self._most_sequences, self._most_tokens = sequences, tokens
        self.reconsider()

    def reconsider(self) -> None:
        """Makes the next `admit` look at the queue again, although no page may have come free."""
        self._refused = None

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self.reconsider()

    def admit(self, *, only_begun: bool) -> dict[int, int]:
        """Admits as many as there is room for. Returns the pages that must be copied before the next span."""
        refused, self._refused = self._refused, None
        # Going through the queue and looking up a long prompt at every step would slow all the others.
        if refused and refused[0] == only_begun and self.pages.num_free <= refused[1]:
            self._refused = only_begun, self.pages.num_free
            return {}
        # Beside another model the pool may be smaller than the context, and then a long one is passed over.
        most = self.pages.size * PAGE_TOKENS

        def eligible(sequence: Sequence) -> bool:
            return (sequence.begun or not only_begun) and len(sequence.tokens) <= most

        if not any(map(eligible, self.waiting)):
            return {}
        shares = Usage(self.running, self._weigh)
        while (first := self.waiting.next(shares, eligible)) and not first.sampling_in_flight:
            count = len(self.running)
            if not (sequence := first if self._make_room(first) else self._overtake(first, shares, eligible)):
                self._refused = only_begun, self.pages.num_free
                break
            if len(self.running) < count:
                shares = Usage(self.running, self._weigh)
            shares.add(sequence)
            if copies := self._start(sequence):
                return copies  # a step can copy a page to only one other
        return {}

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._take_pages(sequence)

    def extend(self, sequence: Sequence, tokens: int) -> int:
        """Gives it room for so many tokens, as far as pages are free. Returns how many it has room for."""
        if (missing := pages_for(tokens) - len(sequence.pages)) > 0:
            sequence.pages += self.pages.allocate(min(missing, self.pages.num_free))
        return min(tokens, len(sequence.pages) * PAGE_TOKENS)

    def preempt_one(self) -> None:
        """Takes the pages of a young sequence of the key that has most, or else of the youngest of all."""
        self._preempt(next(preemption_victims(self.running, self._weigh), self.running[-1]))

    def yield_to_streams(self) -> None:
        """Half-read prompts and saved states start again later, or streams would wait to rebuild them."""
        if any(sequence.begun for sequence in self.running):
            for sequence in reversed([s for s in self.running if s.parked or not s.begun]):
                self._preempt(sequence)

    def forget_contents(self) -> None:
        while self.running:
            self._preempt(self.running[-1])
        self.pages.clear_prefix_cache()

    def resize(self, size: int, *, may_move: bool) -> dict[int, int]:
        """Returns the pages that lay past the new end, and those that they must be copied to."""
        if not may_move:
            for sequence in reversed([s for s in self.running if max(s.pages) >= size]):
                self._preempt(sequence)
        candidates = preemption_victims(self.running, self._weigh)
        while self.pages.size - self.pages.num_free > size:
            self._preempt(next(candidates, self.running[-1]))
        self.reconsider()
        moves = self.pages.resize(size)
        for sequence in self.running if moves else ():
            sequence.pages = [moves.get(page, page) for page in sequence.pages]
        return moves

    def _weigh(self, sequence: Sequence) -> int:
        """Its part of whichever limit it takes most of, counted in pages."""
        weight, size = pages_for(len(sequence.tokens)), self.pages.size
        if self._most_sequences:
            weight = max(weight, size // self._most_sequences)
        return max(weight, size * sequence.max_length // self._most_tokens) if self._most_tokens else weight

    def _make_room(self, sequence: Sequence) -> bool:
        """Returns whether it fits, perhaps after preemptions. None is made unless they are enough."""
        known = set(prefix_cache.find_cached_pages(self.pages, sequence))
        needed = pages_for(len(sequence.tokens)) - sum(page not in self.pages.cached for page in known)
        free, count = self.pages.num_free, len(self.running)
        tokens = sum(s.max_length for s in [*self.running, sequence]) if self._most_tokens else 0
        # Only at its first admission, or two sequences could take each other's place for ever.
        candidates = (
            iter(()) if sequence.page_generation else preemption_victims(self.running, self._weigh, sequence)
        )
        chosen, released = [], Counter[int]()
        # A page to spare for each one running, or admitting would soon force a preemption.
        while count and (free - count < needed or self._over_limits(count + 1, tokens)):
            if (victim := next(candidates, None)) is None:
                return False
            chosen.append(victim)
            released.update(victim.pages)
            free += sum(released[p] == self.pages.ref_count(p) and p not in known for p in victim.pages)
            count, tokens = count - 1, tokens - victim.max_length
        for victim in chosen:
            self._preempt(victim)
        return True

    def _over_limits(self, sequences: int, tokens: int) -> bool:
        return sequences > (self._most_sequences or sequences) or tokens > (self._most_tokens or tokens)

    def _overtake(self, first: Sequence, shares: Usage, eligible: Eligible) -> Sequence | None:
        """Makes room for the shortest new request in place of `first`, which does not fit.

        Others may take only as many pages ahead of it as it needs itself, so its turn does come.
        """
        paused = first.page_generation and first.request not in shares.of_request
        if paused or first.num_overtaken_pages >= pages_for(len(first.tokens)):
            return None
        new = (
            s
            for s in self.waiting.firsts(eligible)
            if not (s is first or s.page_generation or s.request in shares.of_request)
        )
        shortest = min(new, key=lambda sequence: len(sequence.tokens), default=None)
        if shortest is None or not self._make_room(shortest):
            return None
        first.num_overtaken_pages += pages_for(len(shortest.tokens))
        return shortest

    def _start(self, sequence: Sequence) -> dict[int, int]:
        self.waiting.take(sequence)
        self.running.append(sequence)
        if not sequence.page_generation:
            self.on_admission(sequence)
        prefix_cache.adopt_cached_pages(
            self.pages, sequence, prefix_cache.find_cached_pages(self.pages, sequence)
        )
        copies = prefix_cache.copy_tail_page(self.pages, sequence)
        sequence.pages += self.pages.allocate(pages_for(len(sequence.tokens)) - len(sequence.pages))
        return copies

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.waiting.put_first(sequence)
        self._take_pages(sequence)

    def _take_pages(self, sequence: Sequence) -> None:
        self.pages.free(sequence.pages)
        sequence.pages, sequence.stale_positions = [], range(0)
        sequence.num_computed_tokens = sequence.num_scheduled_tokens = sequence.num_hashed_pages = 0
        sequence.page_generation += 1
        self.reconsider()
