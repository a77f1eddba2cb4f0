"""Tests that attention on a GPU gives a token the same bits, however its work is shared out."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from layerline.models.features import KvShape
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.cuda import attention as paged
from layerline_shard.backends.cuda.launcher import Architecture
from layerline_shard.backends.interface import Attention
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.sparse import Ranking, Selection
from support.ops import DEVICES, assert_close, backend, on


class Case(NamedTuple):
    heads: int
    kv: KvShape
    tokens: int
    kind: str = "f16"
    window: int = 0
    cap: float = 0.0
    sinks: bool = False


# Each ends just past the end of a segment. From 8192 positions on, a split has several segments.
CASES = {
    "grouped": Case(6, KvShape(2, 32, 32), 514),
    "window, cap and sinks": Case(3, KvShape(1, 32, 32), 8194, "q8_0", window=250, cap=9.0, sinks=True),
    "several segments in a split": Case(2, KvShape(1, 16, 16), 8450),
    # The last token's window starts a segment later than its neighbours'.
    "window of more segments than splits": Case(1, KvShape(1, 16, 16), 9218, window=8194),
    "latent": Case(70, KvShape(1, 96, 64, latent=True), 770, "q4_0"),
    "floats": Case(4, KvShape(2, 80, 48), 770, "f32", sinks=True),
    "bfloat16": Case(2, KvShape(1, 32, 32), 514, "bf16", window=258),
}
QUICK = ["grouped", "window, cap and sinks"]


class Layer:
    """A full cache, and queries for its last positions."""

    def __init__(self, case):
        self.ops, self.case, rng, kv = backend("triton"), case, np.random.default_rng(3), case.kv
        self.pages = rng.permutation(pages_for(case.tokens)).tolist()
        options = ModelOptions(key_type=case.kind, value_type=case.kind)
        self.cache = LayerCache(kv, options, len(self.pages), self.ops.device)
        self.cache.tensor.fill_(0xFF)  # NaN in every type, so that reading an unwritten slot shows
        keys, values = (self.random(rng, case.tokens, kv.heads, n) for n in (kv.key_size, kv.value_size))
        self.cache.store(self.batch([(0, case.tokens)]), keys, None if kv.latent else values)
        self.queries = 2 * self.random(rng, case.tokens, case.heads * kv.key_size)
        sinks = on(self.ops, rng.uniform(2, 8, case.heads)) if case.sinks else None
        self.attention = Attention(
            case.heads, kv, kv.key_size**-0.5, window=case.window, cap=case.cap, sinks=sinks
        )

    def random(self, rng, *shape):
        return on(self.ops, rng.standard_normal(shape))

    def batch(self, spans):
        return batch_of(
            [SequenceChunk(position=at, length=n, pages=self.pages[: pages_for(at + n)]) for at, n in spans]
        )

    def attend(self, spans, processors=None):
        batch, usual = self.batch(spans), self.ops.launch
        self.ops.launch = replace(usual, processors=processors or usual.processors)
        out = self.ops.attend(self.queries[batch.positions], self.cache, batch, self.attention)
        self.ops.launch = usual
        assert not usual.counters.any()
        return out.cpu().numpy()

    def expected(self, position):
        case, held = self.case, self.cache.load(torch.tensor(self.pages, device=self.ops.device))
        seen = slice(max(0, position + 1 - case.window) if case.window else 0, position + 1)
        keys, values = (x[seen].cpu().double().numpy().repeat(case.heads // case.kv.heads, 1) for x in held)
        query = self.queries[position].cpu().numpy().reshape(case.heads, -1)
        scores = np.einsum("hd,khd->hk", query, keys) * self.attention.scale
        weights = np.exp(case.cap * np.tanh(scores / case.cap) if case.cap else scores)
        totals = weights.sum(1) + (self.attention.sinks.exp().cpu().numpy() if case.sinks else 0)
        return (np.einsum("hk,khd->hd", weights, values) / totals[:, None]).ravel()


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.long) for name in CASES]
)
def test_a_token_has_the_same_bits_in_any_tile_and_with_any_workers(name, monkeypatch):
    layer, end = Layer(CASES[name]), CASES[name].tokens
    chunk = layer.attend([(end - 12, 12)])  # Its tokens end in different segments.
    assert_close(torch.from_numpy(chunk[-3:]), np.array([layer.expected(end - n) for n in (3, 2, 1)]), 3e-3)
    np.testing.assert_array_equal(layer.attend([(end - 1, 1)], processors=132), chunk[-1:])
    np.testing.assert_array_equal(layer.attend([(5, 2), (end - 4, 3)], processors=3)[2:], chunk[-4:-1])
    monkeypatch.setattr(paged, "_PARTIAL_BYTES", 0)  # Now one program takes all of a tile's splits.
    np.testing.assert_array_equal(layer.attend([(end - 3, 1), (end - 2, 2)]), chunk[-3:])


def test_rows_past_the_room_for_partial_results_have_the_same_bits(monkeypatch):
    layer, spans = Layer(Case(1, KvShape(1, 16, 16), 300)), [(299, 1), (280, 2), (260, 1)]
    shared = layer.attend(spans, processors=4)
    monkeypatch.setattr(paged, "_PARTIAL_BYTES", 2 * 32 * 20 * 4)  # two rows
    np.testing.assert_array_equal(layer.attend(spans, processors=4), shared)


@pytest.mark.long
def test_each_of_hundreds_of_chunks_finds_its_tiles():
    layer = Layer(Case(5, KvShape(1, 16, 16), 40))
    whole, spans = layer.attend([(0, 40)]), [(n % 9, 1 if n % 50 else 30) for n in range(270)]
    np.testing.assert_array_equal(layer.attend(spans), whole[layer.batch(spans).positions])


@pytest.mark.skipif("cuda" in DEVICES, reason="a card runs only its own tiles")
@pytest.mark.parametrize(
    ("card", "kind"),
    [
        (Architecture("gfx1100", 64 << 10, 32), "q8_0"),
        (Architecture("gfx942", 64 << 10, 64), "f16"),
        (Architecture("sm_75", 64 << 10, 32), "f32"),
        (Architecture("sm_86", 99 << 10, 32), "f16"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_other_cards_tiles_attend_to_a_wide_latent_cache(card, kind):
    layer = Layer(Case(2, KvShape(1, 576, 512, latent=True), 20, kind))
    layer.ops.launch = replace(layer.ops.launch, architecture=card)
    assert_close(torch.from_numpy(layer.attend([(19, 1)])[0]), layer.expected(19), 3e-3)


def test_a_sparse_layer_selects_and_attends_alike_with_any_workers():
    layer, budget = Layer(Case(3, KvShape.of_rows(32), 330)), 270
    ops, usual, results = layer.ops, layer.ops.launch, []
    for spans, processors in [([(329, 1)], 1), ([(3, 1), (329, 1)], 3)]:
        batch, ops.launch = layer.batch(spans), replace(usual, processors=processors)
        queries, chosen = layer.queries[batch.positions], ops.launch.empty(batch.rows, 1, budget)
        ops.select(queries.view(batch.rows, 3, -1), None, layer.cache, batch, Ranking(), chosen)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(paged, "_PARTIAL_BYTES", (processors > 1) << 20)
            mixed = ops.attend_sparse(queries, layer.cache, batch, layer.attention, Selection(chosen))
        results.append(torch.cat([chosen[-1, 0], mixed[-1]]))
    assert (results[0][:budget] >= 0).all() and torch.equal(*results)


@pytest.mark.skipif("cuda" in DEVICES, reason="a card runs only its own tiles")
def test_an_indexer_that_reads_its_keys_in_steps_selects_the_best_blocks():
    layer, lists = Layer(Case(2, KvShape.of_rows(128), 40)), []
    layer.ops.launch = replace(layer.ops.launch, architecture=Architecture("gfx1100", 64 << 10, 32))
    for ops in (layer.ops, backend("cpu")):
        lists.append(torch.empty(1, 1, 3))
        queries = layer.queries[39:].view(1, 2, -1)
        ops.select(queries, None, layer.cache, layer.batch([(39, 1)]), Ranking(block=4), lists[-1])
    assert torch.equal(*lists)
