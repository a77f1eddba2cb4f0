import numpy as np
import pytest
import torch
from transformers.generation import logits_process as judge

from layerline.proto.layerline_pb2 import Sampling
from layerline_shard.sampler import sample

LOGITS = np.random.default_rng(0).normal(0, 1.5, 40).astype(np.float32)
DRAWS = 4000


@pytest.mark.parametrize(
    "temperature,top_k,top_p,min_p",
    [(1, 0, 1, 0), (0.5, 5, 1, 0), (1.5, 0, 0.7, 0), (1, 0, 1, 0.2), (2, 20, 0.9, 0.3)],
)
def test_draws_follow_the_distribution_that_transformers_would_sample(temperature, top_k, top_p, min_p):
    scores = torch.tensor(LOGITS)[None]
    for warp in (
        judge.TemperatureLogitsWarper(float(temperature)),
        judge.TopKLogitsWarper(top_k or len(LOGITS)),
        judge.TopPLogitsWarper(top_p),
        judge.MinPLogitsWarper(min_p),
    ):
        scores = warp(None, scores)
    expected = DRAWS * scores.softmax(-1)[0].numpy()

    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=7)
    counts = np.bincount(
        [sample(LOGITS, sampling, position) for position in range(DRAWS)], minlength=len(LOGITS)
    )
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 1).all()


def test_a_draw_depends_on_the_seed_and_the_position_alone():
    def draws(seed, positions):
        return [
            sample(LOGITS, Sampling(temperature=1, top_p=1, seed=seed), position) for position in positions
        ]

    assert draws(1, range(30)) == draws(1, reversed(range(30)))[::-1]
    assert draws(1, range(30)) not in (draws(2, range(30)), draws(1 + (1 << 63), range(30)))


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1e-300}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
def test_the_extremes_are_greedy(settings):
    sampling = Sampling(**{"temperature": 1, "top_p": 1} | settings)
    assert {sample(LOGITS, sampling, position) for position in range(20)} == {LOGITS.argmax()}
