"""What the owner of the shards tells the loop, and what it hears back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from layerline.errors import Problem
from layerline.models.profile import ModelProfile
from layerline.planner import Limits
from layerline.protocol.api_settings import ApiSettings
from layerline.protocol.links import Survey
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import Directive, LayerRange, Patience, Plan, Shortcuts, UpgradePolicy
from layerline.protocol.shard_state import CoordinatorState, Progress, ShardState, UpgradeStep
from layerline.record import Record

Phase = Literal["Pending", "Loading", "Ready", "Recovering", "Failed"]
Health = Literal["Healthy", "Degraded", "Failed", "Recovering"]
RebalanceOutcome = Literal["Moved", "Unchanged", "NotMeasured"]


class Member(Record):
    """One shard process or pod. A replacement has a new name; a restart keeps it."""

    name: str
    address: str | None  # None until it has one
    group: str = ""
    node: str | None = None
    pin: LayerRange | None = None
    leaving: bool = False  # it has been told to stop, and its layers should move first
    oom_kills: int = 0


class Rebalancing(Record):
    enabled: bool = True
    threshold: float = 0.25  # by how much the split must be slower than it could be
    min_samples: int = 200
    cooldown_seconds: float = 120.0
    request: int = 0  # each new value but 0 has the split judged once, whatever the fields above say


class Rebalanced(Record):
    """What came of the latest request."""

    request: int = 0
    outcome: RebalanceOutcome = "NotMeasured"


class Goal(Record):
    model: ModelLocation
    members: tuple[Member, ...]  # in the order of the first ring
    spares: dict[str, int] = {}  # how many members of a group stand by
    limits: Limits = Limits()
    patience: Patience = Patience()
    shortcuts: Shortcuts = Shortcuts()
    api: ApiSettings = ApiSettings()
    rebalancing: Rebalancing = Rebalancing()
    # Changes when the user changes the model, the shards or the limits, and only then.
    intent: str = ""
    # False while members are still to be created or replaced to match the intent.
    complete: bool = True
    # Where other models are to be had today. One of them may still serve, or have to be put back.
    sources: tuple[ModelLocation, ...] = ()
    upgrades: UpgradePolicy = UpgradePolicy()
    paused: bool = False  # no upgrade starts, and one that has not yet held a request is withdrawn
    attempt: str = ""  # a failed upgrade is tried again only when this, the intent or the model changes
    asleep: bool = False  # the shards are to be let go until a request comes

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that every directive has from here, whatever its plan."""
        return {"patience": self.patience, "shortcuts": self.shortcuts, "api": self.api}


class Attempts(Record):
    """At one upgrade."""

    key: str = ""
    started: int = 0
    coordinator: str = ""  # the incarnation that was given the last one
    interrupted: int = 0  # by a loss
    failure: Problem | None = None  # why no more are made


class Decision(Record):
    """All that the loop needs in order to carry on after a restart. It is saved before it is applied."""

    version: Literal[1] = 1
    intent: str  # under which the context was chosen
    basis: str  # the shards, and what was known against them, when `target` was chosen
    standby_basis: str  # likewise for the standbys
    target: Plan  # where the directive's plan is a step towards
    directive: Directive
    limits: Limits = Limits()  # those of `intent`, with the context that was chosen
    makeshift: bool = False  # `target` only makes up for a loss, and is chosen anew once all shards are there
    refusal: Problem | None = None  # why the user's latest change cannot be carried out
    shortage: Problem | None = None  # why the layers of a lost or leaving shard have nowhere to go
    slowdowns: dict[str, float] = {}  # measured while serving, against each shard's probe
    unsurvivable: tuple[str, ...] = ()  # nodes, or shards on no known node, whose loss has no standby
    incoming: "Decision | None" = None  # for the model of an upgrade that may be under way
    attempts: Attempts = Attempts()
    rebalanced: Rebalanced = Rebalanced()

    @property
    def models(self) -> list[ModelLocation]:
        """Those whose sources must be kept."""
        return [self.target.model, *(self.incoming.models if self.incoming else ())]


class Ports(Protocol):
    """Each call raises `LayerlineError`, with the reason `UNREACHABLE` when the peer does not answer."""

    async def describe_shard(self, address: str) -> ShardState: ...
    async def describe_coordinator(self) -> CoordinatorState: ...
    async def survey(self, origin: str | None, addresses: Sequence[str]) -> Survey:
        """Has the shard at `origin`, or else the coordinator, measure its links to `addresses`."""

    async def open_model(self, model: ModelLocation) -> ModelProfile: ...
    async def apply(self, directive: Directive) -> None: ...
    async def save(self, decision: Decision) -> None: ...


@dataclass(frozen=True)
class Notice:
    """Something that happened in this tick, worth an Event or a log line."""

    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Upgrading:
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
    notices: tuple[Notice, ...] = ()
    upgrading: Upgrading | None = None  # from when it is decided until just one model is left
    rejection: Problem | None = None  # why the goal's model was refused or rolled back
    asleep: bool = False  # the coordinator has let the shards go
    notes: tuple[str, ...] = ()  # what a user should know of the model that serves
    rebalanced: Rebalanced = field(default_factory=Rebalanced)

    @property
    def progress(self) -> Progress:
        loads = [state.progress for state in self.shards.values()]
        return Progress(done=sum(load.done for load in loads), total=sum(load.total for load in loads))
