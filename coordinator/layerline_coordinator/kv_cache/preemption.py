"""Preempts running sequences when a pool is full, shrinks or loses its contents.

A preempted sequence gives up its pages and returns to the head of the waiting queue. Once it is admitted
again, it recomputes whatever the prefix cache no longer has, so its output does not change.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator

from layerline_coordinator.kv_cache.batch_limits import BatchLimits
from layerline_coordinator.kv_cache.fair_share import Usage, Weigh, group_by_client, round_robin
from layerline_coordinator.kv_cache.groups.base import Demand, GroupManager
from layerline_coordinator.kv_cache.waiting_queue import WaitingQueue
from layerline_coordinator.sequence.sequence import Sequence


class Preemptor:
    """Chooses which running sequences give way, and moves them to the waiting queue.

    It works on the groups and the queues of a `KVCacheManager`, whose `free_pages` takes a victim's pages.
    """

    def __init__(
        self,
        groups: list[GroupManager],
        running: list[Sequence],
        waiting: WaitingQueue,
        limits: BatchLimits,
        free_pages: Callable[[Sequence], None],
    ) -> None:
        self._groups = groups
        self._running = running
        self._waiting = waiting
        self._limits = limits
        self._free_pages = free_pages

    def preempt_one(self) -> None:
        """Preempts one sequence, because a running sequence needs a page and its pool has none.

        The victim is a young sequence of the client that takes the most room, or else the youngest of all.
        """
        self.preempt(next(_victims(self._running, self._limits.weigh), self._running[-1]))

    def make_room_for(self, sequence: Sequence, hit: int) -> bool:
        """Returns whether a waiting sequence fits, after preempting others if fairness allows that.

        It will skip `hit` pages. No sequence is preempted unless the preemptions together make enough room.
        """
        running, limits, count = self._running, self._limits, len(self._running)
        balances = [_Balance(group, group.demand(sequence, hit), running) for group in self._groups]
        tokens = sum(s.max_length for s in [*running, sequence]) if limits.max_tokens else 0
        # A sequence may preempt only at its first admission, or two could take each other's place for ever.
        candidates = iter(()) if sequence.page_generation else _victims(running, limits.weigh, sequence)
        chosen = []
        while count and (any(b.spare < 0 for b in balances) or limits.exceeded_by(count + 1, tokens)):
            if (victim := next(candidates, None)) is None:
                return False
            chosen.append(victim)
            for balance in balances:
                balance.count_out(victim)
            count, tokens = count - 1, tokens - victim.max_length
        for victim in chosen:
            self.preempt(victim)
        return True

    def shrink_to(self, group: GroupManager, size: int, *, may_move: bool) -> None:
        """Preempts sequences until the group's pages in use fit in a pool of `size` pages.

        Unless pages may be moved, every sequence with a page past the new end is preempted.
        """
        if not may_move:
            for sequence in reversed([s for s in self._running if max(group.pages_of(s), default=0) >= size]):
                self.preempt(sequence)
        candidates = _victims(self._running, self._limits.weigh)
        while group.pool.size - group.pool.num_free > size:
            self.preempt(next(candidates, self._running[-1]))

    def yield_to_streams(self) -> None:
        """Preempts half-prefilled prompts and parked sequences, if any running sequence has begun.

        Call it before lost KV is recomputed, or the streams would wait for their KV as well.
        """
        if any(sequence.begun for sequence in self._running):
            for sequence in reversed([s for s in self._running if s.parked or not s.begun]):
                self.preempt(sequence)

    def preempt_all(self) -> None:
        while self._running:
            self.preempt(self._running[-1])

    def preempt(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._waiting.put_first(sequence)
        self._free_pages(sequence)


class _Balance:
    """Counts the pages that one group would have to spare after an admission, and after any preemptions."""

    def __init__(self, group: GroupManager, demand: Demand, running: list[Sequence]) -> None:
        self.spare = group.room(running) - group.spare_pages * len(running) - demand.num_free_pages
        self._group, self._hits = group, demand.hits
        self._released = Counter[int]()

    def count_out(self, victim: Sequence) -> None:
        """Counts the pages that preempting `victim` would add."""
        group, pages = self._group, self._group.pages_of(victim)
        self._released.update(pages)
        freed = sum(self._released[p] == group.pool.ref_count(p) and p not in self._hits for p in pages)
        self.spare += freed + group.owed(victim) + group.spare_pages


def _victims(running: list[Sequence], weigh: Weigh, newcomer: Sequence | None = None) -> Iterator[Sequence]:
    """Yields the sequences that may be preempted, those of the client that takes the most room first.

    For a `newcomer` they come only from clients, and then from its own client's requests, that take more
    room than its own will. No client loses its oldest sequence, so each gets to the end of its work.
    """
    usage, clients = Usage(running, weigh), group_by_client(running)
    own_requests = clients.pop(newcomer.client, {}) if newcomer else {}
    if newcomer:
        usage.add(newcomer)
    groups: dict[Hashable, list[Sequence]] = {
        client: round_robin(list(requests.values())) for client, requests in clients.items()
    }
    yield from _from_the_heaviest(groups, weigh, usage.of_client[newcomer.client] if newcomer else 0)
    if newcomer:
        yield from _from_the_heaviest(own_requests, weigh, usage.of_request[newcomer.request])


def _from_the_heaviest(
    groups: dict[Hashable, list[Sequence]], weigh: Weigh, floor: int
) -> Iterator[Sequence]:
    """Pops the last sequence of the heaviest group, for as long as that group weighs more than `floor`."""
    weights = {name: sum(map(weigh, group)) for name, group in groups.items() if len(group) > 1}
    while weights and weights[name := max(weights, key=weights.__getitem__)] > floor:
        yield (sequence := groups[name].pop())
        weights[name] -= weigh(sequence)
        if len(groups[name]) == 1:
            del weights[name]
