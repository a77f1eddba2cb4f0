"""All that the operator must remember of a resource: one record for the whole, and one for each replica."""

from typing import Any, Literal

from layerline.control.decision import Decision
from layerline.errors import Problem
from layerline.protocol.model_location import ModelLocation
from layerline.record import Record
from layerline.spec.model import Model
from layerline_operator.state.replica_template import ReplicaTemplate

Outcome = Literal["Complete", "RolledBack", "Superseded"]


class ModelPin(Record):
    model: Model  # so that its source can be started again after spec.model has moved on
    location: ModelLocation


class ReplicaState(Record):
    """What one replica is to be, and how far it has come."""

    blueprint: str
    opened: bool = False  # it has been let into the Service
    arrived: bool = False  # it has served this blueprint with all its pods
    interrupted: bool = False  # it served until it was sent to this blueprint
    retiring: bool = False


class RolloutRecord(Record):
    number: int
    blueprint: str
    uri: str
    terms: str  # the settings whose change earns a failed rollout another try
    revision: str | None = None
    failure: Problem | None = None
    outcome: Outcome | None = None
    ended: str | None = None


class StoredCluster(Record):
    version: Literal[3] = 3
    pins: dict[str, ModelPin] = {}  # by model identity
    blueprints: dict[str, ReplicaTemplate] = {}  # by id
    stable: str | None = None  # the blueprint to go back to
    former: dict[str, Any] | None = None  # the choices of the blueprint that was stable before that one
    rollouts: tuple[RolloutRecord, ...] = ()  # the latest first
    replicas: dict[int, ReplicaState] = {}
    asleep: bool = False

    @property
    def rollout(self) -> RolloutRecord:
        return self.rollouts[0]

    @property
    def target(self) -> ReplicaTemplate:
        return self.blueprints[self.rollout.blueprint]

    @property
    def desired(self) -> ReplicaTemplate:
        """The target, unless that has failed."""
        return self.blueprints[self.stable] if self.stable and self.rollout.failure else self.target


class StoredReplica(Record):
    version: Literal[1] = 1
    decision: Decision | None = None
    oom_kills: dict[str, tuple[str, ...]] = {}  # ids of each pod's containers that ran out of memory
    # The bytes that were chosen for the groups that set none, by a blueprint's intent and then by group.
    memory_requests: dict[str, dict[str, int]] = {}
