"""Throughput under ten times the clients, and each shard's peak working set beside its plan. Linux only."""

import argparse
import contextlib
import itertools
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import LAYERLINE, cluster_file, get, http_server, prompt_of, usage_of, workers

MIB = 1 << 20
FEW, CROWD = 8, 80
PROMPT_TOKENS, ANSWER_TOKENS = 32, 32
_variants = itertools.count()


def working_set(process):
    """Weights are copied, not mapped, so anonymous and shared memory is all of it."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))


@contextlib.contextmanager
def watching(shards):
    """Yields each shard's peak so far, by address."""
    peaks, done = dict.fromkeys((address for _, address in shards), 0), threading.Event()

    def watch():
        while not done.wait(0.01):
            for process, address in shards:
                peaks[address] = max(peaks[address], working_set(process))

    with ThreadPoolExecutor(1) as background:
        watcher = background.submit(watch)
        try:
            yield peaks
        finally:
            done.set()
            watcher.result()


def throughput(url, clients, requests):
    """Answers' tokens a second. The prefix cache keeps every prompt, but no two begin alike."""

    def ask(variant):
        return usage_of(url, prompt_of(PROMPT_TOKENS, variant), ANSWER_TOKENS, cache_prompt=True)

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        usages = list(pool.map(ask, itertools.islice(_variants, requests)))
    return sum(usage["completion_tokens"] for usage in usages) / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--cache-tokens", type=int, default=4096, help="by default, too few for the crowd")
    options = parser.parse_args()
    # Draft tokens would be right more often on these prompts than on any real ones.
    serve = [*LAYERLINE, "serve", options.model, "--cache-tokens", options.cache_tokens, "--max-guesses", 0]

    with (
        tempfile.TemporaryDirectory() as folder,
        workers([*LAYERLINE, "shard", "--no-cache", "--port"], options.shards, pinned=True) as shards,
        watching(shards) as peaks,
        http_server(*serve, "--distributed", cluster_file(folder, peaks)) as url,
    ):
        print("| Clients | Tokens a second | Tokens computed again |\n|---|---|---|")
        rates, recomputed = {}, 0
        for clients, requests in [(FEW, 2 * FEW), (CROWD, CROWD)]:
            rates[clients], cluster = throughput(url, clients, requests), get(f"{url}/v1/cluster")
            before, recomputed = recomputed, cluster["counters"]["recomputed_tokens"]
            print(f"| {clients} | {rates[clients]:.1f} | {recomputed - before} |", flush=True)
        # The crowd made the widest steps, and this is the longest attention.
        usage_of(url, prompt_of(cluster["context"] - 2), 2)

    print("\n| Layers | Peak, MiB | Planned, MiB | Peak / planned |\n|---|---|---|---|")
    within = True
    for shard in cluster["shards"]:
        peak, planned = peaks[shard["address"]], sum(shard["memory"].values())
        layers = f"{shard['layers']['start']}-{shard['layers']['end'] - 1}"
        print(f"| {layers} | {peak / MIB:.0f} | {planned / MIB:.0f} | {peak / planned:.3f} |")
        within &= peak <= planned
    if not within:
        sys.exit("a shard took more memory than was planned")
    if rates[CROWD] < rates[FEW]:
        sys.exit("throughput fell under the crowd")


if __name__ == "__main__":
    main()
