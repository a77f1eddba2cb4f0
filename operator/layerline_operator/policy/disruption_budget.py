"""Chooses the `minAvailable` that lets one pod be evicted at a time, and never blocks a drain for good."""

from collections.abc import Sequence

from layerline_operator.kube.pods import Pod

_WAIT_SECONDS = 30.0
_LOADING_WAIT_SECONDS = 900.0


class DisruptionBudget:
    """Computes one resource's `minAvailable`, and remembers for how long it has been short of pods."""

    def __init__(self) -> None:
        self._short_since: float | None = None

    def min_available(self, num_wanted: int, pods: Sequence[Pod], *, loading: bool, now: float) -> int:
        """Returns how many of `pods`, which are the shards and the coordinators, must stay available.

        After a while, pods that do not come back are no longer waited for. The wait is longer while layers
        are `loading`.
        """
        num_ready = sum(pod.ready and not pod.leaving for pod in pods)
        if num_ready >= num_wanted:
            self._short_since = None
        elif self._short_since is None:
            self._short_since = now
        wait_seconds = _LOADING_WAIT_SECONDS if loading else _WAIT_SECONDS
        given_up = self._short_since is not None and now - self._short_since >= wait_seconds
        # A replacement can be Ready before the pod that it replaces has handed over its layers.
        moving = any(pod.leaving and pod.role == "shard" for pod in pods)
        return max(0, (num_ready if given_up else num_wanted) - 1 + moving)
