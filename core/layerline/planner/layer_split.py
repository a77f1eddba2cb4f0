"""The best contiguous split for one size of KV pool.

Costs are tables by a stage's first layer and end, so that planning does not hold up the event loop.
"""

import math
from collections.abc import Container, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from layerline.models.profile import ModelProfile
from layerline.planner.candidate import Candidate, Objective
from layerline.planner.memory_model import MemoryModel
from layerline.planner.split_search import Ranges, Table, cheapest
from layerline.protocol.links import COORDINATOR
from layerline.protocol.plan import MemoryEstimate, Sizing

_HOP_NANOSECONDS = 300_000
# Loopback and a rack's network measure less, and differently each time.
_NOISE_NANOSECONDS = 500_000
# Steps that carry many clients' tokens take longer than this on any shard.
_HARMLESS_NANOSECONDS = 5_000_000
# Links that are alike never measure alike, and the best of them must not rule out the rest.
_LINK_TOLERANCE = 0.2


def _sums(values: Iterable[int]) -> Table:
    totals = np.cumsum([0, *values], dtype=np.float64)
    return totals[None, :] - totals[:, None]


@lru_cache(maxsize=2)
def _work_tables(profile: ModelProfile) -> tuple[Table, Table, Table]:
    """The bytes of weights that a stage holds, those that it reads for a token, and its multiplications."""
    memory, edges = MemoryModel(profile, Sizing(context=0, pages=0, step_tokens=0)), len(profile.layers) + 1
    held = np.array([[memory.weights(start, end) for end in range(edges)] for start in range(edges)], float)
    read = _sums(layer.read_bytes for layer in profile.layers)
    macs = _sums(layer.macs for layer in profile.layers)
    read[:, -1] += profile.head.read_bytes
    macs[:, -1] += profile.head.macs
    return held, read, macs


class Splitter:
    """`arranged` is the ring's order, and for each shard the layers that it may take."""

    def __init__(
        self,
        profile: ModelProfile,
        sizing: Sizing,
        arranged: Sequence[tuple[Candidate, range]],
        objective: Objective = "throughput",
    ) -> None:
        self._objective = objective
        self.sizing = sizing
        self.shards = [shard for shard, _ in arranged]
        self._windows = [window for _, window in arranged]
        self._profile = profile
        self._memory = MemoryModel(profile, sizing)

    def estimate(self, shard: Candidate, start: int, end: int) -> MemoryEstimate:
        return self._memory.estimate(start, end, shard.process, shard.backend, shard.threads)

    def excess(self, shard: Candidate, start: int, end: int) -> int:
        return max(0, self.estimate(shard, start, end).total - shard.capacity)

    def stages(self, ranges: Ranges) -> list[tuple[Candidate, int, int]]:
        pairs = zip(self.shards, ranges, strict=True)
        return [(shard, layers.start, layers.stop) for shard, layers in pairs if layers]

    def holds(self, ranges: Ranges) -> bool:
        return not any(self.excess(*stage) for stage in self.stages(ranges))

    def seconds(self, ranges: Ranges) -> list[float]:
        """For each shard, how long a step of one token is expected to take there."""
        return [
            time[r.start, r.stop] / 1e9 if r else 0.0 for time, r in zip(self._times, ranges, strict=True)
        ]

    def costs(self, ranges: Ranges) -> tuple[int, ...]:
        """What the objective minimises, weightiest first, in nanoseconds for one token."""
        times = [int(time[r.start, r.stop]) for time, r in zip(self._times, ranges, strict=True) if r]
        route = list(pairwise([0, *(number for number, r in enumerate(ranges, 1) if r), 0]))
        if self._objective == "latency":
            return (sum(times) + sum(int(self._hops[hop]) for hop in route),)
        return max(*times, *(int(self._slow_hops[hop]) for hop in route)), max(times)

    def moved_bytes(self, ranges: Ranges) -> int:
        return sum(
            self._profile.layers[layer].weight_bytes
            for shard, layers in zip(self.shards, ranges, strict=True)
            for layer in layers
            if layer not in shard.holds
        )

    def fits(self) -> bool:
        return self.closest()[0] == 0

    def closest(self) -> tuple[int, Ranges]:
        """The fewest bytes that would have to be added to the shards, and the split that needs them."""
        missing, ranges = self._cheapest(([excess] for excess in self._excesses), [self._free])
        return int(missing), ranges

    def best(self, slack: float = 0.0) -> Ranges:
        """By the objective. Within `slack` of that, moving fewer bytes comes first."""
        times = [
            np.where(excess, math.inf, time) for excess, time in zip(self._excesses, self._times, strict=True)
        ]
        return (self._shortest if self._objective == "latency" else self._evenest)(times, slack)

    def gentlest(self, busy: Container[tuple[str, ...]]) -> Ranges:
        """The fewest bytes moved; then the fewest of them to `busy` shards; then what suits the objective."""
        power, hops = (1, self._hops) if self._objective == "latency" else (2, self._slow_hops)
        moves = map(self._moved, self.shards)
        stages = (
            [np.where(excess, math.inf, moved), moved * (shard.names in busy), time**power]
            for shard, moved, excess, time in zip(
                self.shards, moves, self._excesses, self._times, strict=True
            )
        )
        return self._cheapest(stages, [self._free, self._free, hops**power])[1]

    def _evenest(self, times: Sequence[Table], slack: float) -> Ranges:
        """A slow link holds a step up as a stage does. Where it must be used, stages are still evened."""

        def slowest(hops: Table) -> float:
            return self._cheapest(([time] for time in times), [hops], np.maximum)[0]

        def barring(longest: float) -> Table:
            return np.where(self._slow_hops > longest, math.inf, 0)

        pace = slowest(self._slow_hops)
        tolerable = (1 + _LINK_TOLERANCE) * pace
        limit = (1 + slack) * (slowest(barring(tolerable)) if self._slow_hops.any() else pace)
        stages = (
            [np.where(time > limit, math.inf, self._moved(shard)), time]
            for shard, time in zip(self.shards, times, strict=True)
        )
        return self._cheapest(stages, [barring((1 + slack) * tolerable), self._hops])[1]

    def _shortest(self, times: Sequence[Table], slack: float) -> Ranges:
        moves = [
            np.where(time == math.inf, math.inf, self._moved(shard))
            for shard, time in zip(self.shards, times, strict=True)
        ]
        trip, shortest = self._cheapest(zip(times, moves, strict=True), [self._hops, self._free])
        if not slack:
            return shortest
        nearest = self._cheapest(zip(moves, times, strict=True), [self._free, self._hops])[1]
        as_few = len(self.stages(nearest)) <= len(self.stages(shortest))
        return nearest if as_few and self.costs(nearest)[0] <= (1 + slack) * trip else shortest

    @cached_property
    def _excesses(self) -> list[Table]:
        memory, edges = self._memory, range(len(self._profile.layers) + 1)
        held = _work_tables(self._profile)[0] + _sums(memory.kv(layer, layer + 1) for layer in edges[:-1])
        needed = {
            kind: held + [memory.workspace(end, *kind) for end in edges]
            for kind in {(shard.backend, shard.threads) for shard in self.shards}
        }
        return [np.maximum(0, needed[s.backend, s.threads] + (s.process - s.capacity)) for s in self.shards]

    @cached_property
    def _times(self) -> list[Table]:
        """One token's nanoseconds in a stage: reading the weights, multiplying, and the hop to the next."""
        _, read, macs = _work_tables(self._profile)
        layers = _sums(1 for _ in self._profile.layers)
        return [
            np.round(1e9 * (read / shard.bytes_per_second + macs / shard.macs_per_second))
            + layers * self._summing(shard)
            + _HOP_NANOSECONDS
            for shard in self.shards
        ]

    def _summing(self, team: Candidate) -> int:
        """A team's ranks exchange their shares twice in each layer."""
        exchange = round(1e9 * team.group_link.seconds(4 * self._profile.hidden))
        return 0 if exchange < _NOISE_NANOSECONDS else 2 * exchange

    @cached_property
    def _hops(self) -> Table:
        """What the network adds, by sender and receiver. The coordinator's links carry only token ids."""
        numbers = {COORDINATOR: 0} | {shard.name: number for number, shard in enumerate(self.shards, 1)}
        hops = self._free.copy()
        for number, shard in enumerate(self.shards, 1):
            for name, link in shard.links.items():
                if (other := numbers.get(name)) is not None:
                    size = self._profile.wire_bytes if other else 0
                    hops[number, other] = hops[other, number] = round(1e9 * link.seconds(size))
        return np.where(hops < _NOISE_NANOSECONDS, 0, hops)

    @cached_property
    def _slow_hops(self) -> Table:
        return np.where(self._hops < _HARMLESS_NANOSECONDS, 0, self._hops)

    @cached_property
    def _free(self) -> Table:
        return np.zeros((len(self.shards) + 1,) * 2)

    def _moved(self, shard: Candidate) -> Table:
        return _sums(
            part.weight_bytes * (i not in shard.holds) for i, part in enumerate(self._profile.layers)
        )

    def _cheapest(
        self, stages: Iterable[Sequence[Table]], hops: Sequence[Table], combine: np.ufunc = np.add
    ) -> tuple[float, Ranges]:
        return cheapest(len(self._profile.layers), self._windows, stages, hops, combine)
