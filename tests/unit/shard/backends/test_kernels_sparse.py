"""Tests the ops of sparse attention against float64 arithmetic."""

from dataclasses import replace
from typing import NamedTuple, get_args

import numpy as np
import pytest
import torch

from layerline.models.cache_spec import CacheGroup
from layerline.models.features import KvShape
from layerline.protocol.model_location import KvType
from layerline_shard.backends.interface import Attention, LayerRequirements, Norm
from layerline_shard.backends.sparse import IndexerShape, Pooling, Ranking, Selection
from support.dry_gpu import DryGpu
from support.ops import (
    NATIVE,
    assert_close,
    backend,
    every_backend,
    every_backend_and_case,
    every_instruction_set,
    normalised,
    on,
    rounding,
)
from support.sparse_cases import (
    Sequence,
    attended,
    best_blocks,
    pooled,
    random_blocks,
    rows_in,
    through_gguf,
)

KV_TYPES = get_args(KvType)


def columns_of(ops, values):
    """Returns `values` on the device as some of wider rows' columns, with NaN on either side."""
    wide = np.pad(values.reshape(len(values), -1), [(0, 0), (3, 2)], constant_values=np.nan)
    return on(ops, wide)[:, 3:-2].unflatten(1, values.shape[1:])


@every_backend
@pytest.mark.parametrize(
    ("halves", "inverse", "ratio"), [(False, True, 1), (True, False, 4), (True, True, 3)]
)
def test_heads_rotate_by_the_first_position_of_their_group(name, halves, inverse, ratio):
    ops, batch = backend(name), Sequence(99).batch([(90, 9), (0, 2)])
    frequencies, x = 0.7 ** np.arange(11), np.random.default_rng(0).standard_normal((11, 3, 30))
    heads = columns_of(ops, x)
    ops.rope_cos_sin(batch, frequencies, 1.0, ratio + 1)  # which must not be mistaken for the next
    ops.rotate(
        heads[..., 5:27], ops.rope_cos_sin(batch, frequencies, 1.0, ratio), halves=halves, inverse=inverse
    )
    one = 5 + np.arange(11) * (1 if halves else 2)
    other, starts = one + (11 if halves else 1), batch.positions - batch.positions % ratio
    phases = np.exp((-1j if inverse else 1j) * starts[:, None, None] * frequencies)
    turned = (x[..., one] + 1j * x[..., other]) * phases
    x[..., one], x[..., other] = turned.real, turned.imag
    assert_close(heads, x, 1e-6)


@every_backend
@pytest.mark.parametrize("size", [21, 300])
def test_layer_norm_centres_each_head(name, size):
    ops, rng = backend(name), np.random.default_rng(1)
    x, (weight, bias) = 5 + rng.standard_normal((3, 2, size)), rng.standard_normal((2, size))
    heads = columns_of(ops, x)
    ops.layer_norm(heads, Norm(on(ops, weight), 1e-5), on(ops, bias))
    assert_close(heads, normalised(x - x.mean(2, keepdims=True), weight) + bias, 3e-6)


@every_backend
@pytest.mark.parametrize(("kind", "ratio"), list(zip(KV_TYPES, [1, 4, 128, 16, 2], strict=True)))
def test_only_the_token_that_ends_a_group_stores_its_row(name, kind, ratio):
    ops, sequence = backend(name), Sequence(270)
    rows = np.random.default_rng(2).standard_normal((270, 96))
    cache = sequence.cache(ops, KvShape.of_rows(96, ratio=ratio), kind)
    batch = sequence.batch([(127, 143), (0, 127)])
    ops.store_rows(columns_of(ops, rows[batch.positions]), cache, batch)
    ends = np.arange(ratio - 1, 270, ratio)
    held = cache.load(torch.arange(sequence.pool_pages, device=ops.device))[0].cpu().numpy()
    held = held.reshape(sequence.pool_pages, -1, 96)
    assert np.array_equal(
        held[np.array(sequence.pages)[ends // 16], ends % 16 // ratio], through_gguf(rows[ends], kind)
    )
    assert np.isfinite(held).any(2).sum() == len(ends)


# A case has the result's width, the ratio, and whether there are gates, a bias and an overlap.
POOLINGS = {
    "mean": (16, 4, False, False, False),
    "gates": (8, 2, True, False, False),
    "overlap": (148, 4, True, True, True),
    "groups of many pages": (16, 128, True, True, False),
}


@every_backend_and_case(POOLINGS, interpreted=POOLINGS)
def test_a_group_is_pooled_at_its_last_token(name, case):
    size, ratio, gated, biased, overlap = POOLINGS[case]
    ops, sequence, rng = backend(name), Sequence(257), np.random.default_rng(3)
    rows = 3 * rng.standard_normal((257, size * (1 + gated) * (1 + overlap)))
    bias = rng.standard_normal((ratio, size * (1 + overlap))) if biased else None
    pooling = Pooling(ratio, gated, None if bias is None else on(ops, bias), overlap)
    recent = sequence.cache(ops, KvShape.of_rows(rows.shape[1], exact=True), "q4_0", CacheGroup.WINDOW)
    ops.store_rows(on(ops, rows), recent, sequence.batch([(0, 257)]))
    batch = sequence.batch([(255, 2), (0, 8), (19, 1), (126, 2)], pooling.window)
    expected = [
        np.zeros(size) if end % ratio else pooled(rows, end, ratio, gated, bias, overlap)
        for end in batch.positions + 1
    ]
    assert_close(ops.pool(recent, batch, pooling), np.array(expected), 2e-6)


class Indexer(NamedTuple):
    heads: int
    budget: int
    ranking: Ranking = Ranking()
    kind: str = "f16"
    size: int = 32
    ratio: int = 1
    lists: int = 1
    weighted: bool = True
    candidates: tuple = ()  # their budget, their block and whether they have a tail


INDEXERS = {
    "tokens": Indexer(7, 20, size=48),
    "large budget": Indexer(2, 300, Ranking(pinned=3), "f32"),
    "compressed": Indexer(20, 5, kind="q8_0", ratio=4),
    "compressed over pages": Indexer(3, 2, kind="bf16", ratio=32, weighted=False),
    "blocks for each head": Indexer(3, 3, Ranking(False, 128, 1), lists=3, weighted=False),
    "odd blocks": Indexer(4, 9, Ranking(True, 6, 2), "q4_0", ratio=2, lists=2),
    "candidates": Indexer(5, 12, ratio=2, candidates=(40, 8, False)),
    "candidates and a tail": Indexer(5, 6, Ranking(pinned=1), candidates=(3, 4, True)),
}
# These straddle budgets, pages, the stretches that are scored together, and the shares of threads.
SELECTING_SPANS = [(1020, 7), (0, 24), (62, 4), (298, 4), (383, 3), (1099, 1)]


class Selecting:
    """An indexer's keys and inputs. Whole numbers give exact scores on every backend, and many ties."""

    def __init__(self, ops, case, whole=True):
        self.ops, self.case, self.sequence, rng = ops, case, Sequence(1100), np.random.default_rng(4)
        keys = rng.integers(-2, 3, (1100, case.size)) if whole else rng.standard_normal((1100, case.size))
        self.queries = rng.integers(-2, 3, (1100, case.heads, case.size)).astype(float)
        self.weights = rng.integers(-1, 3, (1100, case.heads)).astype(float)
        # A block's peak sets its scale, and a query's peak that of a GPU's float16.
        keys[:, ::32], self.queries[..., 0], self.queries[..., 1] = 127 if case.kind == "q8_0" else -8, 0, 2
        shape = KvShape.of_rows(case.size, ratio=case.ratio)
        self.cache = self.sequence.filled(ops, shape, case.kind, keys[:, None])
        self.keys = through_gguf(keys, case.kind)[case.ratio - 1 :: case.ratio]

    def candidates(self, position):
        budget, block, _ = self.case.candidates
        available = -(-((position + 1) // self.case.ratio) // block)
        return random_blocks(np.random.default_rng(position), available, budget)

    def run(self, spans):
        ops, case, batch = self.ops, self.case, self.sequence.batch(spans)
        out, within = columns_of(ops, np.full((batch.rows, case.lists, case.budget), 7.0)), None
        if case.candidates:
            blocks = np.array([[self.candidates(at)] for at in batch.positions], float)
            within = Selection(columns_of(ops, blocks), *case.candidates[1:])
        weights = columns_of(ops, self.weights[batch.positions]) if case.weighted else None
        queries = columns_of(ops, self.queries[batch.positions])
        ops.select(queries, weights, self.cache, batch, case.ranking, out, within)
        return out.cpu().numpy().tolist()

    def expected(self, spans):
        case, results = self.case, []
        for at in self.sequence.batch(spans).positions:
            visible = (at + 1) // case.ratio
            rows = list(range(visible))
            if case.candidates:
                rows = rows_in(self.candidates(at), *case.candidates[1:], visible)
            weights = self.weights[at] if case.weighted else np.ones(case.heads)
            lists = zip(np.split(self.queries[at], case.lists), np.split(weights, case.lists), strict=True)
            results.append([best_blocks(*own, self.keys, rows, case.ranking, case.budget) for own in lists])
        return results


@every_backend_and_case(INDEXERS, interpreted=["compressed", "odd blocks", "candidates and a tail"])
def test_the_best_blocks_are_selected_and_ties_go_to_the_lower(name, case):
    layer = Selecting(backend(name), INDEXERS[case])
    spans = [(2, 1), (611, 1)] if name == "triton" else SELECTING_SPANS
    assert layer.run(spans) == layer.expected(spans)


@pytest.mark.long
@pytest.mark.parametrize("case", INDEXERS)
def test_triton_selects_in_every_case(case, monkeypatch):
    layer = Selecting(backend("triton"), INDEXERS[case])
    assert layer.run([(1099, 1)]) == layer.expected([(1099, 1)])
    # Now only a few tokens' shortlists fit at a time.
    monkeypatch.setattr("layerline_shard.backends.cuda.sparse._SHORTLIST_BYTES", 3 << 10)
    spans = [(1023, 2), (0, 2), (63, 2), (299, 2)]
    assert layer.run(spans) == layer.expected(spans)


@every_backend
def test_a_score_that_is_not_a_number_ranks_last(name):
    layer = Selecting(backend(name), Indexer(2, 4))
    layer.cache.tensor[layer.sequence.pages[0]] = 0xFF
    layer.keys[:16] = np.nan
    assert layer.run([(17, 1)]) == layer.expected([(17, 1)]) == [[[0, 1, 16, 17]]]


@pytest.mark.parametrize("case", INDEXERS)
def test_a_selection_does_not_depend_on_the_batch_or_the_threads(case):
    layer = Selecting(backend(NATIVE[0]), INDEXERS[case], whole=False)
    together = layer.run([(1000, 100)])[-9:]
    for threads in (2, 5):
        layer.ops.use_threads(threads)
        assert layer.run([(1091, 9)]) == together
        assert layer.run([(1099, 1), (3, 1), (1098, 1)])[::2] == together[:-3:-1]


def random_spans(rng, tokens):
    lengths = rng.integers(1, 20, rng.integers(1, 4)).tolist()
    return [(int(rng.integers(tokens - length + 1) // rng.choice([1, 9])), length) for length in lengths]


@pytest.mark.parametrize("seed", range(8))
def test_random_indexers_select_the_best_blocks(seed):
    rng, ops = np.random.default_rng(seed), backend(NATIVE[seed % len(NATIVE)])
    lists, group, budget, pinned = rng.integers(1, [4, 9, 70, 4]).tolist()
    block, ratio = rng.choice([1, 1, 3, 64, 100]).item(), rng.choice([1, 2, 8, 48]).item()
    case = Indexer(
        lists * group, budget, Ranking(bool(seed % 2), block, pinned - 1), ratio=ratio, lists=lists
    )
    layer, spans = Selecting(ops, case), random_spans(rng, 1100)
    ops.use_threads(1 + seed % 4)
    assert layer.run(spans) == layer.expected(spans)


class Sparse(NamedTuple):
    heads: int
    kv: KvShape
    budget: int  # 0 for no selection
    kind: str = "f16"
    block: int = 1
    tail: bool = False
    lists: int = 1
    window: int = 0
    cap: float = 0.0


LATENT = KvShape(1, 96, 64, latent=True)
ATTENTIONS = {
    **{f"tokens {kind}": Sparse(7, LATENT, 270, kind) for kind in KV_TYPES},
    **{f"grouped {kind}": Sparse(6, KvShape(2, 64, 32), 70, kind, 4, True) for kind in KV_TYPES},
    "grouped tokens": Sparse(2, KvShape(2, 16, 48), 300, cap=3.0),
    "no tail": Sparse(2, LATENT, 5, block=4),
    "blocks for each head": Sparse(4, KvShape(2, 32, 32), 3, block=128, lists=2),
    "odd blocks": Sparse(3, KvShape(3, 32, 32), 30, "q8_0", 7, lists=3),
    "many heads": Sparse(100, KvShape.of_rows(16), 20),
    "window and selection": Sparse(8, KvShape.of_rows(64, ratio=4), 100, window=200),
    "window and all rows": Sparse(3, KvShape.of_rows(32, ratio=128), 0, "q8_0", window=19),
    "window and tokens": Sparse(3, KvShape.of_rows(32), 40, "bf16", window=16),
    "compressed rows alone": Sparse(2, KvShape.of_rows(32, ratio=2), 0),
}
# These straddle budgets, pages, groups and softmax's segments, and the last leaves its page unfinished.
ATTENDING_SPANS = [(0, 5), (14, 4), (254, 4), (268, 4), (279, 8), (511, 2), (597, 1)]


class Attending:
    """One case's caches, queries and random selections."""

    def __init__(self, ops, case):
        self.ops, self.case, self.sequence, rng = ops, case, Sequence(598), np.random.default_rng(5)
        kv = case.kv
        keys, recent = rng.standard_normal((2, 598, kv.heads, kv.key_size))
        values = None if kv.latent else rng.standard_normal((598, kv.heads, kv.value_size))
        self.cache, self.recent = self.sequence.filled(ops, kv, case.kind, keys, values), None
        self.keys = through_gguf(keys, case.kind)[kv.ratio - 1 :: kv.ratio]
        self.values = self.keys[..., : kv.value_size] if kv.latent else through_gguf(values, case.kind)
        self.sinks = rng.uniform(-2, 5, case.heads) if case.window else None
        if case.window:
            shape = replace(kv, ratio=1)
            self.recent = self.sequence.filled(ops, shape, case.kind, recent, group=CacheGroup.WINDOW)
        self.recent_rows = through_gguf(recent, case.kind)
        self.queries = 2 * rng.standard_normal((598, case.heads * kv.key_size), np.float32)
        sinks = on(ops, self.sinks) if case.window else None
        self.attention = Attention(
            case.heads, kv, kv.key_size**-0.5, window=case.window, cap=case.cap, sinks=sinks
        )

    def blocks(self, position):
        case, rng = self.case, np.random.default_rng(position)
        visible = (position + 1) // case.kv.ratio
        available = -(-visible // case.block) if case.lists > 1 else visible // case.block
        return [random_blocks(rng, available, case.budget) for _ in range(case.lists)]

    def run(self, spans, blocks=None):
        ops, case, batch = self.ops, self.case, self.sequence.batch(spans, self.case.window)
        blocks = np.array(blocks or [self.blocks(at) for at in batch.positions], float)
        selection = Selection(columns_of(ops, blocks), case.block, case.tail) if case.budget else None
        queries = columns_of(ops, self.queries[batch.positions])
        return ops.attend_sparse(queries, self.cache, batch, self.attention, selection, self.recent).clone()

    def expected(self, position):
        case, results = self.case, []
        visible, lists = (position + 1) // case.kv.ratio, self.blocks(position)
        for head, queries in enumerate(self.queries[position].reshape(case.kv.heads, -1, case.kv.key_size)):
            rows = list(range(visible))
            if case.budget:
                rows = rows_in(lists[head % case.lists], case.block, case.tail, visible)
            keys, values = self.keys[rows, head], self.values[rows, head]
            if case.window:
                window = self.recent_rows[: position + 1, head][-case.window :]
                keys, values = np.r_[keys, window], np.r_[values, window]
            results.append(attended(queries, keys, values, self.attention.scale, case.cap, self.sinks))
        return np.ravel(results)


def check_attention(layer, spans):
    expected = np.array([layer.expected(at) for at in layer.sequence.batch(spans).positions])
    assert_close(layer.run(spans), expected, rounding(layer.ops, 5e-6))


@every_backend_and_case(ATTENTIONS, interpreted=["no tail", "grouped q8_0", "window and all rows"])
def test_attention_sees_only_what_is_selected(name, case):
    spans = [(1, 1), (597, 1)] if name == "triton" else ATTENDING_SPANS
    check_attention(Attending(backend(name), ATTENTIONS[case]), spans)


@pytest.mark.parametrize("seed", range(8))
def test_random_selections_are_attended_to(seed):
    rng, ops = np.random.default_rng(seed), backend(NATIVE[seed % len(NATIVE)])
    heads, group, budget, block, window = rng.integers(1, [4, 15, 90, 20, 300]).tolist()
    kind, ratio = rng.choice(KV_TYPES).item(), rng.choice([1, 2, 16, 64]).item()
    if seed % 2:
        case = Sparse(
            heads * group, KvShape(heads, 32, 64), budget, kind, block, tail=heads == 1, lists=heads
        )
    else:
        case = Sparse(group, KvShape.of_rows(64, ratio=ratio), budget, kind, block, tail=True, window=window)
    ops.use_threads(1 + seed % 3)
    check_attention(Attending(ops, case), random_spans(rng, 598))


@pytest.mark.long
@pytest.mark.parametrize("case", ATTENTIONS)
def test_triton_attends_in_every_case(case):
    layer = Attending(backend("triton"), ATTENTIONS[case])
    for spans in ([(597, 1)], [(1, 1), (15, 2), (287, 1)]):
        check_attention(layer, spans)


@pytest.mark.long
def test_triton_attends_in_a_long_step():
    case = Sparse(20, KvShape.of_rows(16, ratio=2), 9, window=5)
    check_attention(Attending(backend("triton"), case), [(0, 65)])


def test_a_gpus_scratch_memory_is_bounded_and_its_kernels_are_compiled_at_load():
    gpu, sequence = DryGpu(), Sequence(1 << 20)
    cache, keys = (sequence.cache(gpu, KvShape.of_rows(size)) for size in (512, 128))
    attention = Attention(64, cache.shape, 1.0)
    gpu.prepare(
        LayerRequirements((cache, keys), attention, None, "f32", indexers=(IndexerShape(32, 128, 2048),))
    )
    compiled = set(gpu.variants)
    for rows in (1, 64, 65, 4096):
        batch = sequence.batch([((1 << 20) - rows, rows)])
        queries, chosen = (torch.empty(rows, *shape, device=gpu.device) for shape in ((32, 128), (1, 2048)))
        gpu.peak_scratch = 0
        gpu.store_rows(queries[:, 0], keys, batch)
        gpu.select(queries, queries[..., 0], keys, batch, Ranking(), chosen)
        assert 0 < gpu.peak_scratch < 33 << 20
        gpu.attend_sparse(queries.flatten(1), cache, batch, attention, Selection(chosen))
    assert set(gpu.variants) == compiled


@every_instruction_set
@pytest.mark.parametrize(
    "case", ["tokens f16", "grouped q4_0", "blocks for each head", "window and selection"]
)
def test_attention_does_not_depend_on_the_batch_or_the_threads(name, case):
    layer = Attending(backend(name), ATTENTIONS[case])
    together = layer.run([(265, 24), (380, 8)])
    for threads in (1, 5):
        layer.ops.use_threads(threads)
        for row, at in ((0, 265), (23, 288), (31, 387)):
            assert torch.equal(layer.run([(at, 1)])[0], together[row])
        assert torch.equal(layer.run([(382, 3), (268, 3)]), together[[26, 27, 28, 3, 4, 5]])


@every_instruction_set
@pytest.mark.parametrize("case", ["tokens q8_0", "grouped f16"])
def test_rows_give_the_same_bits_whether_gathered_or_in_place(name, case):
    """A token that sees everything takes the dense path, unless an earlier one of its chunk does not."""
    layer = Attending(backend(name), ATTENTIONS[case])
    lists = [layer.blocks(at) for at in (263, 264)]
    lists[0][0][5:] = -1
    assert torch.equal(layer.run([(263, 2)], lists)[1], layer.run([(264, 1)])[0])


@pytest.mark.parametrize("name", [*NATIVE, "triton"])
def test_a_damaged_selection_reads_no_row_that_is_unwritten_or_out_of_bounds(name):
    layer = Attending(backend(name), Sparse(2, KvShape(1, 16, 16), 3, block=8))
    damaged = [
        [np.nan, 1, 2],
        [0, 1e30, np.inf],
        [74, 74, 74],
        [74, 0, -np.inf],
        [3, 75, 2**31],
        [-1, 0.5, -7],
    ]
    assert layer.run([(597, 1)] * 6, [[blocks] for blocks in damaged]).isfinite().all()


def test_the_native_ops_refuse_arguments_that_do_not_match():
    ops, sequence = backend(NATIVE[0]), Sequence(40)
    batch, x, lists = sequence.batch([(30, 2)]), torch.zeros(2, 4, 32), torch.zeros(2, 1, 3)
    rows, compressed = (sequence.cache(ops, KvShape.of_rows(32, ratio=ratio)) for ratio in (1, 4))
    exact, grouped = sequence.cache(ops, KvShape.of_rows(32), "f32"), sequence.cache(ops, KvShape(2, 32, 32))
    plain, outside = Attention(4, rows.shape, 1.0), replace(batch, pages=batch.pages + 99)
    windowed, qkv = replace(plain, window=4), x.flatten(1)
    refusals = [
        ("cosines and sines", ops.rotate, x, torch.zeros(2, 30)),
        ("norm does not match", ops.layer_norm, x, Norm(torch.ones(32), 1e-5), torch.ones(31)),
        ("rows do not match", ops.store_rows, qkv, rows, batch),
        ("not one of plain rows", ops.store_rows, x[:, 0], grouped, batch),
        ("outside the pool", ops.store_rows, x[:, 0], rows, outside),
        ("only an exact row", ops.pool, rows, batch, Pooling(4)),
        ("bias does not match", ops.pool, exact, batch, Pooling(4, True, torch.zeros(3, 16))),
        ("rows do not match", ops.select, x[..., :16], None, rows, batch, Ranking(), lists),
        ("weights do not match", ops.select, x, x[:, 0, :3], rows, batch, Ranking(), lists),
        ("wrong shape", ops.select, x, None, rows, batch, Ranking(), torch.zeros(2, 3, 3)),
        ("out of range", ops.select, x, None, rows, batch, Ranking(block=0), lists),
        ("one by one", ops.select, x, None, rows, batch, Ranking(block=2), lists, Selection(lists)),
        ("outside the pool", ops.select, x, None, rows, outside, Ranking(), lists),
        ("a row for each token", ops.attend, qkv, compressed, batch, plain),
        ("does not match the rows", ops.attend_sparse, qkv, rows, batch, plain, Selection(lists[:1])),
        ("does not match the heads", ops.attend_sparse, qkv, rows, batch, plain, Selection(x)),
        ("come together", ops.attend_sparse, qkv, rows, batch, windowed, None),
        ("different rows", ops.attend_sparse, qkv, compressed, batch, windowed, None, exact),
        ("outside the pool", ops.attend_sparse, qkv, compressed, outside, windowed, None, rows),
    ]
    for message, op, *arguments in refusals:
        with pytest.raises(ValueError, match=message):
            op(*arguments)


class Recorded:
    """A pass through every op that reads the batch, whose input is one row of 32 floats for each token."""

    row_bytes, in_tp_group = 128, False

    def __init__(self, ops, sequence):
        self.ops = ops
        self.recent = sequence.cache(ops, KvShape.of_rows(32, exact=True), group=CacheGroup.WINDOW)
        self.window = sequence.cache(ops, KvShape.of_rows(16), group=CacheGroup.WINDOW)
        self.keys = sequence.cache(ops, KvShape.of_rows(16, ratio=2))

    def body(self, inputs, batch):
        ops, x = self.ops, torch.as_tensor(inputs).view(torch.float32)
        ops.store_rows(x, self.recent, batch)
        ops.store_rows(x[:, :16], self.window, batch)
        rows = ops.pool(self.recent, batch, Pooling(2, gated=True))
        ops.rotate(rows[:, None, 12:], ops.rope_cos_sin(batch, np.array([1.0, 0.1]), 1.0, 2))
        ops.store_rows(rows, self.keys, batch)
        chosen = ops.scratch_rows("chosen", len(x), 2)[:, None]
        ops.select(x.unflatten(1, (2, 16)), None, self.keys, batch, Ranking(), chosen)
        attention = Attention(2, self.window.shape, 0.25, window=3)
        return ops.attend_sparse(x, self.keys, batch, attention, Selection(chosen), self.window)

    def ending(self, x):
        return x


@pytest.mark.parametrize("name", [NATIVE[0], "triton"])
def test_a_recorded_pass_follows_later_batches(name):
    ops, sequence = backend(name), Sequence(11)
    x = np.random.default_rng(6).standard_normal((11, 32), np.float32)
    expected = Recorded(backend("cpu"), sequence).body(x.view(np.uint8), sequence.batch([(0, 11)])).numpy()
    replay = ops.record(Recorded(ops, sequence))
    for at, length in ((0, 4), (4, 4), (8, 3)):  # on a GPU, the last has a row of padding
        rows = replay(x[at : at + length].tobytes(), sequence.batch([(at, length)])).rows
        assert_close(torch.as_tensor(rows), expected[at : at + length], rounding(ops, 1e-3))
