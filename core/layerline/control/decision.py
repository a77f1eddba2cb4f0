"""What the control loop decided last, which is all that it stores."""

from typing import Literal

from layerline.errors import Problem
from layerline.planner.candidate import Limits
from layerline.protocol.directive import Directive
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import Plan
from layerline.record import Record

RebalanceOutcome = Literal["Moved", "Unchanged", "NotMeasured"]


class Rebalanced(Record):
    """What came of the latest request."""

    request: int = 0
    outcome: RebalanceOutcome = "NotMeasured"


class UpgradeAttempts(Record):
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
    attempts: UpgradeAttempts = UpgradeAttempts()
    rebalanced: Rebalanced = Rebalanced()

    @property
    def models(self) -> list[ModelLocation]:
        """Those whose sources must be kept."""
        return [self.target.model, *(self.incoming.models if self.incoming else ())]
