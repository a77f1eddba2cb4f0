"""A model of any size with no file: Llama's layout in Q4_K_M's types, with random weights."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from layerline.models.registry import read_architecture
from layerline_shard.runner.model_runner import ModelRunner
from support import headers
from support.blocks import random_rows

# Layers, context, hidden, feed-forward, heads, key heads and vocabulary.
LLAMA_3_8B = (32, 8192, 4096, 14336, 32, 8, 128256)


def llama(sizes):
    return read_architecture(llama_header(sizes))


def llama_header(sizes):
    layers, _, hidden, feed_forward, heads, kv_heads, _ = sizes
    shapes = headers.attention(hidden, hidden, hidden // heads * kv_heads)
    shapes |= headers.network(hidden, feed_forward) | headers.norms(hidden, "ffn")
    header = headers.header("llama", sizes, {}, lambda _: shapes)
    # llama.cpp gives more bits to half of the layers.
    finer = [f"blk.{i}.{role}.weight" for i in range(0, layers, 2) for role in ("attn_v", "ffn_down")]
    for name, info in header.tensors.items():
        if len(info.shape) > 1:
            kind = Type.Q6_K if name in ("output.weight", *finer) else Type.Q4_K
            header.tensors[name] = replace(info, type=kind)
    return header


@cache
def _some_rows(kind, columns):
    return random_rows(kind, 1024, columns, np.random.default_rng(0))


class RandomWeights:
    """Stands in for `WeightFetcher`. On torch's meta device, which holds nothing, it gives no rows."""

    def __init__(self, backend):
        self._backend = backend

    def rows(self, info):
        if self._backend.device.type != "meta":
            some = _some_rows(info.type, info.columns)
            yield from (some[: info.rows - done] for done in range(0, info.rows, len(some)))

    def joined_rows(self, parts, among=None):
        return (some for part in parts for some in self.rows(part))

    def load_matrix(self, info, rows):
        return self._backend.load_matrix(info, rows)

    def vector(self, info):
        """Norms small enough to keep products of random blocks near 1."""
        return torch.full(info.shape, 0.25 / info.columns**0.5, device=self._backend.device)


def hold(architecture, backend, pages, options=None):
    weights = RandomWeights(backend)
    model = ModelRunner(architecture, backend, weights, nullcontext(), *filter(None, [options]))
    model.resize_pool(pages, state_slots=1)
    model.load(range(architecture.layers), weights)
    return model
