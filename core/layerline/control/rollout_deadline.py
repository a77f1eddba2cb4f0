"""Says how long a rollout may stall, and how long it may keep requests waiting.

Both the operator and the coordinator apply these rules. The operator times the source and the new pods. The
coordinator times a model upgrade by itself, because it must put the old model back even if the operator has
died. Nothing here does I/O or reads a clock.
"""

from collections.abc import Hashable

from layerline.errors import Problem
from layerline.protocol.directive import UpgradePolicy

DEADLINE_EXCEEDED = "ProgressDeadlineExceeded"
# This is long enough for a kubelet to try a pull or a start once more.
_FAULT_GRACE_SECONDS = 15.0


def hold_budget_seconds(hold_seconds: float) -> float:
    """Returns how long a change may keep requests on hold before it has to give way to them.

    A held request fails after `hold_seconds`. A change may use half of that, which leaves the other half for
    the old model to come back and serve the request.
    """
    return hold_seconds / 2


def stall_limit_seconds(progress_deadline_seconds: float, hold_seconds: float, *, holding: bool) -> float:
    """Returns how long a rollout may make no progress before it has failed.

    `holding` says that the rollout has stopped the old model, and that requests have nowhere else to go.
    """
    if holding:
        return min(progress_deadline_seconds, hold_budget_seconds(hold_seconds))
    return progress_deadline_seconds


def rollback_policy(policy: UpgradePolicy) -> UpgradePolicy:
    """Returns the policy for going back to a model that has served before.

    The user's check and a short deadline are meant for the new model, and must not block a rollback.
    """
    seconds = max(policy.progress_deadline_seconds, UpgradePolicy().progress_deadline_seconds)
    return UpgradePolicy(drain_seconds=policy.drain_seconds, progress_deadline_seconds=seconds)


class ProgressTimer:
    """Times how long something that is observed again and again has made no progress."""

    def __init__(self) -> None:
        self._seen_marks: set[Hashable] = set()
        self._progress_at: float | None = None

    def overdue(self, mark: Hashable | None, waiting_for: str, seconds: float, now: float) -> Problem | None:
        """Records an observation, and returns the failure once there has been no progress for `seconds`.

        `mark` sums up how far the work is. Only a mark that was never seen before counts as progress, so
        that a pod which keeps starting over still fails. None says that no progress is expected at present.
        """
        if mark is None or mark not in self._seen_marks or self._progress_at is None:
            self._progress_at = now
        self._seen_marks.add(mark)
        if now - self._progress_at < seconds:
            return None
        return Problem(reason=DEADLINE_EXCEEDED, message=f"no progress for {seconds:g} s: {waiting_for}")


class FaultTimer:
    """Tells a lasting fault, which fails a rollout before its deadline, from one that a retry mends."""

    def __init__(self) -> None:
        self._faulty_since: float | None = None

    def lasting(self, fault: Problem | None, seconds: float, now: float) -> Problem | None:
        """Records an observation, and returns `fault` once there has been one throughout a grace period.

        The grace period is no longer than `seconds`, which is the rollout's stall limit.
        """
        if fault is None or self._faulty_since is None:
            self._faulty_since = now if fault else None
            return None
        return fault if now - self._faulty_since >= min(seconds, _FAULT_GRACE_SECONDS) else None
