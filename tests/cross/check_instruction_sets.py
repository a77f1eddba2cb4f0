"""Checks the kernels that this machine cannot run, by emulation.

They are compared with `gguf`, float64 arithmetic and the reference backend. `make cross-check` builds the
drivers and runs this.
"""

import os
import subprocess
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import torch

from layerline.models.features import Activation, KvShape, StateRule, StateShape
from layerline.models.tensor_types import SUPPORTED_TYPES, kv_tensor_type
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.interface import Attention
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.sparse import Ranking
from support.blocks import LOW_BIT_TYPES, dequantized, random_rows
from support.ops import activated, assert_close, backend, normalised
from support.recurrences import RecurrentLayer
from support.sparse_cases import attended, best_blocks, pooled, through_gguf

BUILD = Path(os.environ["LAYERLINE_CROSS_BUILD"])
# Each driver is listed under the instruction set that it should choose. The Cortex-A72 has no dot product.
DRIVERS = {
    "neon": ["qemu-aarch64", "-cpu", "neoverse-n1", BUILD / "arm/driver"],
    "portable": ["qemu-aarch64", "-cpu", "cortex-a72", BUILD / "arm/driver"],
    "avx512": [BUILD / "simde/driver"],
}
pytestmark = pytest.mark.parametrize("name", DRIVERS)


def drive(name, job, tokens, numbers, arrays, sizes):
    """Runs a driver, and returns its arrays of floats and the bytes after them.

    It also checks that the chunk size and the thread count change no bit.
    """

    def run(threads, chunk):
        command = [*DRIVERS[name], job, *(str(int(n)) for n in (threads, tokens, chunk, *numbers))]
        given = b"".join(array.tobytes() for array in arrays)
        return subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout

    whole = run(1, tokens)
    assert [chunk for chunk in (1, 3, 13) if run(2, chunk) != whole] == []
    *floats, rest = np.split(np.frombuffer(bytearray(whole), np.uint8), 4 * np.cumsum(sizes))
    return *(torch.from_numpy(part.view(np.float32)) for part in floats), torch.from_numpy(rest)


def test_the_processor_gets_the_best_that_it_can_run(name):
    assert subprocess.check_output([*DRIVERS[name], "name"], text=True) == name


@pytest.mark.parametrize("fill", [None, 0xFF, 0x80])
@pytest.mark.parametrize("kind", SUPPORTED_TYPES, ids=lambda kind: kind.name)
def test_products(name, kind, fill):
    tokens, rows, columns, rng = 15, 70, 512, np.random.default_rng(1)
    data = random_rows(kind, rows, columns, rng, fill)
    weights = dequantized(data, kind).astype(np.float64)
    # These activations fit 8 bits exactly, use every step, and reach the largest sums.
    codes, steps = rng.integers(-127, 128, (tokens, 16, 32)), rng.integers(1, 9, (tokens, 16, 1))
    codes[:, :, 7], codes[0], codes[1], steps[:, ::8], steps[:2] = 127, 127, -127, 8, 8
    if kind in LOW_BIT_TYPES:
        steps = 2 ** np.log2(steps).astype(int)
    x, norm = (codes * steps / 512).reshape(tokens, columns), np.full(columns, 0.25)

    arrays = data, x.astype(np.float32), norm.astype(np.float32)
    sizes = rows * columns, tokens * rows, tokens * rows
    held, product, gated, _ = drive(name, "products", tokens, (kind, rows, columns), arrays, sizes)
    np.testing.assert_array_equal(held.view(rows, columns), weights.astype(np.float32))
    assert_close(product.view(tokens, rows), x @ weights.T, 1e-5)
    inner = normalised(x, norm) @ weights.T
    assert_close(gated.view(tokens, rows), activated(Activation.SILU, inner, inner), 1e-4)


@pytest.mark.parametrize(
    ("heads", "kv", "types", "settings"),
    [
        (3, KvShape(1, 32, 80), ("f16", "f16"), {}),
        (2, KvShape(2, 32, 32), ("q8_0", "q4_0"), {"window": 70, "rotate_halves": True}),
        (2, KvShape(1, 32, 32), ("q4_0", "q8_0"), {"window": 9, "cap": 3}),
        (1, KvShape(1, 48, 16), ("bf16", "f32"), {}),
        (2, KvShape(1, 48, 32, True), ("f16", "f16"), {}),
    ],
)
def test_attention(name, heads, kv, types, settings):
    tokens, rotary_size, ops = 275, 22, backend("cpu")
    attention = Attention(heads, kv, kv.key_size**-0.5, **settings)
    batch = batch_of([SequenceChunk(length=tokens, pages=range(pages_for(tokens)))])
    cache = LayerCache(kv, ModelOptions(key_type=types[0], value_type=types[1]), len(batch.pages), ops.device)
    cache.tensor.fill_(0xFF)
    width = (heads + kv.heads) * kv.key_size + (not kv.latent) * kv.heads * kv.value_size
    qkv = torch.randn(tokens, width, generator=torch.Generator().manual_seed(2)) * 2
    cos_sin = ops.rope_cos_sin(batch, 100.0 ** -(np.arange(0, rotary_size, 2) / rotary_size), 1.0)

    numbers = heads, kv.heads, kv.latent, cache.key_type, kv.key_size, cache.value_type, kv.value_size
    numbers += rotary_size, attention.rotate_halves, attention.window, attention.cap
    arrays = qkv.numpy(), cos_sin.numpy(), np.float32(attention.scale)
    sizes = qkv.numel(), tokens * heads * kv.value_size
    rows, out, memory = drive(name, "attention", tokens, numbers, arrays, sizes)
    rows = rows.view(tokens, width)
    ops.rotate_and_store(qkv, cos_sin, cache, batch, attention)
    assert_close(rows, qkv.numpy(), 1e-6)
    ops.rotate_and_store(rows, cos_sin[:, :0], cache, batch, attention)
    assert torch.equal(memory, cache.tensor.flatten())
    assert_close(out.view(tokens, -1), ops.attend(rows, cache, batch, attention).numpy(), 1e-5)


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_sparse_attention(name, kind):
    tokens, size, heads, ratio, budget, window, rng = 275, 32, 7, 2, 9, 21, np.random.default_rng(3)
    rows = rng.standard_normal((tokens, 2 * size), np.float32)
    queries = rng.standard_normal((tokens, heads, size), np.float32)
    numbers = kv_tensor_type(kind), size, heads, ratio, budget, window
    sizes = tokens * size, tokens * budget, queries.size
    *results, _ = drive(name, "sparse", tokens, numbers, (rows, queries), sizes)
    compressed, chosen, out = (result.view(tokens, -1) for result in results)
    compressed = compressed[ratio - 1 :: ratio]
    expected = [pooled(rows, end, ratio, True, None, False) for end in range(ratio, tokens + 1, ratio)]
    assert_close(compressed, np.array(expected), 1e-6)
    keys, recent = through_gguf(compressed.numpy(), kind), through_gguf(rows[:, :size], kind)
    for end, own in enumerate(queries, 1):
        best = best_blocks(own, np.ones(heads), keys, list(range(end // ratio)), Ranking(), budget)
        assert chosen[end - 1].tolist() == best
        seen = np.r_[keys[[row for row in best if row >= 0]], recent[:end][-window:]]
        assert_close(out[end - 1], attended(own, seen, seen, 0.25).ravel(), 1e-5)


@pytest.mark.parametrize("rule", StateRule, ids=lambda rule: rule.name)
def test_recurrence(name, rule):
    tokens, shape = 45, StateShape(rule, 4, 2, 27, 53, 4)
    layer = RecurrentLayer(backend("cpu"), shape, tokens, tiled=rule is StateRule.DELTA)
    own = layer.recurrence
    numbers = *astuple(shape), shape.conv_channels, shape.decay_width, shape.beta_width
    numbers += shape.slot_bytes // 4, own.tiled
    weights = own.conv, own.conv_bias, own.decay_bias, own.decay_rate, own.skip
    arrays = layer.rows, np.float32(own.epsilon), *(one.numpy() for one in weights if one is not None)
    expected = layer.expected()
    *actual, _ = drive(name, "recurrence", tokens, numbers, arrays, [one.size for one in expected])
    for flat, one in zip(actual, expected, strict=True):
        assert_close(flat.view(one.shape), one, 1e-5)
