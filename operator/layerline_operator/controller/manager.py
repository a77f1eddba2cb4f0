"""Runs a task for each resource, for as long as this process holds the lease."""

import asyncio
import logging

from layerline_operator.controller.reconcile_loop import Reconciler
from layerline_operator.kube.client import Document, Kube
from layerline_operator.kube.cluster_ref import Cluster
from layerline_operator.kube.leader_election import Lease
from layerline_operator.manifests.base_pod import Images

log = logging.getLogger(__name__)
_MOST_AT_FULL_PACE = 80


class Fleet:
    def __init__(self, kube: Kube, lease: Lease, images: Images) -> None:
        self._kube = kube
        self._lease = lease
        self._images = images
        self._leading = False
        self._known: dict[str, Cluster] = {}  # by uid
        self._running: dict[str, tuple[Reconciler, asyncio.Task[None]]] = {}

    def resources(self) -> list[Document]:
        """As last read. Any thread may ask."""
        return [reconciler.resource for reconciler, _ in self._running.copy().values()]

    def stretch(self) -> float:
        """A large fleet at rest is looked at less often, or it would leave no time for one that changes."""
        return max(1.0, len(self._running) / _MOST_AT_FULL_PACE)

    def add(self, cluster: Cluster) -> None:
        self._known[cluster.uid] = cluster
        self.wake(cluster.uid)

    def remove(self, uid: str) -> None:
        self._known.pop(uid, None)
        if uid in self._running:
            self._running[uid][1].cancel()

    def wake(self, uid: str, pod_version: str | None = None) -> None:
        if uid in self._running:
            self._running[uid][0].wake(pod_version)
        elif self._leading and uid in self._known:
            reconciler = Reconciler(self._kube, self._known[uid], self._images, self.stretch)
            task = asyncio.create_task(reconciler.run())
            self._running[uid] = reconciler, task
            task.add_done_callback(lambda _: self._running.pop(uid))

    async def run(self) -> None:
        try:
            while True:
                await self._lease.acquire()
                log.info("leading")
                self._leading = True
                for uid in self._known:
                    self.wake(uid)
                await self._lease.keep()
                log.warning("the lease could not be renewed; standing by")
                await self.stand_down()
        finally:
            await self.stand_down()
            await self._lease.release()

    async def stand_down(self) -> None:
        """What the tasks knew goes with them, since another leader may act meanwhile."""
        self._leading = False
        tasks = [task for _, task in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
