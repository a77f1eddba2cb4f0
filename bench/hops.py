"""What a hop between shards, and the trip from the coordinator and back, add to a decode step on loopback."""

import argparse
import contextlib
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from unittest import mock

import uvloop

from harness import LAYERLINE, workers
from layerline.protocol.directive import EngineOptions
from layerline.protocol.proto.layerline_pb2 import Generation, Sampling

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.pipelines import coordinating, plan_for, switch
from support.runtime import architecture_of, served_file
from support.tiny import write_tiny_model


async def decode(coordinator, tokens):
    """The median step's seconds, and those of them that no stage spent on it."""
    engine, arrivals = coordinator.served.engine, []
    complete = engine.complete

    def timed(result):
        if result.samples:
            arrivals.append((time.perf_counter(), sum(result.stage_seconds)))
        complete(result)

    revision = coordinator.served.model.revision
    request = Generation(
        revision=revision, tokens=[1], max_tokens=tokens, ignore_eos=True, sampling=Sampling()
    )
    with (
        mock.patch.object(engine, "complete", timed),
        contextlib.closing(coordinator.submit(request)) as handle,
    ):
        while not ((token := await handle.next()) and token.finish_reason):
            pass
    steps = [(now - before, working) for (before, _), (now, working) in pairwise(arrivals)]
    return median(step for step, _ in steps), median(step - working for step, working in steps)


async def measure(location, layers, addresses, arguments):
    def plan(stages):
        cuts = [layers * index // stages for index in range(stages + 1)]
        return plan_for(location, addresses, cuts, threads=arguments.threads)

    results, plain = {stages: [] for stages in arguments.stages}, EngineOptions(prefixes=False, guesses=0)
    async with coordinating(plan(1), shortcuts=plain) as coordinator:
        for _ in range(arguments.rounds):
            for stages in arguments.stages:
                await switch(coordinator, plan(stages), shortcuts=plain)
                results[stages].append(await decode(coordinator, arguments.tokens))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", type=Path, nargs="?", help="by default a tiny one, with 2 KiB of activations"
    )
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 4], help="to compare with one")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--threads", type=int, default=1, help="for each shard")
    arguments = parser.parse_args()
    arguments.stages = sorted({1, *arguments.stages})
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or write_tiny_model(Path(folder) / "tiny.gguf", hidden=512, context=1024)
        with (
            workers(
                [*LAYERLINE, "shard", "--no-cache", "--port"], max(arguments.stages), pinned=False
            ) as shards,
            served_file(model) as location,
        ):
            addresses = [address for _, address in shards]
            results = uvloop.run(measure(location, architecture_of(model).layers, addresses, arguments))

    print("Stages  Step, ms  Outside the stages, ms  Added by a hop, ms")
    for stages, rounds in results.items():
        step, outside = (1000 * median(column) for column in zip(*rounds, strict=True))
        added = median(own - alone for (own, _), (alone, _) in zip(rounds, results[1], strict=True))
        hop = f"{1000 * added / (stages - 1):.3f}" if stages > 1 else ""
        print(f"{stages:6}  {step:8.3f}  {outside:22.3f}  {hop:>18}")


if __name__ == "__main__":
    main()
