"""What the owner of the shards tells the loop, and what it hears back."""

from typing import Any

from layerline.planner.candidate import Limits
from layerline.protocol.api_settings import ApiSettings
from layerline.protocol.directive import EngineOptions, Timeouts, UpgradePolicy
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import LayerRange
from layerline.record import Record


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


class DesiredState(Record):
    model: ModelLocation
    members: tuple[Member, ...]  # in the order of the first ring
    spares: dict[str, int] = {}  # how many members of a group stand by
    limits: Limits = Limits()
    patience: Timeouts = Timeouts()
    shortcuts: EngineOptions = EngineOptions()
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
