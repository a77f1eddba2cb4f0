"""Finds the best contiguous split of the layers, for one order of the shards and one size of KV pool.

Costs are numpy tables, indexed by a stage's first layer and its end, which keeps planning short.
"""

import math
from collections import Counter
from collections.abc import Collection, Container, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from layerline.models.profile import ModelProfile
from layerline.planner.candidate import UNKNOWN_CAPACITY, Candidate, Objective
from layerline.planner.disk_room import rooms_for_tables
from layerline.planner.host_experts import ExpertPlacer, added_seconds
from layerline.planner.memory_model import MemoryModel
from layerline.planner.split_search import Ranges, Table, cheapest
from layerline.protocol.links import COORDINATOR
from layerline.protocol.plan import MemoryEstimate, Sizing

_HOP_NANOSECONDS = 300_000
# A faster link counts as free, because loopback and a rack's network measure differently each time.
_NOISE_NANOSECONDS = 500_000
# A faster link costs no throughput, because a step with many clients' tokens takes longer on any shard.
_HARMLESS_NANOSECONDS = 5_000_000
# Links that are alike never measure alike, and the best of them must not rule out the rest.
_LINK_TOLERANCE = 0.2


def _range_sums(values: Iterable[int]) -> Table:
    """Returns a table whose entry `[start, end]` is the sum of `values[start:end]`."""
    totals = np.cumsum([0, *values], dtype=np.float64)
    return totals[None, :] - totals[:, None]


@lru_cache(maxsize=2)
def _work_tables(profile: ModelProfile) -> tuple[Table, Table, Table]:
    """Returns tables of a stage's bytes of weights, the bytes read for a token, and the multiplications."""
    memory, edges = MemoryModel(profile, Sizing(context=0, pages=0, step_tokens=0)), len(profile.layers) + 1
    held = np.array([[memory.weights(start, end) for end in range(edges)] for start in range(edges)], float)
    read = _range_sums(layer.read_bytes for layer in profile.layers)
    macs = _range_sums(layer.macs for layer in profile.layers)
    read[:, -1] += profile.head.read_bytes
    macs[:, -1] += profile.head.macs
    return held, read, macs


class Splitter:
    """Judges and chooses splits of a model over shards in a fixed order.

    `arranged` lists the shards in the pipeline's order, each with the layers that it may take. A splitter
    that only judges a split may be given `host_experts`, by each stage's names. Otherwise it chooses them.
    """

    def __init__(
        self,
        profile: ModelProfile,
        sizing: Sizing,
        arranged: Sequence[tuple[Candidate, range]],
        objective: Objective = "throughput",
        host_experts: Mapping[tuple[str, ...], Collection[int]] | None = None,
    ) -> None:
        self._objective = objective
        self.sizing = sizing
        self.shards = [shard for shard, _ in arranged]
        self.windows = [window for _, window in arranged]
        self._profile = profile
        self._memory = MemoryModel(profile, sizing)
        self._disks = rooms_for_tables(profile, self.shards)
        self._placer, self._given_host_experts = ExpertPlacer(profile, self._memory), host_experts

    def host_experts(self, shard: Candidate, start: int, end: int) -> tuple[int, ...]:
        """Returns those of a stage's layers whose routed experts are in host memory."""
        if self._given_host_experts is not None:
            return tuple(i for i in sorted(self._given_host_experts.get(shard.names, ())) if start <= i < end)
        if not shard.host:
            return ()
        whole = self._memory.estimate(start, end, shard.process, shard.backend, shard.threads).total
        return self._placer.choose(shard, shard.host, range(start, end), max(0, whole - shard.capacity))

    def estimate(self, shard: Candidate, start: int, end: int) -> MemoryEstimate:
        on_host = self.host_experts(shard, start, end), shard.host.threads if shard.host else 0
        return self._memory.estimate(start, end, shard.process, shard.backend, shard.threads, *on_host)

    def disk_bytes(self, layers: range) -> int:
        return self._profile.disk_bytes(layers)

    def excess(self, shard: Candidate, start: int, end: int) -> int:
        """Returns the bytes that a shard lacks for these layers, or 0 if it can hold them."""
        memory, host_room = self.estimate(shard, start, end), max(0, shard.host.capacity) if shard.host else 0
        return max(0, memory.total - shard.capacity) + max(0, memory.host - host_room)

    def stages(self, ranges: Ranges) -> list[tuple[Candidate, int, int]]:
        """Returns each shard that has layers, with its first layer and its end."""
        pairs = zip(self.shards, ranges, strict=True)
        return [(shard, layers.start, layers.stop) for shard, layers in pairs if layers]

    def holds(self, ranges: Ranges) -> bool:
        """Whether every shard has room for its range."""
        on_disk = all(self.disk_bytes(r) <= room for r, room in zip(ranges, self._disks, strict=True))
        stages = self.stages(ranges)
        return on_disk and not any(self.excess(*stage) for stage in stages) and self._hosts_hold(stages)

    def seconds(self, ranges: Ranges) -> list[float]:
        """Returns, for each shard, how long a step of one token is expected to take there."""
        return [nanoseconds / 1e9 for nanoseconds in self._nanoseconds(ranges)]

    def costs(self, ranges: Ranges) -> tuple[int, ...]:
        """Returns what the objective minimises, in nanoseconds for a token, most important first."""
        times = [time for time in self._nanoseconds(ranges) if time]
        route = list(pairwise([0, *(number for number, r in enumerate(ranges, 1) if r), 0]))
        if self._objective == "latency":
            return (sum(times) + sum(int(self._hops[hop]) for hop in route),)
        return max(*times, *(int(self._slow_hops[hop]) for hop in route)), max(times)

    def moved_bytes(self, ranges: Ranges) -> int:
        """Returns the bytes of weights that the shards would have to load for this split."""
        parts, moved = self._profile.layers, 0
        for shard, start, end in self.stages(ranges):
            changing_sides = shard.holds_on_host.symmetric_difference(self.host_experts(shard, start, end))
            moved += sum(
                parts[i].expert_bytes * (i in changing_sides) if i in shard.holds else parts[i].fetched_bytes
                for i in range(start, end)
            )
        return moved

    def fits(self) -> bool:
        """Whether the shards have room for any split."""
        return self.closest()[0] == 0

    def closest(self) -> tuple[int, Ranges]:
        """Returns the fewest bytes that the shards lack for any split, and the split that lacks them."""
        missing, ranges = self._cheapest(([excess] for excess in self._excess_bytes), [self._no_hop_costs])
        return int(missing), ranges

    def least_on_each(self) -> int:
        """Returns the fewest bytes that make room for a split if every shard gets so many more."""
        return int(self._cheapest(([e] for e in self._excess_bytes), [self._no_hop_costs], np.maximum)[0])

    def best(self, slack: float = 0.0) -> Ranges:
        """Returns the best split by the objective. Within the share `slack` of it, moving less wins."""
        times = [
            np.where(excess, math.inf, time)
            for excess, time in zip(self._excess_bytes, self._times, strict=True)
        ]
        return (self._best_for_latency if self._objective == "latency" else self._best_for_throughput)(
            times, slack
        )

    def least_disruptive(self, busy: Container[tuple[str, ...]]) -> Ranges:
        """Returns the split that moves the fewest bytes.

        Ties go to the split that moves the fewest bytes to the stages in `busy`, and then to the objective.
        """
        power, hops = (1, self._hops) if self._objective == "latency" else (2, self._slow_hops)
        moves = map(self._moved_bytes_table, self.shards)
        stages = (
            [np.where(excess, math.inf, moved), moved * (shard.names in busy), time**power]
            for shard, moved, excess, time in zip(
                self.shards, moves, self._excess_bytes, self._times, strict=True
            )
        )
        return self._cheapest(stages, [self._no_hop_costs, self._no_hop_costs, hops**power])[1]

    def _best_for_throughput(self, times: Sequence[Table], slack: float) -> Ranges:
        """Minimises the time of the slowest stage.

        A slow link holds a step up as a stage does. Where such a link must be used, the stages are still
        evened out.
        """

        def slowest(hops: Table) -> float:
            return self._cheapest(([time] for time in times), [hops], np.maximum)[0]

        def barring(longest: float) -> Table:
            return np.where(self._slow_hops > longest, math.inf, 0)

        pace = slowest(self._slow_hops)
        tolerable = (1 + _LINK_TOLERANCE) * pace
        limit = (1 + slack) * (slowest(barring(tolerable)) if self._slow_hops.any() else pace)
        stages = (
            [np.where(time > limit, math.inf, self._moved_bytes_table(shard)), time]
            for shard, time in zip(self.shards, times, strict=True)
        )
        return self._cheapest(stages, [barring((1 + slack) * tolerable), self._hops])[1]

    def _best_for_latency(self, times: Sequence[Table], slack: float) -> Ranges:
        """Minimises the time of a token's trip through all stages and links."""
        moves = [
            np.where(time == math.inf, math.inf, self._moved_bytes_table(shard))
            for shard, time in zip(self.shards, times, strict=True)
        ]
        trip, shortest = self._cheapest(zip(times, moves, strict=True), [self._hops, self._no_hop_costs])
        if not slack:
            return shortest
        nearest = self._cheapest(zip(moves, times, strict=True), [self._no_hop_costs, self._hops])[1]
        as_few = len(self.stages(nearest)) <= len(self.stages(shortest))
        return nearest if as_few and self.costs(nearest)[0] <= (1 + slack) * trip else shortest

    def _hosts_hold(self, stages: Sequence[tuple[Candidate, int, int]]) -> bool:
        """Whether each host has room for its GPUs' experts and its CPU shards' layers together."""
        if not (rooms := {shard.host.pool: shard.host.pool_room for shard, _, _ in stages if shard.host}):
            return True
        experts: Counter[Hashable] = Counter()
        layers: Counter[Hashable] = Counter()
        for shard, start, end in stages:
            memory = self.estimate(shard, start, end)
            layers[shard.memory_pool] += memory.total - memory.process
            if shard.host:
                experts[shard.host.pool] += memory.host
        return all(size + layers[pool] <= rooms[pool] for pool, size in experts.items() if size)

    def _nanoseconds(self, ranges: Ranges) -> list[int]:
        """Returns one token's time on each shard, with the experts that are on its host."""
        times = []
        for shard, table, r in zip(self.shards, self._times_on_device, ranges, strict=True):
            on_host = (self._profile.layers[i] for i in self.host_experts(shard, r.start, r.stop))
            added = sum(round(1e9 * added_seconds(layer, shard)) for layer in on_host)
            times.append(int(table[r.start, r.stop]) + added if r else 0)
        return times

    @cached_property
    def _with_hosts(self) -> list[tuple[Table, Table | None]]:
        """For each shard, tables of the bytes that it lacks, and of the nanoseconds that any host adds."""
        return [
            self._placer.tables(shard, shard.host, excess) if shard.host else (excess, None)
            for shard, excess in zip(self.shards, self._excess_on_device, strict=True)
        ]

    @cached_property
    def _excess_bytes(self) -> list[Table]:
        return [excess for excess, _ in self._with_hosts]

    @cached_property
    def _times(self) -> list[Table]:
        pairs = zip(self._times_on_device, self._with_hosts, strict=True)
        return [time if added is None else time + added for time, (_, added) in pairs]

    @cached_property
    def _excess_on_device(self) -> list[Table]:
        """For each shard, a table of the bytes that it lacks for each range of layers, without a host.

        No memory is enough for a range that parts layers which share a cache, so every search rules it out.
        Nor is any for a range whose tables the shard's disk cannot hold.
        """
        memory, edges = self._memory, range(len(self._profile.layers) + 1)
        held = _work_tables(self._profile)[0] + _range_sums(
            memory.kv(layer, layer + 1) for layer in edges[:-1]
        )
        held[:, -1] += [memory.mtp_weights(start) for start in edges]
        held[:, sorted(set(edges).difference(self._profile.cuts))] = math.inf
        needed = {
            kind: held + [memory.workspace(end, *kind) for end in edges]
            for kind in {(shard.backend, shard.threads) for shard in self.shards}
        }
        excess = [np.maximum(0, needed[s.backend, s.threads] + (s.process - s.capacity)) for s in self.shards]
        if any(layer.disk_bytes for layer in self._profile.layers):
            tables = _range_sums(layer.disk_bytes for layer in self._profile.layers)
            for own, room in zip(excess, self._disks, strict=True):
                own[tables > room] += UNKNOWN_CAPACITY
        return excess

    @cached_property
    def _times_on_device(self) -> list[Table]:
        """For each shard, a table of one token's nanoseconds for reading weights, multiplying and the hop."""
        _, read, macs = _work_tables(self._profile)
        layers = _range_sums(1 for _ in self._profile.layers)
        return [
            np.round(1e9 * (read / shard.bytes_per_second + macs / shard.macs_per_second))
            + layers * self._all_reduce_nanoseconds(shard)
            + _HOP_NANOSECONDS
            for shard in self.shards
        ]

    def _all_reduce_nanoseconds(self, group: Candidate) -> int:
        """Returns what a group's links add to a layer, in which its ranks exchange their shares twice."""
        exchange = round(1e9 * group.group_link.seconds(4 * self._profile.hidden))
        return 0 if exchange < _NOISE_NANOSECONDS else 2 * exchange

    @cached_property
    def _hops(self) -> Table:
        """A table of the nanoseconds that each link adds, by sender and receiver.

        The coordinator is number 0, and its links carry only token ids.
        """
        numbers = {COORDINATOR: 0} | {shard.name: number for number, shard in enumerate(self.shards, 1)}
        hops = self._no_hop_costs.copy()
        for number, shard in enumerate(self.shards, 1):
            for name, link in shard.links.items():
                if (other := numbers.get(name)) is not None:
                    size = self._profile.wire_bytes if other else 0
                    hops[number, other] = hops[other, number] = round(1e9 * link.seconds(size))
        return np.where(hops < _NOISE_NANOSECONDS, 0, hops)

    @cached_property
    def _slow_hops(self) -> Table:
        """The same as `_hops`, but 0 for each link that is too fast to limit the throughput."""
        return np.where(self._hops < _HARMLESS_NANOSECONDS, 0, self._hops)

    @cached_property
    def _no_hop_costs(self) -> Table:
        return np.zeros((len(self.shards) + 1,) * 2)

    def _moved_bytes_table(self, shard: Candidate) -> Table:
        """Returns a table of the bytes that a shard would have to load for each range of layers."""
        return _range_sums(
            part.fetched_bytes * (i not in shard.holds) for i, part in enumerate(self._profile.layers)
        )

    def _cheapest(
        self, stages: Iterable[Sequence[Table]], hops: Sequence[Table], combine: np.ufunc = np.add
    ) -> tuple[float, Ranges]:
        return cheapest(len(self._profile.layers), self.windows, stages, hops, combine)
