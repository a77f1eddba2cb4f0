"""What the control loop tells a coordinator: the plan to serve, its standbys, and the settings."""

from typing import Literal

from layerline.protocol.api_settings import ApiSettings
from layerline.protocol.plan import (
    Assignment,
    Plan,
)
from layerline.record import Record

# Stands for no limit on a drain wherever a number is needed: in a directive, and as a pod's grace period.
UNLIMITED_DRAIN_SECONDS = 30 * 86400


class Timeouts(Record):
    detection_seconds: float = 5.0  # of silence, after which a shard counts as lost
    hold_seconds: float = 300.0  # for which requests wait for a ring before they get a 503


class EngineOptions(Record):
    """Settings that change the speed but no token, so that they apply without a new revision."""

    prefixes: bool = True  # a prompt reuses the KV of an earlier one that began alike
    lookup: bool = True  # tokens are guessed from the request's own text
    guesses: int = 15  # the most tokens that one request guesses in a step
    # Upper bounds on a shard's threads, for steps with and without a chunk of a prompt.
    prefill_threads: int | None = None
    decode_threads: int | None = None


class Check(Record):
    """The short generation that a model must get through before it is given requests."""

    prompt: str = "Hello"
    expect: str = ""  # text that the answer must contain


class UpgradePolicy(Record):
    """How patient a coordinator is with the old model's streams and with the new model."""

    drain_seconds: float = UNLIMITED_DRAIN_SECONDS  # for which running requests may keep new ones waiting
    progress_deadline_seconds: float = 600.0  # with no progress, after which the upgrade has failed
    check: Check = Check()

    @property
    def drain_limit(self) -> float | None:
        """The seconds after which streams are ended, or None if they may all finish."""
        return self.drain_seconds if self.drain_seconds < UNLIMITED_DRAIN_SECONDS else None


class SideBySidePlans(Record):
    """Plans for the old model and the new one that fit on the shards at the same time."""

    old: Plan
    new: Plan


class Upgrade(Record):
    """All that a coordinator needs in order to change the model, or to put the old one back."""

    id: str  # new for each attempt
    directive: "Directive"  # for the new model, once it has the shards to itself
    sharing: SideBySidePlans | None  # None: the two must be swapped
    policy: UpgradePolicy = UpgradePolicy()


class Directive(Record):
    """What a coordinator needs in order to serve, and to go on serving with nobody to ask."""

    version: Literal[2] = 2
    plan: Plan
    # Whether each shard has room for its old and new layers at once, so that the old plan can serve on.
    overlap: bool = False
    # The stages that served when it was made. While others serve, it waits to be made anew. None: any.
    replaces: tuple[Assignment, ...] | None = None
    standbys: tuple[Plan, ...] = ()  # for the loss of a shard or a node, best first
    vacate: tuple[str, ...] = ()  # shards that must go although their layers have nowhere to
    patience: Timeouts = Timeouts()
    shortcuts: EngineOptions = EngineOptions()
    api: ApiSettings = ApiSettings()
    upgrade: Upgrade | None = None
    asleep: bool = False  # the shards may go, and requests wait for others
