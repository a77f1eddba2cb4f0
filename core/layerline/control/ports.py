"""Defines the interface through which the control loop does all its I/O."""

from collections.abc import Sequence
from typing import Protocol

from layerline.control.decision import Decision
from layerline.models.profile import ModelProfile
from layerline.protocol.coordinator_state import CoordinatorState
from layerline.protocol.directive import Directive
from layerline.protocol.links import Survey
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.shard_state import ShardState


class Ports(Protocol):
    """The calls that the loop makes to shards, to its coordinator and to storage.

    Each may raise `LayerlineError`, whose reason is `UNREACHABLE` when the peer does not reply.
    """

    async def describe_shard(self, address: str) -> ShardState: ...
    async def describe_coordinator(self) -> CoordinatorState: ...
    async def survey(self, origin: str | None, addresses: Sequence[str]) -> Survey:
        """Has the shard at `origin`, or else the coordinator, measure its links to `addresses`."""

    async def open_model(self, model: ModelLocation) -> ModelProfile:
        """Has the coordinator read a model's header, and returns what the planner needs of it."""

    async def apply(self, directive: Directive) -> None:
        """Gives the coordinator a directive, and returns before it is carried out."""

    async def save(self, decision: Decision) -> None:
        """Stores a decision, from which a loop that restarts can carry on."""
