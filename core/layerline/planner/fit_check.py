"""Checks whether a model would fit on pods that do not exist yet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from layerline.models.profile import ModelProfile
from layerline.planner.candidate import UNKNOWN_CAPACITY, Candidate, Host, Limits
from layerline.planner.layout import fits, plan_layout
from layerline.planner.memory_model import GPU_HOST_GROWTH_BYTES, headroom
from layerline.planner.tp_groups import as_candidates, no_tp_group_error
from layerline.protocol.plan import LayerRange, device_worker_name


@dataclass(frozen=True)
class PodOutline:
    """Describes a shard pod well enough to tell what it could hold."""

    name: str
    group: str
    memory: int | None  # the bytes that it plans within; None while its request is still to be chosen
    pin: LayerRange | None = None
    gpus: Sequence[Candidate] = ()
    cpus: int = 1  # how many of its processes keep layers in its own memory
    process: int = 0  # the bytes that each of its processes takes with nothing loaded
    threads: int = 1
    cores: float | None = None  # its CPU limit

    @property
    def integrated(self) -> bool:
        """Whether its GPUs take their memory from the pod's."""
        return any(gpu.integrated for gpu in self.gpus)

    @property
    def devices(self) -> list[Candidate]:
        """The pod's GPUs and then its CPUs, named as the control loop names them."""
        memory = self.memory or 0
        room = memory - headroom(memory) - len(self.gpus) * (self.process + GPU_HOST_GROWTH_BYTES)

        def share(count: int) -> int:
            return UNKNOWN_CAPACITY if memory >= UNKNOWN_CAPACITY else room // max(1, count)

        def in_pod(gpu: Candidate) -> Candidate:
            if gpu.integrated:
                return replace(gpu, capacity=share(len(self.gpus)))
            host = Host(share(len(self.gpus)), self.threads, self.threads, 1.0, 1.0, 1.0, self.name, share(1))
            return replace(gpu, host=gpu.host and host)

        capacity = 0 if self.integrated else share(self.cpus)
        cpu = Candidate("", capacity, self.process, 1.0, 1.0, threads=self.threads, memory_pool=self.name)
        return [
            replace(device, name=device_worker_name(self.name, number) if number else self.name, pin=self.pin)
            for number, device in enumerate([*map(in_pod, self.gpus), *[cpu] * self.cpus])
        ]


def devices_of(pods: Sequence[PodOutline]) -> list[Candidate]:
    return [device for pod in pods for device in pod.devices]


def check_fit(
    profile: ModelProfile, shards: Sequence[Candidate], limits: Limits, pipeline: Sequence[str] = ()
) -> None:
    """Raises the planner's refusal, unless the model fits in an order that the shards could come to have.

    `pipeline` names those of the shards that have a place in the plan that serves, in its order.
    """
    stages = roomiest_stages(shards, profile.ranks)
    if not any(fits(profile, order, limits) for order in _orders(stages, pipeline)):
        plan_layout(profile, stages, limits)


def roomiest_stages(shards: Sequence[Candidate], ranks: int) -> list[Candidate]:
    """Forms the tensor-parallel groups that hold most, since real ones depend on links not yet measured."""
    if ranks == 1:
        return list(shards)
    # A pod whose devices are unknown may turn out to have either kind.
    any_kind = any(shard.capacity >= UNKNOWN_CAPACITY for shard in shards)
    kinds: dict[object, list[Candidate]] = {}
    for shard in sorted(shards, key=lambda shard: shard.process - shard.capacity):
        kinds.setdefault((shard.pin, any_kind or shard.device), []).append(shard)
    groups = [like[i : i + ranks] for like in kinds.values() for i in range(0, len(like) - ranks + 1, ranks)]
    if not groups:
        raise no_tp_group_error(ranks, len(shards))
    return as_candidates(sorted(groups, key=lambda group: min(map(shards.index, group))))


def _orders(stages: Sequence[Candidate], pipeline: Sequence[str]) -> Iterator[Sequence[Candidate]]:
    """Yields each order of the stages that the control loop could try.

    A first plan takes the order of the spec. A later one keeps the pipeline's, with the newcomers anywhere.
    """
    yield stages
    places = {name: place for place, name in enumerate(pipeline)}
    placed = {s.name: places[rank] for s in stages for rank in s.names if rank in places}
    kept = sorted((stage for stage in stages if stage.name in placed), key=lambda stage: placed[stage.name])
    newcomers = [stage for stage in stages if stage.name not in placed]
    for position in range(len(kept) + 1) if newcomers else [0]:
        yield [*kept[:position], *newcomers, *kept[position:]]
