"""What each KV type or wire type costs in accuracy, on the text of Python's reference manual."""

import argparse
import contextlib
import os
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk, StateSlots
from layerline.sources.disk.local_file import read_file_header
from layerline.sources.resolve import resolve
from layerline.sources.server.range_server import SourceServer
from layerline.sources.uri import LocalFile
from layerline_coordinator.tokenizer.tokenizer import Tokenizer
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.runner.model_runner import ModelRunner
from layerline_shard.weights.fetcher import WeightFetcher

CONTEXT = 256
KV_PAIRS = ["f16/f16", "f32/f32", "bf16/bf16", "q8_0/q8_0", "q8_0/q4_0", "q4_0/q8_0", "q4_0/q4_0"]
# The default comes first.
VARIANTS = {
    "kv": {pair: dict(zip(["key_type", "value_type"], pair.split("/"), strict=True)) for pair in KV_PAIRS},
    "wire": {kind: {"wire_type": kind} for kind in ["f32", "f16", "bf16", "q8_0"]},
}


def predictions(location, options, chunks):
    """Log probabilities for the second half of each chunk, as llama-perplexity has it."""
    backend = NativeBackend()
    backend.use_threads(os.cpu_count())
    weights = WeightFetcher(location, backend)
    model = ModelRunner(weights.architecture(), backend, weights, contextlib.nullcontext(), options)
    layers, pages = range(model.architecture.layers), range(pages_for(CONTEXT))
    model.resize_pool(len(pages), state_slots=1)
    model.load(layers, weights)
    whole = SequenceChunk(length=CONTEXT, pages=pages, state=StateSlots())
    for chunk in chunks:
        batch = batch_of([whole], CONTEXT, chunk.tolist())
        x = model.embed(chunk)
        model.run(layers, x, batch)
        yield model.logits(x[CONTEXT // 2 : -1]).log_softmax(1)


def scores(predicted, usual, chunk):
    """The loss, the Kullback-Leibler divergence, and how often the likeliest token is the same."""
    loss = torch.nn.functional.nll_loss(predicted, torch.from_numpy(chunk[CONTEXT // 2 + 1 :]))
    divergence = (usual.exp() * (usual - predicted)).sum(1).mean()
    return float(loss), float(divergence), float((usual.argmax(1) == predicted.argmax(1)).float().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("varying", choices=VARIANTS)
    parser.add_argument("model", type=Path, help="a GGUF")
    parser.add_argument("--chunks", type=int, default=16)
    arguments = parser.parse_args()
    text = " ".join(" ".join(text for _, text in sorted(topics.items())).split())
    tokenizer = Tokenizer(read_file_header(arguments.model, vocabulary=True).metadata, {})
    tokens = tokenizer.encode(text, add_special=False, parse_special=False)
    chunks = np.reshape(tokens[: arguments.chunks * CONTEXT], (-1, CONTEXT))

    with contextlib.closing(SourceServer("127.0.0.1", 0)) as source:
        source.model = resolve(LocalFile(arguments.model), lambda *_: None)
        location, usual = source.location_of(source.model, "127.0.0.1"), None
        print("| Type | Perplexity | Divergence from the first | Same top token |\n|---|---|---|---|")
        for name, options in VARIANTS[arguments.varying].items():
            predicted = predictions(location, ModelOptions(**options), chunks)
            if usual is None:
                usual = predicted = list(predicted)
            loss, divergence, same = np.mean(list(map(scores, predicted, usual, chunks)), axis=0)
            print(f"| `{name}` | {np.exp(loss):.3f} | {divergence:.4f} | {same:.1%} |", flush=True)


if __name__ == "__main__":
    main()
