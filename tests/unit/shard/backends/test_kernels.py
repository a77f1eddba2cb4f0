"""Tests the tensor types and the dense ops against `gguf`'s dequantisation and float64 arithmetic."""

import platform
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from layerline.models.features import Activation
from layerline.models.ggml_types import BLOCK_SIZES
from layerline.models.ggml_types import TensorType as Type
from layerline.models.gguf_header import TensorInfo
from layerline.models.tensor_types import SUPPORTED_TYPES, loaded_bytes
from layerline_shard.backends import _native
from layerline_shard.backends.interface import FeedForward, Linear, Norm
from layerline_shard.backends.quantization.dequantize import dequantize
from support.blocks import LOW_BIT_TYPES, dequantized, random_rows
from support.ops import (
    activated,
    assert_close,
    backend,
    every_backend,
    every_instruction_set,
    matrix,
    normalised,
    on,
    rounding,
)

every_type = pytest.mark.parametrize("kind", SUPPORTED_TYPES, ids=lambda kind: kind.name)


def width_for(kind):
    block = BLOCK_SIZES[kind][0]
    return 77 if block == 1 else 3 * block


def test_every_instruction_set_that_the_processor_has_is_offered_best_first():
    cpuinfo = Path("/proc/cpuinfo")
    if platform.machine() != "x86_64" or not cpuinfo.exists():
        pytest.skip("needs Linux on x86")
    flags = set(cpuinfo.read_text().split())
    needs = {"avx512": "avx512bw avx512dq avx512vl avx512_vnni", "avx2": "avx2 fma", "portable": ""}
    assert _native.instruction_sets() == [name for name in needs if flags >= set(needs[name].split())]


@every_instruction_set
def test_the_measure_of_bandwidth_reads_every_word_once(name):
    words = np.random.default_rng(0).integers(0, 1 << 32, (9 << 18) + 5, np.uint32)
    for in_streams in (False, True):
        assert _native.Engine(2).read_memory(name, words.view(np.uint8), in_streams) == words.sum() % 2**32


@every_backend
@every_type
def test_loading_loses_nothing(name, kind):
    ops = backend(name)
    loaded, expected = matrix(ops, kind, (21, width_for(kind)), np.random.default_rng(1))
    order = np.random.default_rng(2).permutation(21)
    np.testing.assert_array_equal(ops.embed(loaded, order).cpu().numpy(), expected[order].astype(np.float32))


@every_backend
def test_mxfp4_has_every_exponent(name):
    ops, data = backend(name), random_rows(Type.MXFP4, 256, 32, np.random.default_rng(1))
    data[:, 0] = np.arange(256)
    loaded = ops.load_matrix(TensorInfo("m", (256, 32), Type.MXFP4, 0), [data])
    with np.errstate(over="ignore"):
        expected = dequantized(data, Type.MXFP4)
    np.testing.assert_array_equal(ops.embed(loaded, np.arange(256)).cpu().numpy(), expected)


def test_a_vector_may_have_a_type_with_a_grid():
    data = random_rows(Type.IQ3_S, 1, 256, np.random.default_rng(1))
    np.testing.assert_array_equal(
        dequantize(torch.from_numpy(data), Type.IQ3_S), dequantized(data, Type.IQ3_S)
    )


@every_type
def test_the_planner_counts_the_bytes_that_a_matrix_takes(kind):
    for shape in [(21, width_for(kind) // 3 * 6), (3, 16, 768)]:
        info = TensorInfo("m", shape, kind, 0)
        assert loaded_bytes(info) == _native.matrix_bytes(kind, info.rows, info.columns)
    assert loaded_bytes(info) <= (1.1 if kind in LOW_BIT_TYPES else 1.04) * info.size


@every_backend
@every_type
def test_products_are_exact_for_activations_that_8_bits_can_hold(name, kind):
    ops, rng = backend(name), np.random.default_rng(0)
    shapes = [(1, 1), (13, 3), (70, 8), (129, 19)]
    # The interpreter is slow, and test_triton_products.py has its other shapes.
    for rows, tokens in shapes[1:2] if ops.instruction_set == "interpreted" else shapes:
        loaded, weights = matrix(ops, kind, (rows, width_for(kind)), rng)
        x = rng.integers(-127, 128, (tokens, width_for(kind))).astype(np.float64)
        x[:, ::32] = 127
        x[:, 32:64] *= 4  # a wide block's parts then have different steps
        x[0] = 127  # the largest sums that the 16-bit lanes can meet
        start = rng.standard_normal((tokens, rows))
        residual = on(ops, start)
        ops.project_onto(residual, on(ops, x / 64), Linear(loaded))
        error = np.abs(residual.cpu().numpy() - (start + x / 64 @ weights.T)).max()
        assert error < 8e-6 * np.abs(weights).sum(1).max()


@every_instruction_set
@every_type
def test_the_largest_codes_do_not_overflow(name, kind):
    ops, rng = backend(name), np.random.default_rng(0)
    if kind in (Type.F32, Type.F16, Type.BF16):
        data = gguf.quantize(np.full((8, 256), 6e4, np.float32), gguf.GGMLQuantizationType(kind)).view(
            np.uint8
        )
    else:
        data = np.concatenate([random_rows(kind, 1, 256, rng, fill) for fill in (0, 0x77, 0x7F, 0x80, 0xFF)])
    if kind == Type.Q6_K:  # the largest codes with the largest scales
        data[:, :192] = 0xFF
    loaded = ops.load_matrix(TensorInfo("m", (len(data), 256), kind, 0), [data])
    out = torch.zeros(2, len(data))
    ops.project_onto(out, torch.tensor([[1.0], [-1.0]]).repeat(1, 256), Linear(loaded))
    assert_close(out, np.outer([1, -1], dequantized(data, kind).sum(1, dtype=np.float64)), 1e-5)


@every_backend
def test_fused_ops_mix_types_and_biases(name):
    ops, rng = backend(name), np.random.default_rng(3)
    kinds = [Type.Q4_K, Type.Q8_0, Type.F16]
    loaded, weights = zip(*(matrix(ops, kind, (70, 512), rng) for kind in kinds), strict=True)
    x, norm, bias = 30 * rng.standard_normal((11, 512)), rng.uniform(0.002, 0.02, 512), rng.normal(size=70)
    linears = [Linear(loaded[0], on(ops, bias)), Linear(loaded[1]), Linear(loaded[2], on(ops, -bias))]
    products = [normalised(x, norm) @ w.T + sign * bias for w, sign in zip(weights, (1, 0, -1), strict=True)]
    x, norm = on(ops, x), Norm(on(ops, norm), 1e-5)

    for actual, expected in zip(ops.project(x, norm, linears).split(70, dim=1), products, strict=True):
        assert_close(actual, expected, 0.02)
    gated = ops.gate(x, norm, FeedForward(*linears, Activation.SILU))
    assert_close(gated, activated(Activation.SILU, *products[:2]), 0.03)


@every_backend
@pytest.mark.parametrize(
    "activation,limits", [*((activation, (6, 9)) for activation in Activation), (Activation.SITU, (4, 0))]
)
def test_activations(name, activation, limits):
    ops, rng = backend(name), np.random.default_rng(4)
    loaded, weights = zip(*(matrix(ops, Type.F32, (75, 40), rng) for _ in range(2)), strict=True)
    x, biases = rng.standard_normal((9, 40)), rng.standard_normal((2, 75))
    gate, up = (Linear(one, on(ops, bias)) for one, bias in zip(loaded, biases, strict=True))
    expected = activated(
        activation, *(normalised(x, 1) @ w.T + b for w, b in zip(weights, biases, strict=True)), limits
    )
    gate = None if activation is Activation.RELU_SQUARED else gate
    gated = ops.gate(
        on(ops, x), Norm(on(ops, np.ones(40)), 1e-5), FeedForward(gate, up, up, activation, limits)
    )
    assert_close(gated, expected, rounding(ops, 2e-6))


@every_backend
def test_a_product_may_read_some_columns_of_the_last_one_without_a_norm(name):
    ops, rng = backend(name), np.random.default_rng(5)
    (first, down), (second, up) = (matrix(ops, Type.F32, shape, rng) for shape in [(70, 40), (5, 32)])
    x = rng.standard_normal((11, 40))
    wide = ops.project(on(ops, x), None, [Linear(first)])
    result = ops.project(wide[:, 7:39], None, [Linear(second)])
    assert_close(wide, x @ down.T, rounding(ops, 2e-6))
    assert_close(result, (x @ down.T)[:, 7:39] @ up.T, rounding(ops, 2e-6))


@every_backend
def test_a_product_is_normalised_before_it_joins_the_residual(name):
    ops, rng = backend(name), np.random.default_rng(5)
    loaded, weights = matrix(ops, Type.F16, (77, 40), rng)
    x, start, (bias, norm) = rng.normal(size=(5, 40)), rng.normal(size=(5, 77)), rng.normal(size=(2, 77))
    residual = on(ops, start)
    ops.project_onto(residual, on(ops, x), Linear(loaded, on(ops, bias)), Norm(on(ops, norm), 1e-5))
    assert_close(residual, start + normalised(x @ weights.T + bias, norm), rounding(ops, 2e-6))


@every_backend
def test_soft_capping(name):
    ops = backend(name)
    values = np.random.default_rng(6).standard_normal((3, 12_345)) * [[0.1], [30], [1e5]]
    values[0, 0] = np.nan
    x = on(ops, values)
    ops.use_threads(2)
    ops.soft_cap(x, 30.0)
    np.testing.assert_allclose(x.cpu(), 30 * np.tanh(values / 30), rtol=0, atol=1e-5)


@every_instruction_set
@every_type
def test_a_row_gives_the_same_bits_in_any_batch_on_any_threads(name, kind):
    ops, rng = backend(name), np.random.default_rng(4)
    linear = Linear(matrix(ops, kind, (200, width_for(kind)), rng)[0], on(ops, rng.standard_normal(200)))
    x, norm = on(ops, rng.standard_normal((19, width_for(kind)))), Norm(torch.ones(width_for(kind)), 1e-5)
    mlp = FeedForward(linear, linear, linear, Activation.GELU)

    def results(rows):
        return torch.cat([ops.project(rows, norm, [linear]), ops.gate(rows, norm, mlp)], 1)

    whole = results(x)
    for size in range(1, 10):
        ops.use_threads(1 + size // 4)
        assert torch.equal(torch.cat([results(rows) for rows in x.split(size)]), whole)


@every_instruction_set
@every_type
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(name, kind):
    ops = backend(name)
    loaded, _ = matrix(ops, kind, (8, width_for(kind)), np.random.default_rng(5))
    x, out = torch.ones(4, width_for(kind)), torch.zeros(4, 8)
    x[1, 5], x[2, 5] = np.nan, np.inf
    ops.project_onto(out, x, Linear(loaded))
    assert out.isfinite().all(1).tolist() == [True, False, False, True]


@every_instruction_set
def test_bad_indices_and_shapes_never_reach_the_kernels(name):
    ops = backend(name)
    loaded, _ = matrix(ops, Type.Q8_0, (8, 32), np.random.default_rng(7))
    linear, short, x, out = Linear(loaded), torch.zeros(7), torch.zeros(1, 32), torch.zeros(1, 8)
    for call, message in [
        (lambda: ops.embed(loaded, np.array([8])), "outside the vocabulary"),
        (lambda: ops.project_onto(out, torch.zeros(1, 64), linear), "matrix does not match"),
        (lambda: ops.project_onto(torch.zeros(1, 7), x, linear), "wrong shape"),
        (lambda: ops.project_onto(out, x, Linear(loaded, short)), "bias does not match"),
        (lambda: ops.project_onto(out, x, Linear(loaded, scale=short)), "scale does not match"),
        (lambda: ops.project_onto(out, x, linear, Norm(short, 1e-5)), "norm does not match"),
        (lambda: ops.project(x, Norm(short, 1e-5), [linear]), "norm does not match"),
        (lambda: ops.project(torch.zeros(1, 64)[:, ::2], None, [linear]), "must be neighbours"),
        (lambda: ops.gate(x, None, FeedForward(None, linear, linear, Activation.SILU)), "needs a gate"),
        (lambda: loaded.fill(7, np.zeros((2, 34), np.uint8)), "too many rows"),
        (lambda: _native.Matrix(name, Type.Q8_0, 17, 32, np.zeros(16 * 34, np.uint8)), "wrong size"),
        (lambda: _native.matrix_bytes(Type.Q4_K, 8, 32), "whole blocks"),
        (lambda: _native.matrix_bytes(Type.Q1_0, 8, 64), "whole blocks"),
        (lambda: _native.matrix_bytes(Type.Q8_K, 8, 256), "unknown tensor type"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
