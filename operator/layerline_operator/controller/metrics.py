"""Exports the operator's Prometheus metrics, which docs/monitoring.md lists."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import REGISTRY, Counter, Histogram, Metric, disable_created_metrics, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from layerline.errors import LayerlineError
from layerline_operator.kube.client import Document

disable_created_metrics()
RECONCILES = Counter("layerline_reconciles", "Reconciles of a resource, by outcome.", ["outcome"])
RECONCILE_SECONDS = Histogram("layerline_reconcile_seconds", "The time that a reconcile took.")
_RESOURCE = ["namespace", "inferencecluster"]


class _StatusCollector(Collector):
    """Turns the resources' statuses into metrics. Only the leader has any, so nothing is counted twice."""

    def __init__(self, resources: Callable[[], Iterable[Document]]) -> None:
        self._resources = resources

    def collect(self) -> Iterator[Metric]:
        families = conditions, replicas, rollouts, phases = (
            GaugeMetricFamily(
                "layerline_condition",
                "Whether a resource's condition is True.",
                labels=[*_RESOURCE, "condition", "reason"],
            ),
            GaugeMetricFamily(
                "layerline_replicas", "Wanted and ready replicas.", labels=[*_RESOURCE, "state"]
            ),
            CounterMetricFamily("layerline_rollouts", "Rollouts that have begun.", labels=_RESOURCE),
            GaugeMetricFamily(
                "layerline_rollout_phase", "The latest rollout's phase.", labels=[*_RESOURCE, "phase"]
            ),
        )
        for resource in filter(None, self._resources()):
            own, status = (
                [resource["metadata"][key] for key in ("namespace", "name")],
                resource.get("status", {}),
            )
            for condition in status.get("conditions", ()):
                conditions.add_metric(
                    [*own, condition["type"], condition["reason"]], condition["status"] == "True"
                )
            replicas.add_metric([*own, "wanted"], resource["spec"].get("replicas", 1))
            replicas.add_metric([*own, "ready"], status.get("readyReplicas", 0))
            if rollout := status.get("rollout"):
                rollouts.add_metric(own, rollout["number"])
                phases.add_metric([*own, rollout["phase"]], 1)
        yield from families


def serve_metrics(port: int, resources: Callable[[], Iterable[Document]]) -> None:
    """Serves the metrics from a thread, which calls `resources` at each scrape."""
    REGISTRY.register(_StatusCollector(resources))
    try:
        start_http_server(port)
    except OSError as error:
        raise LayerlineError("CannotListen", f"cannot listen on port {port}: {error.strerror}") from None
