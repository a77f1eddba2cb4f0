"""Defines what one tick of the control loop reports to its caller."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from layerline.control.decision import Rebalanced
from layerline.errors import Problem
from layerline.protocol.coordinator_state import UpgradeStep
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import Plan
from layerline.protocol.progress import Progress
from layerline.protocol.shard_state import ShardState

Phase = Literal["Pending", "Loading", "Ready", "Recovering", "Failed"]
Health = Literal["Healthy", "Degraded", "Failed", "Recovering"]


@dataclass(frozen=True)
class Event:
    """Something that happened in a tick, and is worth a Kubernetes Event or a log line."""

    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class UpgradeProgress:
    """The model that an upgrade is changing to, and the step that it has reached."""

    model: ModelLocation
    side_by_side: bool
    step: UpgradeStep


@dataclass(frozen=True)
class Report:
    """The state of one replica after a tick, from which its status is written."""

    phase: Phase
    problem: Problem | None = None  # why it is not Ready
    serving: bool = False  # Requests are served, perhaps under an older plan.
    busy: bool = False  # Layers are loading or moving, so no shard should be taken away.
    plan: Plan | None = None  # the one that serves, or else the one that is loading
    shards: Mapping[str, ShardState] = field(default_factory=dict)  # of the shards that replied
    cut_off: tuple[str, ...] = ()  # those of them that the coordinator cannot reach, or not yet
    health: Mapping[str, Health] = field(default_factory=dict)  # of any that ever did, or is in the plan
    unsurvivable: tuple[str, ...] = ()  # the nodes whose loss has no standby plan
    events: tuple[Event, ...] = ()
    upgrading: UpgradeProgress | None = None  # set from an upgrade's start until one model is left
    rejection: Problem | None = None  # why the desired model was refused or rolled back
    asleep: bool = False  # The replica is idle, and its coordinator has let the shards go.
    notes: tuple[str, ...] = ()  # what a user should know of the model that serves
    rebalanced: Rebalanced = field(default_factory=Rebalanced)

    @property
    def progress(self) -> Progress:
        """The bytes that all shards together have loaded, and have to load."""
        return Progress.together(state.progress for state in self.shards.values())
