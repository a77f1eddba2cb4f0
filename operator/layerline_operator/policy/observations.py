"""Holds what one reconcile has observed, and works out from it whether and why a resource is not Ready."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from layerline.control.report import Phase as LoopPhase
from layerline.control.report import Report
from layerline.errors import Problem
from layerline.key_files import NO_KEY
from layerline.protocol.progress import Progress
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
    """What one reconcile has observed of a replica."""

    index: int
    groups: Sequence[ShardGroup]
    pods: Sequence[Pod]
    report: Report
    outdated: Sequence[Pod] = ()  # These pods differ from its template.
    coordinator: str | None = None  # This is the name of the active coordinator pod.
    refusal: Problem | None = None  # This says why the preflight or the API server refused its new pods.
    behind: bool = False  # Its template's model or coordinator is not yet the only one.
    asleep: bool = False

    def fault(self, proven: Collection[str]) -> Problem | None:
        """Returns what is wrong with the replica's template, as opposed to what the replica waits for.

        `proven` are the versions of pods that have worked before, whose problems are not the template's
        fault.
        """
        suspects = [pod for pod in self.pods if pod.version not in proven and not pod.unschedulable]
        broken = (pod.problem for pod in suspects if self._is_stuck(pod))
        failed = self.report.problem if self.report.phase == "Failed" else None
        # A quota has room for a replacement only once the old pod has gone.
        return (None if self._making_room else self.refusal) or next(broken, None) or failed

    @property
    def blocker(self) -> NotReady | None:
        """A problem that keeps the replica from becoming Ready, as opposed to work that is under way."""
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
        """Why the replica does not serve its template with all its pods, or None if it does."""
        report = self.report
        if self.blocker:
            return self.blocker
        if self.asleep and self.coordinator:
            return None
        if report.phase != "Ready":
            return report.phase, report.problem or Problem(reason="Loading", message="not serving yet")
        if self.behind:
            return _not_ready("Pending", "Updating", "the model or the coordinator is being replaced")
        # The pods must be Ready too, so that whoever waits finds the Service and the disruption budget up to
        # date.
        if unready := [
            pod.name for pod in self.pods if not (pod.ready or pod.leaving or pod.role == "puller")
        ]:
            return _not_ready("Loading", "Loading", f"waiting for {', '.join(unready)} to turn ready")
        return None

    @property
    def _making_room(self) -> bool:
        return any(pod.leaving and pod.role == "shard" for pod in self.pods)

    def _is_stuck(self, pod: Pod) -> bool:
        """Returns whether a pod that matters has a problem which no terminating pod is about to solve."""
        irrelevant = pod.leaving or pod in self.outdated or (pod.role == "puller" and pod.ended)
        return pod.problem is not None and not irrelevant and not (pod.lacks_room and self._making_room)


@dataclass(frozen=True)
class ClusterObservation:
    """What one reconcile has observed of a whole resource. The status is built from it."""

    spec: InferenceClusterSpec
    stored: StoredCluster
    strategy: RolloutStrategy
    replicas: Sequence[ReplicaObservation]
    source: Problem | None = None  # This says why the desired model cannot be fetched.
    refusal: Problem | None = None  # This is the API server's refusal of a source, the Service or the budget.
    keys: Problem | None = None  # This says why the keys in force are not those of the spec.
    update_available: bool = False  # This operator would create the pods differently.
    plaintext_source: bool = False  # A source may answer callers that have no certificate.
    source_progress: Progress | None = None  # This says how far the desired model's source is with its work.

    @cached_property
    def staying(self) -> list[ReplicaObservation]:
        """The replicas that are not retiring."""
        states = self.stored.replicas
        return [
            replica
            for replica in self.replicas
            if replica.index in states and not states[replica.index].retiring
        ]

    @property
    def available(self) -> int:
        """How many replicas would answer a request."""
        return sum(
            self.stored.replicas[replica.index].opened
            and (replica.report.serving or (self.stored.asleep and replica.coordinator is not None))
            for replica in self.staying
        )

    @property
    def resolved(self) -> bool:
        """Whether the desired model has been pinned to a revision."""
        return self.stored.desired.model in self.stored.pins

    @property
    def updated(self) -> list[int]:
        """The indices of the replicas that have come to serve the spec."""
        target, states = self.stored.rollout.blueprint, self.stored.replicas
        return [
            i
            for i, state in states.items()
            if state.blueprint == target and state.arrived and not state.retiring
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
        """Why this generation's spec is not served.

        Of several reasons, it is the one that most needs the user.
        """
        planned = any(replica.report.plan for replica in self.staying)
        rollout, source = self.stored.rollout, None if self.resolved and planned else self.source
        if self.keys:
            return "Failed" if self.keys.reason == NO_KEY else "Pending", self.keys
        if self.refusal:
            return "Failed", self.refusal
        if failure := rollout.failure:
            return _not_ready("Failed", failure.reason, f"rollout {rollout.number} failed: {failure.message}")
        if not self.spec.replicas:
            return self._scaling_down
        if source and source.reason not in SOURCE_WORKING:
            return "Pending" if source.reason == UNSCHEDULABLE else "Failed", source
        if blocker := next(filter(None, (replica.blocker for replica in self.staying)), None):
            return blocker
        if source:
            return "Pending" if source.reason == SOURCE_STARTING else "Loading", source
        reasons = (replica.not_ready for replica in self.staying)
        return (
            self._rollout_held
            or next(filter(None, reasons), None)
            or self._rollout_unfinished
            or self._scaling_down
        )

    @property
    def _rollout_held(self) -> NotReady | None:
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
    def _rollout_unfinished(self) -> NotReady | None:
        message = f"{len(self.updated)} of {self.spec.replicas} replicas serve the spec"
        return _not_ready("Loading", "Updating", message) if len(self.updated) < self.spec.replicas else None

    @property
    def _scaling_down(self) -> NotReady | None:
        extra = len(self.stored.replicas) > self.spec.replicas
        return _not_ready("Pending", "Draining", "waiting for replicas to finish and go") if extra else None
