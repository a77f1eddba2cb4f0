"""Forecasts the shard pods that a replica will have under a new template, from the spec and today's pods.

What cannot be known yet is taken at its best, so that no edit is refused which would have worked.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from layerline.control.observed_state import share_after
from layerline.errors import LayerlineError
from layerline.planner.candidate import UNKNOWN_CAPACITY, Candidate, Host
from layerline.planner.fit_check import PodOutline
from layerline.planner.memory_model import headroom
from layerline.planner.shard_capacity import candidates_from
from layerline.protocol.plan import pod_of
from layerline.protocol.shard_state import ShardState
from layerline.quantity import format_bytes
from layerline.spec.pod_resources import ShardResources
from layerline.spec.shards import ShardGroup
from layerline_operator.kube.pods import Pod
from layerline_operator.manifests.memory_requests import plans_within_request
from layerline_operator.manifests.pod_template import PodTemplate

_MIN_PROCESS_BYTES = 96 << 20  # Importing torch alone takes more.
_MAX_PROCESS_BYTES_OF_NEW_IMAGE = 180 << 20  # Today's image may be the CUDA build, and the new one not.
# Two empty shard processes, or two readings of a GPU's free memory, can differ by this much.
_DRIFT_BYTES = 4 << 20
_DEVICE_VARIABLES = ("LAYERLINE_DEVICE", "LAYERLINE_GPU")
_UNKNOWN_GPU = Candidate("", UNKNOWN_CAPACITY, 0, 1.0, 1.0, device="cuda")
_UNKNOWN_HOST = Host(0, 1, 1, 1.0, 1.0, 1.0, None, 0)  # A pod's outline fills in its size.


@dataclass(frozen=True)
class AdmittedGroup:
    """A shard group of the new template, with the resources that the API server would give its pods."""

    spec: ShardGroup
    template: PodTemplate
    resources: ShardResources

    @property
    def memory(self) -> int | None:
        """The bytes that a new pod would plan within, or None if its request has yet to be chosen."""
        if plans_within_request(self.template):
            return self.resources.request
        return self.resources.limit or UNKNOWN_CAPACITY


@dataclass(frozen=True)
class ProbedPod:
    """One of today's shard pods that answers, and what its devices reported."""

    pod: Pod
    made_from: ShardGroup | None
    gpus: Sequence[Candidate]
    cpus: Sequence[Candidate]
    memory: int  # Its CPUs, and its GPUs' experts, plan within this many bytes.
    share: float  # It may use this share of its capacity, which is less after it ran out of memory.

    @property
    def size(self) -> tuple[int, float]:
        return sum(gpu.capacity for gpu in self.gpus), self.share


def probed_pods(
    pods: Sequence[tuple[Pod, ShardGroup | None, int]], states: Mapping[str, ShardState]
) -> list[ProbedPod]:
    """Returns the pods that have answered. Each of `pods` comes with its group and its count of OOM kills."""
    probed = candidates_from(states, dict.fromkeys(states), None)
    known = []
    for pod, made_from, oom_kills in pods:
        devices = [device for device in probed if pod_of(device.name) == pod.name]
        gpus = [_once_free(gpu, states) for gpu in devices if states[gpu.name].capabilities.gpus]
        cpus = [cpu for cpu in devices if not states[cpu.name].capabilities.gpus]
        if devices:
            memories = [states[cpu.name].memory for cpu in cpus]
            memories += filter(None, (states[gpu.name].memory.host for gpu in gpus))
            memory = max((own.limit for own in memories), default=0)
            known.append(ProbedPod(pod, made_from, gpus, cpus, memory, share_after(oom_kills)))
    return known


def forecast_pods(
    groups: Sequence[AdmittedGroup], known: Sequence[ProbedPod], ranks: int
) -> tuple[list[PodOutline], dict[str, str]]:
    """Returns the pods that may be given layers, and for each of today's pods the name of its successor.

    A pod that stays is its own successor. `ranks` is the tensor-parallel degree.
    """
    names, outlines, successors = {group.spec.name for group in groups}, [], {}
    for group in groups:
        staying = [one for one in known if _stays(one, group)]
        going = [one for one in known if one.pod.group == group.spec.name or one.pod.group not in names]
        going = [one for one in going if one not in staying and _has_like_devices(one, group)]
        pods = [*sorted(staying, key=_largest_first), *sorted(going, key=_largest_first)][: group.spec.pods]
        own = []
        for number in range(group.spec.pods):
            today = pods[number] if number < len(pods) else None
            if today and today in staying:
                own.append(_outline_of_existing(today, group))
            else:
                own.append(
                    _outline_of_new(
                        f"a new pod of {group.spec.name} ({number + 1})", group, today, known, ranks
                    )
                )
            if today:
                successors[today.pod.name] = own[-1].name
        own.sort(key=lambda pod: -sum(device.capacity for device in pod.devices))
        outlines += own[: group.spec.count]
    return outlines, successors


def check_startable(groups: Sequence[AdmittedGroup], known: Sequence[ProbedPod]) -> None:
    """Raises if a group's pods would be killed before they had loaded anything."""
    for group in groups:
        limit, process = group.resources.limit, _empty_process_bytes(group, known)
        if limit and limit < process:
            raise LayerlineError(
                "ModelDoesNotFit",
                f"the group {group.spec.name} has a memory limit of {format_bytes(limit)}, and a shard takes "
                f"{format_bytes(process)} before it loads anything",
            )


def _once_free(gpu: Candidate, states: Mapping[str, ShardState]) -> Candidate:
    """Returns the GPU as its pod would find it if no shard of this replica held anything there."""
    memory = states[gpu.name].memory
    held = sum(state.memory.held for state in states.values() if state.memory.pool == memory.pool)
    return replace(gpu, capacity=memory.process + memory.free + held + _DRIFT_BYTES - headroom(memory.limit))


def _largest_first(one: ProbedPod) -> tuple[float, ...]:
    return tuple(-amount for amount in one.size)


def _stays(one: ProbedPod, group: AdmittedGroup) -> bool:
    pod = one.pod
    return (pod.group, pod.version) == (group.spec.name, group.template.version) and not pod.leaving


def _has_like_devices(one: ProbedPod, group: AdmittedGroup) -> bool:
    """Returns whether a pod of `group` that replaces this one should find the same kind of devices."""
    old, new = one.made_from, group.spec
    if old is None or _command(old) != _command(new) or old.gpus.keys() != new.gpus.keys():
        return False
    if new.gpus and not one.gpus:  # It found no GPU, which another image or runtime may mend.
        return one.pod.image == group.template.image and _placement(old) == _placement(new)
    return not new.gpus or _placement(old) == _placement(new)


def _placement(group: ShardGroup) -> object:
    """Returns the settings that may decide which GPUs a group's pods get."""
    spec = group.pod_template.get("spec")
    fields = (
        {key: value for key, value in spec.items() if key != "containers"} if isinstance(spec, dict) else {}
    )
    container = group.shard_container
    return group.node_selector, group.tolerations, fields, container.get("env")


def _command(group: ShardGroup) -> list[object]:
    """Returns what the pod template changes in how the shard starts, and so perhaps in its devices."""
    container = group.shard_container
    variables = container["env"] if isinstance(container.get("env"), list) else []
    flags = [one for one in variables if isinstance(one, dict) and one.get("name") in _DEVICE_VARIABLES]
    return [*flags, *(words for key in ("command", "args", "envFrom") if (words := container.get(key)))]


def _outline_of_existing(today: ProbedPod, group: AdmittedGroup) -> PodOutline:
    return PodOutline(
        name=today.pod.name,
        group=group.spec.name,
        memory=int(today.memory * today.share),
        pin=group.spec.pin,
        gpus=[replace(gpu, capacity=int(gpu.capacity * today.share)) for gpu in today.gpus],
        cpus=len(today.cpus),
        process=min((cpu.process for cpu in today.cpus), default=0),
        threads=min((cpu.threads for cpu in today.cpus), default=1),
        cores=group.resources.cores,
    )


def _outline_of_new(
    name: str, group: AdmittedGroup, today: ProbedPod | None, known: Sequence[ProbedPod], ranks: int
) -> PodOutline:
    """Outlines a new pod, which takes the place of `today` and with it the GPUs that it frees."""
    spec, cores = group.spec, group.resources.cores
    count = sum(spec.gpus.values())
    if today is None or today.made_from is None:
        gpus = [_UNKNOWN_GPU] * (max(count, ranks) if _command(spec) and group.memory else count)
    elif today.gpus and count != sum(today.made_from.gpus.values()):
        gpus = [*sorted(today.gpus, key=lambda gpu: -gpu.capacity), *[_UNKNOWN_GPU] * count][:count]
    else:
        gpus = list(today.gpus)
    if today and today.pod.image != group.template.image:  # A newer image may keep experts in host memory.
        gpus = [replace(gpu, host=_UNKNOWN_HOST) for gpu in gpus]
    cpus = int(spec.cpu_offload or not gpus)
    if _command(spec):
        cpus = len(today.cpus) if today else cpus * ranks
    threads = min((cpu.threads for cpu in today.cpus), default=1) if today else 1
    return PodOutline(
        name=name,
        group=spec.name,
        memory=group.memory,
        pin=spec.pin,
        gpus=gpus,
        cpus=cpus,
        process=_empty_process_bytes(group, known),
        threads=max(1, min(threads, int(cores or threads))),
        cores=cores,
    )


def _empty_process_bytes(group: AdmittedGroup, known: Sequence[ProbedPod]) -> int:
    """Returns a low estimate of the memory that a shard of this group takes before it loads anything."""
    sizes = [
        cpu.process
        if one.pod.image == group.template.image
        else min(cpu.process, _MAX_PROCESS_BYTES_OF_NEW_IMAGE)
        for one in known
        for cpu in one.cpus
    ]
    return max(0, min(sizes) - _DRIFT_BYTES) if sizes else _MIN_PROCESS_BYTES
