"""How fast a real shard loads from a server that limits each connection, and in how much memory."""

import asyncio
import contextlib
import shutil
import time
from pathlib import Path

import psutil

from harness import LAYERLINE, free_port, running, wait_for
from hollow import SIZES
from layerline.models.profile import profile_of
from layerline.models.registry import read_architecture
from layerline.planner.memory_model import MemoryModel
from layerline.protocol.plan import LayerRange, Sizing
from layerline.protocol.shard_requests import Caller, LoadRequest
from layerline.rpc.clients import ShardClient
from layerline.sources.model_reader import read_model_header
from layerline.sources.resolve import resolve
from layerline.sources.server.range_server import SourceServer
from layerline.sources.uri import parse_uri
from support.published_shapes import write_hollow
from support.range_server import range_server
from support.synthetic_model import llama_header

MIB = 1 << 20
CONNECTION_BYTES_PER_SECOND = 20_000_000
# The smallest steps leave the least workspace, so the plan has the least room that a load could hide in.
SIZING = Sizing(context=16, pages=1, step_tokens=1)


def memory(process, field):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


async def load(port, model, layers):
    client = ShardClient(f"127.0.0.1:{port}")
    try:
        fence = {"coordinator": "bench", "epoch": 1, "revision": model.revision}
        await client.load(LoadRequest(**fence, model=model, layers=layers, pages=SIZING.pages))
        return await client.describe(Caller(), 30)
    finally:
        await client.close()


def measure(what, origin, model, layers, flags):
    profile = profile_of(read_architecture(read_model_header(model, vocabulary=False)), model.options)
    estimate = MemoryModel(profile, SIZING).estimate(layers.start, layers.end, 0, "native", 1)
    port = free_port()
    with running(*LAYERLINE, "shard", "--port", port, *flags) as shard:
        process = psutil.Process(shard.pid)
        wait_for(shard, lambda: any(c.status == "LISTEN" for c in process.net_connections()))
        Path(f"/proc/{shard.pid}/clear_refs").write_text("5")  # This resets the peak that the probe left.
        origin.requests.clear()
        blank, cpu, started = memory(shard, "RssAnon"), sum(process.cpu_times()[:2]), time.perf_counter()
        size = asyncio.run(load(port, model, layers)).progress.total
        seconds, cpu = time.perf_counter() - started, sum(process.cpu_times()[:2]) - cpu
        # A plan leaves the program's code, which is mapped from files, to the headroom.
        peak = memory(shard, "VmHWM") - memory(shard, "RssFile") - memory(shard, "RssShmem") - blank
    print(
        f"| {what} | {size / seconds / 1e6:.0f} MB/s | {size / cpu / 1e6:.0f} MB | {peak / MIB:,.0f} MiB "
        f"| {estimate.total / MIB:,.0f} MiB | {len(origin.requests)} "
        f"| {(origin.sent - size) / MIB:.1f} MiB |",
        flush=True,
    )


def time_fetching(folder, num_layers):
    """Loads layers of a 70B model in Q4_K_M, whose weights are a hole in the file."""
    write_hollow(folder / "70B.gguf", llama_header(SIZES["70B"]))
    layers, cache = LayerRange(start=1, end=1 + num_layers), folder / "fetched"
    print(
        "| Load | Rate | For each CPU second | Peak memory | Planned | Requests | Sent beyond the weights |"
    )
    print("|---|---|---|---|---|---|---|")
    with (
        range_server(folder, bytes_per_second=CONNECTION_BYTES_PER_SECOND) as origin,
        contextlib.closing(SourceServer("127.0.0.1", 0)) as source,
    ):
        direct = origin.location("70B.gguf")
        source.model = resolve(parse_uri(f"{direct.url}?key"), lambda *_: None)
        measure("Without a disk cache", origin, direct, layers, ["--no-cache"])
        measure("Into the disk cache", origin, direct, layers, ["--cache-dir", cache])
        shutil.rmtree(cache)
        measure(
            "Relayed by the source",
            origin,
            source.location_of(source.model, "127.0.0.1"),
            layers,
            ["--no-cache"],
        )
        origin.cut_after, origin.cuts = 2 * MIB, 16
        measure("With 16 connections cut", origin, direct, layers, ["--no-cache"])
