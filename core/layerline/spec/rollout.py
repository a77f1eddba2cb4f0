"""`spec.rollout`: how an edit reaches the replicas."""

from typing import Self

from pydantic import ConfigDict, Field, model_validator

from layerline.protocol.directive import UNLIMITED_DRAIN_SECONDS, Check, UpgradePolicy
from layerline.spec.common import Section, cel

MAX_REPLICAS = 64
_NO_WAY_FORWARD = "maxUnavailable may be 0 only if maxSurge is at least 1, or no replica could ever change"


class Canary(Section):
    """How much traffic a rollout's first replica gets, and when the rollout goes on."""

    percent: int = Field(ge=0, le=100)
    """The percentage of all requests that the canary gets."""
    promoted: int | None = Field(None, ge=1)
    """Set this to status.rollout.number to let that rollout go on to the other replicas."""


class RolloutCheck(Section):
    """The prompt that tests a changed replica, and what its output must contain."""

    prompt: str = Field(Check().prompt, min_length=1, max_length=4096)
    """The prompt that the model is given. Defaults to Hello."""
    expect: str = Field(Check().expect, max_length=256)
    """Text that the output must contain. If it is unset, any output passes."""


class Rollout(Section):
    """How an edit reaches the replicas."""

    model_config = ConfigDict(
        json_schema_extra=cel(
            (
                "!has(self.maxUnavailable) || self.maxUnavailable > 0"
                " || (has(self.maxSurge) && self.maxSurge > 0)",
                _NO_WAY_FORWARD,
            )
        )
    )

    max_unavailable: int | None = Field(None, ge=0, le=MAX_REPLICAS)
    """How many replicas may be changed in place at a time. Defaults to 1, or to 0 if maxSurge is set."""
    max_surge: int = Field(0, ge=0, le=MAX_REPLICAS)
    """How many extra replicas may be built, each to replace an old one. Defaults to 0."""
    paused: bool = False
    """While this is true, a rollout goes no further. Recovery and scaling go on."""
    canary: Canary | None = None
    """If this is set, each rollout stops after one replica until it is promoted. It needs two replicas or a
    maxSurge."""
    drain_seconds: int | None = Field(None, ge=0, le=86400)
    """How long running requests may delay a swap of models or the removal of a replica before they are ended.
    If it is unset, every request that makes progress may finish."""
    progress_deadline_seconds: int = Field(int(UpgradePolicy().progress_deadline_seconds), ge=1, le=86400)
    """How long a rollout may make no progress before it is rolled back. Defaults to 600."""
    check: RolloutCheck = RolloutCheck()
    """The short completion that a changed replica must produce before the rollout goes on."""
    retry: int = Field(0, ge=0)
    """Change this number to retry a rollout that was rolled back."""
    auto_update: bool | None = None
    """Whether a new release of the operator replaces this resource's pods. Defaults to the chart's value
    of the same name, which is false."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_unavailable == 0 and self.max_surge == 0:
            raise ValueError(_NO_WAY_FORWARD)
        return self

    @property
    def effective_max_unavailable(self) -> int:
        return int(not self.max_surge) if self.max_unavailable is None else self.max_unavailable

    def upgrades(self) -> UpgradePolicy:
        """Returns the part of these settings that a coordinator needs for a model upgrade."""
        return UpgradePolicy(
            drain_seconds=UNLIMITED_DRAIN_SECONDS if self.drain_seconds is None else self.drain_seconds,
            progress_deadline_seconds=self.progress_deadline_seconds,
            check=Check(prompt=self.check.prompt, expect=self.check.expect),
        )
