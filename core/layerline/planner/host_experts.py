"""Chooses which of a GPU's layers keep their routed experts in host memory, and says what that costs.

The search takes the fewest leading layers of a range that leave room on the card, which it can work out for
all ranges at once. `choose` then swaps those for the layers that are on the host already.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from layerline.models.profile import ModelProfile, PartProfile
from layerline.planner.candidate import Candidate, Host
from layerline.planner.memory_model import MemoryModel
from layerline.planner.split_search import Table

# The card waits while the CPU is woken, is handed the rows, and hands them back. This has not been measured.
_ROUND_TRIP_SECONDS = 60e-6


def can_host_experts(profile: ModelProfile, shards: Sequence[Candidate]) -> bool:
    """Whether any of the shards could keep experts of this model in host memory."""
    return bool(profile.experts) and profile.ranks == 1 and any(shard.host for shard in shards)


def without_hosts(shards: Sequence[Candidate]) -> list[Candidate]:
    """Returns the shards for a layout in which hosts' memory and cores all go to the CPU shards."""
    return [replace(shard, host=None) if shard.host else shard for shard in shards]


def with_hosts(shards: Sequence[Candidate]) -> list[Candidate]:
    """Returns the shards for a layout in which GPUs have their hosts' memory, and their share of the cores.

    A CPU shard then has no room in that memory, so that nothing is counted twice.
    """
    hosts = [shard.host for shard in shards if shard.host]
    pools, cores = {host.pool for host in hosts}, {host.core_pool: host.cores for host in hosts}

    def giving_way(cpu: Candidate) -> Candidate:
        if cpu.memory_pool in pools:
            return replace(cpu, capacity=0)
        if (left := cores.get(cpu.core_pool, cpu.threads)) >= cpu.threads:
            return cpu
        return replace(cpu.slowed(cpu.threads / left), threads=max(1, int(left)))

    return [giving_way(shard) if shard.device == "cpu" else shard for shard in shards]


def added_seconds(layer: PartProfile, shard: Candidate) -> float:
    """Returns how much longer one token takes in a layer if its experts are on the shard's host."""
    if not (shard.host and layer.expert_bytes):
        return 0.0
    read = layer.expert_share * layer.expert_bytes
    on_host, on_card = (
        read / device.bytes_per_second + layer.expert_macs / device.macs_per_second
        for device in (shard.host, shard)
    )
    # The host is only for want of room, so it must not look like a gain even beside a very slow card.
    return max(0.0, on_host - on_card) + _ROUND_TRIP_SECONDS


class ExpertPlacer:
    """Places the routed experts of one model, under one sizing."""

    def __init__(self, profile: ModelProfile, memory: MemoryModel) -> None:
        self._layers, self._memory = profile.layers, memory

    def tables(self, shard: Candidate, host: Host, excess: Table) -> tuple[Table, Table]:
        """Returns the bytes that a shard still lacks for each range with its host, and the added nanoseconds.

        `excess` has the bytes that it lacks without.
        """
        edges = np.arange(len(self._layers) + 1)
        freed = np.cumsum([0, *(layer.expert_bytes for layer in self._layers)])
        taken = np.cumsum([0, *(layer.host_bytes for layer in self._layers)])
        added = np.cumsum([0, *(round(1e9 * added_seconds(layer, shard)) for layer in self._layers)])
        stops = np.searchsorted(freed, freed[:, None] + excess + self._memory.staging)
        within, stops = (excess > 0) & (stops <= edges), np.minimum(stops, edges[-1])
        room = host.capacity - self._memory.host_workspace(host.threads)
        helped = within & (taken[stops] - taken[:, None] <= room)
        return np.where(helped, 0, excess), np.where(helped, added[stops] - added[:, None], 0)

    def choose(self, shard: Candidate, host: Host, layers: range, excess: int) -> tuple[int, ...]:
        """Returns the layers whose experts go to the host, or none if that is needless or not enough.

        A layer that changes sides is loaded again and rounds differently. So those that are on the host come
        first, then those that the shard has yet to load, and one more than is needed may stay.
        """
        routed = [index for index in layers if self._layers[index].expert_bytes]
        if not excess or not self._has_room(host, leading := self._enough(routed, excess)):
            return ()
        staying = [index for index in routed if index in shard.holds_on_host]
        by_reload = sorted(routed, key=lambda i: (i not in shard.holds_on_host, i in shard.holds))
        stable = self._enough(by_reload, excess)
        for choice in (staying if len(staying) > len(stable) else (), stable):
            if len(choice) <= len(leading) + 1 and self._has_room(host, choice):
                return tuple(sorted(choice))
        return tuple(leading)

    def _enough(self, order: Sequence[int], excess: int) -> Sequence[int]:
        """Returns the first layers whose experts make room on the card, or none if even all do not."""
        missing = excess + self._memory.staging
        for count, index in enumerate(order, 1):
            if (missing := missing - self._layers[index].expert_bytes) <= 0:
                return order[:count]
        return ()

    def _has_room(self, host: Host, layers: Collection[int]) -> bool:
        return bool(layers) and self._memory.on_host(layers, host.threads) <= host.capacity
