"""Where real shards get their layers, and what that costs them."""

import asyncio
import contextlib
import math
import os
import shutil
import sys
from pathlib import Path

import gguf
import psutil
import pytest

from layerline.errors import LayerlineError
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import LayerRange
from layerline.protocol.shard_requests import Caller, LoadRequest
from layerline.rpc.clients import ShardClient
from layerline.sources.http_client.connection_pool import CONNECTIONS
from layerline_shard.device.probe import Probe
from layerline_shard.server.grpc_service import ShardServer
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache
from support.processes import eventually, free_port, started
from support.range_server import range_server
from support.tiny import write_tiny_model

MIB = 1 << 20
HIDDEN, FEED_FORWARD, VOCABULARY = 8192, 28672, 128256
LAYER_70B = {
    "attn_norm": (HIDDEN,),
    "attn_q": (HIDDEN, HIDDEN),
    "attn_k": (1024, HIDDEN),
    "attn_v": (1024, HIDDEN),
    "attn_output": (HIDDEN, HIDDEN),
    "ffn_norm": (HIDDEN,),
    "ffn_gate": (FEED_FORWARD, HIDDEN),
    "ffn_up": (FEED_FORWARD, HIDDEN),
    "ffn_down": (HIDDEN, FEED_FORWARD),
}


def size_of(shape):
    return math.prod(shape) * 4 if len(shape) == 1 else math.prod(shape) // 256 * 144


def write_sparse_70b(path):
    """Llama 3 70B's shapes in Q4_K, with the output in Q8_0. The weights are a hole."""
    writer, kinds = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType
    writer.add_block_count(80)
    writer.add_context_length(8192)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(64)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    shapes = {"token_embd": (VOCABULARY, HIDDEN), "output_norm": (HIDDEN,)}
    shapes |= {f"blk.{i}.{role}": shape for i in range(80) for role, shape in LAYER_70B.items()}
    for name, shape in shapes.items():
        kind = kinds.F32 if len(shape) == 1 else kinds.Q4_K
        writer.add_tensor_info(f"{name}.weight", shape, None, size_of(shape), kind)
    output = VOCABULARY * HIDDEN // 32 * 34
    writer.add_tensor_info("output.weight", (VOCABULARY, HIDDEN), None, output, kinds.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + 32 + output + sum(map(size_of, shapes.values())))


async def load(address, model, start, end, neighbours=()):
    client = ShardClient(address)
    common = {"coordinator": "a", "epoch": 1, "revision": model.revision, "model": model, "pages": 8}
    try:
        await client.load(
            LoadRequest(**common, layers=LayerRange(start=start, end=end), neighbours=neighbours)
        )
        return await client.describe(Caller(), 30)
    finally:
        await client.close()


def memory(process, field):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
async def test_layers_of_a_70b_model_load_in_their_own_size_and_survive_a_kill(tmp_path, request):
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    write_sparse_70b(tmp_path / "70b.gguf")
    layers, tensor = 3 * sum(map(size_of, LAYER_70B.values())), size_of(LAYER_70B["ffn_up"])

    @contextlib.contextmanager
    def shard():
        port, flags = free_port(), ["--cache-dir", tmp_path / "cache", "--cache-keep-free", 0]
        with started("shard", "--port", port, *flags, cold=True) as process:
            eventually(lambda: "listening on" in process.log())
            yield process, f"127.0.0.1:{port}"

    with range_server(tmp_path, bytes_per_second=400 * MIB) as source:
        model = source.location("70b.gguf")
        assert model.size > 40e9
        with shard() as (process, address):
            loading = asyncio.create_task(load(address, model, 40, 43))
            while source.sent < 500 * MIB and not loading.done():
                await asyncio.sleep(0.01)
            process.kill()
            with pytest.raises(LayerlineError, match="does not answer"):
                await loading
        written = sum(path.stat().st_blocks * 512 for path in tmp_path.glob("cache/v1/tensors/models/*/*"))
        with shard() as (process, address):
            blank = memory(process, "VmRSS")
            state = await load(address, model, 40, 43)
            peak = memory(process, "VmHWM") - blank
    print(f"layers {layers / MIB:.0f} MiB, peak {peak / MIB:.0f} MiB, sent {source.sent / MIB:.0f} MiB")
    assert state.holdings[0].layers == (40, 41, 42)
    assert 0.95 * layers < peak < layers + tensor
    assert layers <= source.sent < 1.05 * layers  # the kill loses only what was in the sockets' buffers
    assert state.fetched_bytes + state.disk_bytes == layers
    assert state.disk_bytes >= written - CONNECTIONS * MIB > 100 * MIB


@pytest.fixture(scope="module")
def probe():
    return Probe()


@pytest.fixture
def source(tmp_path):
    write_tiny_model(tmp_path / "tiny.gguf", layers=6)
    with range_server(tmp_path) as server:
        yield server


@contextlib.contextmanager
def shard_with(probe, cache):
    with contextlib.closing(ShardServer(probe, "127.0.0.1", 0, cache=cache)) as server:
        yield f"127.0.0.1:{server.port}"


async def test_a_restart_and_a_neighbour_both_spare_the_source(probe, source, tmp_path, monkeypatch):
    monkeypatch.setattr("layerline_shard.weights.neighbour_transfer._MAX_LAG_SECONDS", 60)
    model = source.location("tiny.gguf")
    with shard_with(probe, DiskCache(tmp_path / "a")) as address:
        assert (await load(address, model, 0, 6)).fetched_bytes > 0.9 * model.size
    source.requests.clear()
    with shard_with(probe, DiskCache(tmp_path / "a")) as address:
        state = await load(address, model, 0, 6)
        assert (state.fetched_bytes, source.requests) == (0, [])
        assert state.progress.done == state.progress.total > 0
        with shard_with(probe, DiskCache(tmp_path / "b")) as other:
            assert (await load(other, model, 2, 6, [address])).fetched_bytes == 0


async def test_a_shard_without_room_says_so_and_loads_all_the_same(probe, source, tmp_path):
    with shard_with(probe, DiskCache(tmp_path / "a", keep_free_percent=100)) as address:
        state = await load(address, source.location("tiny.gguf"), 0, 6)
    assert (state.phase, state.disk_problem.reason) == ("Loaded", "DiskFull")
    assert "KiB more, and 0 B is free" in state.disk_problem.message
    assert not list(tmp_path.glob("a/v1/tensors/models/*"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_mmap_and_mlock_reach_the_weights(probe, source, tmp_path):
    async def effects(**options):
        model = source.location("tiny.gguf").model_copy(update={"options": ModelOptions(**options)})
        with shard_with(probe, DiskCache(tmp_path / "a")) as address:
            locked = memory(psutil.Process(), "VmLck")
            await load(address, model, 0, 6)
            mapped = f"{tmp_path}/a/v1/tensors/mapped" in Path("/proc/self/maps").read_text()
            return mapped, memory(psutil.Process(), "VmLck") > locked

    assert await effects() == (False, False)
    assert await effects(mlock=True) == (False, True)
    assert (await effects(mmap=True))[0]
