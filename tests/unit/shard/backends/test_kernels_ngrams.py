"""Tests the ops of n-gram embeddings against float64 arithmetic, and the hash against Python's integers."""

import random

import numpy as np
import pytest

from layerline.models.cache_spec import CacheGroup
from layerline.models.features import KvShape
from layerline.models.ngram_embedding import HashHead, NgramHash
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.interface import Norm
from layerline_shard.model.ngram_embedding import Hasher
from support.ops import assert_close, backend, every_backend, normalised, on, sigmoid
from support.sparse_cases import Sequence


@every_backend
@pytest.mark.parametrize("count,size", [(4, 1037), (2, 5)])
def test_a_streams_gate_is_the_sigmoid_of_its_scores_signed_root(name, count, size):
    ops, rng = backend(name), np.random.default_rng(0)
    streams, keys = rng.standard_normal((2, 3, count + 1, size)) * rng.uniform(0.1, 50, (2, 3, count + 1, 1))
    weights = rng.normal(0, size**-0.5, (count, size))
    scores = (normalised(streams, 1) * normalised(keys, 1))[:, :count] * weights
    expected = sigmoid(np.sign(scores.sum(2)) * np.abs(scores.sum(2)) ** 0.5)
    views = (on(ops, rows)[:, :count] for rows in (streams, keys))
    assert_close(ops.gate_streams(*views, Norm(on(ops, weights.ravel()), 1e-5)), expected, 1e-5)


@every_backend
@pytest.mark.parametrize("width,count,dilation", [(10240, 4, 3), (48, 2, 7)])
def test_a_convolution_reads_only_its_window_and_zeros_before_the_start(name, width, count, dilation):
    ops, rng, sequence = backend(name), np.random.default_rng(1), Sequence(50)
    rows, taps = rng.standard_normal((50, width)), rng.standard_normal((count, width))
    reach, spans = (count - 1) * dilation, [(0, 2), (7, 2), (47, 3)]
    cache = sequence.cache(ops, KvShape.of_rows(width, exact=True), group=CacheGroup.WINDOW)
    for position, length in spans:
        first = max(0, position - reach)
        ops.store_rows(
            on(ops, rows[first : position + length]),
            cache,
            sequence.batch([(first, position + length - first)]),
        )
    padded = np.pad(rows, [(reach, 0), (0, 0)])
    positions = [at for position, length in spans for at in range(position, position + length)]
    sums = np.array([(padded[at : at + reach + 1 : dilation] * taps).sum(0) for at in positions])
    x = on(ops, rows[positions])
    ops.add_convolution(x, cache, sequence.batch(spans, reach + 1), on(ops, taps), dilation)
    assert_close(x, rows[positions] + sums * sigmoid(sums), 2e-6)


def chunk_of(tokens, start, stop, history):
    before = tokens[max(0, start - history) : start]
    return SequenceChunk(
        position=start, length=stop - start, pages=range(pages_for(stop)), preceding_tokens=before
    )


@pytest.mark.parametrize("seed", range(20))
def test_any_chunks_name_the_rows_that_the_definition_does(seed):
    choices = random.Random(seed)
    longest, resets = choices.randint(2, 5), bool(seed % 2)
    ids = tuple(choices.randrange(6) for _ in range(6)) if seed % 3 else ()
    heads = tuple(HashHead(n, (1 << 33) * n, choices.randint(1, 1 << 33)) for n in range(2, longest + 1))
    settings = NgramHash(tuple(choices.getrandbits(64) for _ in range(longest)), heads, 2, resets, ids)
    tokens = choices.choices(range(6), k=30)

    def row(at, head):
        total, ended = 0, False
        for back in range(head.length):
            ended = ended or back > at or (resets and back > 0 and tokens[at - back] == 2)
            token = 2 if ended else tokens[at - back]
            total ^= (ids[token] if ids else token) * settings.multipliers[back] % (1 << 64)
        return total % head.rows + head.first_row - heads[0].first_row

    spans = [sorted(choices.sample(range(31), 2)) for _ in range(3)] + [(0, 2), (1, 2)]
    chunks = [chunk_of(tokens, *span, longest - 1) for span in spans]
    positions = [at for span in spans for at in range(*span)]
    found = Hasher(settings, 6).rows_for(batch_of(chunks, 0, [tokens[at] for at in positions]))
    assert found.tolist() == [[row(at, head) for head in heads] for at in positions]


@pytest.mark.parametrize(
    ("tokens", "history", "complaint"),
    [([1] * 9, 1, "lacks the token ids"), ([1] * 7 + [6, 1], 2, "outside")],
)
def test_a_chunk_without_the_right_tokens_before_it_is_refused(tokens, history, complaint):
    hasher = Hasher(NgramHash((3, 5, 7), (HashHead(3, 0, 11),), 0), 6)
    with pytest.raises(ValueError, match=complaint):
        hasher.rows_for(batch_of([chunk_of(tokens, 8, 9, history)], 0, tokens[8:]))
