"""When the shards go away for want of requests, and when they come back. No I/O and no clock."""

from collections.abc import Sequence

from layerline.protocol.coordinator_state import CoordinatorState
from layerline_operator.state.records import StoredCluster


class IdleTimer:
    def __init__(self) -> None:
        self._resting_since: float | None = None

    def asleep(
        self,
        stored: StoredCluster,
        timeout: int | None,
        coordinators: Sequence[CoordinatorState],
        *,
        settled: bool,
        now: float,
    ) -> bool:
        """`settled` says that every replica serves with all its pods, so all their coordinators answered."""
        slots = stored.replicas.values()
        at_rest = bool(slots and stored.rollout.outcome) and all(s.arrived and not s.retiring for s in slots)
        if not (at_rest and settled) or self._resting_since is None:
            self._resting_since = now
        if timeout is None or not at_rest or any(state.requests for state in coordinators):
            return False
        idle = [now - self._resting_since, *(state.idle_seconds for state in coordinators)]
        return stored.asleep or min(idle) >= timeout
