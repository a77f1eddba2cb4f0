"""Runs one resource's task, which wakes on a change or a timer, reconciles, and writes the status."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime

from layerline.errors import LayerlineError, Problem
from layerline.spec.cluster import KIND, parse_security, parse_spec
from layerline_operator.children.client import ChildClient
from layerline_operator.children.security import SecurityReconciler
from layerline_operator.children.state_store import StateStore
from layerline_operator.controller.cluster_reconciler import ClusterReconciler
from layerline_operator.controller.metrics import RECONCILE_SECONDS, RECONCILES
from layerline_operator.kube.client import ApiDown, ApiRefusal, Document, KubeClient
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.memo import memoize_last
from layerline_operator.status.builder import build_status, halted_status
from layerline_operator.status.conditions import condition_events

log = logging.getLogger(__name__)
_PAUSE_SECONDS = {"Loading": 0.5, "Recovering": 0.5, "Pending": 1.0, "Asleep": 1.0}
_RESTING_SECONDS = 2.0
_LEAST_PAUSE_SECONDS = 0.1


class ReconcileLoop:
    """Reconciles one resource again and again, and reports any failure in its status.

    `interval_factor` returns the factor by which the intervals at rest are lengthened. `resource` is the
    resource as it was last read or written.
    """

    def __init__(
        self,
        kube: KubeClient,
        cluster: ClusterRef,
        config: OperatorConfig,
        interval_factor: Callable[[], float],
    ) -> None:
        self._kube = kube
        self._cluster = cluster
        self._config = config
        self._interval_factor = interval_factor
        self._children = ChildClient(kube, cluster, interval_factor)
        self._reconciler: ClusterReconciler | None = None
        self.resource: Document = {}
        self._parse = memoize_last(parse_spec)
        self._parse_security = memoize_last(parse_security)
        self._security = SecurityReconciler(kube, cluster, self._children, config.operator_namespace)
        self._woken = asyncio.Event()
        self._stale = True

    def wake(self, pod_version: str | None = None) -> None:
        """Cuts the pause short, because the resource has changed, or a pod that now has `pod_version`."""
        if pod_version is not None:
            self._children.freshness.note_version(pod_version)
        self._stale = True
        self._children.invalidate_pods()
        self._woken.set()

    async def run(self) -> None:
        """Reconciles until the resource is deleted. Its children are left to the garbage collector."""
        name = f"{self._cluster.namespace}/{self._cluster.name}"
        try:
            while True:
                self._woken.clear()
                try:
                    if not await self._refresh():
                        return
                    with RECONCILE_SECONDS.time():
                        await self._publish(await self._reconcile())
                except (ApiDown, ApiRefusal) as error:
                    log.warning("%s: %s", name, error)
                    RECONCILES.labels("ApiError").inc()
                    self._stale = True
                await self._pause()
        finally:
            if self._reconciler:
                await self._reconciler.close()

    async def _refresh(self) -> bool:
        """Reads the resource again if it may have changed, and returns whether it is still there."""
        cluster = self._cluster
        if self._stale:
            self._stale = False
            self.resource = await self._kube.get(KIND, cluster.namespace, cluster.name) or {}
        metadata = self.resource.get("metadata", {})
        return metadata.get("uid") == cluster.uid and "deletionTimestamp" not in metadata

    async def _reconcile(self) -> Document:
        """Reconciles once and returns the new status. Of all failures, only `ApiDown` is raised."""
        try:
            await self._security.apply(self._parse_security(self.resource.get("spec", {})))
            spec = self._parse(self.resource.get("spec"))
            if self._reconciler is None:
                stored = await StateStore(self._cluster, self._children).load()
                self._reconciler = ClusterReconciler(self._cluster, self._children, self._config, stored)
            observed = await self._reconciler.reconcile(spec, _now())
            observed = replace(observed, keys=self._security.keys_pending or observed.keys)
            status = build_status(observed, self._cluster, self.resource, _now())
            RECONCILES.labels("Done").inc()
            return status
        except LayerlineError as error:
            problem = error.problem
        except ApiRefusal as refusal:
            problem = Problem(reason="ApiRefused", message=f"the API server refused the operator: {refusal}")
        except ApiDown:
            raise
        except Exception as error:  # A bug that one resource runs into must not end its task.
            log.exception("%s/%s", self._cluster.namespace, self._cluster.name)
            problem = Problem(reason="OperatorError", message=f"{error!r}; the operator's log has more")
        RECONCILES.labels(problem.reason).inc()
        return halted_status(problem, self._cluster, self.resource, _now())

    async def _publish(self, status: Document) -> None:
        """Writes the status if it has changed, and records the Events that the change calls for."""
        before = self.resource.get("status", {})
        if self._security.keys_pending:
            # The edit is not reported as observed yet, because whoever waits for that relies on its keys.
            status["observedGeneration"] = before.get("observedGeneration", 0)
        if status == before:
            return
        metadata = {key: self.resource["metadata"][key] for key in ("namespace", "name", "uid")}
        body = {"apiVersion": self.resource["apiVersion"], "kind": KIND, "metadata": metadata}
        self.resource = await self._kube.apply(body | {"status": status}, "status")
        for event in condition_events(before, status):
            await self._children.record_event(event)

    async def _pause(self) -> None:
        await asyncio.sleep(_LEAST_PAUSE_SECONDS)
        phase = self.resource.get("status", {}).get("phase")
        resting = _RESTING_SECONDS * self._interval_factor()
        with contextlib.suppress(TimeoutError):
            # Before Python 3.12, wait_for would lose a cancellation that arrives together with a wake-up.
            async with asyncio.timeout(_PAUSE_SECONDS.get(phase, resting)):
                await self._woken.wait()


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
