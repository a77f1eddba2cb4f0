"""Prefill and decode over HTTP, alternating with natively built llama.cpp. Run it on an idle machine."""

import argparse
import contextlib
import shlex
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from harness import LAYERLINE, cluster_file, http_server, prompt_of, usage_of, workers

POOL_TOKENS = 8192


def prefill(url, turn):
    started = time.perf_counter()
    usage = usage_of(url, prompt_of(512, turn), 1)
    return usage["prompt_tokens"] / (time.perf_counter() - started)


def decode(clients, tokens):
    def measure(url, turn):
        started = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            usages = list(pool.map(lambda i: usage_of(url, prompt_of(1, turn + i), tokens), range(clients)))
        return sum(usage["completion_tokens"] for usage in usages) / (time.perf_counter() - started)

    return measure


MEASURES = {
    "512-token prefill": prefill,
    "decode, 1 client": decode(1, 64),
    "decode, 8 clients": decode(8, 24),
}


@contextlib.contextmanager
def one_process(options, ours, peer):
    with http_server(*ours, "--threads", 2) as our_url, http_server(*peer, "-t", 2) as peer_url:
        yield our_url, peer_url


@contextlib.contextmanager
def two_workers(options, ours, peer):
    with (
        tempfile.TemporaryDirectory() as folder,
        workers([*LAYERLINE, "shard", "--port"], 2, pinned=True) as shards,
        workers([options.llama_cpp / "ggml-rpc-server", "-t", 1, "-p"], 2, pinned=True) as servers,
        http_server(*ours, "--distributed", cluster_file(folder, [a for _, a in shards])) as our_url,
        http_server(*peer, "-t", 1, "-ngl", 999, "--rpc", ",".join(a for _, a in servers)) as peer_url,
    ):
        yield our_url, peer_url


SETUPS = {"one": one_process, "two": two_workers}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("llama_cpp", type=Path, help="the folder with llama-server and ggml-rpc-server")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shards", choices=SETUPS, action="append", help="by default, both")
    parser.add_argument("--peer-flags", default="", help="more flags for llama-server")
    options = parser.parse_args()
    ours = [*LAYERLINE, "serve", options.model, "--cache-tokens", POOL_TOKENS]
    peer = [options.llama_cpp / "llama-server", "-m", options.model, "-np", 8, "-c", POOL_TOKENS]
    peer += shlex.split(options.peer_flags)

    print("| Shards | Tokens a second | layerline | llama.cpp | Median ratio |\n|---|---|---|---|---|")
    for setup in options.shards or SETUPS:
        with SETUPS[setup](options, ours, peer) as urls:
            for url in urls:
                usage_of(url, prompt_of(16), 4)
            for name, measure in MEASURES.items():
                rates = [[measure(url, turn + 1) for url in urls] for turn in range(options.rounds)]
                our_rate, peer_rate = map(median, zip(*rates, strict=True))
                ratio = median(our / their for our, their in rates)
                print(f"| {setup} | {name} | {our_rate:.1f} | {peer_rate:.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
