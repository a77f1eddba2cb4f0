"""Tests attention over the windows' own pages, and in layers that have no RoPE or no cache."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from layerline.models.cache_spec import CacheGroup
from layerline.models.features import KvShape
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline_shard.backends import _native
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.interface import Attention, Norm
from layerline_shard.backends.kv_layout import LayerCache
from support.ops import assert_close, backend, every_backend, every_instruction_set, normalised, on, rounding

KV, HEADS, POOL = KvShape(1, 32, 32), 2, 24
QUERIES, WIDTH = HEADS * 32, (HEADS + 2) * 32


def new_cache(ops, group, pages=POOL):
    cache = LayerCache(KV, ModelOptions(key_type="f32", value_type="f32"), pages, ops.device, group)
    cache.tensor.fill_(0xFF)
    return cache


def windowed_batch(position, length, window):
    """The window's pages are reused in turn, and the full group's are all beyond the windows' pool."""
    first, end = max(0, position + 1 - window) // PAGE_TOKENS, pages_for(position + length)
    own = [page % POOL for page in range(first, end)]
    return batch_of([SequenceChunk(position=position, length=length, pages=[POOL] * end, window_pages=own)])


def attended(rows):
    """Returns the last row's attention over all the rows."""
    queries, keys, values = np.split(rows, [QUERIES, QUERIES + 32], axis=1)
    weights = np.exp(queries[-1].reshape(HEADS, -1) @ keys.T * 0.2)
    return (weights / weights.sum(1, keepdims=True) @ values).ravel()


@every_backend
@pytest.mark.parametrize("window", [21, 300])
def test_a_window_reads_its_own_pages_and_nothing_behind_it(name, window):
    ops, start, lengths = backend(name), 70_000, [1, 9, 1]
    cache, attention = new_cache(ops, CacheGroup.WINDOW), Attention(HEADS, KV, 0.2, window=window)
    rows = np.random.default_rng(1).standard_normal((window + sum(lengths), WIDTH))
    expected = np.array([attended(rows[i + 1 : i + 1 + window]) for i in range(sum(lengths))])
    rows[0] = np.nan  # the first query just misses this
    ops.rotate_and_store(
        on(ops, rows[:window]), None, cache, windowed_batch(start - window, window, 1), attention
    )
    ops.use_threads(3 if ops.name == "native" else 1)
    for done, length in zip(np.cumsum([0, *lengths]), lengths, strict=False):
        batch = windowed_batch(start + done, length, window)
        qkv = on(ops, np.pad(rows[window + done :][:length], [(0, 0), (5, 3)], constant_values=np.nan))[
            :, 5:-3
        ]
        ops.rotate_and_store(qkv, None, cache, batch, attention)
        assert_close(ops.attend(qkv, cache, batch, attention), expected[done:][:length], rounding(ops, 1e-5))


@every_backend
def test_each_cache_takes_the_pages_of_its_group(name):
    ops = backend(name)
    for group, window_pages, page in [
        (CacheGroup.FULL, [1], 2),
        (CacheGroup.WINDOW, [1], 1),
        (CacheGroup.WINDOW, [], 2),
    ]:
        cache, qkv = new_cache(ops, group, 3), on(ops, np.ones((1, WIDTH)))
        batch = batch_of([SequenceChunk(length=1, pages=[2], window_pages=window_pages)])
        ops.rotate_and_store(qkv, None, cache, batch, Attention(HEADS, KV, 0.2, window=9))
        assert (cache.tensor != 0xFF).flatten(1).any(1).nonzero().tolist() == [[page]]


@every_backend
def test_a_layer_without_a_cache_prepares_its_queries_and_reads_that_of_another(name):
    ops, rng = backend(name), np.random.default_rng(2)
    rows, weights = rng.standard_normal((19, WIDTH)), rng.uniform(0.5, 2, 32)
    cache, batch = new_cache(ops, CacheGroup.FULL), batch_of([SequenceChunk(length=19, pages=[3, 1])])
    attention = Attention(HEADS, KV, 0.2, query_norm=Norm(on(ops, weights), 1e-5))
    qkv, queries = on(ops, rows), on(ops, rows[:, :QUERIES])
    ops.rotate_and_store(queries, None, None, batch, attention)
    assert_close(queries, normalised(rows[:, :QUERIES].reshape(19, HEADS, 32), weights).reshape(19, -1), 2e-6)

    queries, cos_sin = (
        on(ops, rows[:, :QUERIES]),
        ops.rope_cos_sin(batch, np.array([1.0, 0.1, 0.01, 0.0]), 1.0),
    )
    ops.rotate_and_store(qkv, cos_sin, cache, batch, attention)
    ops.rotate_and_store(queries, cos_sin, None, batch, attention)
    assert_close(queries, qkv[:, :QUERIES].cpu().numpy(), 1e-6)
    expected = np.array([attended(qkv[: i + 1].cpu().double().numpy()) for i in range(19)])
    assert_close(ops.attend(queries, cache, batch, attention), expected, rounding(ops, 1e-5))


@every_instruction_set
def test_bad_window_pages_never_reach_the_kernels(name):
    ops, batch = backend(name), windowed_batch(40, 1, 9)
    cache, attention = new_cache(ops, CacheGroup.WINDOW), Attention(HEADS, KV, 0.2, window=9)
    for pages, message in [
        (None, "outside"),
        ([0, 0, POOL], "outside"),
        ([0, 0, -1], "outside"),
        ([0, 0], "do not match"),
    ]:
        own = replace(batch, window_pages=pages and np.array(pages, np.int32))
        with pytest.raises(ValueError, match=message):
            ops.attend(torch.zeros(1, WIDTH), cache, own, attention)


@pytest.mark.parametrize(("window", "sound"), [(0, False), (10, False), (9, True), (1, True)])
def test_only_the_pages_that_a_window_sees_must_have_been_written(window, sound):
    filled, batch = (
        np.array([[0, 0, 8]], np.uint8),
        batch_of([SequenceChunk(position=40, length=2, pages=[0, 1, 2])]),
    )
    if sound:
        _native.fill_pages(filled, (batch.chunks, batch.pages), window)
        assert filled.tolist() == [[0, 0, 10]]
    else:
        with pytest.raises(ValueError, match="starts past"):
            _native.fill_pages(filled, (batch.chunks, batch.pages), window)
