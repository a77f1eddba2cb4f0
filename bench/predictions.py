"""The planner's time for a step of one token on unequal CPU shards, beside what one client sees."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from harness import LAYERLINE, cluster_file, get, settle, workers
from measures import decode_after
from sides import NO_SPECULATION, POOL_TOKENS, our_server

TOLERANCE = 0.25
SHARD = [*LAYERLINE, "shard", "--no-cache", "--port"]


def trial(model):
    """Starts new shards, which probe anew: one has every core, and the other one core."""
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(workers(SHARD, 1, pinned=pinned)) for pinned in (False, True)]
        addresses = [address for ((_, address),) in started]
        cluster = cluster_file(stack.enter_context(tempfile.TemporaryDirectory()), addresses)
        asked = [*LAYERLINE, "plan", model, "-f", cluster, "--cache-tokens", str(POOL_TOKENS), "--json"]
        planned = json.loads(subprocess.check_output(asked))["shards"]
        url = stack.enter_context(our_server(model, *NO_SPECULATION, addresses=addresses))
        serving = get(f"{url}/v1/cluster")["shards"]
        if [shard["layers"] for shard in serving] != [shard["layers"] for shard in planned]:
            sys.exit("the split that serves is not the one that was predicted")
        settle()
        measured = median(1 / decode_after(16, 24)(url, turn) for turn in range(3))
    split = "+".join(str(s["layers"]["end"] - s["layers"]["start"]) for s in planned if s["layers"])
    return split, sum(shard["step_seconds"] for shard in planned), measured


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    options, errors = parser.parse_args(), []
    print("model                 layers   predicted, ms   measured, ms   error")
    for model in options.models:
        own = []
        for split, predicted, measured in (trial(model) for _ in range(options.rounds)):
            own.append(predicted / measured - 1)
            times = f"{1e3 * predicted:15.1f} {1e3 * measured:14.1f}"
            print(f"{model.stem[-20:]:20} {split:>7} {times} {own[-1]:+7.0%}", flush=True)
        errors.append(median(map(abs, own)))
    if max(errors) > TOLERANCE:
        sys.exit(f"a median error is {max(errors):.0%}")


if __name__ == "__main__":
    main()
