"""Tests the sampling kernels against the host's sampler and against float64."""

import numpy as np
import pytest
import torch

from layerline.protocol.proto.layerline_pb2 import Sampling, Scoring, SequenceChunk
from layerline_shard.sampling.selection import draft_drawing_for
from support.ops import backend, on
from support.sampling import NOT_FINITE, SamplerRig, mask_of, seen_in

CUTS = [
    {"temperature": 0},
    {},
    {"top_p": 0.3},
    {"top_p": 0},
    {"top_k": 1},
    {"top_k": 7},
    {"top_k": 600, "top_p": 0.5},
    {"top_k": 40, "top_p": 0.8, "min_p": 0.1},
    {"min_p": 0.3},
    {"typical_p": 0.2},
    {"typical_p": 0.5, "top_k": 90, "top_p": 0.7, "min_p": 0.02},
    {"temperature": 1e-9, "top_p": 0.9},
]


def random_chunk(rng, vocabulary, cuts):
    """Returns a chunk, and its row of logits. Half of the rows have many ties."""
    row = rng.normal(rng.choice([0, -30]), rng.choice([0.5, 2, 6]), vocabulary).astype(np.float32)
    row = np.round(4 * row) / 4 if rng.random() < 0.5 else row
    seed = int(rng.integers(2**64, dtype=np.uint64))
    sampling = Sampling(**{"temperature": rng.uniform(0.5, 2), "top_p": 1, "seed": seed} | cuts)
    chunk = SequenceChunk(position=int(rng.integers(1 << 20)), length=1, sampling=sampling)
    best = np.argsort(-row)[:60]
    if rng.random() < 0.3:
        biased = [*rng.choice(vocabulary, 400).tolist(), *best[:9].tolist()]
        chunk.sampling.logit_bias.update({token: rng.uniform(-9, 3) for token in biased})
    if rng.random() < 0.3:
        chunk.sampling.MergeFrom(Sampling(repetition_penalty=1.3, frequency_penalty=0.4, presence_penalty=-1))
        chunk.seen.CopyFrom(seen_in(best[::2].tolist(), rng.choice(best, 40).tolist()))
    if rng.random() < 0.3:
        allowed = rng.random(vocabulary) < rng.choice([0.002, 0.5])
        allowed[-1] = True
        chunk.masks.append(mask_of(allowed))
    return chunk, row


def samples_of(name, chunks, rows):
    return SamplerRig(name, len(rows[0]), len(rows)).run(rows, chunks).samples[:]


@pytest.mark.parametrize(
    ("vocabulary", "cuts"),
    [
        (301, CUTS),
        (9001, CUTS),
        (70_001, CUTS[6:7]),  # more groups than one tile of summaries has
        pytest.param(4500, 25 * CUTS, marks=pytest.mark.long),
        pytest.param(262_208, CUTS, marks=pytest.mark.long),
    ],
)
def test_triton_draws_the_tokens_that_the_host_does(vocabulary, cuts):
    rng = np.random.default_rng(vocabulary)
    chunks, rows = zip(*(random_chunk(rng, vocabulary, own) for own in cuts), strict=True)
    assert samples_of("triton", chunks, rows) == samples_of("cpu", chunks, rows)


@pytest.mark.parametrize(
    "cuts", [{"top_k": 2}, {"top_k": 6, "top_p": 0.3}, {"top_p": 0.02, "typical_p": 0.5}, {"min_p": 0.999}]
)
def test_triton_draws_from_a_flat_row_whose_best_tokens_share_a_group(cuts):
    """The groups' peaks then say little of the cut, and most groups' fastest tokens fall outside it."""
    row = np.random.default_rng(0).uniform(0, 0.1, 1000).astype(np.float32)
    row[5::128] = np.linspace(0.101, 0.102, 8)
    sampling = Sampling(**{"temperature": 1, "top_p": 1} | cuts)
    chunks = [SequenceChunk(position=position, length=1, sampling=sampling) for position in range(4)]
    assert samples_of("triton", chunks, [row] * 4) == samples_of("cpu", chunks, [row] * 4)


def test_triton_gives_a_row_the_same_bits_in_any_batch():
    rng = np.random.default_rng(0)
    chunks, rows = zip(*(random_chunk(rng, 4200, cuts) for cuts in CUTS[5:8]), strict=True)
    for alternatives, chunk in enumerate(chunks):
        chunk.scoring.alternatives = alternatives
    alone = [samples_of("triton", [chunk], [row])[0] for chunk, row in zip(chunks, rows, strict=True)]
    assert samples_of("triton", chunks[::-1], rows[::-1]) == alone[::-1]


@pytest.mark.parametrize(("vocabulary", "alternatives"), [(6, 20), (5000, 6)])
def test_triton_scores_the_model_s_own_probabilities(vocabulary, alternatives):
    rows = np.random.default_rng(2).normal(0, 5, (3, vocabulary)).astype(np.float32)
    rows[1, [0, 3]] = rows[1, 3::128][:3] = rows[1].max() + 1  # ties, within one group and across groups
    sampling = Sampling(temperature=0.5, top_p=1, logit_bias={5: 1000}, return_logits=True)
    chunk = SequenceChunk(
        length=9, sampling=sampling, scoring=Scoring(alternatives=alternatives, targets=[1, 2])
    )
    (sample,) = samples_of("triton", [chunk], rows)
    assert (sample.token, sample.logits) == (5, rows[2].tobytes())
    expected = torch.tensor(rows, dtype=torch.float64).log_softmax(-1)
    for score, row, token in zip(sample.scores, expected, [1, 2, 5], strict=True):
        likeliest = row.argsort(descending=True, stable=True)[:alternatives]
        assert score.logprob == pytest.approx(float(row[token]), abs=1e-5)
        assert score.top_tokens == likeliest.tolist()
        assert score.top_logprobs[:] == pytest.approx(row[likeliest].tolist(), abs=1e-5)


@pytest.mark.parametrize("name", ["cpu", "triton"])
def test_a_logit_that_is_not_finite_fails_only_its_own_sequence(name):
    rows = np.zeros((7, 200), np.float32)
    rows[:, 7] = 1
    rows[[0, 1, 2, 3, 5], 150] = np.nan, np.inf, -np.inf, np.nan, np.nan
    chunks = [
        SequenceChunk(length=1, sampling=Sampling()),
        SequenceChunk(length=1, sampling=Sampling(temperature=1, top_p=0.5, top_k=3)),
        SequenceChunk(length=1, sampling=Sampling(), masks=[b"\x01"]),
        SequenceChunk(length=1, scoring=Scoring(targets=[0])),
        SequenceChunk(length=2, sampling=Sampling(), draft_tokens=[8], scoring=Scoring()),
        SequenceChunk(length=1, sampling=Sampling(), masks=[b"\x06"]),
    ]
    samples = samples_of(name, chunks, rows)
    assert [sample.error for sample in samples] == 4 * [NOT_FINITE] + 2 * [""]
    assert [sample.token for sample in samples[4:]] == [7, 1]


def test_triton_draws_the_draft_tokens_that_the_host_does():
    logits = np.random.default_rng(3).normal(0, 3, (4, 400)).astype(np.float32)
    logits[:, 350], logits[3, 5] = 99, np.nan
    settings = [Sampling(temperature=1.5, top_p=0.9, typical_p=0.01, seed=seed) for seed in range(4)]
    ours, theirs = (
        draft_drawing_for(ops)(on(ops, logits)[:, :300], settings, [5, 6, 7, 8])
        for ops in (backend("triton"), backend("cpu"))
    )
    assert np.array(ours) == pytest.approx(np.array(theirs), rel=1e-4)
    assert ours[3] == (-1, 0)
