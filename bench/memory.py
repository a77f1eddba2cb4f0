"""Each shard's peak working set with the KV pool full, beside the planner's estimate. Linux only."""

import argparse
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import LAYERLINE, cluster_file, get, http_server, prompt_of, usage_of, workers

MIB = 1 << 20
CLIENTS = 64


def working_set(process):
    """Weights are copied, not mapped, so anonymous and shared memory is all of it."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--cache-tokens", type=int, default=4096)
    options = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as folder,
        workers([*LAYERLINE, "shard", "--port"], options.shards, pinned=False) as shards,
    ):
        peaks, done = dict.fromkeys((address for _, address in shards), 0), threading.Event()

        def watch():
            while not done.wait(0.005):
                for process, address in shards:
                    peaks[address] = max(peaks[address], working_set(process))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        serve = [*LAYERLINE, "serve", options.model, "--cache-tokens", options.cache_tokens]
        with http_server(*serve, "--distributed", cluster_file(folder, peaks)) as url:
            # A crowd makes the widest steps, and then one request touches every page.
            cluster = get(f"{url}/v1/cluster")
            share = options.cache_tokens // CLIENTS
            with ThreadPoolExecutor(CLIENTS) as pool:
                list(pool.map(lambda i: usage_of(url, prompt_of(share - 32, i), 32), range(CLIENTS)))
            usage_of(url, prompt_of(cluster["context"] - 2), 2)
        done.set()
        watcher.join()

    print("| Layers | Peak, MiB | Estimate, MiB | Peak / estimate |\n|---|---|---|---|")
    for shard in cluster["shards"]:
        peak, estimate = peaks[shard["address"]], sum(shard["memory"].values())
        layers = f"{shard['layers']['start']}-{shard['layers']['end'] - 1}"
        print(f"| {layers} | {peak / MIB:.0f} | {estimate / MIB:.0f} | {peak / estimate:.3f} |")


if __name__ == "__main__":
    main()
