"""The `minAvailable` that lets one pod go at a time and never blocks a drain for good. No I/O."""

from collections.abc import Sequence

from layerline_operator.kube.pods import Pod

_PATIENCE_SECONDS = 30.0
_LOADING_PATIENCE_SECONDS = 900.0


class DisruptionBudget:
    def __init__(self) -> None:
        self._short_since: float | None = None

    def min_available(self, wanted: int, pods: Sequence[Pod], *, loading: bool, now: float) -> int:
        """Of the shards and the coordinator. Pods that stay away are, after a while, no longer waited for."""
        ready = sum(pod.ready and not pod.leaving for pod in pods)
        if ready >= wanted:
            self._short_since = None
        elif self._short_since is None:
            self._short_since = now
        patience = _LOADING_PATIENCE_SECONDS if loading else _PATIENCE_SECONDS
        given_up = self._short_since is not None and now - self._short_since >= patience
        # A replacement can be Ready before the pod that it replaces has handed over its layers.
        moving = any(pod.leaving and pod.role == "shard" for pod in pods)
        return max(0, (ready if given_up else wanted) - 1 + moving)
