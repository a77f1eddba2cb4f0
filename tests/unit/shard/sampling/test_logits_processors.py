"""Tests penalties, biases, masks, typical_p and log probabilities against transformers' processors."""

import functools

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as hf

from layerline.protocol.proto.layerline_pb2 import Sampling, Scoring, SequenceChunk
from layerline_coordinator.sequence.sampling_state import PenaltyState
from layerline_shard.sampling.logits_processors import draw
from layerline_shard.sampling.sequence_state import SequenceState
from support.sampling import NOT_FINITE, SamplerRig

LOGITS = np.random.default_rng(0).normal(0, 1.5, 40).astype(np.float32)
PROMPT, OUTPUT = [3, 6, 6, 12], [6, 19, 19, 19, 21]
ALLOWED = np.arange(40) % 3 == 0
DRAWS = 3000


def chunk_of(sampling, prompt=(), output=(), **fields):
    chunk = SequenceChunk(length=1 + len(fields.get("draft_tokens", ())), sampling=sampling, **fields)
    if prompt or output:
        penalties = PenaltyState(prompt)
        penalties.count(output)
        penalties.write_to(chunk.seen)
    return chunk


rig_for = functools.cache(functools.partial(SamplerRig, "cpu"))


def sample_rows(chunk, rows):
    chunk.length = len(rows)
    return rig_for(len(rows[0])).run(rows, [chunk]).samples[0]


def openai_penalties(_, scores):
    counts = torch.bincount(torch.tensor(OUTPUT), minlength=len(LOGITS))
    return scores - 0.4 * counts + 0.7 * (counts > 0)


@pytest.mark.parametrize(
    "ours,theirs",
    [
        ({"typical_p": 0.3}, [hf.TypicalLogitsWarper(0.3)]),
        (
            {"temperature": 1.7, "top_k": 25, "top_p": 0.9, "min_p": 0.15, "typical_p": 0.7},
            [
                hf.TemperatureLogitsWarper(1.7),
                hf.TopKLogitsWarper(25),
                hf.TopPLogitsWarper(0.9),
                hf.MinPLogitsWarper(0.15),
                hf.TypicalLogitsWarper(0.7),
            ],
        ),
        ({"top_p": 0.5, "typical_p": 0.99}, [hf.TopPLogitsWarper(0.5), hf.TypicalLogitsWarper(0.99)]),
        ({"repetition_penalty": 3}, [hf.RepetitionPenaltyLogitsProcessor(3.0)]),
        ({"frequency_penalty": 0.4, "presence_penalty": -0.7}, [openai_penalties]),
        (
            {"logit_bias": {6: 3, 0: 2, 39: -100}, "repetition_penalty": 1.5, "top_k": 9},
            [
                hf.SequenceBiasLogitsProcessor({(6,): 3.0, (0,): 2.0, (39,): -100.0}),
                hf.RepetitionPenaltyLogitsProcessor(1.5),
                hf.TopKLogitsWarper(9),
            ],
        ),
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_draws_follow_the_distribution_that_transformers_would_sample(ours, theirs, masked):
    scores = torch.tensor(np.where(ALLOWED | (not masked), LOGITS, -np.inf))[None]
    for process in theirs:
        scores = process(torch.tensor([PROMPT + OUTPUT]), scores)
    expected = DRAWS * scores.softmax(-1)[0].numpy()

    masks = [np.packbits(ALLOWED, bitorder="little").tobytes()] * masked
    chunk = chunk_of(
        Sampling(**{"temperature": 1, "top_p": 1, "seed": 7} | ours), PROMPT, OUTPUT, masks=masks
    )
    counts = np.zeros(len(LOGITS))
    state = SequenceState(chunk, len(LOGITS))
    for position in range(1, 1 + DRAWS):
        counts[draw(LOGITS, state, position, (), *masks)] += 1
    assert not counts[expected < 1e-9].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 1).all()


def test_accepted_draft_tokens_count_for_the_penalties_as_if_they_had_come_one_by_one():
    rng = np.random.default_rng(1)
    for seed in range(30):
        rows, output = rng.normal(0, 1, (9, 6)).astype(np.float32), []
        sampling = Sampling(
            temperature=0.3, top_p=1, seed=seed, frequency_penalty=0.5, repetition_penalty=1.5
        )
        for position, row in enumerate(rows):
            output.append(sample_rows(chunk_of(sampling, [0], output, position=position), [row]).token)
        together = sample_rows(chunk_of(sampling, [0], draft_tokens=output[:-1]), rows)
        assert (together.accepted, together.token) == (8, output[-1])


def test_scores_are_of_the_model_s_own_probabilities():
    rows = np.random.default_rng(2).normal(0, 30, (3, 40)).astype(np.float32)
    expected = torch.tensor(rows).log_softmax(-1)
    chunk = chunk_of(Sampling(logit_bias={5: 1000}), scoring=Scoring(alternatives=99, targets=[1, 2]))
    for score, row, token in zip(sample_rows(chunk, rows).scores, expected, [1, 2, 5], strict=True):
        assert score.logprob == pytest.approx(float(row[token]), abs=1e-4)
        assert score.top_tokens == row.argsort(descending=True).tolist()
        assert list(score.top_logprobs) == pytest.approx(row.sort(descending=True).values.tolist(), abs=1e-4)


def test_a_mask_does_not_hide_a_logit_that_is_not_finite():
    assert sample_rows(chunk_of(Sampling(), masks=[b"\x01"]), [[1, np.nan]]).error == NOT_FINITE
