"""Defines what the owner of the shards, which is the operator or local mode, asks of the control loop."""

from typing import Any

from layerline.planner.candidate import Limits
from layerline.protocol.api_settings import ApiSettings
from layerline.protocol.directive import EngineOptions, Timeouts, UpgradePolicy
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import LayerRange
from layerline.record import Record


class Member(Record):
    """One shard process or pod. A replacement has a new name, and a restart keeps the name."""

    name: str
    address: str | None  # None until it has one
    group: str = ""
    node: str | None = None
    pin: LayerRange | None = None
    leaving: bool = False  # It has been told to stop, and its layers should move first.
    oom_kills: int = 0


class Rebalancing(Record):
    """The policy for moving layers when the stages' measured speeds call for another split."""

    enabled: bool = True
    threshold: float = 0.25  # the share by which the split must be slower than the best one
    min_samples: int = 200  # the number of steps for which it must stay so
    cooldown_seconds: float = 120.0
    request: int = 0  # Each new value but 0 has the split judged once, whatever the fields above say.


class DesiredState(Record):
    """The model that one replica is to serve, the shards that it has for that, and its settings."""

    model: ModelLocation
    members: tuple[Member, ...]  # in the order of the first pipeline
    spares: dict[str, int] = {}  # how many members of a group stand by
    limits: Limits = Limits()
    patience: Timeouts = Timeouts()
    shortcuts: EngineOptions = EngineOptions()
    api: ApiSettings = ApiSettings()
    rebalancing: Rebalancing = Rebalancing()
    # This changes when the user changes the model, the shards or the limits, and only then.
    intent: str = ""
    # This is False while members are still to be created or replaced to match the intent.
    complete: bool = True
    # These are today's locations of other models, one of which may still serve or have to be put back.
    sources: tuple[ModelLocation, ...] = ()
    stable_revision: str | None = None  # This model has served, and a failed rollout goes back to it.
    upgrades: UpgradePolicy = UpgradePolicy()
    paused: bool = False  # No upgrade starts, and one that has not yet held a request is withdrawn.
    attempt: str = ""  # A failed upgrade is tried again only when this, the intent or the model changes.
    asleep: bool = False  # The replica is idle, so its shards are let go until a request comes.

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that every directive copies from here, whatever its plan."""
        return {"patience": self.patience, "shortcuts": self.shortcuts, "api": self.api}
