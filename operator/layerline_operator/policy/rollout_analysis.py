"""Watches one replica on a blueprint that has yet to prove itself, for the first reason to give it up."""

import asyncio
from collections.abc import Collection

from layerline.control.rollout_deadline import FaultTimer, ProgressTimer, stall_limit_seconds
from layerline.errors import LayerlineError, Problem
from layerline.protocol.directive import Check
from layerline.rpc.clients import CoordinatorClient
from layerline.spec.cluster import InferenceClusterSpec
from layerline_operator.policy.observations import ReplicaObservation

_CHECK_FAILED = "CheckFailed"
_FATAL_RESTARTS = 2


class RolloutAnalysis:
    def __init__(self, *, proven: Collection[str], served: bool) -> None:
        self._proven = proven  # versions of pods whose troubles are not the new blueprint's doing
        self._served = served  # when the rollout reached it
        self._progress_timer, self._fault_timer = ProgressTimer(), FaultTimer()
        self._checking: asyncio.Task[Problem | None] | None = None
        self._refusal: Problem | None = None
        self._restarts: dict[str, int] = {}  # of each coordinator, when it was first seen
        self.checked = False

    def check(self, address: str, check: Check) -> None:
        """In the background, since it waits its turn among the requests. Call again for the result."""
        task = self._checking
        if task and task.done():
            self._checking, problem = None, task.result()
            self.checked = problem is None
            self._refusal = problem if problem and problem.reason == _CHECK_FAILED else None
        elif not (task or self.checked):
            self._checking = asyncio.create_task(_run_check(address, check))

    def failure(
        self, found: ReplicaObservation, spec: InferenceClusterSpec, *, due: bool, alone: bool, now: float
    ) -> Problem | None:
        """`due`: it should be making progress. `alone`: no other replica could take its requests."""
        report = found.report
        seconds = stall_limit_seconds(
            spec.rollout.progress_deadline_seconds,
            spec.recovery.hold_seconds,
            holding=self._served and alone and not report.serving,
        )
        # The coordinator has its own deadline for an upgrade, and a pod that leaves waits for its streams.
        timed = (
            due
            and not (report.upgrading and found.coordinator)
            and not any(pod.leaving and (pod.role != "coordinator" or report.serving) for pod in found.pods)
        )
        current = [pod for pod in found.pods if pod not in found.outdated]
        mark = (len(current), sum(pod.started + pod.ready for pod in current), report.progress.done)
        waiting_for = found.not_ready[1].message if found.not_ready else "waiting for the check"
        overdue = self._progress_timer.overdue(mark if timed else None, waiting_for, seconds, now)
        fault = self._fault_timer.lasting(found.fault(self._proven), seconds, now)
        return report.rejection or self._refusal or fault or self._crashes(found) or overdue

    def _crashes(self, found: ReplicaObservation) -> Problem | None:
        """A model can kill a coordinator whose pod has not changed, which starts its own deadline afresh."""
        for pod in (pod for pod in found.pods if pod.role == "coordinator"):
            if pod.restarts - self._restarts.setdefault(pod.name, pod.restarts) >= _FATAL_RESTARTS:
                return Problem(
                    reason="CrashLoop", message=f"pod {pod.name} keeps restarting; its log says why"
                )
        return None

    def close(self) -> None:
        if self._checking:
            self._checking.cancel()


async def _run_check(address: str, check: Check) -> Problem | None:
    try:
        async with CoordinatorClient(address) as client:
            await client.check(check)
    except LayerlineError as error:
        return error.problem
    return None
