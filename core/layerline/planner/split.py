"""The best contiguous split for one size of KV pool, by dynamic programming over shards and layers."""

import math
import operator
from collections.abc import Callable, Container, Sequence
from functools import cached_property
from itertools import accumulate

from layerline.memory import MemoryModel
from layerline.plan import MemoryEstimate, Sizing
from layerline.planner.candidate import Candidate
from layerline.profile import ModelProfile

Ranges = tuple[range, ...]  # one for each shard; empty where it stands by
Cost = Callable[[Candidate, int, int], float]

_HOP_NANOSECONDS = 300_000
# Above any sum of the lesser costs, so that one integer can rank by several things in turn.
_RANK = 1 << 96


class Splitter:
    def __init__(
        self, profile: ModelProfile, sizing: Sizing, arranged: Sequence[tuple[Candidate, range]]
    ) -> None:
        self.sizing = sizing
        self.shards = [shard for shard, _ in arranged]
        self._profile = profile
        self._memory = MemoryModel(profile, sizing)
        self._arranged = arranged
        self._bytes = [0, *accumulate(layer.weight_bytes for layer in profile.layers)]
        self._macs = [0, *accumulate(layer.macs for layer in profile.layers)]

    def estimate(self, shard: Candidate, start: int, end: int) -> MemoryEstimate:
        return self._memory.estimate(start, end, shard.process, shard.backend, shard.threads)

    def excess(self, shard: Candidate, start: int, end: int) -> int:
        memory = self._memory
        needed = memory.weights(start, end) + memory.kv(start, end)
        needed += shard.process + memory.workspace(end, shard.backend, shard.threads)
        return max(0, needed - shard.capacity)

    def nanoseconds(self, shard: Candidate, start: int, end: int) -> int:
        """One token's time in this stage: reading the weights, multiplying, and the hop to the next."""
        read, macs = self._bytes[end] - self._bytes[start], self._macs[end] - self._macs[start]
        if end == len(self._profile.layers):
            read, macs = read + self._profile.head.weight_bytes, macs + self._profile.head.macs
        return round(1e9 * (read / shard.bytes_per_second + macs / shard.macs_per_second)) + _HOP_NANOSECONDS

    def holds(self, ranges: Ranges) -> bool:
        return not any(self.excess(*stage) for stage in self.stages(ranges))

    def fits(self) -> bool:
        return self._cheapest(self._within_memory(lambda *_: 0), max)[0] < math.inf

    def closest(self) -> tuple[int, Ranges]:
        """The fewest bytes that would have to be added to the shards, and the split that needs them."""
        missing, ranges = self._cheapest(self.excess, operator.add)
        return int(missing), ranges

    def bottleneck(self, ranges: Ranges) -> int:
        return max(self.nanoseconds(*stage) for stage in self.stages(ranges))

    def moved_bytes(self, ranges: Ranges) -> int:
        return sum(self._moved(*stage) for stage in self.stages(ranges))

    def fastest(self, slack: float = 0.0) -> Ranges:
        """The fastest slowest stage, within `slack`; then fewest bytes moved; then the shortest trip."""
        bottleneck, _ = self._cheapest(self._within_memory(self.nanoseconds), max)

        def disturbance(shard: Candidate, start: int, end: int) -> float:
            time = self.nanoseconds(shard, start, end)
            return (
                self._moved(shard, start, end) * _RANK + time
                if time <= bottleneck * (1 + slack)
                else math.inf
            )

        return self._cheapest(self._within_memory(disturbance), operator.add)[1]

    def gentlest(self, busy: Container[str]) -> Ranges:
        """The fewest bytes moved; then the fewest of them to `busy` shards; then the most even stages."""

        def disturbance(shard: Candidate, start: int, end: int) -> float:
            moved = self._moved(shard, start, end)
            return (moved * _RANK + moved * (shard.name in busy)) * _RANK + self.nanoseconds(
                shard, start, end
            ) ** 2

        return self._cheapest(self._within_memory(disturbance), operator.add)[1]

    def stages(self, ranges: Ranges) -> list[tuple[Candidate, int, int]]:
        pairs = zip(self._arranged, ranges, strict=True)
        return [(shard, layers.start, layers.stop) for (shard, _), layers in pairs if layers]

    def _moved(self, shard: Candidate, start: int, end: int) -> int:
        absent = self._absent_bytes[shard.name]
        return absent[end] - absent[start]

    @cached_property
    def _absent_bytes(self) -> dict[str, list[int]]:
        layers = list(enumerate(self._profile.layers))
        return {
            shard.name: [0, *accumulate(layer.weight_bytes * (i not in shard.holds) for i, layer in layers)]
            for shard, _ in self._arranged
        }

    def _within_memory(self, cost: Cost) -> Cost:
        return lambda shard, start, end: (
            math.inf if self.excess(shard, start, end) else cost(shard, start, end)
        )

    def _cheapest(self, cost: Cost, combine: Callable[[float, float], float]) -> tuple[float, Ranges]:
        """`cost` is infinite for a range that is ruled out, and then for every longer one from its start."""
        # By the number of layers that the shards so far cover.
        best: dict[int, tuple[float, Ranges]] = {0: (0, ())}
        for shard, window in self._arranged:
            extended = {covered: (total, (*ranges, range(0))) for covered, (total, ranges) in best.items()}
            for start, (total, ranges) in best.items():
                for end in range(start + 1, window.stop + 1) if start in window else ():
                    stage = cost(shard, start, end)
                    if stage == math.inf:
                        break
                    combined = combine(total, stage)
                    if end not in extended or combined < extended[end][0]:
                        extended[end] = (combined, (*ranges, range(start, end)))
            best = extended
        return best.get(len(self._profile.layers), (math.inf, ()))
