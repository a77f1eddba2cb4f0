"""Deletes the pods of a replica that is being scaled away, once its requests have finished or moved."""

import time
from collections.abc import Sequence

from layerline_operator.children.client import ChildClient
from layerline_operator.children.coordinator_pods import CoordinatorPods
from layerline_operator.kube.pods import Pod

# With no limit set, the drain waits this long before it takes one of the steps that end no stream.
_DEFAULT_WAIT_SECONDS = 120.0


class ReplicaDrain:
    """Drains one replica, which the routing has already taken out of the Service."""

    def __init__(self, children: ChildClient, coordinators: CoordinatorPods) -> None:
        self._children = children
        self._coordinators = coordinators
        self._started_at: float | None = None

    async def advance(self, pods: Sequence[Pod], peer: str | None, limit_seconds: float | None) -> None:
        """Takes whichever step is due. `peer` is the address of another replica with the same revision.

        The pods are retired as soon as they have no requests and get no more. After `limit_seconds`, or the
        default wait, the requests that remain are handed over to `peer`. With no peer they are cut off, but
        only if the user has set a limit.
        """
        now, states = time.monotonic(), self._coordinators.states
        self._started_at = now if self._started_at is None else self._started_at
        coordinators = [pod for pod in pods if pod.role == "coordinator"]
        # A pod that is still Ready is still being sent requests, and one that is silent may have some.
        running = [pod for pod in coordinators if pod.started]
        busy = [pod for pod in running if pod not in states or states[pod].requests]
        if not coordinators:
            await self._write_off(pods)  # A shard on a lost node would otherwise be waited for without end.
        elif not busy and not any(pod.ready for pod in running):
            await self._children.retire_all(pods)
        elif now - self._started_at >= (_DEFAULT_WAIT_SECONDS if limit_seconds is None else limit_seconds):
            if peer:
                await self._coordinators.hand_over_to(peer)
            if peer or not busy:  # A pod template's own probe may keep an idle pod Ready for good.
                await self._children.retire_all(pods)
            elif limit_seconds is not None:
                await self._write_off(pods)

    async def _write_off(self, pods: Sequence[Pod]) -> None:
        for pod in pods:
            await self._children.write_off(pod)
