"""Describes what one reconcile of a resource asks of one of its replicas."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from layerline.control.rollout_deadline import rollback_policy
from layerline.planner.candidate import Limits
from layerline.protocol.coordinator_state import Routing
from layerline.protocol.directive import UpgradePolicy
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import DEFAULT_STEP_TOKENS
from layerline.spec.cluster import InferenceClusterSpec
from layerline_operator.state.records import ReplicaState, StoredCluster
from layerline_operator.state.replica_template import ReplicaTemplate


@dataclass(frozen=True)
class ReplicaGoal:
    """The template that a replica is to run, and what it must know of the rest of the resource."""

    spec: InferenceClusterSpec  # This is today's spec, which may be newer than the replica's template.
    stored: StoredCluster
    state: ReplicaState
    routing: Routing
    frozen: bool  # The replica is to go no further towards its template.
    fetchable: Collection[str]  # These are the identities of the models whose sources answer.
    peers: Mapping[str, str]  # For each revision, this is the control address of a replica that serves it.

    @property
    def template(self) -> ReplicaTemplate:
        return self.stored.blueprints[self.state.blueprint]

    @property
    def unproven(self) -> bool:
        """Whether the template is not the stable one."""
        return self.state.blueprint != self.stored.stable

    @property
    def can_roll_back(self) -> bool:
        """Whether there is a stable template to go back to if this one fails."""
        return self.unproven and self.stored.stable is not None

    @property
    def stable(self) -> ReplicaTemplate | None:
        """The template to go back to, if one has served."""
        return self.stored.blueprints.get(self.stored.stable or "")

    @property
    def stable_revision(self) -> str | None:
        model = self.model_of(self.stable) if self.stable else None
        return model.revision if model else None

    def model_of(self, template: ReplicaTemplate) -> ModelLocation | None:
        """Returns a template's model, once its source has resolved it."""
        pin = self.stored.pins.get(template.model)
        return template.served(pin.location) if pin else None

    @property
    def limits(self) -> Limits:
        """The template's limits for the planner, with today's batch limits, which are not rolled out."""
        limits = self.template.spec.planner_limits().with_batch_limits(self.spec.api_settings())
        # No template has this value, since those that an earlier release stored must stay equal to today's.
        if limits.step_tokens is None and self.spec.limits.max_step_tokens == DEFAULT_STEP_TOKENS:
            return limits.model_copy(update={"step_tokens": DEFAULT_STEP_TOKENS})
        return limits

    @property
    def upgrade_policy(self) -> UpgradePolicy:
        """The policy by which the coordinator is to change to the template's model."""
        policy = self.spec.rollout.upgrades()
        return policy if self.unproven else rollback_policy(policy)
