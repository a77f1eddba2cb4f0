"""Runs the check and the analysis on a replica that is being updated, and reports how far it has come."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from layerline.spec.security import Security
from layerline_operator.children.rollout_check import RolloutCheck
from layerline_operator.policy.observations import ReplicaObservation
from layerline_operator.policy.replica_goal import ReplicaGoal
from layerline_operator.policy.rollout import RolloutObservation
from layerline_operator.policy.rollout_analysis import RolloutAnalysis
from layerline_operator.state.replica_template import ReplicaTemplate


@dataclass(frozen=True)
class _Attempt:
    """One rollout's attempt to bring the replica to a new template."""

    key: tuple[int, str]  # This is the rollout's number and the template's id.
    analysis: RolloutAnalysis
    check: RolloutCheck


class RolloutMonitor:
    """Watches one replica for as long as it runs a template that could still be rolled back.

    `pod_versions` returns the versions that the replica's pods have under a template.
    """

    def __init__(self, pod_versions: Callable[[ReplicaTemplate, Security], Collection[str]]) -> None:
        self._pod_versions = pod_versions
        self._attempt: _Attempt | None = None

    def observe(
        self, goal: ReplicaGoal, replica: ReplicaObservation, serving_address: str | None
    ) -> RolloutObservation:
        """Returns what the rollout must know of the replica, and starts the check once that serves."""
        state, stored, report = goal.state, goal.stored, replica.report
        progress = RolloutObservation(
            report.serving,
            checked=True,
            settled=replica.not_ready is None and not replica.asleep,
            gone=state.retiring and not replica.pods,
        )
        if stored.stable is None or not goal.unproven or state.retiring:
            self.stop()
            return progress
        key = (stored.rollout.number, state.blueprint)
        if self._attempt is None or self._attempt.key != key:
            self.stop()
            proven = self._pod_versions(stored.blueprints[stored.stable], goal.spec.security)
            analysis = RolloutAnalysis(proven=proven, served=state.interrupted)
            self._attempt = _Attempt(key, analysis, RolloutCheck())
        check = self._attempt.check
        if serving_address and report.phase == "Ready" and not (replica.behind or state.arrived):
            check.poll(serving_address, goal.upgrade_policy.check)
        failure = self._attempt.analysis.failure(
            replica,
            goal.spec,
            due=not (state.arrived or goal.frozen),
            alone=not goal.routing.fallbacks,
            now=time.monotonic(),
            check_failure=check.failure,
        )
        return replace(progress, checked=state.arrived or check.passed, failure=failure)

    def stop(self) -> None:
        """Forgets the present attempt, and cancels its check."""
        if self._attempt:
            self._attempt.check.cancel()
        self._attempt = None
