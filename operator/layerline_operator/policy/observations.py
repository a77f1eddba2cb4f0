"""What one pass found, and what that comes to. No I/O."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from layerline.control.report import Phase as LoopPhase
from layerline.control.report import Report
from layerline.errors import Problem
from layerline.key_files import NO_KEY
from layerline.spec.cluster import InferenceClusterSpec
from layerline.spec.shards import ShardGroup
from layerline_operator.kube.pods import UNSCHEDULABLE, Pod
from layerline_operator.policy.rolling_update import RolloutStrategy
from layerline_operator.policy.source_readiness import SOURCE_STARTING, SOURCE_WORKING
from layerline_operator.state.records import StoredCluster

Phase = Literal[LoopPhase, "Asleep", "Stopped"]
RolloutPhase = Literal["Waiting", "Progressing", "Paused", "Canary", "RollingBack", "RolledBack", "Complete"]
NotReady = tuple[Phase, Problem]


def _not_ready(phase: Phase, reason: str, message: str) -> NotReady:
    return phase, Problem(reason=reason, message=message)


@dataclass(frozen=True)
class ReplicaObservation:
    index: int
    groups: Sequence[ShardGroup]
    pods: Sequence[Pod]
    report: Report
    outdated: Sequence[Pod] = ()  # they differ from its blueprint
    coordinator: str | None = None  # the pod that is driven
    refusal: Problem | None = None  # of a pod, by the API server
    behind: bool = False  # its blueprint's model or coordinator is not yet the only one
    asleep: bool = False

    def fault(self, proven: Collection[str]) -> Problem | None:
        """What is wrong with its blueprint, as opposed to what it waits for. `proven` are pods' versions."""
        suspects = [pod for pod in self.pods if pod.version not in proven and not pod.unschedulable]
        broken = (pod.problem for pod in suspects if self._is_stuck(pod))
        failed = self.report.problem if self.report.phase == "Failed" else None
        # A quota has room for a replacement only once the old pod has gone.
        return (None if self._making_room else self.refusal) or next(broken, None) or failed

    @property
    def blocker(self) -> NotReady | None:
        report = self.report
        if self.refusal:
            return "Failed", self.refusal
        if report.phase == "Failed" and report.problem:
            return "Failed", report.problem
        if stuck := next((pod.problem for pod in self.pods if self._is_stuck(pod)), None):
            return "Pending" if report.phase == "Ready" else report.phase, stuck
        return None

    @cached_property
    def not_ready(self) -> NotReady | None:
        """Why it does not serve its blueprint with all its pods."""
        report = self.report
        if self.blocker:
            return self.blocker
        if self.asleep and self.coordinator:
            return None
        if report.phase != "Ready":
            return report.phase, report.problem or Problem(reason="Loading", message="not serving yet")
        if self.behind:
            return _not_ready("Pending", "Updating", "the model or the coordinator is being replaced")
        # So that whoever waits for Ready finds the Service and the disruption budget ready too.
        if unready := [
            pod.name for pod in self.pods if not (pod.ready or pod.leaving or pod.role == "puller")
        ]:
            return _not_ready("Loading", "Loading", f"waiting for {', '.join(unready)} to turn ready")
        return None

    @property
    def _making_room(self) -> bool:
        return any(pod.leaving and pod.role == "shard" for pod in self.pods)

    def _is_stuck(self, pod: Pod) -> bool:
        irrelevant = pod.leaving or pod in self.outdated or (pod.role == "puller" and pod.ended)
        return pod.problem is not None and not irrelevant and not (pod.lacks_room and self._making_room)


@dataclass(frozen=True)
class ClusterObservation:
    spec: InferenceClusterSpec
    stored: StoredCluster
    strategy: RolloutStrategy
    replicas: Sequence[ReplicaObservation]
    source: Problem | None = None  # why the model that is aimed at cannot be fetched
    refusal: Problem | None = None  # of any other child, by the API server
    keys: Problem | None = None  # why the keys in force are not those of the spec
    update_available: bool = False
    plaintext_source: bool = False  # a source may answer callers that show no certificate

    @cached_property
    def staying(self) -> list[ReplicaObservation]:
        slots = self.stored.replicas
        return [found for found in self.replicas if found.index in slots and not slots[found.index].retiring]

    @property
    def available(self) -> int:
        """How many replicas would answer a request."""
        return sum(
            self.stored.replicas[found.index].opened
            and (found.report.serving or (self.stored.asleep and found.coordinator is not None))
            for found in self.staying
        )

    @property
    def resolved(self) -> bool:
        return self.stored.desired.model in self.stored.pins

    @property
    def updated(self) -> list[int]:
        """The replicas that have come to serve the spec."""
        target, slots = self.stored.rollout.blueprint, self.stored.replicas
        return [
            i for i, slot in slots.items() if slot.blueprint == target and slot.arrived and not slot.retiring
        ]

    @property
    def rollout_phase(self) -> RolloutPhase:
        rollout, strategy = self.stored.rollout, self.strategy
        if rollout.failure:
            return "RolledBack" if rollout.outcome else "RollingBack"
        if rollout.outcome:
            return "Complete"
        if strategy.frozen and self.spec.rollout.paused:
            return "Paused"
        if not (self.resolved and strategy.quota):
            return "Waiting"
        return "Canary" if strategy.canary and self.updated else "Progressing"

    @cached_property
    def not_ready(self) -> NotReady | None:
        """Why this generation's spec is not served. Of several reasons, the one that most needs the user."""
        planned = any(found.report.plan for found in self.staying)
        rollout, source = self.stored.rollout, None if self.resolved and planned else self.source
        if self.keys:
            return "Failed" if self.keys.reason == NO_KEY else "Pending", self.keys
        if self.refusal:
            return "Failed", self.refusal
        if failure := rollout.failure:
            return _not_ready("Failed", failure.reason, f"rollout {rollout.number} failed: {failure.message}")
        if not self.spec.replicas:
            return self._scaling
        if source and source.reason not in SOURCE_WORKING:
            return "Pending" if source.reason == UNSCHEDULABLE else "Failed", source
        if obstacle := next(filter(None, (found.blocker for found in self.staying)), None):
            return obstacle
        if source:
            return "Pending" if source.reason == SOURCE_STARTING else "Loading", source
        troubles = (found.not_ready for found in self.staying)
        return self._held or next(filter(None, troubles), None) or self._rolling or self._scaling

    @property
    def _held(self) -> NotReady | None:
        number, phase = self.stored.rollout.number, self.rollout_phase
        promote = f"set rollout.canary.promoted to {number}"
        if phase == "Paused":
            return _not_ready(
                "Pending", "RolloutPaused", f"rollout {number} waits for rollout.paused to be unset"
            )
        if phase == "Waiting":
            message = f"a canary needs a second replica: raise replicas or rollout.maxSurge, or {promote}"
            return _not_ready("Pending", "CanaryNeedsReplica", message)
        if phase == "Canary":
            return _not_ready("Pending", "AwaitingPromotion", f"the canary serves; to go on, {promote}")
        return None

    @property
    def _rolling(self) -> NotReady | None:
        message = f"{len(self.updated)} of {self.spec.replicas} replicas serve the spec"
        return _not_ready("Loading", "Updating", message) if len(self.updated) < self.spec.replicas else None

    @property
    def _scaling(self) -> NotReady | None:
        extra = len(self.stored.replicas) > self.spec.replicas
        return _not_ready("Pending", "Draining", "waiting for replicas to finish and go") if extra else None
