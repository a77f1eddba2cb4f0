"""Stand-ins for the gRPC clients, which call over the simulated network as the process that made them."""

import asyncio
import random
from functools import partial, partialmethod
from types import SimpleNamespace

import grpc

from layerline.errors import LayerlineError
from layerline.protocol.links import Link, Survey
from layerline.protocol.proto.layerline_pb2 import Generation, Step
from layerline.rpc.documents import REFUSAL
from simulation.clock import later, now
from simulation.fakes.coordinator import run_check
from simulation.fakes.network import KEEPALIVE_SECONDS, LATENCY, Connection
from simulation.fakes.process import current_process
from simulation.fakes.shard import ShardProcess

_SHORT_SECONDS, _LONG_SECONDS = 3.0, 120.0  # These are the deadlines of the real clients.


class _Client:
    """What the clients of shards and of coordinators have in common."""

    def __init__(self, address):
        self._caller, self._address = current_process.get(), address
        self._cluster = self._caller.cluster
        self._call = partial(self._cluster.network.call, self._caller, address)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass

    async def close(self):
        pass


class FakeShardClient(_Client):
    """Stands in for the operator's `ShardClient` and for the coordinator's `ShardLink`."""

    async def describe(self, caller, timeout=_SHORT_SECONDS):
        return await self._call(lambda shard, reply: reply(shard.describe(caller)), timeout)

    async def _fenced(self, method, request):
        return await self._call(lambda shard, reply: shard.serve_fenced(method, request, reply))

    load = partialmethod(_fenced, ShardProcess.load)
    release = partialmethod(_fenced, ShardProcess.release)
    pull = partialmethod(_fenced, ShardProcess.pull)
    listen = partialmethod(_fenced, ShardProcess.listen)
    activate = partialmethod(_fenced, ShardProcess.activate)

    async def prefetch(self, request):
        await self._call(lambda shard, reply: shard.prefetch(request, reply))

    async def attach(self, epoch, on_result, on_break):
        stream = _StepStream(self._cluster.network, self._caller, self._address)
        try:
            stream.greeting = await self._call(lambda shard, reply: shard.attach(epoch, stream, reply))
        except BaseException:
            stream.close()
            raise
        stream.listen(on_result, on_break)
        return stream


class FakeCoordinatorClient(_Client):
    """Stands in for `CoordinatorClient`, and for the control service at its other end."""

    @property
    def stub(self):
        return SimpleNamespace(Continue=partial(_TokenStream, self._caller, self._address))

    async def describe(self):
        def describe(process, reply):
            reply(process.coordinator.describe().model_copy(update={"source_tls": True}))

        return await self._call(describe, _SHORT_SECONDS)

    async def open_model(self, location):
        return await self._serve(lambda coordinator: coordinator.open_model(location), _LONG_SECONDS)

    async def apply(self, directive):
        self._cluster.note_directive(self._cluster.network.hosts[self._address].pod, directive)
        await self._serve(lambda coordinator: coordinator.apply(directive))

    async def hand_over(self, successor):
        await self._serve(lambda coordinator: coordinator.hand_over(successor))

    async def route(self, routing):
        await self._call(
            lambda process, reply: reply(process.coordinator.traffic.route(routing)), _SHORT_SECONDS
        )

    async def override_keys(self, overrides):
        assert not overrides.digests, "the simulation has no API keys"
        await self._call(lambda _, reply: reply(), _SHORT_SECONDS)

    async def check(self, check):
        await self._serve(lambda coordinator: run_check(coordinator.require_served(), check), _LONG_SECONDS)

    async def survey_from(self, origin, addresses):
        """Returns delays that are as noisy as real ones."""
        await asyncio.sleep(10 * LATENCY)
        noise = random.Random(f"{origin} {now()}")
        return Survey(links={a: Link(delay_seconds=LATENCY * noise.uniform(1, 2)) for a in addresses})

    async def _serve(self, handler, timeout=_SHORT_SECONDS):
        return await self._call(lambda process, reply: process.serve_call(handler, reply), timeout)


class _StepStream:
    """Both ends of the stream on which a coordinator sends a stage its steps and gets results back."""

    def __init__(self, network, caller, address):
        self._connection = Connection(network, caller, address, KEEPALIVE_SECONDS, self._lost)
        self._detach = partial(self._connection.server.detach, self)
        self._on_result = self._on_break = None
        self._broken, self.greeting = False, None

    def listen(self, on_result, on_break):
        self._on_result, self._on_break = on_result, on_break
        if self._broken:
            later(0, self._broke)

    def send(self, step):
        copy = Step.FromString(step.SerializeToString())
        self._connection.send(self._connection.server.receive_step, copy, self._detach)

    def close(self):
        self._on_result = self._on_break = None
        self._connection.send(self._detach)

    def send_result(self, result):
        self._connection.send(self._receive_result, result)

    def hang_up(self):
        self._connection.send(self._broke)
        self._connection.send(self._connection.close)

    def _receive_result(self, result):
        if self._on_result:
            assert not (result.id and result.error), result.error
            self._on_result(result)

    def _lost(self):
        self._detach()
        self._broke()

    def _broke(self):
        self._broken = True
        if self._on_break:
            self._on_break()


class _TokenStream:
    """Both ends of the stream on which a successor sends back the tokens of a handed-over request."""

    def __init__(self, caller, address, request):
        self._received, self._serving = asyncio.Queue(), None
        lost = partial(self._received.put_nowait, _rpc_error(grpc.StatusCode.UNAVAILABLE, ""))
        self._connection = Connection(caller.cluster.network, caller, address, KEEPALIVE_SECONDS, lost)
        self._connection.send(self._start, Generation.FromString(request.SerializeToString()))

    def __aiter__(self):
        return self

    async def __anext__(self):
        item = await self._received.get()
        if isinstance(item, Exception):
            raise item
        return item

    def cancel(self):
        if self._serving:
            self._serving.cancel()
        self._connection.close()

    def _start(self, request):
        self._serving = self._connection.server.spawn(self._serve(request))

    async def _serve(self, request):
        send = partial(self._connection.send, self._received.put_nowait)
        try:
            await self._connection.server.continue_generation(request, send)
            send(StopAsyncIteration())
        except LayerlineError as refusal:
            send(_rpc_error(REFUSAL, refusal.problem.model_dump_json()))


def _rpc_error(code, details):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)
