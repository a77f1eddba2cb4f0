"""Decides whether a replica's new template has failed, so that its rollout must be rolled back."""

from collections.abc import Collection

from layerline.control.rollout_deadline import FaultTimer, ProgressTimer, stall_limit_seconds
from layerline.errors import Problem
from layerline.spec.cluster import InferenceClusterSpec
from layerline_operator.policy.observations import ReplicaObservation

_FATAL_RESTARTS = 2


class RolloutAnalysis:
    """Follows one replica through one rollout, and looks for the first reason to give the rollout up.

    `proven` are the versions of pods whose problems are not the new template's fault. `served` says that the
    replica was serving when the rollout reached it.
    """

    def __init__(self, *, proven: Collection[str], served: bool) -> None:
        self._proven = proven
        self._served = served
        self._progress_timer, self._fault_timer = ProgressTimer(), FaultTimer()
        self._initial_restarts: dict[str, int] = {}  # This has each coordinator's count when first seen.

    def failure(
        self,
        replica: ReplicaObservation,
        spec: InferenceClusterSpec,
        *,
        due: bool,
        alone: bool,
        now: float,
        check_failure: Problem | None = None,
    ) -> Problem | None:
        """Records an observation, and returns why the rollout has failed, if it has.

        `due` says that the replica should be making progress, and `alone` that no other replica could take
        its requests.
        """
        report = replica.report
        seconds = stall_limit_seconds(
            spec.rollout.progress_deadline_seconds,
            spec.recovery.hold_seconds,
            holding=self._served and alone and not report.serving,
        )
        # The coordinator times a model upgrade itself, and a terminating pod waits for its streams.
        timed = (
            due
            and not (report.upgrading and replica.coordinator)
            and not any(pod.leaving and (pod.role != "coordinator" or report.serving) for pod in replica.pods)
        )
        current = [pod for pod in replica.pods if pod not in replica.outdated]
        mark = (len(current), sum(pod.started + pod.ready for pod in current), report.progress.done)
        waiting_for = replica.not_ready[1].message if replica.not_ready else "waiting for the check"
        overdue = self._progress_timer.overdue(mark if timed else None, waiting_for, seconds, now)
        fault = self._fault_timer.lasting(replica.fault(self._proven), seconds, now)
        return report.rejection or check_failure or fault or self._coordinator_crashes(replica) or overdue

    def _coordinator_crashes(self, replica: ReplicaObservation) -> Problem | None:
        """Returns a problem if a coordinator keeps restarting.

        A new model can kill a coordinator whose pod has not changed. Each restart resets the coordinator's
        own deadline, so that would never be reached.
        """
        for pod in (pod for pod in replica.pods if pod.role == "coordinator"):
            if pod.restarts - self._initial_restarts.setdefault(pod.name, pod.restarts) >= _FATAL_RESTARTS:
                return Problem(
                    reason="CrashLoop", message=f"pod {pod.name} keeps restarting; its log says why"
                )
        return None
