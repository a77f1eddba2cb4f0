"""Finds the pods that are lost although the API server says that they run."""

from collections.abc import Collection, Sequence

from layerline.control.report import Report
from layerline.protocol.plan import shards_in
from layerline_operator.kube.pods import Pod

_MIN_SILENCE_SECONDS = 10.0
_SILENCE_IN_DETECTION_TIMES = 3
# After this long, Kubernetes has tainted a node that is really lost.
_SUSPICION_SECONDS = 90.0


def responsive_pods(answered: Sequence[Pod], report: Report) -> set[str]:
    """Returns the names of the pods that are known to be reachable.

    `answered` are the coordinators and sources that the operator itself has reached.
    """
    working = {name for name in report.shards if report.health.get(name) != "Failed"}
    if len(report.shards) > 1 and not working:
        # Every shard answers the operator and none answers the coordinator, so the coordinator is the one cut
        # off.
        return {*report.shards, *(pod.name for pod in answered if pod.role != "coordinator")}
    # A stage that serves is in touch with the coordinator, which is enough.
    shards = shards_in(report.plan.stages) if report.serving and report.plan else ()
    return {*working, *(shard.name for shard in shards), *(pod.name for pod in answered)}


class LostPodDetector:
    """Times how long a resource's pods have been silent, and keeps new pods off the nodes of lost ones."""

    def __init__(self) -> None:
        self._silent_since: dict[tuple[str, int], float] = {}
        self._suspected_until: dict[str, float] = {}

    def lost(
        self, pods: Sequence[Pod], responsive: Collection[str], detection_seconds: float, now: float
    ) -> list[Pod]:
        """Returns the pods that have been silent for too long, and marks their nodes as suspect.

        A container that is restarting is not silent, and its time starts again once it listens.
        """
        # With no answer from any of several nodes, it is more likely the operator that is cut off.
        cut_off = not responsive and len({pod.node for pod in pods if pod.started}) > 1
        silent = {
            (pod.name, pod.restarts): pod
            for pod in pods
            if pod.name not in responsive
            and (pod.started or (pod.node and not pod.acknowledged))
            and not (cut_off and pod.ready)
        }
        self._silent_since = {key: self._silent_since.get(key, now) for key in silent}
        max_silence = max(_MIN_SILENCE_SECONDS, _SILENCE_IN_DETECTION_TIMES * detection_seconds)
        lost = [pod for key, pod in silent.items() if now - self._silent_since[key] >= max_silence]
        self._suspected_until |= {pod.node: now + _SUSPICION_SECONDS for pod in lost if pod.node}
        return lost

    def suspect_nodes(self, now: float) -> list[str]:
        """Returns the nodes that have lately lost a pod, which new pods should avoid."""
        self._suspected_until = {node: until for node, until in self._suspected_until.items() if until > now}
        return list(self._suspected_until)

    def drop_suspicions(self) -> None:
        self._suspected_until = {}
