"""The time of one layer's indexer and sparse attention at published sizes, for bench/kernels.py."""

from typing import NamedTuple

import numpy as np
import torch

from layerline.models.features import KvShape
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.interface import Attention
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.sparse import Ranking, Selection

CONTEXTS = (2048, 32768)
INDEX_SIZE = 128


class Shape(NamedTuple):
    heads: int
    kv: KvShape
    index_heads: int
    budget: int
    index_ratio: int = 1
    block: int = 1
    lists: int = 1
    window: int = 0


SHAPES = {
    "deepseek4": Shape(64, KvShape.of_rows(512, ratio=4), 64, 512, index_ratio=4, window=128),
    "glm-dsa": Shape(64, KvShape(1, 576, 512, latent=True), 32, 2048),
    "qwen4exp": Shape(24, KvShape(2, 256, 256), 4, 512, index_ratio=4, block=4),
    "minimax-m3": Shape(64, KvShape(4, 128, 128), 4, 16, block=128, lists=4),
}


def random_cache(ops, kv):
    cache = LayerCache(kv, ModelOptions(), pages_for(max(CONTEXTS)), ops.device)
    cache.tensor.view(torch.float16).normal_()
    return cache


def print_sparse_attention(ops, best_seconds, prefill_tokens):
    """The queries are random, so the selected rows are scattered evenly over the context."""
    print("\n| Layer | Context | Tokens | Indexer, ms | Sparse attention, ms | Dense attention, ms |")
    print("|---" * 6 + "|")
    for name, shape in SHAPES.items():
        cache = random_cache(ops, shape.kv)
        keys = random_cache(ops, KvShape.of_rows(INDEX_SIZE, ratio=shape.index_ratio))
        recent = random_cache(ops, KvShape.of_rows(shape.kv.key_size)) if shape.window else None
        attention = Attention(shape.heads, shape.kv, shape.kv.key_size**-0.5, window=shape.window)
        ranking = Ranking(False, shape.block, 1) if shape.lists > 1 else Ranking()
        for context, tokens in ((context, tokens) for context in CONTEXTS for tokens in (1, prefill_tokens)):
            pages = np.arange(pages_for(context))
            batch = batch_of([SequenceChunk(position=context - tokens, length=tokens, pages=pages)])
            queries, qkv = (
                torch.randn(tokens, shape.index_heads, INDEX_SIZE),
                torch.randn(tokens, shape.heads * shape.kv.key_size),
            )
            chosen = torch.empty(tokens, shape.lists, shape.budget)
            selection = Selection(chosen, shape.block, tail=shape.block == shape.index_ratio)
            times = [
                best_seconds(ops.select, queries, None, keys, batch, ranking, chosen),
                best_seconds(ops.attend_sparse, qkv, cache, batch, attention, selection, recent),
            ]
            if not recent and context == min(CONTEXTS):
                times.append(best_seconds(ops.attend, qkv, cache, batch, attention))
            cells = [f"{1e3 * seconds:.2f}" for seconds in times] + [""] * (3 - len(times))
            print(f"| {name} | {context} | {tokens} |", " | ".join(cells), "|", flush=True)
