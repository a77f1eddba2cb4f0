"""Tests the CPU's sampler against transformers' distributions and a plain implementation."""

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as hf

from layerline.protocol.proto.layerline_pb2 import Sampling
from layerline_shard.backends.host_sampler import sample

LOGITS = np.random.default_rng(0).normal(0, 1.5, 40).astype(np.float32)
DRAWS = 4000


@pytest.mark.parametrize(
    "temperature,top_k,top_p,min_p",
    [(1, 0, 1, 0), (0.5, 5, 1, 0), (1.5, 0, 0.7, 0), (1, 0, 1, 0.2), (2, 20, 0.9, 0.3)],
)
def test_draws_follow_the_distribution_that_transformers_would_sample(temperature, top_k, top_p, min_p):
    scores = torch.tensor(LOGITS)[None]
    for warp in (
        hf.TemperatureLogitsWarper(float(temperature)),
        hf.TopKLogitsWarper(top_k or len(LOGITS)),
        hf.TopPLogitsWarper(top_p),
        hf.MinPLogitsWarper(min_p),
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


def split_mix(key, indices):
    bits = np.uint64(key) + (np.uint64(indices) + 1) * 0x9E3779B97F4A7C15
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        bits = (bits ^ bits >> shift) * factor
    return bits


def sample_by_sorting(logits, sampling, position):
    """Samples by sorting in float64, and by computing a waiting time for every token that is kept."""
    weights = np.exp((logits.astype(np.float64) - logits.max()) / sampling.temperature)
    descending = np.sort(weights)[::-1]
    descending = descending[descending >= descending[min(sampling.top_k, len(logits)) - 1]]
    mass = descending.cumsum()
    kept = np.flatnonzero(
        weights >= max(descending[mass.searchsorted(sampling.top_p * mass[-1])], sampling.min_p)
    )
    (key,) = split_mix(split_mix(sampling.seed, [0])[0], [position])
    return kept[np.argmax(weights[kept] / -np.log1p(-(split_mix(key, kept) / 2**64)))]


def test_every_draw_is_the_one_that_sorting_gives():
    rng = np.random.default_rng(1)
    for _ in range(1500):
        logits = rng.normal(
            rng.normal(0, 20), rng.choice([0.01, 1, 3, 30]), rng.choice([1, 7, 256, 257, 3000])
        )
        grain = rng.choice([1, 1 / 1024])  # values tie, or differ by more than float32 blurs
        logits = ((logits / grain).round() * grain).astype(np.float32)
        sampling = Sampling(
            temperature=rng.choice([0.05, 0.7, 1, 10]),
            top_k=rng.choice([0, 0, 2, 40, 1000, 2**32 - 1]),
            top_p=rng.choice([1, rng.random(), 0.9501]),
            min_p=rng.choice([0, 0, 0.05]),
            seed=int(rng.integers(2**64, dtype=np.uint64)),
        )
        position = int(rng.integers(2**20))
        assert sample(logits, sampling, position) == sample_by_sorting(logits, sampling, position)


def test_greedy_takes_the_first_of_the_largest():
    rng = np.random.default_rng(2)
    for size in range(1, 1200, 7):
        logits = rng.integers(-200, rng.choice([-100, 1, 100]), size) * rng.choice(
            np.float32([1, 1e-42, 1e36])
        )
        logits = logits.astype(np.float32)
        assert sample(logits, Sampling(), 0) == logits.argmax()
    assert sample(np.float32([-1, -0.0, 0.0]), Sampling(), 0) == 1


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("broken", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_gives_no_token(temperature, broken):
    for place in (0, 300, 600):
        logits = np.zeros(601, np.float32)
        logits[place] = broken
        assert sample(logits, Sampling(temperature=temperature, top_p=1), 0) == -1


@pytest.mark.parametrize("field", ["temperature", "top_p", "min_p"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -1, 2])
def test_senseless_settings_still_give_a_token(field, value):
    logits = np.float32([3e38, -3e38, 0])
    assert sample(logits, Sampling(**{"temperature": 1, "top_p": 1, field: value}), 0) in range(3)


def test_similar_logits_mostly_give_the_same_token():
    """A draft model's tokens are accepted only because of this."""
    rng, sampling = np.random.default_rng(3), Sampling(temperature=1, top_p=1, seed=1)
    logits = rng.normal(0, 1, 5000).astype(np.float32)
    near = logits + rng.normal(0, 0.2, 5000).astype(np.float32)
    assert sum(sample(logits, sampling, at) == sample(near, sampling, at) for at in range(300)) > 240
