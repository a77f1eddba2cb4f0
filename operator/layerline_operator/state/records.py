"""Defines what the operator must remember: one record for a resource, and one for each of its replicas.

The fields' names are stored keys, so they cannot change. In them, "blueprint" means a `ReplicaTemplate` or
its id.
"""

from typing import Any, Literal

from layerline.control.decision import Decision
from layerline.errors import Problem
from layerline.protocol.model_location import ModelLocation
from layerline.record import Record
from layerline.spec.model import Model
from layerline_operator.state.replica_template import ReplicaTemplate

Outcome = Literal["Complete", "RolledBack", "Superseded"]


class ModelPin(Record):
    """The revision that a model has resolved to, and where its bytes are served."""

    model: Model  # This lets its source be started again after `spec.model` has moved on.
    location: ModelLocation
    stated_digest: str = ""  # By this a new source finds the bytes, even if their commit is gone.


class ReplicaState(Record):
    """Which template one replica is to run, and how far it has come."""

    blueprint: str
    opened: bool = False  # It has been let into the Service.
    arrived: bool = False  # It has served this template with all its pods.
    interrupted: bool = False  # It served until it was given this template.
    retiring: bool = False  # It is being drained and removed.


class RolloutRecord(Record):
    """One rollout of a replica template. It is under way until it has an outcome."""

    number: int
    blueprint: str
    uri: str
    terms: str  # This is a hash of the settings whose change earns a failed rollout another try.
    revision: str | None = None
    failure: Problem | None = None
    outcome: Outcome | None = None
    ended: str | None = None


class StoredCluster(Record):
    """The record of a whole resource: its pinned models, its rollouts and its replicas' progress."""

    version: Literal[3] = 3
    pins: dict[str, ModelPin] = {}  # The keys are model identities.
    blueprints: dict[str, ReplicaTemplate] = {}  # The keys are the templates' ids.
    stable: str | None = None  # This is the id of the template that a rollback goes back to.
    # These are the `choices` of the template that was stable before that one.
    former: dict[str, Any] | None = None
    rollouts: tuple[RolloutRecord, ...] = ()  # The latest comes first.
    replicas: dict[int, ReplicaState] = {}
    asleep: bool = False  # The resource is idle, so it has no shard pods.

    @property
    def rollout(self) -> RolloutRecord:
        """The latest rollout."""
        return self.rollouts[0]

    @property
    def target(self) -> ReplicaTemplate:
        """The template of the latest rollout."""
        return self.blueprints[self.rollout.blueprint]

    @property
    def desired(self) -> ReplicaTemplate:
        """The template that the replicas should end up with: the target, unless its rollout has failed."""
        return self.blueprints[self.stable] if self.stable and self.rollout.failure else self.target


class StoredReplica(Record):
    """The record of one replica: its control loop's decision, and what is known of its pods' memory."""

    version: Literal[1] = 1
    decision: Decision | None = None
    # These are the ids of each pod's containers that ran out of memory.
    oom_kills: dict[str, tuple[str, ...]] = {}
    # These are the bytes that were chosen for groups with no request, by a template's intent and then by
    # group. A group's room on disk for n-gram tables is among them, under its `table_key`.
    memory_requests: dict[str, dict[str, int]] = {}
