"""Tests the ops on a residual of several streams against float64 arithmetic."""

import numpy as np
import pytest
import torch

from layerline_shard.backends.interface import Norm, StreamMixing
from support.ops import assert_close, backend, every_backend, every_instruction_set, normalised, on, sigmoid

EPSILON = 0.01  # large enough to show in the results


def among_nan(ops, values):
    """Returns `values` as a view into a larger tensor, whose other values would spoil any result."""
    padding = [(0, 0), *[(1, 2)] * (values.ndim - 1)]
    wide = on(ops, np.pad(values, padding, constant_values=np.nan))
    return wide[(slice(None), *[slice(1, -2)] * (values.ndim - 1))]


def softmax(x):
    return np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))


@every_backend
@pytest.mark.parametrize("count,iterations", [(4, 20), (3, 1), (8, 2)])
def test_mixing_weights_follow_sinkhorns_algorithm(name, count, iterations):
    ops, rng = backend(name), np.random.default_rng(0)
    logits, bias = rng.normal(0, 2, (3, (2 + count) * count)), rng.standard_normal((2 + count) * count)
    logits[0, -1] = 200  # Its exponential overflows.
    scales = np.array([0.5, 1.5, 0.8])
    read, shares, matrix = np.split(
        logits * scales.repeat([count, count, count**2]) + bias, [count, 2 * count], 1
    )
    matrix = softmax(matrix.reshape(-1, count, count)) + EPSILON
    for iteration in range(iterations):
        if iteration:
            matrix /= matrix.sum(2, keepdims=True) + EPSILON
        matrix /= matrix.sum(1, keepdims=True) + EPSILON
    expected = np.hstack([sigmoid(read) + EPSILON, 2 * sigmoid(shares), matrix.reshape(3, -1)])

    whole = StreamMixing(count, on(ops, scales), on(ops, bias), iterations, EPSILON)
    assert_close(ops.mixing_weights(among_nan(ops, logits), whole), expected, 2e-6)
    head = StreamMixing(count, on(ops, scales[:1]), on(ops, bias[:count]), iterations, EPSILON)
    assert_close(ops.mixing_weights(among_nan(ops, logits[:, :count]), head), expected[:, :count], 2e-6)


@every_backend
@pytest.mark.parametrize("count,size", [(1, 37), (9, 4133)])
def test_streams_are_scored_and_summed(name, count, size):
    ops, rng = backend(name), np.random.default_rng(1)
    x = rng.standard_normal((2, count, size)) * rng.uniform(0.01, 50, (2, count, 1))
    query, streams = rng.normal(0, size**-0.5, size), among_nan(ops, x)
    weights = softmax(normalised(x, query).sum(-1))
    assert_close(ops.score_streams(streams, Norm(on(ops, query), 1e-5)), weights, 5e-6)
    assert_close(ops.sum_streams(streams, among_nan(ops, weights)), np.einsum("ts,tsd->td", weights, x), 1e-6)
    assert_close(ops.sum_streams(streams, on(ops, weights[:1]).expand(2, -1)), weights[0] @ x, 1e-6)


@every_backend
@pytest.mark.parametrize("count,size,mixed", [(4, 4133, True), (8, 21, True), (3, 70, False)])
def test_streams_mix_and_take_their_shares(name, count, size, mixed):
    ops, rng = backend(name), np.random.default_rng(2)
    x, output, shares, matrix = map(
        rng.standard_normal, [(2, count, size), (2, size), (2, count), (2, count, count)]
    )
    streams, mixing = among_nan(ops, x), among_nan(ops, matrix.reshape(2, -1)) if mixed else None
    ops.update_streams(streams, among_nan(ops, output), among_nan(ops, shares), mixing)
    kept = np.einsum("tij,tid->tjd", matrix, x) if mixed else x
    assert_close(streams, kept + shares[..., None] * output[:, None], 1e-6)
    assert streams._base.isfinite().sum() == x.size


@every_instruction_set
def test_streams_get_the_same_bits_in_any_batch_on_any_threads(name):
    ops, rng = backend(name), np.random.default_rng(3)
    x, logits, query = (on(ops, rng.standard_normal(shape)) for shape in [(11, 4, 4200), (11, 24), 4200])
    mixing = StreamMixing(4, torch.ones(3), torch.zeros(24), 20, 1e-6)

    def run(streams, logits):
        _, shares, matrix = ops.mixing_weights(logits, mixing).tensor_split([4, 8], 1)
        streams = streams.clone()
        total = ops.sum_streams(streams, ops.score_streams(streams, Norm(query / 64, 1e-5)))
        ops.update_streams(streams, total, shares, matrix)
        return streams

    whole = run(x, logits)
    for size in (1, 4):
        ops.use_threads(1 + size % 3)
        assert torch.equal(torch.cat(list(map(run, x.split(size), logits.split(size)))), whole)


@every_instruction_set
def test_bad_shapes_never_reach_the_kernels(name):
    ops, streams, row = backend(name), torch.zeros(2, 4, 16), torch.zeros(2, 16)
    for call, message in [
        (
            lambda: ops.mixing_weights(row, StreamMixing(4, row[0, :3], row[0], 1, 1)),
            "do not match the streams",
        ),
        (
            lambda: ops.mixing_weights(row[:, :8], StreamMixing(2, row[0, :1], row[0, :8], 1, 1)),
            "the scales or",
        ),
        (lambda: ops.score_streams(streams, Norm(row[0, :15], 1)), "norm does not match"),
        (lambda: ops.sum_streams(streams, row[:, :3]), "do not match the streams"),
        (lambda: ops.update_streams(streams, row[:1], row[:, :4], None), "do not match the streams"),
        (lambda: ops.update_streams(streams, row, row[:, :4], row[:, :15]), "do not match the streams"),
        (lambda: ops.update_streams(torch.zeros(2, 9, 16), row, row[:, :9], None), "too many streams"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
