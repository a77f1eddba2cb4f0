"""Turns what shards report into candidates, dividing memory and cores that several of them share."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from layerline.models.expert_streaming import can_stream, streaming_rate
from layerline.planner.candidate import UNKNOWN_CAPACITY, Candidate, Host
from layerline.planner.memory_model import GPU_HOST_GROWTH_BYTES, headroom
from layerline.protocol.plan import LayerRange, pod_of
from layerline.protocol.shard_state import Capabilities, HostSpeeds, ShardState

# A short probe differs by this much between equal cores, with what else their machine is doing.
_PROBE_SCATTER = 1.6


def candidates_from(
    states: Mapping[str, ShardState],
    pins: Mapping[str, LayerRange | None],
    threads: int | None,
    leeway: int = 0,
    *,
    device_plans: bool = True,
) -> list[Candidate]:
    """Returns a candidate for each shard. `leeway` bytes of each memory's headroom may be planned with.

    Without `device_plans`, as under a coordinator of an earlier release, no GPU gets a host or large steps.
    """
    candidates = []
    for name, state in states.items():
        own, able = state.capabilities, device_plans and takes_device_plans(state)
        pool = {other: s for other, s in states.items() if s.memory.pool == state.memory.pool}
        # Beside an integrated GPU, a CPU would only take the same memory for slower layers.
        integrated = {pins[other] for other, s in pool.items() if s.memory.is_integrated}
        sharing = [n for n, s in pool.items() if s.capabilities.device != "cpu" or pins[n] not in integrated]
        room = _room(states, state.memory.pool, name) + leeway - headroom(state.memory.limit)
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
                capacity=state.memory.process + (room // len(sharing) if name in sharing else 0),
                process=state.memory.process,
                bytes_per_second=bandwidth,
                macs_per_second=compute,
                backend=own.backend,
                threads=shard_threads,
                pin=pins[name],
                host=_host(states, name, threads, leeway) if able else None,
                large_steps=able,
                integrated=state.memory.is_integrated,
                core_pool=own.core_pool,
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


def takes_device_plans(state: ShardState) -> bool:
    """Whether a shard is a GPU that can be given large steps and, if it has a host's speeds, host experts."""
    return state.sequence_slots and state.capabilities.backend == "triton" and state.memory.host is not None


def _room(states: Mapping[str, ShardState], pool: str, asking: str) -> int:
    """Returns the bytes of one memory that are free, or that its shards would give back for a new plan."""
    own = [state.memory for state in states.values() if state.memory.pool == pool]
    readings, room = [memory.free for memory in own], sum(memory.held for memory in own)
    for name, state in states.items():
        if (host := state.memory.host) and host.pool == pool:
            experts = min(host.held, sum(held.host_bytes for held in state.holdings))
            readings += [host.free] * (not state.memory.is_integrated)
            room += experts - max(0, GPU_HOST_GROWTH_BYTES - (host.held - experts))
        elif not host and pod_of(name) == pod_of(asking) and states[asking].capabilities.device == "cpu":
            room -= state.memory.host_reserved  # It is of an earlier release.
    # A container is not charged for an integrated GPU's memory, so each process knows only of its own.
    if gpus := [memory for memory in own if memory.is_integrated]:
        readings.append(gpus[0].limit - sum(m.process + m.held + m.host_used for m in own))
    return min(readings) + room


def _host(states: Mapping[str, ShardState], name: str, threads: int | None, leeway: int) -> Host | None:
    """Returns a GPU's equal share of its host's memory and cores, or None if it can keep no experts there."""
    own, memory = states[name].capabilities, states[name].memory.host
    if not (own.host and memory) or states[name].memory.is_integrated:
        return None
    pools = [s.memory.host.pool for s in states.values() if s.capabilities.host and s.memory.host]
    neighbours = [s for s in states.values() if s.capabilities.core_pool == own.core_pool]
    # CPU shards in these memories get no layers beside host experts, and so need no cores.
    working = [s for s in neighbours if s.capabilities.device != "cpu" or s.memory.pool not in pools]
    cores = own.cores / len(working)
    host_threads = threads or max(1, int(cores))
    # Experts and whole layers are compared on the same cores, so the noise of two probes must not decide.
    probes: Sequence[Capabilities | HostSpeeds] = [
        s.capabilities for s in neighbours if s.capabilities.backend == "native"
    ] or [s.capabilities.host for s in neighbours if s.capabilities.host]
    bandwidth, compute = (min(host_threads, cores) * speed for speed in _speeds_per_thread(probes))
    room = _room(states, memory.pool, name) + leeway - headroom(memory.limit)
    streamed = streaming_rate(own.host.model_copy(update={"bytes_per_second": bandwidth}))
    return Host(
        capacity=room // pools.count(memory.pool),
        cores=cores,
        threads=host_threads,
        bytes_per_second=bandwidth,
        macs_per_second=compute,
        streamed_bytes_per_second=streamed if can_stream(own.instruction_set) else 1.0,  # which never pays
        pool=memory.pool,
        pool_room=room,
        core_pool=own.core_pool,
    )


def likeness(instruction_set: str, memory: int, threads: int) -> str:
    """Returns a key that is equal for shards of about the same make and size."""
    return f"{instruction_set} {round(2 * math.log2(max(1, memory)))} {threads}"


def _is_twin(own: Capabilities, other: Capabilities) -> bool:
    """Whether `other` runs in the same way on other cores of the same machine, which seem no different."""
    ways = [(c.machine, c.device, c.backend, c.instruction_set, c.threads) for c in (own, other)]
    speeds = [(own.bytes_per_second, other.bytes_per_second), (own.macs_per_second, other.macs_per_second)]
    close = all(max(pair) <= _PROBE_SCATTER * min(pair) for pair in speeds)
    return own.core_pool != other.core_pool and ways[0] == ways[1] and close


def _speeds_per_thread(probes: Sequence[Capabilities | HostSpeeds]) -> tuple[float, float]:
    """Returns the mean bytes and multiplications a second that one thread managed in these probes."""
    return (
        fmean(probe.bytes_per_second / probe.threads for probe in probes),
        fmean(probe.macs_per_second / probe.threads for probe in probes),
    )
