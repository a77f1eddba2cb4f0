"""`spec.shards`: the groups of shard pods."""

import math
import re
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator

from layerline.protocol.plan import MAX_SHARDS, LayerRange
from layerline.quantity import quantity_value
from layerline.spec.common import Placement, Section, cel
from layerline.spec.pod_resources import GPU_RESOURCE, ShardResources, container_named, shard_resources

_GPU_SHARE = re.compile(r"/gpu.*(mem|core)")  # such as nvidia.com/gpumem, which counts no devices
_EMPTY_RANGE = "end must be greater than start: a range includes its start and excludes its end"


class Layers(Section):
    """A range of layers that includes its start and excludes its end."""

    model_config = ConfigDict(json_schema_extra=cel(("self.start < self.end", _EMPTY_RANGE)))

    start: int = Field(ge=0)
    """The first layer, counted from 0."""
    end: int = Field(ge=0)
    """The first layer after the range."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.start >= self.end:
            raise ValueError(_EMPTY_RANGE)
        return self


class ShardGroup(Placement):
    """A group of identical shard pods."""

    name: str = Field(max_length=16, pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$")
    """The group's name, which becomes part of its pods' names."""
    count: int = Field(1, ge=1, le=MAX_SHARDS)
    """How many pods may be given layers. Defaults to 1."""
    spares: int = Field(0, ge=0, le=MAX_SHARDS)
    """How many more pods stand by, empty, to take the layers of one that is lost. Defaults to 0."""
    layers: Layers | None = None
    """A range of layers that is pinned to this group, whose pods divide it. If it is unset, the planner
    chooses."""
    cpu_offload: bool = False
    """Whether a pod with GPUs may also keep whole layers on its CPU, within its memory request. Defaults to
    false. Routed experts that do not fit on the GPUs are kept within that request either way."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.cpu_offload and not self.wants_gpu:
            raise ValueError("cpuOffload needs a GPU among the group's resources.limits")
        return self

    @property
    def pods(self) -> int:
        return self.count + self.spares

    @property
    def pin(self) -> LayerRange | None:
        return LayerRange(start=self.layers.start, end=self.layers.end) if self.layers else None

    @property
    def wants_gpu(self) -> bool:
        return bool(self.gpus)

    @property
    def gpus(self) -> dict[str, int]:
        """How many devices each pod asks for, by the name of their resource."""
        limits = self.resources.limits if self.resources else {}
        asked = [
            name for name, amount in limits.items() if GPU_RESOURCE.fullmatch(name) and str(amount) != "0"
        ]
        counts = {
            name: math.ceil(quantity_value(limits[name])) for name in asked if not _GPU_SHARE.search(name)
        }
        return {name: min(count, MAX_SHARDS) for name, count in counts.items()} or dict.fromkeys(asked[:1], 1)

    @property
    def shard_container(self) -> dict[str, Any]:
        """What the pod template says of the shard's own container."""
        return container_named("shard", self.pod_template.get("spec"))

    @property
    def shard_resources(self) -> ShardResources:
        """The shard container's resources: those of `resources`, overridden by the pod template's."""
        return shard_resources(self.pod_template.get("spec"), self.resources)
