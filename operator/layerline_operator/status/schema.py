"""The status of an InferenceCluster. The CRD is generated from it, since it drops fields that it lacks."""

from typing import Literal

from pydantic import Field

from layerline.control.decision import RebalanceOutcome
from layerline.control.report import Health
from layerline.protocol.coordinator_state import UpgradeStep
from layerline.spec.common import Section, keyed_by
from layerline_operator.policy.observations import Phase, RolloutPhase
from layerline_operator.state.records import Outcome


class Condition(Section):
    type: str
    """Available, Ready, KeysInForce, TrafficEncrypted, SourceReady, CacheReady, GPUsFound, GPUKernels,
    MemoryReserved, SurvivesNodeLoss or PodsUpToDate."""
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
    name: str
    """The pod's name. For each further device of the pod, a slash and a number follow."""
    pod: str
    """The pod's name."""
    replica: int
    """The index of its replica."""
    group: str
    """Its group in spec.shards."""
    node: str | None = None
    """The node that it is on."""
    device: str | None = None
    """The GPU's name, or the CPU's instruction set."""
    layers: HeldLayers | None = None
    """Its layers. Unset for a shard that stands by."""
    rank: int | None = None
    """Under tensor parallelism, its place among the shards that have the same layers."""
    planned_memory: str | None = None
    """The most that it takes with those layers and a full KV pool."""
    total_memory: str | None = None
    """The memory of its GPU, its container or else its node."""
    health: Health | None = None
    """Healthy, Degraded, Failed or Recovering. Unset until it first answers."""


class RebalanceStatus(Section):
    request: int
    """The value of spec.rebalance.request that was answered."""
    outcome: RebalanceOutcome
    """Moved, Unchanged if no split is clearly faster, or NotMeasured if too few steps had been timed."""


class ReplicaStatus(Section):
    index: int
    """The value of its pods' label layerline.dev/replica."""
    phase: Literal[Phase, "Draining"]
    """As for the whole, or Draining."""
    reason: str | None = None
    """Why it is not Ready."""
    updated: bool
    """Whether it has come to serve this generation's spec."""
    revision: str | None = None
    """Of the model that it serves or loads."""
    layers: str | None = None
    """How many layers each of its stages has."""
    coordinator: str | None = None
    """Its coordinator's pod."""
    rebalance: RebalanceStatus | None = None
    """What came of the latest request for a rebalance."""


class RolloutStatus(Section):
    number: int
    """Rises with each edit that has to be rolled out. It is what spec.rollout.canary.promoted names."""
    phase: RolloutPhase
    """Waiting, Progressing, Paused, Canary, RollingBack, RolledBack or Complete."""
    updated_replicas: int
    """How many replicas have come to serve it."""
    strategy: Literal["SideBySide", "Swap"] | None = None
    """How a replica is changing its model at present."""
    step: UpgradeStep | None = None
    """How far that replica is."""
    undo_patch: str | None = None
    """A JSON patch that takes the resource back to the spec that last served before this one."""


class PastRollout(Section):
    number: int
    """As in status.rollout."""
    uri: str
    """Its spec.model.uri."""
    revision: str | None = None
    """What that resolved to."""
    outcome: Outcome
    """Complete, RolledBack, or Superseded by a further edit."""
    reason: str | None = None
    """Why it was rolled back, as one CamelCase word."""
    message: str | None = None
    """Why, for people."""
    time: str = Field(json_schema_extra={"format": "date-time"})
    """When it ended."""


class InferenceClusterStatus(Section):
    observed_generation: int
    """The generation of the spec that the operator last saw."""
    phase: Phase
    """Pending, Loading, Ready, Recovering, Failed, Asleep or Stopped. The Ready condition says why."""
    conditions: list[Condition] = Field(json_schema_extra=keyed_by("type"))
    """Available means serving; Ready means serving this generation's spec."""
    endpoint: str
    """The HTTP API's address inside the cluster."""
    selector: str
    """Selects the coordinator pods, one for each replica, for an autoscaler."""
    replicas: int = 0
    """How many replicas there are, with those that start or drain."""
    ready_replicas: int = 0
    """How many of them answer requests, or sleep until one comes."""
    model: str | None = None
    """The name of the model that is served or loading."""
    revision: str | None = None
    """The hub commit or the digest that it is pinned to. The old one while any replica serves that."""
    target_revision: str | None = None
    """The revision that spec.model has resolved to."""
    notes: list[str] | None = None
    """What a user should know of the model that is served."""
    rollout: RolloutStatus | None = None
    """The latest rollout."""
    history: list[PastRollout] = Field([], json_schema_extra=keyed_by("number"))
    """The last rollouts that have ended, the latest first."""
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
    replica_statuses: list[ReplicaStatus] = Field([], json_schema_extra=keyed_by("index"))
    """Each replica."""
    shards: list[ShardStatus] = Field([], json_schema_extra=keyed_by("name"))
    """For each replica, the stages in the order of the ring, then the other shards."""
