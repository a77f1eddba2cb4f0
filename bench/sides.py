"""Starts each side of a comparison: layerline, and natively built llama.cpp with its best flags."""

import contextlib
import re
import tempfile

from harness import LAYERLINE, cluster_file, http_server, usage_of, workers

POOL_TOKENS = 8192
THREADS = 2
NO_SPECULATION = ["--max-guesses", 0]
# The last two stop it from copying KV and recurrent state aside, which only a cache hit could use.
PEER_FLAGS = ["-np", 8, "-c", POOL_TOKENS, "-fa", "on", "-cram", 0, "--ctx-checkpoints", 0]
# The allocator then asks for huge pages, as a shard does. They hold weights only if those are not mapped.
_HUGE_PAGES = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"
_UNMAPPED = f"-lm none {_HUGE_PAGES}"
# By row and measure, what peer_flags.py found best on top of those.
_BEST = {
    ("one", "prefill"): "--no-repack",
    ("two", "prefill"): "-ub 128",
    ("two", "batch"): "-kvu",
    ("context", "prefill"): "-np 1 --no-repack",
    ("context", "decode"): "-np 1 -fa off",
    ("qwen35", "prefill"): "--no-repack",
    ("qwen35", "decode"): "-kvu -fa off",
    **{("qwen35moe", measure): "--no-repack" for measure in ("prefill", "decode", "batch")},
    ("gemma4", "prefill"): "--no-repack",
}


def best_peer_flags(row, measure):
    return f"{_BEST.get((row, measure), '')} {_UNMAPPED}".split()


@contextlib.contextmanager
def our_shards(count):
    """Yields the addresses of shards that have a core each, as far as the cores go round."""
    with workers([*LAYERLINE, "shard", "--no-cache", "--port"], count, pinned=True) as shards:
        yield [address for _, address in shards]


@contextlib.contextmanager
def peer_workers(programs, count):
    """Likewise for llama.cpp's RPC workers."""
    command = ["env", _HUGE_PAGES, programs / "ggml-rpc-server", "-t", 1, "-p"]
    with workers(command, count, pinned=True) as servers:
        yield [address for _, address in servers]


@contextlib.contextmanager
def our_server(model, *flags, addresses=()):
    """Yields the URL of a warm server: over the shards at `addresses`, or else one shard with 2 threads."""
    with tempfile.TemporaryDirectory() as folder:
        shards = ["--distributed", cluster_file(folder, addresses)] if addresses else ["--threads", THREADS]
        with http_server(*LAYERLINE, "serve", model, "--cache-tokens", POOL_TOKENS, *shards, *flags) as url:
            yield _warmed(url)


@contextlib.contextmanager
def peer_server(programs, model, *flags, addresses=()):
    """Likewise for llama-server. `flags` override the usual ones, and any NAME=VALUE is a variable."""
    variables = [flag for flag in flags if re.match("[A-Z_]+=", str(flag))]
    flags = [flag for flag in flags if flag not in variables]
    where = ["--rpc", ",".join(addresses), "-ngl", 999, "-t", 1] if addresses else ["-t", THREADS]
    usual = [*where, *PEER_FLAGS]
    with http_server("env", *variables, programs / "llama-server", "-m", model, *usual, *flags) as url:
        yield _warmed(url)


def _warmed(url):
    usage_of(url, " warm" * 16, 4)
    return url
