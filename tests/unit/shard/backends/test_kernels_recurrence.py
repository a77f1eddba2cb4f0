"""Tests `recur` against float64 arithmetic, and that chunks and draft tokens change nothing."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from layerline.models.features import StateRule, StateShape
from layerline.protocol.plan import MAX_PENDING_TOKENS
from layerline_shard.backends import _native
from layerline_shard.backends.batch import batch_of
from support.ops import assert_close, backend, every_backend, every_backend_and_case, every_instruction_set
from support.recurrences import RecurrentLayer, state_chunk

CASES = {
    "delta": (StateShape(StateRule.DELTA, 4, 2, 16, 32, 4), False),
    "tiled delta": (StateShape(StateRule.DELTA, 6, 2, 32, 16, 3), True),
    "channel delta": (StateShape(StateRule.CHANNEL_DELTA, 2, 2, 32, 48, 4), False),
    "mamba": (StateShape(StateRule.MAMBA2, 4, 2, 16, 80, 4), False),
    "published sizes": (StateShape(StateRule.DELTA, 2, 1, 128, 128, 4), True),
    "many key heads": (StateShape(StateRule.DELTA, 32, 16, 16, 48, 2), True),
}
INTERPRETED = ["delta", "tiled delta", "channel delta", "mamba"]


def layer_for(name, case):
    """The sequence is longer than two of the C++ kernel's blocks, but short for Triton's interpreter."""
    (shape, tiled), ops = CASES[case], backend(name)
    return RecurrentLayer(ops, shape, 12 if ops.instruction_set == "interpreted" else 75, tiled=tiled)


def assert_same(layer, actual, expected):
    assert_close(actual, expected.numpy(), 1e-5 if layer.ops.name == "reference" else 0)


@every_backend_and_case(CASES, interpreted=INTERPRETED)
def test_results_and_state_follow_the_rule(name, case):
    layer = layer_for(name, case)
    results, state = layer.expected()
    assert_close(layer.step([state_chunk(0, len(results), target=2)]), results, 1e-5)
    assert_close(layer.cache.state[2], state, 1e-5)
    assert (layer.cache.tensor[[0, 1, 3, 4, 5]] == 0xFF).all()


@every_backend
def test_a_floor_bounds_the_decay(name):
    layer = RecurrentLayer(backend(name), CASES["channel delta"][0], 6)
    layer.recurrence = replace(layer.recurrence, decay_floor=-1.5)
    assert_close(layer.step([state_chunk(0, 6)]), layer.expected()[0], 1e-5)


@every_instruction_set
@pytest.mark.parametrize("rule", StateRule, ids=lambda rule: rule.name)
def test_sizes_need_not_be_whole_vectors(name, rule):
    layer = RecurrentLayer(backend(name), StateShape(rule, 3, 1, 11, 53, 1), 9)
    assert_close(layer.step([state_chunk(0, 9)]), layer.expected()[0], 1e-5)


@every_backend
@pytest.mark.parametrize("rule", StateRule, ids=lambda rule: rule.name)
def test_extreme_decays_keep_their_precision(name, rule):
    layer = RecurrentLayer(backend(name), StateShape(rule, 1, 1, 16, 16, 2), 7)
    decays = slice(layer.shape.conv_channels, layer.shape.conv_channels + layer.shape.decay_width)
    layer.rows[:, decays] = np.array([-14, -9, -200, 0, 25, 300, 1e4])[:, None]
    if rule is StateRule.MAMBA2:  # the skip would hide what a tiny step adds
        layer.recurrence.skip.zero_()
    for actual, expected in zip(layer.step([state_chunk(0, 7)]), layer.expected()[0], strict=True):
        assert_close(actual, expected, 3e-5)


@every_backend_and_case(CASES, interpreted=INTERPRETED)
def test_chunks_draft_tokens_checkpoints_neighbours_and_threads_change_nothing(name, case):
    layer, rng = layer_for(name, case), np.random.default_rng(2)
    tokens, noise = len(layer.rows), layer.rows[::-1] * 2
    whole = layer.step([state_chunk(0, tokens, target=5)])
    for _ in range(12 if layer.ops.name == "native" or layer.ops.device.type == "cuda" else 1):
        position, applied, source = 0, 0, 0
        while position < tokens:
            layer.ops.use_threads(int(rng.integers(1, 5)) if layer.ops.name == "native" else 1)
            length = min(int(rng.choice([1, 1, 2, 3, tokens // 3, tokens // 2 - 5])), tokens - position)
            # Of the draft tokens after those, the first few are right and the others are noise.
            accepted = min(int(rng.integers(0, MAX_PENDING_TOKENS + 1)), (tokens - position - length) // 2)
            rejected = int(rng.integers(0, MAX_PENDING_TOKENS - accepted + 1))
            target, end, pending = int(rng.integers(0, 2)), position + length + accepted, accepted + rejected
            own = state_chunk(position, length + pending, source, target, applied=applied, pending=pending)
            rows = np.concatenate([noise[:2], layer.rows[position:end], noise[:rejected]])
            before = layer.cache.tensor[source].clone()
            results = layer.step([state_chunk(0, 2, target=3), own], rows)
            assert_same(layer, results[2:][: end - position], whole[position:end])
            assert source == target or torch.equal(layer.cache.tensor[source], before)
            position, applied, source = end, accepted, target
        assert_same(layer, layer.held(source), layer.held(5))


@every_backend
def test_several_chunks_may_start_from_one_checkpoint(name):
    layer = layer_for(name, "delta")
    whole = layer.step([state_chunk(0, 8, target=5)])
    layer.step([state_chunk(0, 6, target=0, pending=3)])
    results = layer.step([state_chunk(3 + i, 2, 0, 1 + i, applied=i) for i in range(4)])
    assert_same(layer, results, whole[[3, 4, 4, 5, 5, 6, 6, 7]])


@every_instruction_set
def test_a_broken_draft_token_spoils_only_itself_and_those_after_it(name):
    layer = layer_for(name, "delta")
    whole, rows = layer.step([state_chunk(0, 12, target=5)]), layer.rows[:9].copy()
    rows[7] = np.nan
    results = layer.step([state_chunk(0, 9, pending=4)], rows)
    assert torch.equal(results[:7], whole[:7]) and results[7:].isnan().all()
    assert torch.equal(layer.step([state_chunk(7, 5, applied=2)]), whole[7:])


def test_both_sides_agree_on_the_room_for_pending_tokens():
    assert _native.MAX_PENDING_TOKENS == MAX_PENDING_TOKENS


@every_instruction_set
def test_bad_slots_and_shapes_never_reach_the_kernels(name):
    layer = layer_for(name, "delta")
    shape, batch = layer.shape, batch_of([state_chunk(9, 9), state_chunk(9, 1)])
    inputs = [torch.zeros(10, width) for width in (shape.conv_channels, shape.decay_width, shape.beta_width)]

    def recur(states=((0, 0, 0, 0), (1, 1, 0, 0)), inputs=inputs, **weights):
        own = replace(batch, states=states and np.array(states, np.int32))
        layer.ops.recur(*inputs, layer.cache, own, replace(layer.recurrence, **weights))

    recur()
    for states, message in [
        (None, "lacks the slots"),
        ([(0, 0, 0, 0)], "do not match the chunks"),
        *(([(*pair, 0, 0), (1, 1, 0, 0)], "outside the pool") for pair in [(6, 0), (-2, 0), (0, 6), (0, -1)]),
        *(([(0, 0, *pair), (1, 1, 0, 0)], "pending tokens") for pair in [(8, 0), (-1, 0), (0, 8), (0, -1)]),
        ([(-1, 0, 1, 0), (1, 1, 0, 0)], "pending tokens"),
        ([(0, 0, 0, 0), (1, 1, 0, 1)], "pending tokens"),
        ([(0, 2, 0, 0), (1, 2, 0, 0)], "another uses"),
        ([(0, 0, 0, 0), (0, 1, 0, 0)], "another uses"),
    ]:
        with pytest.raises(ValueError, match=message):
            recur(states)
    for index in range(3):
        for cut in (inputs[index][1:], inputs[index][:, 1:]):
            with pytest.raises(ValueError, match="rows do not match"):
                recur(inputs=[*inputs[:index], cut, *inputs[index + 1 :]])
    with pytest.raises(ValueError, match="rows do not match"):
        recur(inputs=[*inputs[:2], None])
    for field in ("conv", "conv_bias", "decay_bias", "decay_rate", "skip"):
        with pytest.raises(ValueError, match="weights do not match"):
            recur(**{field: torch.zeros((4, 3) if field == "conv" else 3)})
