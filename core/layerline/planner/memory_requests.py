"""Chooses the memory request of each group of shard pods whose spec sets none."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from layerline.models.profile import ModelProfile
from layerline.planner.candidate import UNKNOWN_CAPACITY, Candidate, Limits
from layerline.planner.contexts import USEFUL_CONTEXT
from layerline.planner.fit_check import PodOutline, roomiest_stages
from layerline.planner.host_experts import without_hosts
from layerline.planner.layout import fits
from layerline.protocol.plan import LayerRange

# A process that drives a GPU keeps CUDA's libraries, a compiler and pinned buffers on the host.
HOST_BYTES_PER_GPU = 4 << 30

_CONTEXT = 8192
_OUTPUT_TOKENS = 1024  # beside the longest prompt that the spec allows
_POOL_CONTEXTS = 4
# Neither the image's blank process nor the node's cores are known beforehand, so both are taken high.
_PROCESS_BYTES = 256 << 20
_THREADS = 64
_SPARE_PERCENT = 5
_GRAIN = 64 << 20
_GRAINS = range(1, 1 << 20)


def choose_requests(
    profile: ModelProfile, pods: Sequence[PodOutline], limits: Limits, longest_prompt: int | None = None
) -> dict[str, int]:
    """Returns bytes for each group whose pods have no `memory` yet.

    Each such pod gets an even share of the layers that it may be given, or more where the other pods
    cannot hold theirs. Raises if no amount of memory would mend the spec.
    """
    # The planner would give up the MTP head for a useful context, so that must fit beside it.
    needs = {False: _limits_to_provide_for(profile, limits, longest_prompt, _CONTEXT)}
    if profile.mtp:
        needs[True] = _limits_to_provide_for(profile, limits, longest_prompt, USEFUL_CONTEXT)
    unsized = [pod for pod in pods if pod.memory is None]
    shares = {
        pin: max(_bytes_per_device(profile, pods, need, pin, mtp=mtp) for mtp, need in needs.items())
        for pin in {pod.pin for pod in unsized}
    }
    return {
        pod.group: (len(pod.gpus) if pod.integrated else pod.cpus) * shares[pod.pin]
        + len(pod.gpus) * HOST_BYTES_PER_GPU
        for pod in unsized
    }


def _limits_to_provide_for(
    profile: ModelProfile, limits: Limits, longest_prompt: int | None, least: int
) -> Limits:
    """Returns the limits with the context and the pool that the requests must have room for.

    A model's own context can take more memory than its weights, so only the spec can ask for all of it.
    """
    wanted = max(least, (longest_prompt or 0) + _OUTPUT_TOKENS)
    context = limits.context or min(profile.context, limits.cache_tokens or wanted)
    pool = limits.cache_tokens or max(context, min(_POOL_CONTEXTS * context, _CONTEXT))
    return limits.model_copy(update={"context": context, "cache_tokens": pool})


def _bytes_per_device(
    profile: ModelProfile, pods: Sequence[PodOutline], limits: Limits, pin: LayerRange | None, *, mtp: bool
) -> int:
    """Returns the memory for one CPU or integrated GPU, among the pods that are pinned to `pin`."""

    def suffices(grains: int, even: bool) -> bool:
        shards = [shard for pod in pods for shard in _assumed_devices(pod, pin, grains * _GRAIN, even)]
        return fits(profile, roomiest_stages(shards, profile.ranks), limits, limits.sequences, mtp=mtp)

    least = [bisect_left(_GRAINS, True, key=lambda size: suffices(size, even)) for even in (True, False)]
    # Where no size suffices, the fault is another pod's, and the planner will name it.
    return _GRAIN * _GRAINS[max((index for index in least if index < len(_GRAINS)), default=0)]


def _assumed_devices(pod: PodOutline, pin: LayerRange | None, size: int, even: bool) -> list[Candidate]:
    """Returns the pod's devices as if those without memory had `size`, or with `even` as if all had."""
    pod = replace(pod, process=_PROCESS_BYTES, threads=max(1, int(pod.cores or _THREADS)))
    (share,) = replace(pod, gpus=(), cpus=1, memory=size * 100 // (100 + _SPARE_PERCENT)).devices
    devices = []
    # A request is for whole layers, which leaves the planner free to keep experts there instead.
    for device in without_hosts(pod.devices):
        if pod.integrated and not device.integrated:
            devices.append(device)  # This CPU has no memory of its own.
        elif pod.pin != pin:
            devices.append(replace(device, capacity=UNKNOWN_CAPACITY // 2))  # its layers are judged apart
        elif even or (pod.memory is None and (device.device == "cpu" or device.integrated)):
            devices.append(replace(share, name=device.name, device=device.device))
        else:
            unknown = device.capacity >= UNKNOWN_CAPACITY
            devices.append(replace(device, capacity=0) if unknown else device)
    return devices
