"""A whole model in this process, for tests that want the logits of every position."""

import contextlib

import numpy as np

from layerline.models.gguf_header import read_header
from layerline.models.registry import read_architecture
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk, StateSlots
from layerline.sources.options import SourceOptions
from layerline.sources.resolve import resolve
from layerline.sources.server.range_server import SourceServer
from layerline.sources.uri import LocalFile
from layerline_shard.backends.batch import batch_of
from layerline_shard.runner.model_runner import ModelRunner
from layerline_shard.weights.fetcher import WeightFetcher


@contextlib.contextmanager
def served_file(path, draft=None, **options):
    with contextlib.closing(SourceServer("127.0.0.1", 0)) as source:
        source.model = resolve(
            LocalFile(path), lambda *_: None, SourceOptions(draft=draft and str(draft), **options)
        )
        yield source.location_of(source.model, "127.0.0.1")


def header_of(path):
    with path.open("rb") as file:
        return read_header(file, path.stat().st_size, vocabulary=False)


def architecture_of(path):
    return read_architecture(header_of(path))


def hold_whole(architecture, weights, backend, tokens=1024, options=None, state_slots=1):
    model = ModelRunner(architecture, backend, weights, contextlib.nullcontext(), options or ModelOptions())
    model.resize_pool(pages_for(tokens), state_slots=state_slots)
    model.load(range(architecture.layers), weights)
    return model


def load_whole(path, backend, tokens=1024, options=None):
    with served_file(path) as location:
        weights = WeightFetcher(location, backend)
        return hold_whole(weights.architecture(), weights, backend, tokens, options)


def all_logits(model, tokens, context=0):
    x = model.embed(np.array(tokens))
    chunk = SequenceChunk(length=len(tokens), pages=range(pages_for(len(tokens))), state=StateSlots())
    batch = batch_of([chunk], context, list(tokens))
    model.run(range(model.architecture.layers), x, batch)
    return model.logits(x).cpu().numpy().copy()
