"""The host's time for a decode step of a model of Llama-3-8B's shape, on the Triton backend.

The device's work is stubbed out: a launch and a graph's replay do nothing, and the device's memory is the
host's. All the Python runs, from the step's bytes to the result's. The driver's own calls are not counted.
"""

import argparse
import gc
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from statistics import mean

import numpy as np
import torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from host_step_coordinator import seconds_per_step
from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import Sampling, Seen, SequenceChunk, Step, StepResult
from layerline.protocol.sequence_slots import LAST_SAMPLED, stamp_of
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.cuda.backend import TritonBackend
from layerline_shard.backends.cuda.graph_capture import Graph
from layerline_shard.backends.cuda.graph_runner import GraphRunner
from layerline_shard.backends.cuda.launcher import Launcher
from layerline_shard.runner.model_runner import ModelRunner
from layerline_shard.runner.stage import Stage
from layerline_shard.server.fair_lock import FairLock
from layerline_shard.server.stage_runtime import StageRuntime
from layerline_shard.server.step_collector import StepCollector
from layerline_shard.server.step_streams import ResultStream
from support import synthetic_model

# Sequences, their tokens of context, and the most milliseconds that a step should take.
LOADS = [(64, 512, 0.5), (64, 32768, 0.5), (256, 512, 1.5), (256, 32768, 1.5)]
PROMPTS = 64
ALTERNATIVES = 5
WARM_UP_STEPS = 4
SMALL_BYTES = 1 << 16


class IdleLauncher(Launcher):
    def empty(self, *shape, dtype=torch.float32):
        """Small results are zeros, which pass for a token and for a finite row."""
        tensor = super().empty(*shape, dtype=dtype)
        if tensor.nbytes <= SMALL_BYTES:
            tensor.numpy().fill(0)
        return tensor


class IdleGpu(TritonBackend):
    """The Triton backend on a device that does nothing."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.launch = IdleLauncher(self.device, 132, lambda launch: None)

    def record(self, forward_pass):
        return GraphRunner(forward_pass, self, lambda _: Graph([lambda: None], []))


class NoWeights(synthetic_model.RandomWeights):
    """Leaves each matrix unwritten, so that it takes no memory."""

    def rows(self, info):
        return iter(())


@dataclass(frozen=True)
class Load:
    """Sequences that all decode. Their lengths differ, so that some cross into a new page in every step."""

    sequences: int
    context: int
    steps: int
    penalties: bool = False
    scored: bool = False
    slots: bool = True

    @property
    def pages_each(self):
        return pages_for(self.context + PAGE_TOKENS + WARM_UP_STEPS + self.steps + 1)

    def position(self, sequence, step):
        return self.context + sequence % PAGE_TOKENS + step

    def page(self, sequence, index):
        """Sequences past the 64th share an earlier one's prompt, or the pool's addresses would not fit."""
        shared, own = self.context // PAGE_TOKENS, self.pages_each - self.context // PAGE_TOKENS
        if index < shared:
            return sequence % PROMPTS * shared + index
        return PROMPTS * shared + sequence * own + index - shared

    def pages(self, sequence, end):
        return [self.page(sequence, index) for index in range(pages_for(end))]

    def whole_chunk(self, sequence, step):
        position = self.position(sequence, step)
        sampling = Sampling(temperature=0.8, top_k=40, top_p=0.95, seed=sequence)
        chunk = SequenceChunk(position=position, length=1, pages=self.pages(sequence, position + 1))
        if self.penalties:
            sampling.frequency_penalty, sampling.repetition_penalty = 0.2, 1.1
            seen = np.arange(min(self.context // 2, 4000), dtype="<u4")
            chunk.seen.CopyFrom(Seen(tokens=seen.tobytes(), counts=(seen % 3).tobytes()))
        chunk.sampling.CopyFrom(sampling)
        if self.scored:
            chunk.scoring.alternatives = ALTERNATIVES
        if self.slots:
            chunk.slot = sequence + 1
        return chunk

    def step(self, number):
        """Returns the bytes that a coordinator would send."""
        step, sequences = Step(id=number + 1, context=self.pages_each * PAGE_TOKENS), range(self.sequences)
        if not (number and self.slots):
            step.chunks.extend(self.whole_chunk(sequence, number) for sequence in sequences)
            step.tokens.extend(sequences)
            return step.SerializeToString()
        step.tokens.extend([LAST_SAMPLED] * self.sequences)
        positions = [self.position(sequence, number) for sequence in sequences]
        pages = [self.page(sequence, position // PAGE_TOKENS) for sequence, position in enumerate(positions)]
        step.decodes.slots = packed(range(1, self.sequences + 1))
        step.decodes.follows = packed([stamp_of(number)] * self.sequences)
        step.decodes.positions, step.decodes.pages = packed(positions), packed(pages)
        if self.scored:
            step.decodes.alternatives = packed([1 + ALTERNATIVES] * self.sequences)
        return step.SerializeToString()


def packed(values):
    return np.array(values, "<u4").tobytes()


def idle_model():
    backend, architecture = IdleGpu(), synthetic_model.llama(synthetic_model.LLAMA_3_8B)
    weights = NoWeights(backend)
    model = ModelRunner(architecture, backend, weights, threading.Lock())
    model.resize_pool(1)
    model.load(range(architecture.layers), weights)
    return model, backend


def shard_seconds(model, backend, load):
    """Returns a step's mean CPU time, on the thread that queues it and on the one that collects it."""
    layers = range(model.architecture.layers)
    model.kv.free_and_move(layers, Step(free_pages=range(model.kv.sizes[0])))
    model.resize_pool(load.page(load.sequences, load.pages_each))
    model.set_step_rows(load.sequences)
    ends = [load.position(sequence, 0) for sequence in range(load.sequences)]
    prompts = [SequenceChunk(length=end, pages=load.pages(i, end)) for i, end in enumerate(ends)]
    model.kv.mark_written(layers, batch_of(prompts))
    answers = SimpleQueue()
    results = ResultStream(lambda result: answers.put(result.SerializeToString()))
    results.put()
    answers.get()
    runtime = StageRuntime(Stage("idle", 1, model, layers, backend, 1), results=results)
    runtime.collector, step_lock, times = StepCollector(backend.device), FairLock(), []
    for data in list(map(load.step, range(WARM_UP_STEPS + load.steps))):
        started = time.process_time()
        with step_lock:
            end = runtime.start(Step.FromString(data))
        end()
        answer = answers.get()
        times.append(time.process_time() - started)
        result = StepResult.FromString(answer)
        assert len(result.samples) + len(result.decoded) // 4 == load.sequences, result.error
        assert not (result.decode_errors or any(sample.error for sample in result.samples)), result
    runtime.collector.close()
    return mean(times[WARM_UP_STEPS:])


def milliseconds(model, backend, plain):
    """Returns the time of the shard, of the coordinator, and of the shard with more to do."""
    loads = plain, replace(plain, penalties=True), replace(plain, penalties=True, scored=True)
    shard, *others = (shard_seconds(model, backend, load) for load in loads)
    coordinator = seconds_per_step(plain.sequences, plain.context, plain.steps, slots=plain.slots)
    return [1e3 * seconds for seconds in (shard, coordinator, *others)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=256, help="how many steps a round is the mean of")
    parser.add_argument("--rounds", type=int, default=7, help="how many rounds a figure is the median of")
    parser.add_argument("--no-slots", action="store_true", help="send whole chunks, as older coordinators do")
    options, met = parser.parse_args(), True
    model, backend = idle_model()
    gc.freeze()  # as a shard does, so that no collection goes through torch's objects
    loads = [
        Load(sequences, context, options.steps, slots=not options.no_slots) for sequences, context, _ in LOADS
    ]
    # The loads take turns, because a shared machine's speed drifts.
    rounds = [[milliseconds(model, backend, load) for load in loads] for _ in range(options.rounds)]
    print("Milliseconds of CPU time a step. The last two columns are the shard's.\n")
    print("| Sequences | Context | Shard | Coordinator | Sum | Target | Penalties | And log probabilities |")
    print("|---|---|---|---|---|---|---|---|")
    for (sequences, context, target), (shard, coordinator, *others) in zip(
        LOADS, np.median(rounds, 0), strict=True
    ):
        figures = shard, coordinator, shard + coordinator, target, *others
        print(f"| {sequences} | {context} |", *(f"{figure:.2f} |" for figure in figures))
        met &= max(shard, coordinator) < target  # They are two processes, which work at the same time.
    print("\nEach process meets its targets." if met else "\nA process misses a target.")


if __name__ == "__main__":
    main()
