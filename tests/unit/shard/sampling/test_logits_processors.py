"""Penalties, biases, masks, typical_p and scores, against transformers' logits processors."""

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as judge

from layerline.protocol.proto.layerline_pb2 import Sampling, Scoring, SequenceChunk
from layerline_coordinator.sequence.sampling_state import PenaltyState
from layerline_shard.sampling.sample_and_verify import sample_chunk

LOGITS = np.random.default_rng(0).normal(0, 1.5, 40).astype(np.float32)
PROMPT, ANSWER = [3, 6, 6, 12], [6, 19, 19, 19, 21]
ALLOWED = np.arange(40) % 3 == 0
DRAWS = 3000


def span_of(sampling, prompt=(), answer=(), **fields):
    span = SequenceChunk(length=1 + len(fields.get("draft_tokens", ())), sampling=sampling, **fields)
    if prompt or answer:
        tally = PenaltyState(prompt)
        tally.count(answer)
        tally.write_to(span.seen)
    return span


def shaped(span, rows):
    return sample_chunk(span, range(len(rows)), None, np.array(rows))


def openai_penalties(_, scores):
    counts = torch.bincount(torch.tensor(ANSWER), minlength=len(LOGITS))
    return scores - 0.4 * counts + 0.7 * (counts > 0)


@pytest.mark.parametrize(
    "ours,theirs",
    [
        ({"typical_p": 0.3}, [judge.TypicalLogitsWarper(0.3)]),
        (
            {"temperature": 1.7, "top_k": 25, "top_p": 0.9, "min_p": 0.15, "typical_p": 0.7},
            [
                judge.TemperatureLogitsWarper(1.7),
                judge.TopKLogitsWarper(25),
                judge.TopPLogitsWarper(0.9),
                judge.MinPLogitsWarper(0.15),
                judge.TypicalLogitsWarper(0.7),
            ],
        ),
        ({"top_p": 0.5, "typical_p": 0.99}, [judge.TopPLogitsWarper(0.5), judge.TypicalLogitsWarper(0.99)]),
        ({"repetition_penalty": 3}, [judge.RepetitionPenaltyLogitsProcessor(3.0)]),
        ({"frequency_penalty": 0.4, "presence_penalty": -0.7}, [openai_penalties]),
        (
            {"logit_bias": {6: 3, 0: 2, 39: -100}, "repetition_penalty": 1.5, "top_k": 9},
            [
                judge.SequenceBiasLogitsProcessor({(6,): 3.0, (0,): 2.0, (39,): -100.0}),
                judge.RepetitionPenaltyLogitsProcessor(1.5),
                judge.TopKLogitsWarper(9),
            ],
        ),
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_draws_follow_the_distribution_that_transformers_would_sample(ours, theirs, masked):
    scores = torch.tensor(np.where(ALLOWED | (not masked), LOGITS, -np.inf))[None]
    for process in theirs:
        scores = process(torch.tensor([PROMPT + ANSWER]), scores)
    expected = DRAWS * scores.softmax(-1)[0].numpy()

    masks = [np.packbits(ALLOWED, bitorder="little").tobytes()] * masked
    span = span_of(Sampling(**{"temperature": 1, "top_p": 1, "seed": 7} | ours), PROMPT, ANSWER, masks=masks)
    counts = np.zeros(len(LOGITS))
    for span.position in range(DRAWS):
        counts[shaped(span, [LOGITS]).token] += 1
    assert not counts[expected < 1e-9].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 1).all()


def test_accepted_guesses_count_for_the_penalties_as_if_they_had_come_one_by_one():
    rng = np.random.default_rng(1)
    for seed in range(30):
        rows, answer = rng.normal(0, 1, (9, 6)).astype(np.float32), []
        sampling = Sampling(
            temperature=0.3, top_p=1, seed=seed, frequency_penalty=0.5, repetition_penalty=1.5
        )
        for position, row in enumerate(rows):
            answer.append(shaped(span_of(sampling, [0], answer, position=position), [row]).token)
        together = shaped(span_of(sampling, [0], draft_tokens=answer[:-1]), rows)
        assert (together.accepted, together.token) == (8, answer[-1])


def test_scores_are_of_the_model_s_own_probabilities():
    rows = np.random.default_rng(2).normal(0, 30, (3, 40)).astype(np.float32)
    expected = torch.tensor(rows).log_softmax(-1)
    span = span_of(Sampling(logit_bias={5: 1000}), scoring=Scoring(alternatives=99, targets=[1, 2]))
    for score, row, token in zip(shaped(span, rows).scores, expected, [1, 2, 5], strict=True):
        assert score.logprob == pytest.approx(float(row[token]), abs=1e-4)
        assert score.top_tokens == row.argsort(descending=True).tolist()
        assert list(score.top_logprobs) == pytest.approx(row.sort(descending=True).values.tolist(), abs=1e-4)


def test_a_mask_does_not_hide_a_logit_that_is_not_finite():
    with pytest.raises(FloatingPointError):
        shaped(span_of(Sampling(), masks=[b"\x01"]), [np.float32([1, np.nan])])
