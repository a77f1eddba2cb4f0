"""Defines the status of an InferenceCluster.

The CRD is generated from these classes, because the API server drops any field that the CRD lacks. The
fields' docstrings become its descriptions.
"""

from typing import Literal

from pydantic import Field

from layerline.control.decision import RebalanceOutcome
from layerline.control.report import Health
from layerline.protocol.coordinator_state import UpgradeStep
from layerline.spec.common import Section, keyed_by
from layerline_operator.policy.observations import Phase, RolloutPhase
from layerline_operator.state.records import Outcome


class Condition(Section):
    """One aspect of the resource's state."""

    type: str
    """Available, Ready, KeysInForce, TrafficEncrypted, SourceReady, CacheReady, GPUsFound, GPUKernels,
    MemoryReserved, SurvivesNodeLoss or PodsUpToDate."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The reason for the status, as one CamelCase word."""
    message: str
    """An explanation of the status, for people."""
    observed_generation: int
    """The generation of the spec that the condition describes."""
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When its status last changed."""


class HeldLayers(Section):
    """The range of layers that a shard holds."""

    start: int
    """The first layer."""
    end: int
    """The layer after the last, which is not included."""


class ShardStatus(Section):
    """The state of one shard."""

    name: str
    """The pod's name. For each further device of the pod, a slash and a number follow."""
    pod: str
    """The pod's name."""
    replica: int
    """The index of the shard's replica."""
    group: str
    """The shard's group in spec.shards."""
    node: str | None = None
    """The node that the pod runs on."""
    device: str | None = None
    """The GPU's name, or the CPU's instruction set."""
    layers: HeldLayers | None = None
    """The layers that the shard holds. Unset if it holds none, as a spare does."""
    rank: int | None = None
    """Under tensor parallelism, the shard's rank in its tensor-parallel group."""
    planned_memory: str | None = None
    """The most memory that the shard takes with those layers and a full KV pool."""
    host_experts: list[int] | None = None
    """Those of its layers whose routed experts are in the pod's memory, and run on its CPU. Unset if none."""
    planned_host_memory: str | None = None
    """The most of the pod's memory that those experts take, beside plannedMemory on the GPU."""
    total_memory: str | None = None
    """The memory of its GPU, its container or else its node."""
    health: Health | None = None
    """Healthy, Degraded, Failed or Recovering. Unset until it first answers."""


class RebalanceStatus(Section):
    """The result of a request for a rebalance."""

    request: int
    """The value of spec.rebalance.request that this is the result of."""
    outcome: RebalanceOutcome
    """Moved, Unchanged if no split is clearly faster, or NotMeasured if too few steps had been timed."""


class ReplicaStatus(Section):
    """The state of one replica."""

    index: int
    """The value of its pods' label layerline.dev/replica."""
    phase: Literal[Phase, "Draining"]
    """One of the values of status.phase, or Draining while the replica is being removed."""
    reason: str | None = None
    """Why the replica is not Ready."""
    updated: bool
    """Whether the replica has been updated to this generation's spec."""
    revision: str | None = None
    """The revision of the model that the replica serves or loads."""
    layers: str | None = None
    """How many layers each of its stages has."""
    coordinator: str | None = None
    """The name of the replica's coordinator pod."""
    rebalance: RebalanceStatus | None = None
    """The result of the latest request for a rebalance."""


class RolloutStatus(Section):
    """The progress of a rollout."""

    number: int
    """A number that rises with each edit that needs a rollout. spec.rollout.canary.promoted names it."""
    phase: RolloutPhase
    """Waiting, Progressing, Paused, Canary, RollingBack, RolledBack or Complete."""
    updated_replicas: int
    """How many replicas have been updated."""
    strategy: Literal["SideBySide", "Swap"] | None = None
    """The strategy of the model upgrade that a replica has under way, if any."""
    step: UpgradeStep | None = None
    """The step that this model upgrade has reached."""
    undo_patch: str | None = None
    """A JSON patch that takes the resource back to the spec that last served before this one."""


class TransferStatus(Section):
    """The bytes of a download, a conversion or a load, as they were when its percentage last changed."""

    done_bytes: int
    """How many bytes are done. For a load, those of all of one replica's shards."""
    total_bytes: int
    """How many bytes there are in all."""
    bytes_per_second: int | None = None
    """The rate over the last 20 seconds."""
    seconds_left: int | None = None
    """How long the rest will take at that rate. For a load, on the slowest shard."""


class PastRollout(Section):
    """A rollout that has ended."""

    number: int
    """The rollout's number, as in status.rollout."""
    uri: str
    """The value of spec.model.uri that was rolled out."""
    revision: str | None = None
    """The revision that the URI resolved to."""
    outcome: Outcome
    """Complete, RolledBack, or Superseded by a further edit."""
    reason: str | None = None
    """Why it was rolled back, as one CamelCase word."""
    message: str | None = None
    """An explanation of the rollback, for people."""
    time: str = Field(json_schema_extra={"format": "date-time"})
    """When it ended."""


class InferenceClusterStatus(Section):
    """The observed state of an InferenceCluster."""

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
    """How many replicas there are, including those that are starting or draining."""
    ready_replicas: int = 0
    """How many replicas serve requests, or are idle until one comes."""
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
    """The most tokens in one request, prompt and output together."""
    cache_tokens: int | None = None
    """The size of the KV pool, in tokens."""
    step_tokens: int | None = None
    """The most tokens in one step."""
    step_rows: int | None = None
    """The most sequences in one step, less any draft tokens."""
    window_cache_tokens: int | None = None
    """The size of the pool for layers with a sliding window, in tokens. Unset if they share the KV pool."""
    state_slots: int | None = None
    """How many sequences and checkpoints the recurrent layers have room for. Unset if the model has none."""
    layers: str | None = None
    """How many layers each stage has, in pipeline order."""
    ready_shards: str | None = None
    """Ready shard pods, out of those wanted."""
    progress: str | None = None
    """The progress of a download, a conversion or a load that is under way."""
    transfer: TransferStatus | None = None
    """The bytes, rate and time left that `progress` describes."""
    replica_statuses: list[ReplicaStatus] = Field([], json_schema_extra=keyed_by("index"))
    """The state of each replica."""
    shards: list[ShardStatus] = Field([], json_schema_extra=keyed_by("name"))
    """The state of each shard. A replica's stages come in pipeline order, before its other shards."""
