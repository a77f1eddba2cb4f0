"""The back ends' ops, judged by `gguf`'s dequantisation and float64 arithmetic."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from layerline.architecture import MATRIX_TYPES
from layerline.gguf_header import TensorInfo
from layerline.plan import PAGE_TOKENS, pages_for
from layerline.proto.layerline_pb2 import Span
from layerline_shard.backends import _native
from layerline_shard.backends.native import NativeBackend
from layerline_shard.backends.reference import ReferenceBackend
from layerline_shard.batch import batch_of
from support.tiny import random_rows

NATIVE = _native.instruction_sets()
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
every_type = pytest.mark.parametrize("kind", [Type[name] for name in MATRIX_TYPES], ids=MATRIX_TYPES)


@pytest.fixture(params=[*NATIVE, *DEVICES])
def ops(request):
    return (
        NativeBackend(request.param)
        if request.param in NATIVE
        else ReferenceBackend(torch.device(request.param))
    )


@pytest.fixture(params=NATIVE)
def native(request):
    return NativeBackend(request.param)


def matrix(ops, kind, rows, columns, rng):
    data = random_rows(kind, rows, columns, rng)
    loaded = ops.load_matrix(TensorInfo("m", (rows, columns), kind, 0), np.array_split(data, min(3, rows)))
    return loaded, gguf.dequantize(data, kind).astype(np.float64)


def on(ops, values):
    return torch.tensor(values, dtype=torch.float32, device=ops.device)


def width_for(kind):
    block = gguf.GGML_QUANT_SIZES[kind][0]
    return 77 if block == 1 else 3 * block


def normalised(x, norm):
    return x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 1e-5) * norm


def assert_close(actual, expected, share):
    assert np.abs(actual.cpu().numpy() - expected).max() <= share * np.abs(expected).max()


def test_both_sides_agree_on_the_page_size():
    assert _native.PAGE_TOKENS == PAGE_TOKENS


@every_type
def test_loading_loses_nothing(ops, kind):
    loaded, expected = matrix(ops, kind, 21, width_for(kind), np.random.default_rng(1))
    order = np.random.default_rng(2).permutation(21)
    np.testing.assert_array_equal(ops.embed(loaded, order).cpu().numpy(), expected[order].astype(np.float32))


@every_type
@pytest.mark.parametrize("rows,tokens", [(1, 1), (13, 3), (70, 8), (129, 19)])
def test_products_are_exact_for_activations_that_8_bits_can_hold(ops, kind, rows, tokens):
    rng = np.random.default_rng(rows)
    loaded, weights = matrix(ops, kind, rows, width_for(kind), rng)
    x = rng.integers(-127, 128, (tokens, width_for(kind))).astype(np.float64)
    x[:, ::32] = 127
    x[:, 32:64] *= 4  # a K type's parts then have different steps
    x[0] = 127  # the largest sums that the 16-bit lanes can meet
    start = rng.standard_normal((tokens, rows))
    residual = on(ops, start)
    ops.project_onto(residual, on(ops, x / 64), loaded)
    assert (
        np.abs(residual.cpu().numpy() - (start + x / 64 @ weights.T)).max()
        < 8e-6 * np.abs(weights).sum(1).max()
    )


@every_type
def test_the_largest_codes_do_not_overflow(native, kind):
    if gguf.GGML_QUANT_SIZES[kind][0] == 1:
        data = gguf.quantize(np.full((8, 256), 6e4, np.float32), kind).view(np.uint8)
    else:
        data = random_rows(kind, 8, 256, np.random.default_rng(0))
        blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
        blocks[:, slice(0, 208) if kind == Type.Q6_K else slice(4, None)] = (
            0x80 if kind == Type.Q8_0 else 0xFF
        )
    loaded = native.load_matrix(TensorInfo("m", (8, 256), kind, 0), [data])
    out = torch.zeros(2, 8)
    native.project_onto(out, torch.tensor([[1.0], [-1.0]]).repeat(1, 256), loaded)
    assert_close(out, np.outer([1, -1], gguf.dequantize(data, kind).sum(1, dtype=np.float64)), 1e-5)


def test_fused_ops_mix_types(ops):
    rng = np.random.default_rng(3)
    kinds = [Type.Q4_K, Type.Q8_0, Type.F16]
    loaded, weights = zip(*(matrix(ops, kind, 70, 512, rng) for kind in kinds), strict=True)
    x, norm = 30 * rng.standard_normal((11, 512)), rng.uniform(0.002, 0.02, 512)
    products = [normalised(x, norm) @ w.T for w in weights]

    projected = ops.norm_project(on(ops, x), on(ops, norm), 1e-5, loaded)
    for actual, expected in zip(projected.split(70, dim=1), products, strict=True):
        assert_close(actual, expected, 0.02)
    gated = ops.norm_gate(on(ops, x), on(ops, norm), 1e-5, loaded[2], loaded[2])
    assert_close(gated, products[2] ** 2 / (1 + np.exp(-products[2])), 1e-5)
    gated = ops.norm_gate(on(ops, x), on(ops, norm), 1e-5, loaded[0], loaded[1])
    assert_close(gated, products[0] / (1 + np.exp(-products[0])) * products[1], 0.03)


@every_type
def test_a_row_gives_the_same_bits_in_any_batch_on_any_threads(native, kind):
    rng = np.random.default_rng(4)
    loaded, _ = matrix(native, kind, 200, width_for(kind), rng)
    x, norm = on(native, rng.standard_normal((19, width_for(kind)))), torch.ones(width_for(kind))

    def results(rows):
        return torch.cat(
            [
                native.norm_project(rows, norm, 1e-5, [loaded]),
                native.norm_gate(rows, norm, 1e-5, loaded, loaded),
            ],
            1,
        )

    whole = results(x)
    for size in range(1, 10):
        native.use_threads(1 + size % 3)
        assert torch.equal(torch.cat([results(rows) for rows in x.split(size)]), whole)


@every_type
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(native, kind, poison):
    loaded, _ = matrix(native, kind, 8, width_for(kind), np.random.default_rng(5))
    x, out = torch.ones(3, width_for(kind)), torch.zeros(3, 8)
    x[1, 5] = poison
    native.project_onto(out, x, loaded)
    assert out.isfinite().all(1).tolist() == [True, False, True]


def attend_in_chunks(ops, qkv, kv_heads, size, chunk, pages):
    # NaN wherever nothing is written, so that reading such a slot shows.
    cache = torch.full(
        (max(pages) + 1, kv_heads, 2, PAGE_TOKENS * size), torch.nan, dtype=torch.float16, device=ops.device
    )
    frequencies = 100.0 ** -(np.arange(0, size, 2) / size)
    results = []
    for start in range(0, len(qkv), chunk):
        rows = on(ops, qkv[start : start + chunk])
        batch = batch_of(
            [Span(position=start, length=len(rows), pages=pages[: pages_for(start + len(rows))])]
        )
        ops.rotate_and_store(rows, ops.turns(batch, frequencies), cache, batch)
        results.append(ops.attend(rows, cache, batch, size**-0.5).clone())
    return torch.cat(results)


@pytest.mark.parametrize("heads,kv_heads,size", [(2, 2, 16), (9, 3, 64), (8, 1, 80)])
def test_paged_attention(ops, heads, kv_heads, size):
    rng = np.random.default_rng(6)
    qkv, pages = 2 * rng.standard_normal((53, (heads + 2 * kv_heads) * size)), [5, 0, 7, 2]
    q, k, v = np.split(qkv.reshape(53, -1, size), [heads, heads + kv_heads], axis=1)
    turn = np.exp(1j * np.arange(53)[:, None, None] * 100.0 ** -(np.arange(0, size, 2) / size))
    q, k = ((part.copy().view(np.complex128) * turn).view(np.float64) for part in (q, k))
    q, k, v = (
        torch.tensor(part).transpose(0, 1)
        for part in (q, k.astype("f2").astype("f8"), v.astype("f2").astype("f8"))
    )
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    whole = attend_in_chunks(ops, qkv, kv_heads, size, 53, pages)
    assert_close(whole, expected.transpose(0, 1).flatten(1).numpy(), 1e-3)
    for chunk in (1, 5, 16, 17):
        ops.use_threads(1 + chunk % 2)
        chunked = attend_in_chunks(ops, qkv, kv_heads, size, chunk, pages)
        assert (
            torch.equal(chunked, whole) if ops.name == "native" else torch.allclose(chunked, whole, atol=1e-4)
        )


def test_the_cache_rounds_to_float16_as_numpy_does(native):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    between = (halves[:-1] + halves[1:]) / 2
    values = np.concatenate([halves, -between, np.nextafter(between, np.inf), [65520, 1e9]]).astype(
        np.float32
    )
    values = np.resize(values, (len(values) // 64 + 1, 64))
    batch = batch_of([Span(position=0, length=len(values), pages=range(pages_for(len(values))))])
    cache = torch.zeros(len(batch.pages), 1, 2, PAGE_TOKENS * 64, dtype=torch.float16)
    native.rotate_and_store(torch.tensor(np.tile(values, 3)), native.turns(batch, np.zeros(32)), cache, batch)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            cache[:, 0, 1].reshape(-1, 64)[: len(values)].numpy(), values.astype(np.float16)
        )


def test_bad_indices_and_shapes_never_reach_the_kernels(native):
    loaded, _ = matrix(native, Type.Q8_0, 8, 32, np.random.default_rng(7))
    cache = torch.zeros(2, 1, 2, PAGE_TOKENS * 16, dtype=torch.float16)
    outside = batch_of([Span(position=0, length=1, pages=[2])])
    two_rows = batch_of([Span(position=0, length=2, pages=[0])])
    for call, message in [
        (lambda: native.embed(loaded, np.array([8])), "outside the vocabulary"),
        (lambda: native.project_onto(torch.zeros(1, 8), torch.zeros(1, 64), loaded), "does not match"),
        (lambda: native.project_onto(torch.zeros(1, 7), torch.zeros(1, 32), loaded), "wrong shape"),
        (lambda: native.attend(torch.zeros(1, 48), cache, outside, 1.0), "outside the pool"),
        (lambda: native.attend(torch.zeros(1, 48), cache, two_rows, 1.0), "do not cover"),
        (lambda: loaded.fill(7, np.zeros((2, 34), np.uint8)), "too many rows"),
        (lambda: _native.Matrix(Type.Q4_K, 8, 32), "whole blocks"),
        (lambda: _native.Matrix(Type.IQ2_XS, 8, 256), "unknown tensor type"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
