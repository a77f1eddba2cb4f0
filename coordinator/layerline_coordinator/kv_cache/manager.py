"""Admits waiting sequences to the KV pools, and gives running sequences their pages in every cache group."""

from collections.abc import Callable
from operator import le

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.plan import PAGE_TOKENS, Sizing
from layerline_coordinator.kv_cache import prefix_cache, resume_points
from layerline_coordinator.kv_cache.batch_limits import BatchLimits
from layerline_coordinator.kv_cache.fair_share import Usage
from layerline_coordinator.kv_cache.groups.base import GroupManager
from layerline_coordinator.kv_cache.groups.full_attention import FullAttentionManager
from layerline_coordinator.kv_cache.groups.layout import CacheLayout
from layerline_coordinator.kv_cache.groups.recurrent_state import RecurrentStateManager
from layerline_coordinator.kv_cache.groups.sliding_window import SlidingWindowManager
from layerline_coordinator.kv_cache.preemption import Preemptor
from layerline_coordinator.kv_cache.sequence_slots import SlotPool
from layerline_coordinator.kv_cache.waiting_queue import Eligible, WaitingQueue
from layerline_coordinator.sequence.sequence import Sequence

# The shards are to copy these pages of each group, from each key to its value.
PageMoves = dict[CacheGroup, dict[int, int]]


class KVCacheManager:
    """Decides which sequences hold pages, so that clients and requests share the pools evenly.

    A sequence is either in `running`, and has pages in every one of `groups`, or in `waiting`, and has none.
    """

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self._full, self._state = FullAttentionManager(), RecurrentStateManager()
        self._window = SlidingWindowManager(layout.window)
        self.groups: list[GroupManager] = [self._full]  # These are in use, and the full group comes first.
        self.pages = self._full.pool
        self.slots = SlotPool()
        self.running: list[Sequence] = []  # The oldest comes first.
        self.waiting = WaitingQueue()
        self.on_first_admission: Callable[[Sequence], object] = lambda _: None
        self._limits = BatchLimits(self.groups)
        self.preemptor = Preemptor(self.groups, self.running, self.waiting, self._limits, self._free_pages)
        # While the last refusal stands, this holds its `only_begun` and how much room each group had.
        self._refused: tuple[bool, list[int]] | None = None

    @property
    def has_window_pool(self) -> bool:
        return self._window.pool.size > 0

    @property
    def only_full_group(self) -> bool:
        """Whether every position of every layer has a page, so that any can be reused or recomputed."""
        return len(self.groups) == 1

    def manager_of(self, group: CacheGroup) -> GroupManager:
        """Returns the manager whose numbers a group's caches use under the present plan."""
        return next((manager for manager in self.groups if manager.group is group), self._full)

    def first_window_position(self, position: int) -> int:
        """Returns where the pages of windowed layers start, for a sequence that has reached `position`."""
        return self._window.first_page(position) * PAGE_TOKENS if self.has_window_pool else 0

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

    def admit(self, *, only_begun: bool) -> PageMoves:
        """Admits as many waiting sequences as there is room for, which may preempt others.

        Returns the pages that the shards must copy before the next chunk.
        """
        refused, self._refused = self._refused, None
        # Going through the queue and looking up a long prompt at every step would slow the running sequences.
        if refused and refused[0] == only_begun and all(map(le, room := self._room(), refused[1])):
            self._refused = only_begun, room
            return {}

        def eligible(sequence: Sequence) -> bool:
            # Beside another model a pool may be smaller than the context. A longer sequence is passed over.
            return (sequence.begun or not only_begun) and all(
                group.footprint(sequence) <= group.pool.size for group in self.groups
            )

        if not any(map(eligible, self.waiting)):
            return {}
        usage = Usage(self.running, self._limits.weigh)
        while (first := self.waiting.next(usage, eligible)) and not first.num_samples_in_flight:
            num_running = len(self.running)
            if not (
                sequence := first if self._make_room_for(first) else self._overtake(first, usage, eligible)
            ):
                self._refused = only_begun, self._room()
                break
            if len(self.running) < num_running:
                usage = Usage(self.running, self._limits.weigh)
            usage.add(sequence)
            if copies := self._start(sequence):
                # A step can copy a page to only one other, so the next sequence must wait.
                return {CacheGroup.FULL: copies}
        return {}

    def remove(self, sequence: Sequence) -> None:
        """Drops a running or waiting sequence, and frees its pages."""
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._free_pages(sequence)

    def without_duplicate_prefills(self, prompts: list[Sequence]) -> list[Sequence]:
        """Returns the prompts to prefill now. The others wait for work that they can share."""
        if self.only_full_group:
            return prefix_cache.without_duplicate_prefills(self.pages, prompts)
        for sequence in prompts:
            if sequence.awaited and not resume_points.must_wait(
                sequence.awaited, recurrent=self.layout.recurrent
            ):
                matched, hit = self._look_up(sequence)
                for group in self.groups if hit * PAGE_TOKENS > sequence.num_scheduled_tokens else ():
                    group.adopt(sequence, hit)
                self._plan_prompt(sequence, matched)
        return [sequence for sequence in prompts if not sequence.awaited]

    def extend(self, sequence: Sequence, tokens: int) -> int:
        """Allocates for a chunk that ends after `tokens`, and returns where it may end. It never preempts."""
        for group in self.groups:
            tokens = group.extend(sequence, tokens, self.running)
        return tokens

    def awaits_lent_pages(self, sequence: Sequence) -> bool:
        """Returns whether a sequence that `extend` has refused needs only what a step in flight will free."""
        has_full_pages = len(sequence.pages) >= self._full.footprint(sequence)
        return self.has_window_pool and has_full_pages and any(self._window.owed(s) < 0 for s in self.running)

    def end_step(self) -> None:
        """Call it when a step has all its chunks."""
        self._window.end_step()
        self._state.end_step()

    def commit(self, sequence: Sequence) -> None:
        """Follows a change of a running sequence's computed tokens, in the prefix cache and in its window."""
        for group in self.groups:
            group.commit(sequence)

    def clear_prefix_cache(self) -> None:
        for group in self.groups:
            group.pool.clear_prefix_cache()

    def forget_contents(self) -> None:
        """Treats all that the shards hold as invalid, by preempting all and clearing the prefix cache."""
        self.preemptor.preempt_all()
        self.clear_prefix_cache()

    def resize(self, sizing: Sizing, *, may_move: bool) -> PageMoves:
        """Resizes the pools, and preempts the sequences that no longer fit.

        Returns the pages that lay past a new end, each with the page that the shards must copy it to. There
        are none unless `may_move` is set. Call `forget_contents` first if the window pool comes or goes.
        """
        sizes: dict[GroupManager, int] = {self._full: sizing.pages, self._window: sizing.window_pages}
        sizes[self._state] = sizing.state_slots if self.layout.recurrent else 0
        self.groups[1:] = [group for group in (self._window, self._state) if sizes[group]]
        self._full.deduplicates, self._window.step_tokens = not self.only_full_group, sizing.step_tokens
        for group in self.groups:
            self.preemptor.shrink_to(group, sizes[group], may_move=may_move)
        self.reconsider()
        all_moves: PageMoves = {}
        for group, size in sizes.items():
            if moves := group.pool.resize(size):
                group.renumber(moves, self.running)
                all_moves[group.group] = moves
        for sequence in self.running if all_moves else ():
            sequence.outdate_pages(0)
        return all_moves

    def _room(self) -> list[int]:
        return [group.room(self.running) for group in self.groups]

    def _look_up(self, sequence: Sequence) -> tuple[int, int]:
        """Returns how many of the sequence's full pages are cached, and the hit that all groups can serve."""
        matched = hit = self._full.longest_hit(sequence, len(sequence.tokens))
        # A shorter hit in one group needs other pages of the next.
        while (shorter := min((g.longest_hit(sequence, hit) for g in self.groups[1:]), default=hit)) < hit:
            hit = shorter
        return matched, hit

    def _make_room_for(self, sequence: Sequence) -> bool:
        return self.preemptor.make_room_for(sequence, self._look_up(sequence)[1])

    def _overtake(self, first: Sequence, usage: Usage, eligible: Eligible) -> Sequence | None:
        """Makes room for the shortest new request in place of `first`, which does not fit, and returns it.

        Others may take only as many pages ahead of `first` as it needs itself, so its turn does come. None
        may overtake a preempted sequence whose request has nothing else running.
        """
        paused = first.page_generation and first.request not in usage.of_request
        if paused or first.num_overtaken_pages >= self._full.footprint(first):
            return None
        new = (
            s
            for s in self.waiting.firsts(eligible)
            if not (s is first or s.page_generation or s.request in usage.of_request)
        )
        shortest = min(new, key=lambda sequence: len(sequence.tokens), default=None)
        if shortest is None or not self._make_room_for(shortest):
            return None
        first.num_overtaken_pages += self._full.footprint(shortest)
        return shortest

    def _start(self, sequence: Sequence) -> dict[int, int]:
        """Makes a waiting sequence run, with full pages for all its tokens. Returns any page copy to make."""
        self.waiting.take(sequence)
        self.running.append(sequence)
        if not sequence.page_generation:
            self.on_first_admission(sequence)
        matched, hit = self._look_up(sequence)
        for group in self.groups:
            group.start(sequence, hit)
        copies = {}
        if self.only_full_group:
            copies = prefix_cache.copy_tail_page(self.pages, sequence)
        else:
            self._plan_prompt(sequence, matched)
        self._full.extend(sequence, len(sequence.tokens), self.running)
        return copies

    def _plan_prompt(self, sequence: Sequence, num_matched_pages: int) -> None:
        # A sequence waits only for an older one, so no two wait for each other.
        earlier = self.running[: self.running.index(sequence)]
        resume_points.plan_prompt(
            sequence, num_matched_pages, earlier, self.waiting, recurrent=self.layout.recurrent
        )

    def _free_pages(self, sequence: Sequence) -> None:
        """Takes a sequence's pages away, which outdates its chunks in flight."""
        for group in self.groups if sequence.pages else ():
            group.free(sequence)
        self.slots.free(sequence)
        sequence.stale_positions, sequence.resume_points, sequence.awaited = range(0), set(), None
        sequence.num_computed_tokens = sequence.num_scheduled_tokens = 0
        sequence.page_generation += 1
        self.reconsider()
