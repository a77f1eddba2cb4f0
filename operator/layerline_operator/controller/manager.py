"""Runs a reconcile loop for each resource, for as long as this process is the leader."""

import asyncio
import logging

from layerline_operator.controller.reconcile_loop import ReconcileLoop
from layerline_operator.kube.client import Document, KubeClient
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.kube.leader_election import Lease
from layerline_operator.manifests.base_pod import OperatorConfig

log = logging.getLogger(__name__)
_MAX_RESOURCES_AT_FULL_RATE = 80


class Manager:
    """Keeps track of the resources, and starts and stops a task for each as leadership comes and goes."""

    def __init__(self, kube: KubeClient, lease: Lease, config: OperatorConfig) -> None:
        self._kube = kube
        self._lease = lease
        self._config = config
        self._leading = False
        self._known: dict[str, ClusterRef] = {}  # Both dictionaries are keyed by UID.
        self._running: dict[str, tuple[ReconcileLoop, asyncio.Task[None]]] = {}

    def resources(self) -> list[Document]:
        """Returns each running loop's resource as it was last read. Any thread may call this."""
        return [loop.resource for loop, _ in self._running.copy().values()]

    def interval_factor(self) -> float:
        """Returns the factor by which the loops lengthen their intervals at rest.

        Many resources at rest are reconciled less often, or they would leave no time for one that changes.
        """
        return max(1.0, len(self._running) / _MAX_RESOURCES_AT_FULL_RATE)

    def add(self, cluster: ClusterRef) -> None:
        self._known[cluster.uid] = cluster
        self.wake(cluster.uid)

    def remove(self, uid: str) -> None:
        self._known.pop(uid, None)
        if uid in self._running:
            self._running[uid][1].cancel()

    def wake(self, uid: str, pod_version: str | None = None) -> None:
        """Has a resource reconciled soon.

        If this process leads and the resource has no loop, it starts one.
        """
        if uid in self._running:
            self._running[uid][0].wake(pod_version)
        elif self._leading and uid in self._known:
            loop = ReconcileLoop(self._kube, self._known[uid], self._config, self.interval_factor)
            task = asyncio.create_task(loop.run())
            self._running[uid] = loop, task
            task.add_done_callback(lambda _: self._running.pop(uid))

    async def run(self) -> None:
        """Contends for the Lease until it is cancelled, and reconciles the resources whenever it holds it."""
        try:
            while True:
                await self._lease.acquire()
                log.info("leading")
                self._leading = True
                for uid in self._known:
                    self.wake(uid)
                await self._lease.keep()
                log.warning("the lease could not be renewed; standing by")
                await self.stop_reconciling()
        finally:
            await self.stop_reconciling()
            await self._lease.release()

    async def stop_reconciling(self) -> None:
        """Ends every loop. Their caches go with them, since another leader may act meanwhile."""
        self._leading = False
        tasks = [task for _, task in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
