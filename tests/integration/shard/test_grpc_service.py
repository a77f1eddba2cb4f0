"""One shard, over real gRPC."""

import asyncio
import contextlib
import socket
import threading

import gguf
import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from layerline.errors import LayerlineError
from layerline.protocol.plan import LayerRange
from layerline.protocol.proto.layerline_pb2 import Sampling, SequenceChunk, Step
from layerline.protocol.shard_requests import (
    ActivateRequest,
    Caller,
    LoadRequest,
    PullPagesRequest,
    ReleaseRequest,
)
from layerline.rpc.health import READY_SERVICE, HealthPort
from layerline.sources.disk.local_file import HashedFile
from layerline_coordinator.pipeline.shard_link import GrpcShardLink
from layerline_shard.device.probe import Probe
from layerline_shard.server.grpc_service import ShardServer
from support.runtime import served_file

WHOLE = LayerRange(start=0, end=6)


@pytest.fixture(scope="module")
def probe():
    return Probe()


class Shard:
    def __init__(self, server, health, model):
        self.link, self.health, self.model = GrpcShardLink(f"127.0.0.1:{server.port}"), health, model
        self.results = asyncio.Queue()

    def header(self, epoch=1, coordinator="a"):
        return {"coordinator": coordinator, "epoch": epoch, "revision": self.model.revision}

    async def state(self):
        return await self.link.describe(Caller(), 30)

    async def load(self, layers=WHOLE, pages=8, **header):
        await self.link.load(
            LoadRequest(**self.header(**header), model=self.model, layers=layers, pages=pages)
        )

    async def activate(self, layers=WHOLE, **header):
        await self.link.activate(
            ActivateRequest(
                **self.header(**header),
                name="s",
                layers=layers,
                threads=1,
                next_address=None,
                detection_seconds=5,
            )
        )

    async def serve(self, epoch=1, pages=8):
        await self.load(epoch=epoch, pages=pages)
        await self.activate(epoch=epoch)
        self.stream = await self.link.attach(
            epoch, self.results.put_nowait, lambda: self.results.put_nowait(None)
        )

    async def step(self, position, tokens, pages, epoch=1):
        span = SequenceChunk(
            position=position, length=len(tokens), pages=pages, sampling=Sampling(return_logits=True)
        )
        self.stream.send(Step(epoch=epoch, id=1, chunks=[span], tokens=tokens))
        return await self.results.get()

    def is_(self, service):
        with grpc.insecure_channel(f"127.0.0.1:{self.health.port}") as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=service), timeout=30
            )
        return reply.status == health_pb2.HealthCheckResponse.SERVING


@pytest.fixture
async def shard(probe, tiny_model):
    with (
        served_file(tiny_model) as model,
        contextlib.closing(HealthPort("127.0.0.1", 0)) as health,
        contextlib.closing(ShardServer(probe, "127.0.0.1", 0, health)) as server,
    ):
        shard = Shard(server, health, model)
        yield shard
        await shard.link.close()


async def test_an_empty_shard_is_alive_and_never_passes_for_a_loaded_one(shard):
    state = await shard.state()
    assert (state.phase, state.holdings, shard.is_(""), shard.is_(READY_SERVICE)) == (
        "Empty",
        (),
        True,
        False,
    )
    assert 0 < state.memory.free <= state.memory.limit <= psutil.virtual_memory().total
    assert 1 <= state.capabilities.threads <= state.capabilities.cores <= psutil.cpu_count()
    with pytest.raises(LayerlineError, match="has not loaded"):
        await shard.activate()
    await shard.serve()
    assert shard.is_(READY_SERVICE)
    await shard.link.release(ReleaseRequest(**shard.header(), keep=[LayerRange(start=1, end=6)], pages=8))
    assert not shard.is_(READY_SERVICE)
    with pytest.raises(LayerlineError, match="has not loaded"):
        await shard.activate()


async def test_it_fetches_its_own_tensors_once(shard, tiny_model):
    def size(*prefixes):
        return sum(t.n_bytes for t in gguf.GGUFReader(tiny_model).tensors if t.name.startswith(prefixes))

    for _ in range(2):
        await shard.load(LayerRange(start=2, end=4))
        state = await shard.state()
        assert (state.fetched_bytes, state.holdings[0].layers) == (size("blk.2.", "blk.3."), (2, 3))
    await shard.load()
    state = await shard.state()
    assert (state.fetched_bytes, state.refetched_bytes) == (size(""), 0)

    await shard.link.release(ReleaseRequest(**shard.header(), keep=[LayerRange(start=0, end=5)], pages=8))
    await shard.load()
    assert (await shard.state()).refetched_bytes == size("blk.5.", "output_norm")


async def test_it_answers_while_it_loads(shard, monkeypatch):
    gate, check = threading.Event(), HashedFile.check
    await shard.load(LayerRange(start=1, end=2))
    monkeypatch.setattr(HashedFile, "check", lambda self: gate.wait() and check(self))
    loading = asyncio.create_task(shard.load())
    while (await shard.state()).phase != "Loading":
        await asyncio.sleep(0.01)
    assert shard.is_("") and not shard.is_(READY_SERVICE)
    gate.set()
    await loading
    assert (await shard.state()).progress.percent == 100


@pytest.mark.parametrize("stalled", ["header", "tensor", "pages"])
async def test_a_silent_peer_does_not_hold_up_the_next_order(shard, stalled):
    if stalled != "header":
        await shard.load(LayerRange(start=1, end=2))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        shard.model = shard.model.model_copy(update={"url": f"http://{address}/model"})
        pull = PullPagesRequest(**shard.header(), source_address=address, layers=[1], pages=[0])
        stuck = asyncio.create_task(shard.link.pull(pull) if stalled == "pages" else shard.load())
        with (await asyncio.to_thread(silent.accept))[0]:
            await shard.link.release(ReleaseRequest(**shard.header(epoch=2), keep=[], pages=8))
            with pytest.raises(LayerlineError, match="called off"):
                await stuck


async def test_it_answers_while_it_computes(shard):
    await shard.serve(pages=256)
    stepping = asyncio.create_task(shard.step(0, [7] * 4096, range(256)))
    await asyncio.sleep(0.02)
    assert (await shard.state()).phase == "Serving" and shard.is_("")
    assert not stepping.done()
    assert not (await stepping).error


async def test_old_epochs_and_other_coordinators_are_refused(shard):
    await shard.serve(epoch=5)
    with pytest.raises(LayerlineError, match="epoch 4 is over"):
        await shard.load(epoch=4)
    with pytest.raises(LayerlineError, match="another coordinator"):
        await shard.load(epoch=9, coordinator="b")

    await shard.step(0, [1, 2, 3], [0], epoch=5)
    expected = await shard.step(3, [4], [0], epoch=5)
    assert await shard.step(0, [9, 9, 9], [0], epoch=4) is None  # the stream is ended
    await shard.serve(epoch=6)
    assert (await shard.step(3, [4], [0], epoch=6)).samples == expected.samples


async def test_positions_and_pages_are_checked(shard):
    await shard.serve()
    assert not (await shard.step(0, [1] * 20, [3, 1])).error
    assert "has seen" in (await shard.step(21, [1], [3, 1])).error
    assert "has seen" in (await shard.step(20, [1], [2, 1])).error
    assert "outside the pool" in (await shard.step(0, [1], [8])).error
    assert "vocabulary" in (await shard.step(0, [9999], [0])).error
    assert not (await shard.step(20, [1], [3, 1])).error
    shard.stream.send(Step(epoch=1, id=2, next_layer=3))
    assert "check the addresses" in (await shard.results.get()).error
    shard.stream.send(Step(epoch=1, id=2, free_pages=[3]))
    await shard.results.get()
    assert "has seen" in (await shard.step(21, [1], [3, 1])).error
