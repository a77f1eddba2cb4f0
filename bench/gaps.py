"""The longest gap between a stream's tokens when a shard is moved or killed, beside what each may cost."""

import argparse
import contextlib
import json
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median

from harness import LAYERLINE, cluster_file, get, http_server, post_completion, prompt_of, usage_of, workers
from sides import NO_SPECULATION

PROMPT_TOKENS = 64
FAULT_AT_TOKEN = 32


def arrivals(url, index, times, enough):
    with post_completion(url, prompt_of(PROMPT_TOKENS, index), 2000, stream=True) as events:
        for line in events:
            if line.startswith(b"data: {") and "choices" in json.loads(line[6:]):
                times.append(time.perf_counter())
            if enough():
                return
    raise SystemExit("a stream ended early")


def stages(url):
    return [shard for shard in get(f"{url}/v1/cluster")["shards"] if shard["layers"]]


@contextlib.contextmanager
def two_shards_and_a_spare(model):
    """Started by hand, so that no replacement starts up on the same cores while a gap is being measured."""
    with (
        tempfile.TemporaryDirectory() as folder,
        workers([*LAYERLINE, "shard", "--port"], 3, pinned=False) as shards,
    ):
        cluster = cluster_file(folder, [address for _, address in shards])
        # These prompts repeat themselves, so draft tokens would bring the tokens in bursts.
        flags = ["--distributed", cluster, "--spares", 1, *NO_SPECULATION]
        with http_server(*LAYERLINE, "serve", model, *flags) as url:
            yield url, {address: process for process, address in shards}


def disturb(url, processes, clients, number):
    """Signals the last stage in mid-stream. Returns the usual gap, the longest, and the tokens then live."""
    victim, streams, end = stages(url)[-1], [[] for _ in range(clients)], [float("inf")]
    with ThreadPoolExecutor(clients) as pool:
        futures = [
            pool.submit(arrivals, url, i, times, lambda: time.perf_counter() > end[0])
            for i, times in enumerate(streams)
        ]
        while min(map(len, streams)) < FAULT_AT_TOKEN:
            time.sleep(0.005)
        fault, live = time.perf_counter(), sum(PROMPT_TOKENS + len(times) for times in streams)
        processes[victim["address"]].send_signal(number)
        while victim["name"] in [stage["name"] for stage in stages(url)]:
            time.sleep(0.2)
        switched = time.perf_counter()
        while not all(times[-1] > switched for times in streams):
            time.sleep(0.01)
        end[0] = time.perf_counter()
        for future in futures:
            future.result()
    usual = median(b - a for times in streams for a, b in pairwise(times[8:FAULT_AT_TOKEN]))
    return usual, max(b - a for times in streams for a, b in pairwise(times) if b > fault), live


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    print("| Fault | Usual gap, ms | Longest gap, ms | Load, ms | Prefill, ms | Allowed, ms |")
    print("|---|---|---|---|---|---|")
    for _ in range(options.rounds):
        with two_shards_and_a_spare(options.model) as (url, processes):
            usual, longest, _ = disturb(url, processes, options.clients, signal.SIGTERM)
            print(f"| planned move | {1e3 * usual:.0f} | {1e3 * longest:.0f} | | | {1e3 * usual + 100:.0f} |")

        with two_shards_and_a_spare(options.model) as (url, processes):
            usual, longest, live = disturb(url, processes, options.clients, signal.SIGKILL)
            load = stages(url)[-1]["state"]["load_seconds"]
            started = time.perf_counter()
            with ThreadPoolExecutor(options.clients) as pool:
                prompts = [prompt_of(live // options.clients, i) for i in range(options.clients)]
                list(pool.map(lambda prompt: usage_of(url, prompt, 1), prompts))
            prefill = time.perf_counter() - started
            figures = (
                f"{1e3 * seconds:.0f}" for seconds in (usual, longest, load, prefill, 1 + load + prefill)
            )
            print(f"| kill, with a spare | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
