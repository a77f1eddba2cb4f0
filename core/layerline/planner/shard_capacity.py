"""Turns what shards report into candidates, dividing memory and cores that several of them share."""

import math
from collections.abc import Mapping
from statistics import fmean

from layerline.planner.candidate import UNKNOWN_CAPACITY, Candidate
from layerline.planner.memory_model import headroom
from layerline.protocol.plan import LayerRange, pod_of
from layerline.protocol.shard_state import Capabilities, ShardState

# A short probe differs by this much between equal cores, with what else their machine is doing.
_PROBE_SCATTER = 1.6


def candidates_from(
    states: Mapping[str, ShardState],
    pins: Mapping[str, LayerRange | None],
    threads: int | None,
    leeway: int = 0,
) -> list[Candidate]:
    """Returns a candidate for each shard. `leeway` bytes of each memory's headroom may be planned with."""
    candidates = []
    for name, state in states.items():
        own = state.capabilities
        pool = [other.memory for other in states.values() if other.memory.pool == state.memory.pool]
        room = min(memory.free for memory in pool) + sum(memory.held for memory in pool)
        if own.device == "cpu":
            room -= sum(
                s.memory.host_reserved for other, s in states.items() if pod_of(other) == pod_of(name)
            )
        neighbours = [s.capabilities for s in states.values() if s.capabilities.core_pool == own.core_pool]
        on_cpus = sum(neighbour.device == "cpu" for neighbour in neighbours)
        # A process that drives a GPU keeps one core busy.
        cores = max(own.cores / len(neighbours), (own.cores - len(neighbours) + on_cpus) / max(1, on_cpus))
        shard_threads = threads or max(1, int(cores))
        if own.device == "cpu":
            # Shards on the same cores are equally fast; their probes differ only by disturbing each other.
            alike = [n for n in neighbours if (n.device, n.backend) == (own.device, own.backend)]
            alike += [s.capabilities for s in states.values() if _is_twin(own, s.capabilities)]
            bandwidth, compute = (min(shard_threads, cores) * speed for speed in _speeds_per_thread(alike))
        else:
            bandwidth, compute = own.bytes_per_second, own.macs_per_second
        candidates.append(
            Candidate(
                name=name,
                capacity=state.memory.process + (room + leeway - headroom(state.memory.limit)) // len(pool),
                process=state.memory.process,
                bytes_per_second=bandwidth,
                macs_per_second=compute,
                backend=own.backend,
                threads=shard_threads,
                pin=pins[name],
                memory_pool=state.memory.pool,
                disk=state.disk.room if state.disk else UNKNOWN_CAPACITY,
                disk_held=state.disk.held if state.disk else 0,
                disk_pool=state.disk and state.disk.pool,
                device=own.device.partition(":")[0],
                likeness=likeness(own.instruction_set, state.memory.limit, shard_threads),
                machine=own.machine,
            )
        )
    return candidates


def likeness(instruction_set: str, memory: int, threads: int) -> str:
    """Returns a key that is equal for shards of about the same make and size."""
    return f"{instruction_set} {round(2 * math.log2(max(1, memory)))} {threads}"


def _is_twin(own: Capabilities, other: Capabilities) -> bool:
    """Whether `other` runs in the same way on other cores of the same machine, which seem no different."""
    ways = [(c.machine, c.device, c.backend, c.instruction_set, c.threads) for c in (own, other)]
    speeds = [(own.bytes_per_second, other.bytes_per_second), (own.macs_per_second, other.macs_per_second)]
    close = all(max(pair) <= _PROBE_SCATTER * min(pair) for pair in speeds)
    return own.core_pool != other.core_pool and ways[0] == ways[1] and close


def _speeds_per_thread(probes: list[Capabilities]) -> tuple[float, float]:
    """Returns the mean bytes and multiplications a second that one thread managed in these probes."""
    return (
        fmean(probe.bytes_per_second / probe.threads for probe in probes),
        fmean(probe.macs_per_second / probe.threads for probe in probes),
    )
