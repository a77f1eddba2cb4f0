"""Times one client's decode step at several contexts, for a few layers of DeepSeek V4 Flash's shape.

The layers have the published widths, heads and top-k, and the kinds that 41 of its 43 layers have. A token
uses 6 of their 8 experts, so it reads as many weights in each as in the whole model. The vocabulary is small,
so that the head does not hide the layers. Weights and caches are random, which scatters the selected rows
more than a real model would. Use an idle machine.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from layerline.models.ggml_types import TensorType
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.model.forward_pass import pack_tokens
from support.blocks import random_rows
from support.published_shapes import deepseek_v4_flash, quantised, write_hollow
from support.runtime import header_of, load_whole

RATIOS = (4, 128, 4, 128)
EXPERTS, VOCABULARY = 8, 1024
# Each context is timed over so many steps in a row, one of which ends a group of 128 tokens.
STEPS = 128


def random_values(tensor, rng):
    if tensor.type == TensorType.I32:
        return rng.random((tensor.rows, EXPERTS)).argsort()[:, : tensor.columns].astype(np.int32)
    if tensor.type != TensorType.F32:
        return random_rows(tensor.type, tensor.rows, tensor.columns, rng)
    if len(tensor.shape) == 1:
        return np.ones(tensor.shape, np.float32)
    return rng.standard_normal(tensor.shape, np.float32) / np.float32(tensor.columns**0.5)


def load_random_model(backend, tokens, expert_type):
    shapes, rng = deepseek_v4_flash(RATIOS, EXPERTS, VOCABULARY), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        (path,) = write_hollow(Path(folder, "reduced.gguf"), quantised(shapes, expert_type))
        with path.open("r+b") as file:
            for tensor in header_of(path).tensors.values():
                os.pwrite(file.fileno(), random_values(tensor, rng).tobytes(), tensor.offset)
        model = load_whole(path, backend, tokens)
    for layer in range(len(RATIOS)):
        for cache in (cache for cache in model.kv[layer] if not cache.shape.exact):
            cache.tensor.view(torch.float16).normal_()
    return model


def step_seconds(model, position):
    tokens = [position % VOCABULARY]
    batch = batch_of(
        [SequenceChunk(position=position, length=1, pages=range(pages_for(position + 1)))], 0, tokens
    )
    started = time.perf_counter()
    output = model.forward_to_logits(range(len(RATIOS)), pack_tokens(tokens), batch, [1])
    seconds = time.perf_counter() - started
    assert np.isfinite(output.rows).all()
    return seconds


def mean_step_seconds(model, context):
    """Takes the caches as they are for those of a prompt of `context` tokens, and decodes after it."""
    prompt = SequenceChunk(length=context, pages=range(pages_for(context)))
    model.kv.mark_written(range(len(RATIOS)), batch_of([prompt]))
    return statistics.mean(step_seconds(model, context + step) for step in range(STEPS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--contexts", type=int, nargs="+", default=[2048, 32768], help="2048 and 32768 by default"
    )
    parser.add_argument("--experts", default="IQ2_XXS", help="their type; other matrices are Q8_0")
    parser.add_argument(
        "--threads", type=int, default=len(os.sched_getaffinity(0)), help="all cores by default"
    )
    parser.add_argument("--rounds", type=int, default=5, help="the contexts take turns so many times")
    options = parser.parse_args()
    ops = NativeBackend()
    ops.use_threads(options.threads)
    reduced = load_random_model(ops, max(options.contexts) + STEPS, options.experts)
    step_seconds(reduced, 0)  # This records the pass.
    means = {context: [] for context in options.contexts}
    for _ in range(options.rounds):
        for context, own in means.items():
            own.append(mean_step_seconds(reduced, context))
    print(f"{ops.instruction_set}, {options.threads} threads\n\n| Context | Step, ms | Range, ms | Ratio |")
    print("|---" * 4 + "|")
    for context, own in means.items():
        usual, first = statistics.median(own), statistics.median(means[options.contexts[0]])
        cells = f"{1e3 * usual:.2f}", f"{1e3 * min(own):.2f} to {1e3 * max(own):.2f}", f"{usual / first:.2f}"
        print(f"| {context} |", " | ".join(cells), "|")
