"""Tests the ops on views against float64 arithmetic, and what a recording reads from a batch."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from layerline.models.features import Activation, Gating
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.interface import Norm
from support.ops import (
    activated,
    assert_close,
    backend,
    every_backend,
    every_instruction_set,
    matrix,
    normalised,
    on,
    sigmoid,
)

SHAPE = (5, 3, 43)
GATINGS = {
    Gating.IDENTITY: lambda x: x,
    Gating.SIGMOID: sigmoid,
    Gating.SILU: lambda x: activated(Activation.SILU, x, 1),
    Gating.GELU: lambda x: activated(Activation.GELU, x, 1),
}


class Strided:
    """Random values, and a view of them in a larger tensor that has other values all around."""

    def __init__(self, ops, seed, shape=SHAPE):
        self._before = 3 * np.random.default_rng(seed).standard_normal(np.add(shape, (0, 2, 7)))
        self._whole, self._inner = on(ops, self._before), np.s_[:, 1:-1, 3:-4]
        self.values, self.view = self._before[self._inner], self._whole[self._inner]

    def assert_now(self, values):
        expected = self._before.copy()
        expected[self._inner] = values
        assert_close(self._whole, expected, 2e-6)


def batch_at(starts_and_lengths, tokens=()):
    chunks = [
        SequenceChunk(position=at, length=n, pages=[0] * pages_for(at + n)) for at, n in starts_and_lengths
    ]
    return batch_of(chunks, tokens=tokens)


@every_backend
@pytest.mark.parametrize("weight_heads", [1, 3])
def test_each_head_is_normalised_alone(name, weight_heads):
    ops, weights = backend(name), np.random.default_rng(0).normal(size=(weight_heads, SHAPE[2]))
    x, out, norm = Strided(ops, 1), Strided(ops, 2), Norm(on(ops, weights.ravel()), 1e-5)
    for target in (out, x):
        ops.normalize(x.view, norm, target.view)
        target.assert_now(normalised(x.values, weights))


@every_backend
@pytest.mark.parametrize("gating", Gating, ids=lambda gating: gating.name)
def test_factors_are_gated_and_broadcast(name, gating):
    ops = backend(name)
    for shape in [SHAPE, (5, 1, 1), (1, 3, 43), (5, 3, 1), (1, 1, 1)]:
        x, factors = Strided(ops, 1), Strided(ops, 2, shape)
        ops.multiply(x.view, factors.view.expand(SHAPE) if shape[1] == 3 else factors.view, gating)
        x.assert_now(x.values * GATINGS[gating](factors.values))


@every_backend
def test_views_are_added_and_copied(name):
    ops = backend(name)
    x, other = Strided(ops, 1), Strided(ops, 2)
    ops.add(x.view, other.view)
    x.assert_now(x.values + other.values)
    ops.copy(other.view, x.view)
    x.assert_now(other.values)


@every_backend
def test_rows_are_zeroed_whatever_they_held(name):
    ops = backend(name)
    x = on(ops, np.full((4, 21), np.nan))
    ops.zero(x[:3])
    assert not x[:3].any() and x[3].isnan().all()


@every_instruction_set
def test_a_row_gives_the_same_bits_in_any_batch_on_any_threads(name):
    ops, shape = backend(name), (70, 3, 301)

    def results(size):
        x, other = Strided(ops, 1, shape).view, Strided(ops, 2, shape).view
        for own, operand in zip(x.split(size), other.split(size), strict=True):
            for gating in Gating:
                ops.multiply(own, operand, gating)
                ops.add(own, operand)
                ops.normalize(own, Norm(other[0, 0], 1e-5), own)
        return x

    alone = results(1)
    ops.use_threads(3)
    assert torch.equal(results(70), alone) and torch.equal(results(23), alone)


@every_backend
def test_a_recording_reads_the_tokens_and_positions_of_each_batch(name):
    ops = backend(name)
    table, weights = matrix(ops, Type.Q8_0, (9, 32), np.random.default_rng(3))

    def body(inputs, batch):
        x = torch.as_tensor(inputs, device=ops.device).view(torch.float32)
        ops.add(x[:, None], ops.embed_batch(table, batch, 0.5)[:, None])
        ops.multiply(x[:, None], ops.query_scales(batch, 10, 0.25)[:, None])
        return x

    class Pass(SimpleNamespace):
        __hash__ = object.__hash__

    run = ops.record(Pass(row_bytes=128, in_tp_group=False, body=body, ending=lambda x: x))
    for chunks, tokens in [([(8, 3)], [8, 0, 3]), ([(39, 2), (0, 1)], [1, 2, 7]), ([(5000, 1)], [4])]:
        batch = batch_at(chunks, tokens)
        rows = run(np.ones((len(tokens), 32), np.float32).tobytes(), batch).rows
        expected = (1 + weights[tokens] / 2) * (1 + np.log(1 + batch.positions[:, None] // 10) / 4)
        assert_close(torch.as_tensor(rows), expected, 1e-6)
    with pytest.raises(ValueError, match="lacks the token ids"):
        run(bytes(128), batch_at([(3, 1)], ()))
    if name == "triton":  # a kernel cannot raise, so the row's chunk fails as one that is not finite
        assert run(bytes(128), batch_at([(3, 1)], [9])).non_finite_rows == [0]
    else:
        with pytest.raises(ValueError, match="outside the vocabulary"):
            run(bytes(128), batch_at([(3, 1)], [9]))


@every_instruction_set
def test_bad_views_and_tokens_never_reach_the_kernels(name):
    ops, x, batch = backend(name), torch.zeros(2, 3, 4), batch_at([(0, 2)], [0, 0])
    table, _ = matrix(ops, Type.Q8_0, (9, 32), np.random.default_rng(3))
    norm, gapped = Norm(torch.ones(4), 1e-5), torch.zeros(2, 3, 8)[..., ::2]
    for call, message in [
        (lambda: ops.copy(x[:1], x), "different shapes"),
        (lambda: ops.add(x, x[:, :2]), "different shapes"),
        (lambda: ops.multiply(x[:, :1], x), "different shapes"),
        (lambda: ops.normalize(x, norm, x[..., :3]), "different shapes"),
        (lambda: ops.multiply(x, gapped), "must be neighbours"),
        (lambda: ops.add(x[..., :1].expand(2, 3, 4), x), "must be neighbours"),
        (lambda: ops.normalize(x, Norm(torch.ones(8), 1e-5), x), "norm does not match"),
        (lambda: ops.multiply(x, x, 4), "unknown gating"),
        (lambda: ops.query_scales(batch, 0, 1.0), "must be positive"),
        (lambda: ops.embed_batch(table, replace(batch, tokens=np.array([0]))), "lacks the token ids"),
        (lambda: ops.embed_batch(table, replace(batch, tokens=np.array([0, -1]))), "outside the vocabulary"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
