"""Defines what the control loop tells a coordinator: the plan to serve, its standbys and the settings."""

from typing import Literal

from layerline.protocol.api_settings import ApiSettings
from layerline.protocol.plan import Assignment, Plan
from layerline.record import Record

# This stands for an unlimited drain where a number is needed: in a directive, and as a pod's grace period.
UNLIMITED_DRAIN_SECONDS = 30 * 86400


class Timeouts(Record):
    """How long a coordinator waits for a silent shard, and how long it holds requests in an outage."""

    detection_seconds: float = 5.0  # A shard that is silent for this long counts as lost.
    hold_seconds: float = 300.0  # Requests wait this long for a pipeline, and then get a 503.


class EngineOptions(Record):
    """Settings that change the speed but no token, so that they apply without a new revision."""

    prefixes: bool = True  # whether the prefix cache is on
    lookup: bool = True  # whether the n-gram proposer is on
    guesses: int = 15  # the most draft tokens for one sequence in a step
    # Upper bounds on a shard's threads, for steps with and without a chunk of a prompt.
    prefill_threads: int | None = None
    decode_threads: int | None = None


class Check(Record):
    """The short generation that a model must pass before it is given requests."""

    prompt: str = "Hello"
    expect: str = ""  # text that the completion must contain


class UpgradePolicy(Record):
    """How long a model upgrade may wait for the old model's streams, and how the new model is judged."""

    drain_seconds: float = UNLIMITED_DRAIN_SECONDS  # how long running requests may keep new ones waiting
    progress_deadline_seconds: float = 600.0  # An upgrade fails after this long with no progress.
    check: Check = Check()

    @property
    def drain_limit(self) -> float | None:
        """The seconds after which streams are ended, or None if they may all finish."""
        return self.drain_seconds if self.drain_seconds < UNLIMITED_DRAIN_SECONDS else None


class SideBySidePlans(Record):
    """A pair of plans, for the old model and the new one, that fit on the shards at the same time."""

    old: Plan
    new: Plan


class Upgrade(Record):
    """Everything that a coordinator needs to change the model, or to put the old one back."""

    id: str  # new for each attempt
    directive: "Directive"  # for the new model, once it has the shards to itself
    sharing: SideBySidePlans | None  # None if the models do not fit together, and must be swapped
    policy: UpgradePolicy = UpgradePolicy()


class Directive(Record):
    """Everything that a coordinator needs to serve, and to go on serving while the control loop is away."""

    version: Literal[2] = 2
    plan: Plan
    # Whether each shard has room for its old and new layers at once, so that the old plan can serve on.
    overlap: bool = False
    # The stages that served when the directive was made. While other stages serve, the coordinator waits for
    # a new directive, since `overlap` holds only for these. With None, the directive applies to any stages.
    replaces: tuple[Assignment, ...] | None = None
    standbys: tuple[Plan, ...] = ()  # for the loss of a shard or a node, best first
    vacate: tuple[str, ...] = ()  # shards that must go although no others have room for their layers
    patience: Timeouts = Timeouts()
    shortcuts: EngineOptions = EngineOptions()
    api: ApiSettings = ApiSettings()
    upgrade: Upgrade | None = None
    asleep: bool = False  # The replica is idle, so its shards may go, and requests wait for new ones.
