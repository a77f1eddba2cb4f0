"""Decides when the shards are scaled to zero for want of requests, and when they come back."""

from collections.abc import Sequence

from layerline.protocol.coordinator_state import CoordinatorState
from layerline_operator.state.records import StoredCluster


class IdleTimer:
    """Times how long a resource has been fully rolled out and without requests."""

    def __init__(self) -> None:
        self._settled_since: float | None = None

    def asleep(
        self,
        stored: StoredCluster,
        timeout: int | None,
        coordinators: Sequence[CoordinatorState],
        *,
        settled: bool,
        now: float,
    ) -> bool:
        """Returns whether the resource should now be idle, with no shard pods.

        `settled` says that every replica serves with all its pods, and so that all their coordinators have
        answered.
        """
        replicas = stored.replicas.values()
        at_rest = bool(replicas and stored.rollout.outcome) and all(
            s.arrived and not s.retiring for s in replicas
        )
        if not (at_rest and settled) or self._settled_since is None:
            self._settled_since = now
        if timeout is None or not at_rest or any(state.requests for state in coordinators):
            return False
        idle = [now - self._settled_since, *(state.idle_seconds for state in coordinators)]
        return stored.asleep or min(idle) >= timeout
