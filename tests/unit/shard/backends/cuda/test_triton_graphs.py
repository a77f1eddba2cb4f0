"""Tests that a padded graph finds each cache group's pages, slots and token ids anew at every replay."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from layerline.models.cache_spec import CacheGroup
from layerline.models.features import Gating, KvShape, StateRule, StateShape
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk, StateSlots
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.cuda.device_batch import to_device_batch
from layerline_shard.backends.interface import Attention, LayerRequirements, Linear, Norm
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.state_layout import StateCache
from support.dry_gpu import DryGpu
from support.ops import assert_close, backend, matrix, on
from support.recurrences import random_recurrence

KV, STATE = KvShape(1, 16, 16), StateShape(StateRule.DELTA, 1, 1, 8, 16, 4)
HIDDEN, VOCABULARY, UNWRITTEN = 48, 20, 0xFF


class HybridPass:
    """A `RecordablePass` with a recurrent, a windowed and a full layer, and one that reads the last's KV."""

    row_bytes, in_tp_group = 4 * HIDDEN, False

    def __init__(self, ops):
        rng, options = np.random.default_rng(0), ModelOptions(key_type="f32", value_type="f32")
        self.ops, self.runs = ops, 0
        self.table = matrix(ops, Type.F32, (VOCABULARY, HIDDEN), rng)[0]
        self.output = Linear(matrix(ops, Type.F32, (HIDDEN, 16), rng)[0])
        self.norm, self.recurrence = Norm(on(ops, np.ones(HIDDEN)), 1e-5), random_recurrence(ops, STATE)
        self.states = StateCache(STATE, options, 6, ops.device)
        self.full, self.window = (
            LayerCache(KV, options, 6, ops.device, group) for group in (CacheGroup.FULL, CacheGroup.WINDOW)
        )
        self.caches = [self.states, self.full, self.window]
        self.attention, self.windowed = Attention(1, KV, 0.25), Attention(1, KV, 0.25, window=2)
        for cache in self.caches:
            cache.tensor.fill_(UNWRITTEN)  # NaN, so that reading it shows

    def body(self, inputs, batch):
        ops, x = self.ops, torch.as_tensor(inputs).view(torch.float32)
        self.runs += 1
        ops.add(x[:, None], ops.embed_batch(self.table, batch)[:, None])
        rows, out = ops.scratch_rows("rows", len(x), HIDDEN), ops.scratch_rows("out", len(x), HIDDEN)
        ops.normalize(x[:, None], self.norm, rows[:, None])
        ops.multiply(rows[:, None], ops.query_scales(batch, 2, 0.5)[:, None], Gating.SILU)
        ops.zero(out)
        mixed = ops.recur(rows[:, :32], rows[:, 32:33], rows[:, 40:41], self.states, batch, self.recurrence)
        ops.project_onto(out, mixed, self.output)
        for written, read, attention in [
            (self.window, self.window, self.windowed),
            (self.full, self.full, self.attention),
            (None, self.full, self.attention),
        ]:
            qkv = rows if written else rows[:, 16:32]
            ops.rotate_and_store(qkv, None, written, batch, attention)
            ops.project_onto(out, ops.attend(qkv, read, batch, attention), self.output)
        return out

    def ending(self, x):
        return x

    def written(self):
        """Returns which floats of each cache have been written."""
        return [(cache.tensor.view(torch.int32) != -1).cpu() for cache in self.caches]


def chunk(position, length, pages, window_pages, slots, covered=None, drafts=0):
    return SequenceChunk(
        position=position,
        length=length,
        pages=pages,
        window_pages=window_pages,
        state=StateSlots(source=slots[0], target=slots[1], position=position if covered is None else covered),
        draft_tokens=[0] * drafts,
    )


def test_replays_follow_the_step_and_padding_writes_nothing():
    # No step uses page 0 or slot 0, where padding that was taken for a chunk would write.
    steps = [
        [chunk(0, 15, [1], [2], (1, 1))],
        # The rest are padded to four rows, and each has fewer chunks or other page tables than the last.
        [chunk(15, 1, [1], [2], (1, 1)), chunk(0, 2, [2], [1], (2, 2)), chunk(0, 1, [3], [3], (3, 3))],
        [chunk(16, 3, [1, 4], [2, 5], (1, 4), drafts=2)],
        [chunk(2, 2, [2], [1], (2, 2)), chunk(18, 1, [1, 4], [5], (4, 4), covered=17)],
    ]
    ours, reference = passes = [HybridPass(backend(name)) for name in ("triton", "cpu")]
    recorded, rng = [one.ops.record(one) for one in passes], np.random.default_rng(1)
    for chunks in steps:
        rows = sum(one.length for one in chunks)
        batch = batch_of(chunks, tokens=rng.integers(VOCABULARY, size=rows).tolist())
        inputs = rng.standard_normal((rows, HIDDEN), np.float32).tobytes()
        actual, expected = (run(inputs, batch).rows for run in recorded)
        assert_close(torch.as_tensor(actual), expected, 0.005)
        assert all(map(torch.equal, ours.written(), reference.written()))
    assert ours.runs == 4  # a run and a capture for each of the two sizes

    batch = batch_of([SequenceChunk(position=0, length=3, pages=[5])], tokens=[1, 2, 3])
    with pytest.raises(ValueError, match="lacks the slots"):  # and does not replay the last step's
        recorded[0](inputs, batch)


def test_prepare_compiles_what_each_kind_of_layer_needs():
    gpu = DryGpu()
    hybrid = HybridPass(gpu)
    for cache, settings in [
        (hybrid.states, hybrid.recurrence),
        (hybrid.full, hybrid.attention),
        (None, hybrid.attention),
        (None, None),
    ]:
        gpu.prepare(LayerRequirements((cache,) if cache else (), settings, None, "f32"))
    compiled = set(gpu.variants)
    for rows in (1, 5, 200):
        pages = range(pages_for(rows))
        batch = batch_of([chunk(0, rows, pages, pages, (0, 0))], tokens=[0] * rows)
        hybrid.body(gpu.launch.empty(rows, HIDDEN), to_device_batch(batch, gpu.device))
    assert set(gpu.variants) == compiled
