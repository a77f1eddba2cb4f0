"""Tests the KV cache and attention against `gguf`'s quantisation and float64 arithmetic."""

from dataclasses import replace
from typing import get_args

import gguf
import numpy as np
import pytest
import torch

from layerline.models.cache_spec import CacheId, CacheSpec
from layerline.models.features import KvShape
from layerline.models.tensor_types import kv_row_bytes, kv_tensor_type
from layerline.protocol.model_location import KvType, ModelOptions
from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk, Step
from layerline.protocol.shard_requests import PullPagesRequest
from layerline_shard.backends import _native
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.interface import Attention, Norm
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.kv_cache.kv_pool import KvPool
from support.ops import (
    assert_close,
    backend,
    every_backend,
    every_backend_and_case,
    every_instruction_set,
    normalised,
    on,
    rounding,
)

KV_TYPES = get_args(KvType)
TOKENS, PAGES, MAGNITUDE = 53, [5, 0, 7, 2], 1.1
# A case has the query heads, the cache's shape, the rotated width, the KV types, and the other settings.
CASES = {
    "plain": (2, KvShape(2, 16, 16), 16, "f16 f16", {}),
    "grouped": (9, KvShape(3, 64, 64), 64, "f16 f16", {}),
    "one key head": (8, KvShape(1, 80, 80), 80, "bf16 f32", {}),
    "partial rope in halves": (4, KvShape(2, 64, 32), 44, "f32 bf16", {"rotate_halves": True}),
    "partial rope": (2, KvShape(1, 32, 32), 22, "f16 f16", {"rotate_from": 4}),
    "norms": (4, KvShape(2, 32, 32), 32, "f32 f32", {"query_norm": 32, "key_norm": 32}),
    "window": (3, KvShape(3, 32, 48), 32, "f16 f16", {"window": 21}),
    "window within a tile": (2, KvShape(2, 32, 32), 32, "q4_0 q8_0", {"window": 2}),
    "heads of 256": (8, KvShape(1, 256, 256), 64, "f16 f16", {"window": 40, "rotate_halves": True}),
    "heads of 512": (2, KvShape(1, 512, 512), 512, "q8_0 f16", {"query_norm": 512, "key_norm": 512}),
    "cap": (2, KvShape(1, 32, 32), 32, "f32 f16", {"cap": 3.0}),
    "sinks": (8, KvShape(2, 96, 64), 64, "q8_0 q4_0", {"window": 16, "cap": 9.0, "sinks": True}),
    **{
        f"latent {kind}": (
            7,
            KvShape(1, 96, 64, True),
            32,
            f"{kind} f16",
            {"rotate_from": 64, "key_norm": 64},
        )
        for kind in KV_TYPES
    },
}
# Together, the first list has every kind of rotation, and the second every type, layout, grouping and window.
ROTATIONS = [
    "plain",
    "grouped",
    "one key head",
    "partial rope in halves",
    "partial rope",
    "norms",
    "latent f16",
]
LAYOUTS = ["plain", "one key head", "window", "window within a tile", "sinks", "latent q4_0"]
# The long cases cover several of the segments that softmax is taken in.
LONG_TOKENS, LONG_PAGES = 600, list(range(75, 0, -2))
LONG_CASES = {
    "long": (2, KvShape(2, 16, 80), 16, "f16 f16", {}),
    "long window": (3, KvShape(1, 32, 32), 32, "q8_0 bf16", {"window": 270, "sinks": True}),
    "long with a short window": (5, KvShape(1, 16, 16), 16, "f32 f32", {"window": 9, "cap": 9.0}),
    "long latent": (2, KvShape(1, 32, 16, True), 16, "f16 f16", {"rotate_from": 16}),
}


def chunk_at(position, length, pages):
    return SequenceChunk(position=position, length=length, pages=pages[: pages_for(position + length)])


def new_cache(ops, kv, key_type="f16", value_type="f16", pages=12):
    cache = LayerCache(kv, ModelOptions(key_type=key_type, value_type=value_type), pages, ops.device)
    cache.tensor.fill_(0xFF)  # NaN in every type, so that reading an unwritten slot shows
    return cache


def through_gguf(values, kind):
    kind = kv_tensor_type(kind)
    return gguf.dequantize(gguf.quantize(values.astype(np.float32), kind), kind)


class Layer:
    """One case's attention settings, cache and random inputs on the backend `ops`."""

    def __init__(self, ops, case, tokens=TOKENS):
        heads, kv, rotary_size, types, settings = (CASES | LONG_CASES)[case]
        rng, settings = np.random.default_rng(6), dict(settings)
        for key in settings.keys() & {"query_norm", "key_norm"}:
            settings[key] = Norm(on(ops, rng.uniform(0.5, 2, settings[key])), 1e-5)
        if "sinks" in settings:
            settings["sinks"] = on(ops, rng.uniform(-3, 12, heads))
        self.ops, self.types = ops, types.split()
        self.attention = Attention(heads, kv, kv.key_size**-0.5, **settings)
        self.cache = new_cache(ops, kv, *self.types, pages=3 * pages_for(tokens))
        self.frequencies = 100.0 ** -(np.arange(0, rotary_size, 2) / rotary_size)
        width = (heads + kv.heads) * kv.key_size + (not kv.latent) * kv.heads * kv.value_size
        self.qkv = (2 * rng.standard_normal((tokens, width))).astype(np.float32)

    def step(self, chunks):
        """Returns the rows after rotation, and attention's result."""
        batch = batch_of(chunks)
        rows, cos_sin = (
            on(self.ops, self.qkv[batch.positions]),
            self.ops.rope_cos_sin(batch, self.frequencies, MAGNITUDE),
        )
        self.ops.rotate_and_store(rows, cos_sin, self.cache, batch, self.attention)
        return rows.cpu().numpy(), self.ops.attend(rows, self.cache, batch, self.attention).clone()

    def split(self, rows):
        heads, kv = self.attention.heads, self.attention.kv
        q, k, v = np.split(rows.astype(np.float64), np.cumsum([heads, kv.heads]) * kv.key_size, axis=1)
        return [part.reshape(len(rows), n, -1) for part, n in ((q, heads), (k, kv.heads), (v, kv.heads))]


@every_backend_and_case(CASES, interpreted=ROTATIONS)
def test_heads_are_normalised_and_rotated(name, case):
    layer = Layer(backend(name), case)
    settings, count = layer.attention, len(layer.frequencies)
    one = settings.rotate_from + np.arange(count) * (1 if settings.rotate_halves else 2)
    other = one + (count if settings.rotate_halves else 1)
    phases = MAGNITUDE * np.exp(1j * np.arange(TOKENS)[:, None, None] * layer.frequencies)
    expected = layer.split(layer.qkv)
    for heads, norm in zip(expected, (settings.query_norm, settings.key_norm), strict=False):
        if norm:
            size = len(norm.weight)
            heads[..., :size] = normalised(heads[..., :size], norm.weight.cpu().numpy())
        rotated = (heads[..., one] + 1j * heads[..., other]) * phases
        heads[..., one], heads[..., other] = rotated.real, rotated.imag

    for actual, heads in zip(layer.split(layer.step([chunk_at(0, TOKENS, PAGES)])[0]), expected, strict=True):
        np.testing.assert_allclose(actual, heads, rtol=0, atol=3e-6)


@every_backend_and_case(
    CASES | LONG_CASES, [*LAYOUTS, "heads of 512", "long window"], long=CASES | LONG_CASES
)
def test_attention_over_what_the_cache_holds(name, case):
    tokens, pages = (TOKENS, PAGES) if case in CASES else (LONG_TOKENS, LONG_PAGES)
    layer = Layer(backend(name), case, tokens)
    settings, kv = layer.attention, layer.attention.kv
    rows, actual = layer.step([chunk_at(0, tokens, pages)])
    q, k, v = layer.split(rows)
    k = through_gguf(k, layer.types[0])
    v = k[..., : kv.value_size] if kv.latent else through_gguf(v, layer.types[1])
    k, v = (part.repeat(settings.heads // kv.heads, axis=1) for part in (k, v))

    scores = np.einsum("qhd,khd->hqk", q, k, optimize=True) * settings.scale
    if settings.cap:
        scores = settings.cap * np.tanh(scores / settings.cap)
    weights = np.triu(np.tril(np.exp(scores)), 1 - (settings.window or tokens))
    sink_weights = (
        0 if settings.sinks is None else np.exp(settings.sinks.cpu().double().numpy())[:, None, None]
    )
    weights /= weights.sum(-1, keepdims=True) + sink_weights
    assert_close(
        actual,
        np.einsum("hqk,khd->qhd", weights, v, optimize=True).reshape(tokens, -1),
        rounding(layer.ops, 1e-5),
    )


@every_backend_and_case(CASES, interpreted=["window", "latent q4_0"], long=LAYOUTS)
def test_chunks_neighbours_pages_and_threads_change_nothing(name, case):
    ops = backend(name)
    _, whole = Layer(ops, case).step([chunk_at(0, TOKENS, PAGES)])
    for chunk in (1, 5, 17) if ops.name == "native" else (17,):
        ops.use_threads(1 + chunk // 6)
        layer = Layer(ops, case)
        results = [
            layer.step([chunk_at(0, 3, [4]), chunk_at(start, min(chunk, TOKENS - start), [11, 3, 1, 9])])[1][
                3:
            ]
            for start in range(0, TOKENS, chunk)
        ]
        assert_close(
            torch.cat(results), whole.cpu().numpy(), 0 if ops.name == "native" else rounding(ops, 1e-4)
        )


@every_instruction_set
@pytest.mark.parametrize("case", LONG_CASES)
def test_any_chunks_of_a_long_context_on_any_threads_give_the_same_bits(name, case):
    layer, rng = Layer(backend(name), case, LONG_TOKENS), np.random.default_rng(1)
    rows, whole = layer.step([chunk_at(0, LONG_TOKENS, LONG_PAGES)])
    for _ in range(40):
        layer.ops.use_threads(int(rng.integers(1, 5)))
        lengths = rng.choice([1, 1, 2, 7, 16, 30, 110], rng.integers(1, 4))
        # Most chunks start near the edge of a segment, or of a window that starts at one.
        starts = rng.choice([0, 256, 264, 400, 512, 525], len(lengths)) + rng.integers(-lengths - 1, 3)
        starts = starts.clip(0, LONG_TOKENS - lengths)
        batch = batch_of([chunk_at(start, n, LONG_PAGES) for start, n in zip(starts, lengths, strict=True)])
        actual = layer.ops.attend(on(layer.ops, rows[batch.positions]), layer.cache, batch, layer.attention)
        np.testing.assert_array_equal(actual.numpy(), whole.numpy()[batch.positions])


@every_instruction_set
@pytest.mark.parametrize("case", ["plain", "grouped", "latent f16"])
def test_a_broken_token_spoils_only_itself_and_those_after_it(name, case):
    layer = Layer(backend(name), case)
    _, sound = layer.step([chunk_at(0, TOKENS, PAGES)])
    layer.qkv[21] = np.nan
    _, broken = layer.step([chunk_at(0, TOKENS, PAGES)])
    assert torch.equal(broken[:21], sound[:21]) and broken[21:].isnan().all()


@every_instruction_set
def test_the_compiler_fuses_nothing_in_a_rotation(name):
    layer = Layer(backend(name), "grouped")
    chunks = [chunk_at(0, TOKENS, PAGES)]
    cos_sin = layer.ops.rope_cos_sin(batch_of(chunks), layer.frequencies, MAGNITUDE).numpy().copy()
    rows, _ = layer.step(chunks)
    (x, y), (cos, sin) = ((part[:, 0:64:2], part[:, 1:64:2]) for part in (layer.qkv, cos_sin))
    np.testing.assert_array_equal(
        rows[:, :64], np.stack([x * cos - y * sin, x * sin + y * cos], -1).reshape(-1, 64)
    )


def awkward_values():
    """Returns rows of 64 with each type's ties, zeros, equal peaks of both signs, and wide ranges."""
    halves = np.arange(0, 0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    between = (halves[:-1] + halves[1:]) / 2
    ties = np.stack([np.arange(128) - 63.5, np.arange(128) % 16 - 7.5]).astype(np.float32)
    ties[0, ::32], ties[1, ::32] = 127, -8
    rng = np.random.default_rng(0)
    spread = rng.standard_normal((40, 64)) * 10.0 ** rng.uniform(-9, 4, (40, 1))
    parts = [ties, np.nextafter(ties, 0), np.zeros(64), [3, -3] * 32, [-3, 3] * 32, spread]
    values = np.concatenate([*map(np.ravel, parts), halves, -between, np.nextafter(between, np.inf), [65520]])
    return np.resize(values, (len(values) // 64 + 1, 64)).astype(np.float32)


def stored(ops, kind, values):
    """Stores `values` as both keys and values, and returns what the cache gives back."""
    kv = KvShape(1, 64, 64)
    batch = batch_of([chunk_at(0, len(values), range(len(values)))])
    cache = new_cache(ops, kv, kind, kind, len(batch.pages))
    nothing = on(ops, np.zeros((len(values), 0)))
    ops.rotate_and_store(on(ops, np.tile(values, 3)), nothing, cache, batch, Attention(1, kv, 1.0))
    return [part[: len(values), 0].cpu().numpy() for part in cache.load(torch.from_numpy(batch.pages))]


@every_backend
@pytest.mark.parametrize("kind", KV_TYPES)
def test_the_cache_rounds_as_gguf_does(name, kind):
    values = awkward_values()
    with np.errstate(over="ignore"):
        expected = through_gguf(values, kind)
    for actual in stored(backend(name), kind, values):
        np.testing.assert_array_equal(actual, expected)


@every_backend
@pytest.mark.parametrize("kind", KV_TYPES)
def test_the_cache_hides_no_value_that_is_not_finite(name, kind):
    values = np.ones((4, 64))
    values[1, 37], values[2, 5] = np.nan, -np.inf
    for actual in stored(backend(name), kind, values):
        assert np.isfinite(actual).all(1).tolist() == [True, False, False, True]


@every_backend
@pytest.mark.parametrize("case", ["grouped", "sinks", "latent q4_0"])
def test_pages_survive_a_copy_to_another_shard_and_a_larger_pool(name, case):
    layer = Layer(backend(name), case)
    _, whole = layer.step([chunk_at(0, TOKENS, PAGES)])
    kv, (key_type, value_type) = layer.attention.kv, layer.types
    options = ModelOptions(key_type=key_type, value_type=value_type)
    source, target = (KvPool([(), (CacheSpec(kv),)], options, layer.ops.device) for _ in range(2))
    for pool in (source, target):
        pool.set_sizes(8)
        pool.add(1)
    source.mark_written(range(1, 2), batch_of([chunk_at(0, 40, PAGES)]))
    (layer.cache,) = source[1]
    layer.step([chunk_at(0, 40, PAGES)])

    (copy,) = source.read(
        PullPagesRequest(epoch=1, revision="", source_address="", layers=[1], pages=PAGES[:3])
    )
    row = kv_row_bytes(key_type, kv.key_size) + (not kv.latent) * kv_row_bytes(value_type, kv.value_size)
    assert len(copy.data) == 3 * source[1][0][0].nbytes == 3 * PAGE_TOKENS * kv.heads * row
    target.write(copy)
    target.set_sizes(20)
    target.resize_cache(CacheId(1, 0))
    target.free_and_move(range(1, 2), Step(free_pages=[1, 3, 4, 6]))
    rest = [chunk_at(40, TOKENS - 40, PAGES)]
    target.mark_written(range(1, 2), batch_of(rest))
    (layer.cache,) = target[1]
    tolerance = 0 if layer.ops.name == "native" else rounding(layer.ops, 1e-4)
    assert_close(layer.step(rest)[1], whole[40:].cpu().numpy(), tolerance)


def test_both_sides_agree_on_the_page_size():
    assert _native.PAGE_TOKENS == PAGE_TOKENS


@every_instruction_set
def test_bad_indices_and_shapes_never_reach_the_kernels(name):
    ops, kv = backend(name), KvShape(2, 16, 16)
    cache, plain, qkv = new_cache(ops, kv, pages=2), Attention(2, kv, 1.0), torch.zeros(1, 96)
    batch, cos_sin = batch_of([chunk_at(0, 1, [0])]), torch.zeros(1, 16)

    def rotate(**settings):
        ops.rotate_and_store(qkv, cos_sin, cache, batch, replace(plain, **settings))

    for call, message in [
        (lambda: ops.attend(qkv, cache, batch_of([chunk_at(0, 1, [2])]), plain), "outside the pool"),
        (lambda: ops.attend(qkv, cache, batch_of([chunk_at(0, 2, [0])]), plain), "do not cover"),
        (
            lambda: ops.attend(torch.zeros(1, 112), cache, batch, replace(plain, heads=3)),
            "do not match the cache",
        ),
        (lambda: ops.attend(qkv, cache, batch, replace(plain, heads=8)), "do not match the cache"),
        (lambda: ops.attend(qkv, cache, batch, replace(plain, sinks=torch.zeros(1))), "sinks do not match"),
        (lambda: rotate(heads=4), "do not match the cache"),
        (lambda: rotate(rotate_from=2), "sines have the wrong shape"),
        (lambda: rotate(key_norm=Norm(torch.zeros(17), 1e-5)), "norm does not match"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
