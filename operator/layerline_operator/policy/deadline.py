"""Judges when waiting for a source or a changing replica has become a failure. No I/O and no clock."""

from collections.abc import Hashable

from layerline.errors import Problem

DEADLINE_EXCEEDED = "ProgressDeadlineExceeded"
# Time for a kubelet to try a pull or a start once more.
_FAULT_SECONDS = 15.0


class Deadline:
    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._progress_at: float | None = None
        self._fault_since: float | None = None

    def overdue(self, mark: Hashable | None, waiting_for: str, seconds: float, now: float) -> Problem | None:
        """Progress is a `mark` never seen before, so going in circles is none. None stops the clock."""
        if mark is None or mark not in self._seen or self._progress_at is None:
            self._progress_at = now
        self._seen.add(mark)
        if now - self._progress_at < seconds:
            return None
        return Problem(reason=DEADLINE_EXCEEDED, message=f"no progress for {seconds:g} s: {waiting_for}")

    def lasting(self, fault: Problem | None, seconds: float, now: float) -> Problem | None:
        if fault is None or self._fault_since is None:
            self._fault_since = now if fault else None
            return None
        return fault if now - self._fault_since >= min(seconds, _FAULT_SECONDS) else None
