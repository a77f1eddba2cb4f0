"""Stands in for the probes of machines that `layerline plan` knows only from a description."""

from dataclasses import replace

from layerline.errors import LayerlineError
from layerline.models.expert_streaming import streaming_rate
from layerline.planner.candidate import Candidate, Host
from layerline.planner.memory_model import GPU_HOST_GROWTH_BYTES, headroom
from layerline.planner.shard_capacity import likeness
from layerline.protocol.shard_state import HostSpeeds
from layerline.quantity import format_bytes, parse_bytes, quantity_value

# These are a blank shard's memory, and one AVX2 core's speed.
_PROCESS_BYTES = 180 << 20
CORE_BYTES_PER_SECOND = 12e9
CORE_MACS_PER_SECOND = 80e9
# A machine's cores share its memory, whose bandwidth does not grow with their number.
MACHINE_BYTES_PER_SECOND = 100e9
MOST_CORES = 1e6
# These are round figures for a desktop card on PCIe 4, and for one that shares its host's memory.
GPU_BYTES_PER_SECOND = 800e9
INTEGRATED_BYTES_PER_SECOND = 250e9
GPU_MACS_PER_SECOND = 50e12
UPLOAD_BYTES_PER_SECOND = 20e9
_CONTEXT_BYTES = 400 << 20  # of a card, before the probe reads what is free
_GPU_PROCESS_BYTES = (1 << 30) + GPU_HOST_GROWTH_BYTES  # on the host
_SHARED = "shared"
_KEYS = {"cores", "bandwidth", "disk", "gpu", "gpu-bandwidth"}


def described_shard(name: str, text: str) -> Candidate:
    """Returns the shard that `SIZE[,cores=N][,bandwidth=BYTES][,disk=SIZE]` describes.

    With `gpu=SIZE` or `gpu=shared`, and perhaps `gpu-bandwidth=BYTES`, it is a GPU with such a host.
    """
    size, *rest = text.split(",")
    given = {key.strip(): value.strip() for key, _, value in (field.partition("=") for field in rest)}
    is_known = len(given) == len(rest) and given.keys() <= _KEYS and all(given.values())
    if "=" in size or not is_known or ("gpu-bandwidth" in given and "gpu" not in given):
        raise _not_a_shard(text)
    cores = float(quantity_value(given.get("cores", 1)))
    rates = {
        key: parse_bytes(given[key].removesuffix("/s"))
        for key in given.keys() & {"bandwidth", "gpu-bandwidth"}
    }
    if not 0.001 <= cores < MOST_CORES or 0 in rates.values():
        raise _not_a_shard(text)
    shard = assumed_cpu(name, parse_bytes(size), cores, rates.get("bandwidth"))
    if "gpu" in given and shard.capacity < _GPU_PROCESS_BYTES:
        raise LayerlineError(
            "InvalidSpec",
            f"in {text!r:.80}, the first size is the host's memory, and a GPU's process needs more than "
            f"{format_bytes(_GPU_PROCESS_BYTES)} of that",
        )
    if given.get("gpu") == _SHARED:
        bandwidth = rates.get("gpu-bandwidth") or rates.get("bandwidth") or INTEGRATED_BYTES_PER_SECOND
        room = shard.capacity - _GPU_PROCESS_BYTES
        shard = replace(_assumed_gpu(name, parse_bytes(size), bandwidth), capacity=room, integrated=True)
    elif "gpu" in given:
        gpu = _assumed_gpu(name, parse_bytes(given["gpu"]), rates.get("gpu-bandwidth", GPU_BYTES_PER_SECOND))
        shard = replace(gpu, host=_as_host(shard, cores))
    return replace(shard, disk=parse_bytes(given["disk"])) if "disk" in given else shard


def _not_a_shard(text: str) -> LayerlineError:
    return LayerlineError(
        "InvalidSpec",
        f"{text!r:.80} is not a shard such as 64Gi, or 64Gi,cores=16,bandwidth=80G,disk=1Ti, "
        "or 128Gi,cores=16,gpu=24Gi,gpu-bandwidth=900G",
    )


def assumed_cpu(name: str, limit: int, cores: float, bandwidth: float | None = None) -> Candidate:
    bandwidth = bandwidth or min(cores * CORE_BYTES_PER_SECOND, MACHINE_BYTES_PER_SECOND)
    speeds = bandwidth, cores * CORE_MACS_PER_SECOND
    capacity, threads = limit - headroom(limit), max(1, int(cores))
    return Candidate(
        name, capacity, _PROCESS_BYTES, *speeds, threads=threads, likeness=likeness("", limit, threads)
    )


def _assumed_gpu(name: str, size: int, bandwidth: float) -> Candidate:
    return Candidate(
        name,
        size - _CONTEXT_BYTES - headroom(size),
        0,
        bandwidth,
        GPU_MACS_PER_SECOND,
        backend="triton",
        large_steps=True,
        device="cuda",
        likeness=likeness("", size, 1),
    )


def _as_host(cpu: Candidate, cores: float) -> Host:
    speeds = HostSpeeds(
        threads=cpu.threads,
        bytes_per_second=cpu.bytes_per_second,
        macs_per_second=cpu.macs_per_second,
        upload_bytes_per_second=UPLOAD_BYTES_PER_SECOND,
    )
    room = cpu.capacity - _GPU_PROCESS_BYTES
    return Host(
        capacity=room,
        cores=cores,
        threads=cpu.threads,
        bytes_per_second=cpu.bytes_per_second,
        macs_per_second=cpu.macs_per_second,
        streamed_bytes_per_second=streaming_rate(speeds),
        pool=cpu.name,
        pool_room=room,
        core_pool=cpu.name,
    )
