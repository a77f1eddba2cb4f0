"""A coordinator pod's process: the real `Coordinator`, with stand-ins for its gRPC and HTTP servers."""

import asyncio
from contextlib import closing

from layerline.errors import LayerlineError
from layerline.protocol.proto.layerline_pb2 import Generated
from layerline_coordinator.server.main import _idle_seconds_before_exit
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.serving.upgrade.generation_check import check_request
from simulation.clock import now
from simulation.fakes.process import Process

_POLL_SECONDS = 0.25
_REJOIN_SECONDS = 2.0


class ConnectionLost(Exception):
    """A coordinator on a request's path has died, or has restarted and has no model yet."""

    def __init__(self, pod):
        super().__init__(pod.name)
        self.pod = pod


class CoordinatorProcess(Process):
    """Runs a `Coordinator` as its pod's `main` does: it rejoins after a restart, and drains to exit."""

    def __init__(self, cluster, pod):
        super().__init__(cluster, pod.name)
        self.pod = pod
        self.coordinator = Coordinator(self._save_directive)
        self.spawn(self._rejoin())

    @property
    def ready(self):
        return self.coordinator.served is not None and self.coordinator.traffic.routing.open

    @property
    def served_version(self):
        """The version of the model that takes new requests, or None if there is none yet."""
        served = self.coordinator.served
        return served and self.cluster.version_of(served.model.revision)

    async def terminate(self):
        """Returns when the process would exit after SIGTERM."""
        traffic = self.coordinator.traffic
        busy_at = traffic.stopping_since = now()
        while now() - busy_at < _idle_seconds_before_exit(self.coordinator):
            await asyncio.sleep(_POLL_SECONDS)
            if traffic.requests:
                busy_at = now()

    def serve_call(self, handler, reply):
        """Replies with what `handler(coordinator)` returns, or with the refusal that it raises."""

        async def serve():
            try:
                reply(await handler(self.coordinator))
            except LayerlineError as refusal:
                reply(refusal)

        self.spawn(serve())

    async def serve_request(self, generate, forwarded=False):
        """Runs `generate(process)` here or on the replica that an HTTP request would be forwarded to.

        Raises `ConnectionLost` if a process on the way is killed.
        """
        task = self.create_task(self._route(generate, forwarded))
        try:
            return await task
        except asyncio.CancelledError:
            if asyncio.current_task().cancelling():
                raise
            raise ConnectionLost(self.pod) from None

    async def continue_generation(self, request, send):
        """Serves a request that a predecessor has handed over, and sends it each token."""
        with self.coordinator.traffic.request(), closing(self.coordinator.submit(request)) as handle:
            while True:
                if token := await handle.next():
                    send(Generated(token=token.id, finish_reason=token.finish_reason, cached=token.cached))
                    if token.finish_reason:
                        return

    async def _route(self, generate, forwarded):
        coordinator, network = self.coordinator, self.cluster.network
        with coordinator.traffic.request():
            if coordinator.successor:
                addresses = [coordinator.successor]
            else:
                addresses = (
                    [] if forwarded else coordinator.traffic.destinations(would_hold=coordinator.would_hold)
                )
            for peer in map(network.hosts.get, addresses):
                if peer.alive and network.carries(self, peer):
                    return await peer.serve_request(generate, forwarded=True)
            if coordinator.served is None:
                raise ConnectionLost(self.pod)
            return await generate(self)

    async def _rejoin(self):
        while self.pod.saved_directive and self.coordinator.served is None:
            try:
                await self.coordinator.apply(self.pod.saved_directive, unless_served=True)
            except LayerlineError:
                await asyncio.sleep(_REJOIN_SECONDS)

    def _save_directive(self, directive):
        if self.alive:
            self.pod.saved_directive = directive


async def run_check(served, _):
    """Stands in for a rollout's check, since the simulated model has no tokenizer."""
    try:
        with closing(served.engine.submit(check_request([1, 2], 1))) as handle:
            while not await handle.next():
                pass
    except LayerlineError as error:
        raise LayerlineError("CheckFailed", str(error)) from None
