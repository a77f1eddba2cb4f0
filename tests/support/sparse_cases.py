"""Caches full of random rows, and float64 judges for the ops of sparse attention."""

import gguf
import numpy as np

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.kv_layout import LayerCache
from support.ops import on


def through_gguf(values, kind):
    kind = gguf.GGMLQuantizationType[kind.upper()]
    return gguf.dequantize(gguf.quantize(values.astype(np.float32), kind), kind).astype(np.float64)


class Sequence:
    """One sequence's pages in two pools, which are scattered and differ. Page 0 is never written."""

    def __init__(self, tokens):
        count = pages_for(tokens)
        self.pool_pages = 2 * count + 1
        self.pages, self.window_pages = (
            (1 + np.random.default_rng(seed).permutation(2 * count)[:count]).tolist() for seed in (1, 2)
        )

    def chunk(self, position, length, window=0):
        """With a `window`, the pages that it has left behind are gone."""
        end = pages_for(position + length)
        first = max(0, position + 1 - window) // PAGE_TOKENS if window else 0
        return SequenceChunk(
            position=position,
            length=length,
            pages=self.pages[:end],
            window_pages=self.window_pages[first:end],
        )

    def batch(self, spans, window=0):
        return batch_of([self.chunk(*span, window) for span in spans])

    def cache(self, ops, shape, kind="f16", group=CacheGroup.FULL):
        options = ModelOptions(key_type=kind, value_type=kind)
        cache = LayerCache(shape, options, self.pool_pages, ops.device, group)
        cache.tensor.fill_(0xFF)  # NaN in every type, so that reading an unwritten slot shows
        return cache

    def filled(self, ops, shape, kind, keys, values=None, group=CacheGroup.FULL):
        """Returns a cache that was given a [head, dimension] key and value for each token."""
        cache = self.cache(ops, shape, kind, group)
        cache.store(self.batch([(0, len(keys))]), on(ops, keys), None if values is None else on(ops, values))
        return cache


def rows_in(blocks, block, tail, visible):
    """Returns the rows that a list of block numbers lets a token see."""
    blocks = set(np.asarray(blocks).tolist())
    return [
        row for row in range(visible) if row // block in blocks or (tail and row // block == visible // block)
    ]


def random_blocks(rng, available, budget):
    """Returns a list as `select` writes it."""
    chosen = np.sort(rng.permutation(available)[:budget])
    return np.r_[chosen, np.full(budget - len(chosen), -1)]


def best_blocks(queries, weights, keys, rows, ranking, budget):
    """Returns one list, for its heads' queries and weights, when `rows` of `keys` compete."""
    products = queries @ keys[rows].T
    scores = weights @ (products.clip(min=0) if ranking.rectified else products)
    best = {}
    for row, score in zip(rows, np.nan_to_num(scores, nan=-np.inf), strict=True):
        best[row // ranking.block] = max(best.get(row // ranking.block, -np.inf), score)
    for number in sorted(best, reverse=True)[: ranking.pinned]:
        best[number] = np.inf
    chosen = sorted(sorted(best, key=lambda number: (-best[number], number))[:budget])
    return chosen + [-1] * (budget - len(chosen))


def attended(queries, keys, values, scale, cap=0.0, sinks=None):
    """Returns the attention of one KV head's queries over all the given rows."""
    scores = queries @ keys.T * scale
    weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
    totals = weights.sum(1) + (0 if sinks is None else np.exp(sinks))
    return weights @ values / np.where(totals == 0, 1, totals)[:, None]


def pooled(rows, end, ratio, gated, bias, overlap):
    """Returns the pooled row of the group that stops before `end`."""
    values, gates = np.split(rows, 2, axis=1) if gated else (rows, np.zeros_like(rows))
    size = values.shape[1] // (1 + overlap)
    total, weighted = np.zeros(size), np.zeros(size)
    for at in range(max(0, end - ratio * (1 + overlap)), end):
        half = slice(-size, None) if at >= end - ratio else slice(size)
        weight = np.exp(gates[at, half] + (0 if bias is None else bias[at % ratio, half]))
        total, weighted = total + weight, weighted + weight * values[at, half]
    return weighted / total
