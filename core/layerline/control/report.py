"""What one tick of the control loop reports to its caller."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from layerline.control.decision import Rebalanced
from layerline.errors import Problem
from layerline.protocol.coordinator_state import UpgradeStep
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import Plan
from layerline.protocol.shard_state import Progress, ShardState

Phase = Literal["Pending", "Loading", "Ready", "Recovering", "Failed"]
Health = Literal["Healthy", "Degraded", "Failed", "Recovering"]


@dataclass(frozen=True)
class Event:
    """Something that happened in this tick, worth an Event or a log line."""

    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class UpgradeProgress:
    model: ModelLocation
    side_by_side: bool
    step: UpgradeStep


@dataclass(frozen=True)
class Report:
    phase: Phase
    problem: Problem | None = None  # why it is not Ready
    serving: bool = False  # requests are answered, perhaps under an older plan
    busy: bool = False  # layers are loading or moving, so this is no time to take a shard away
    plan: Plan | None = None  # the one that serves, or else the one that is loading
    shards: Mapping[str, ShardState] = field(default_factory=dict)  # those that answered
    health: Mapping[str, Health] = field(default_factory=dict)  # those that ever did, or are in the plan
    unsurvivable: tuple[str, ...] = ()
    events: tuple[Event, ...] = ()
    upgrading: UpgradeProgress | None = None  # from when it is decided until just one model is left
    rejection: Problem | None = None  # why the goal's model was refused or rolled back
    asleep: bool = False  # the coordinator has let the shards go
    notes: tuple[str, ...] = ()  # what a user should know of the model that serves
    rebalanced: Rebalanced = field(default_factory=Rebalanced)

    @property
    def progress(self) -> Progress:
        loads = [state.progress for state in self.shards.values()]
        return Progress(done=sum(load.done for load in loads), total=sum(load.total for load in loads))
