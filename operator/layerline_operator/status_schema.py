"""The status of an InferenceCluster. The CRD is generated from it, since it drops fields that it lacks."""

from typing import Literal

from pydantic import Field

from layerline.control.goal import Health, Phase
from layerline.spec import Section, keyed_by


class Condition(Section):
    type: str
    """Available, Ready, SourceReady, GPUsFound or SurvivesNodeLoss."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """Why, as one CamelCase word."""
    message: str
    """Why, for people."""
    observed_generation: int
    """The generation of the spec that this is about."""
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When its status last changed."""


class HeldLayers(Section):
    start: int
    """The first layer."""
    end: int
    """The first layer left out."""


class ShardStatus(Section):
    pod: str
    """The pod's name."""
    group: str
    """Its group in spec.shards."""
    node: str | None = None
    """The node that it is on."""
    device: str | None = None
    """The GPU's name, or the CPU's instruction set."""
    layers: HeldLayers | None = None
    """Its layers. Unset for a shard that stands by."""
    planned_memory: str | None = None
    """The most that it takes with those layers and a full KV pool."""
    total_memory: str | None = None
    """The memory of its GPU, its container or else its node."""
    health: Health | None = None
    """Healthy, Degraded, Failed or Recovering. Unset until it first answers."""


class InferenceClusterStatus(Section):
    observed_generation: int
    """The generation of the spec that the operator last saw."""
    phase: Phase
    """Pending, Loading, Ready, Recovering or Failed. The Ready condition says why."""
    conditions: list[Condition] = Field(json_schema_extra=keyed_by("type"))
    """Available means serving; Ready means serving this generation's spec."""
    endpoint: str
    """The HTTP API's address inside the cluster."""
    model: str | None = None
    """The name of the model that is served or loading."""
    revision: str | None = None
    """The hub commit or the digest that it is pinned to."""
    context: int | None = None
    """The most tokens in one request, prompt and answer together."""
    cache_tokens: int | None = None
    """The size of the KV pool."""
    layers: str | None = None
    """How many layers each stage has, in the order of the ring."""
    ready_shards: str | None = None
    """Ready shard pods, out of those wanted."""
    progress: str | None = None
    """Of a download, a conversion or a load that is under way."""
    shards: list[ShardStatus] = Field([], json_schema_extra=keyed_by("pod"))
    """The stages in the order of the ring, then the other shard pods."""
