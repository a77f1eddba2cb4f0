"""Defines the control loop's decision, which is all that it stores."""

from typing import Literal

from layerline.errors import Problem
from layerline.planner.candidate import Limits
from layerline.protocol.directive import Directive
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import Plan
from layerline.record import Record

RebalanceOutcome = Literal["Moved", "Unchanged", "NotMeasured"]


class Rebalanced(Record):
    """What came of the user's latest request for a rebalance."""

    request: int = 0
    outcome: RebalanceOutcome = "NotMeasured"


class UpgradeAttempts(Record):
    """The history of the attempts at one model upgrade."""

    key: str = ""  # names the upgrade; see `model_upgrades.attempt_key`
    started: int = 0
    coordinator: str = ""  # the incarnation that was given the last attempt
    interrupted: int = 0  # how many were interrupted by a loss
    failure: Problem | None = None  # why no more attempts are made


class Decision(Record):
    """Everything that the loop needs to carry on after a restart. It is saved before it is applied."""

    version: Literal[1] = 1
    intent: str  # the `DesiredState.intent` under which the context was chosen
    basis: str  # the shards, with their out-of-memory kills, when `target` was chosen
    standby_basis: str  # the same, when the standby plans were made
    target: Plan  # The directive's plan is this one, or a step towards it.
    directive: Directive
    limits: Limits = Limits()  # those of `intent`, with the context that was chosen
    window_pool: bool = False  # whether `target` was free to give sliding windows a pool of their own
    mtp: bool = False  # whether `target` was free to have the MTP head
    device_plans: bool = False  # whether `target` was free to have large steps and host experts
    # Whether the context was chosen, or found to fit, with a GPU's sampler and page tables counted.
    counts_device_state: bool = False
    makeshift: bool = False  # `target` is only a stopgap, and is chosen anew once all shards are there
    refusal: Problem | None = None  # why the user's latest change cannot be carried out
    shortage: Problem | None = None  # why the layers of a lost or leaving shard have nowhere to go
    slowdowns: dict[str, float] = {}  # how many times slower than its probe each shard was while serving
    unsurvivable: tuple[str, ...] = ()  # nodes, or shards on no known node, whose loss has no standby
    incoming: "Decision | None" = None  # the decision for the new model, while an upgrade may be under way
    attempts: UpgradeAttempts = UpgradeAttempts()
    rebalanced: Rebalanced = Rebalanced()

    @property
    def models(self) -> list[ModelLocation]:
        """The models whose sources must be kept."""
        return [self.target.model, *(self.incoming.models if self.incoming else ())]
