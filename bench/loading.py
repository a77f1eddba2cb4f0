"""How fast a shard fetches, how soon two serve, and what a header and the disk cache cost. Linux only."""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

from fetching import time_fetching
from harness import LAYERLINE, cluster_file, free_port, free_ports, running, usage_of, wait_for
from layerline.models.gguf_header import read_header
from layerline.sources.model_reader import read_model_header
from layerline.sources.resolve import resolve
from layerline.sources.server.range_server import SourceServer
from layerline.sources.uri import LocalFile
from layerline_shard.backends.weight_allocator import IN_MEMORY
from layerline_shard.weights.disk_cache.block_checksums import CacheEntry
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache

MIB = 1 << 20
LAYERS = 80
TENSOR_BYTES = 64 * MIB


def write_model(path, tokens):
    """The file has as many tensors as a 70B model has, but tiny ones."""
    hidden, writer = 32, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(4096)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list([f"Ġt{number}" for number in range(tokens)])
    writer.add_token_types([1] * tokens)
    writer.add_token_scores([0.0] * tokens)
    writer.add_token_merges([f"Ġt{number} ab" for number in range(tokens)])
    writer.add_tensor("token_embd.weight", np.zeros((tokens, hidden), np.float16))
    writer.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
    for layer in range(LAYERS):
        for role in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{role}.weight", np.ones(hidden, np.float32))
        for role in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            writer.add_tensor(f"blk.{layer}.{role}.weight", np.zeros((hidden, hidden), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def report(what, action, *, size=None, before=lambda: None, runs=5):
    walls = []
    for _ in range(runs):
        before()
        started = time.perf_counter()
        action()
        walls.append(time.perf_counter() - started)
    wall = statistics.median(walls)
    speed = f", {size / wall / 1e9:.2f} GB/s" if size else ""
    print(f"| {what} | {wall:.3f} s{speed} |", flush=True)


def start_together(model, _):
    return [["serve", model, "--shards", 2]]


def start_by_hand(model, folder):
    """Each shard keeps its disk cache from one start to the next."""
    ports = free_ports(2)
    shards = [["shard", "--port", port, "--cache-dir", folder / f"shard-{i}"] for i, port in enumerate(ports)]
    cluster = cluster_file(folder, [f"127.0.0.1:{port}" for port in ports])
    return [*shards, ["serve", model, "--distributed", cluster]]


def seconds_to_first_token(commands):
    """They all start at once, and the last is the server."""
    *shards, server = commands
    port, started = free_port(), time.perf_counter()
    with contextlib.ExitStack() as stack:
        for command in [*shards, [*server, "--port", port]]:
            process = stack.enter_context(running(*LAYERLINE, *command))
        wait_for(process, lambda: usage_of(f"http://127.0.0.1:{port}", "Hello", 1))
        return time.perf_counter() - started


def time_starts(model, folder, runs):
    for what, commands in [
        ("`layerline serve --shards 2`", start_together),
        ("Two shards started by hand, with warm disk caches", start_by_hand),
    ]:
        _, *times = (seconds_to_first_token(commands(model, folder)) for _ in range(1 + runs))
        print(f"| {what}, to the first token | {statistics.median(times):.2f} s |", flush=True)


def time_fresh_memory():
    """A virtual machine may have to get each page from its host, which can be half of a start."""
    size = 1 << 30
    time.sleep(5)  # for the memory that was just freed to go back there
    report("Writing to 1 GiB of new memory", lambda: IN_MEMORY.allocate(size)[::4096].fill(1), runs=1)


def time_header(folder, tokens):
    write_model(path := folder / "model.gguf", tokens)

    def from_file(vocabulary):
        with path.open("rb") as file:
            return read_header(file, path.stat().st_size, vocabulary=vocabulary)

    report("Header from a file, as a shard reads it", lambda: from_file(False))
    report("Header from a file, with its vocabulary", lambda: from_file(True))
    with contextlib.closing(SourceServer("127.0.0.1", 0)) as source:
        source.model = resolve(LocalFile(path), lambda *_: None)
        location = source.location_of(source.model, "127.0.0.1")
        report("Header over HTTP, both ends", lambda: read_model_header(location, vocabulary=False))
    cache = DiskCache(folder / "header")
    cache.hold([CacheEntry("0" * 32, 0, 1)], lambda: None)
    cache.store_header(location, from_file(False), lambda: None)
    report("Header from the disk cache", lambda: cache.header(location))


def time_cache(folder, tensors):
    cache, piece, size = DiskCache(folder), memoryview(os.urandom(MIB)), tensors * TENSOR_BYTES
    entries = [CacheEntry("0" * 32, number * TENSOR_BYTES, TENSOR_BYTES) for number in range(tensors)]
    cache.hold(entries, lambda: None)

    def store():
        for entry in entries:
            file = cache.claim(entry, lambda: None)
            for start in range(0, TENSOR_BYTES, MIB):
                file.write(start, piece)
            file.finish()

    def each_file():
        for path in folder.glob("v1/tensors/models/*/*"):
            with path.open("rb", buffering=0) as file:
                yield file

    def forget():
        for file in each_file():
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def read_plainly():
        buffer = bytearray(MIB)
        for file in each_file():
            while file.readinto(buffer):
                pass

    def read_checked():
        assert sum(len(block) for entry in entries for block in cache.read(entry, 0, entry.size)) == size

    report("Writing the cache", store, size=size, runs=1)
    report("Plain reading, cold", read_plainly, size=size, before=forget, runs=3)
    report("Checked reading, cold", read_checked, size=size, before=forget, runs=3)
    report("Checked reading, from the page cache", read_checked, size=size, runs=3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, nargs="?", help="a GGUF to serve")
    parser.add_argument("--runs", type=int, default=3, help="of each start, after a first")
    parser.add_argument("--tokens", type=int, default=150_000)
    parser.add_argument("--tensors", type=int, default=16, help="of 64 MiB each")
    parser.add_argument("--folder", type=Path, help="on the disk to measure")
    parser.add_argument("--layers", type=int, default=6, help="of 0.5 GB each, to fetch")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        time_fetching(Path(folder), options.layers)
        print("\n| What | Takes |\n|---|---|")
        if options.model:
            time_starts(options.model, Path(folder), options.runs)
            time_fresh_memory()
        time_header(Path(folder), options.tokens)
        time_cache(Path(folder) / "cache", options.tensors)


if __name__ == "__main__":
    main()
