"""The control loop's first decision for the largest published shapes. `bench/planning.py` times it."""

import gzip
import random
from hashlib import sha256

import pytest

from layerline.control.decide import decide
from layerline.protocol.model_location import Part
from layerline.protocol.plan import MAX_SHARDS
from layerline.sources.split_gguf import MAX_PARTS
from support.large_fleets import MODEL, TWELVE, TWO, flash, observe, trillion
from support.published_shapes import kimi_k2, quantised


def decided(header, machines, **settings):
    """Returns the decision, after checking that each of its plans holds every weight within the memory."""
    observed = observe(header, machines, **settings)
    decision = decide(observed, None, None, serving=False, rebalance=False)
    memory = dict(zip(observed.states, (gib << 30 for gib, _, _ in machines), strict=True))
    stored = sum(tensor.size for tensor in header.tensors.values())
    for plan in (decision.target, *decision.directive.standbys):
        layers = [layer for stage in plan.stages for layer in stage.layers.indices]
        assert layers == list(range(len(observed.profile.layers)))
        assert all(stage.memory.total < 0.99 * memory[stage.leader.name] for stage in plan.stages)
        assert stored <= sum(stage.memory.weights for stage in plan.stages) < 1.1 * stored
        assert plan.sizing.context == decision.target.sizing.context
    return decision


def working(plan):
    return {stage.leader.name for stage in plan.stages}


def test_v4_flash_at_two_bits_goes_on_two_machines_with_its_whole_context():
    header = flash()
    assert sum(t.rows * t.columns for t in header.tensors.values()) == pytest.approx(284e9, rel=0.005)
    assert sum(tensor.size for tensor in header.tensors.values()) == pytest.approx(80e9, rel=0.02)
    decision = decided(header, TWO)
    first, second = (len(stage.layers.indices) for stage in decision.target.stages)
    assert first + second == 43 and 0 < first - second <= 5, "the head takes as long as a few layers"
    assert decision.target.sizing.context == 1 << 20
    assert not decision.directive.standbys and decision.unsurvivable == ("node-0",)


def test_a_third_machine_lets_v4_flash_survive_the_loss_of_any():
    decision = decided(flash(), [*TWO, TWO[0]])
    assert (
        len({frozenset(working(plan)) for plan in decision.directive.standbys if len(plan.stages) == 2}) == 3
    )


def test_a_trillion_parameters_go_on_twelve_unequal_machines_and_survive_the_loss_of_any():
    header = trillion()
    assert sum(t.rows * t.columns for t in header.tensors.values()) == pytest.approx(1.026e12, rel=0.001)
    decision = decided(header, TWELVE)
    assert decision.target.sizing.context == 131072
    counts = [decision.target.num_layers_of(name) for name in observe(header, TWELVE).states]
    # The machines of 32, 16 and 4 cores read 128, 80 and at most 36 GB a second.
    assert min(counts[0::6]) > max(counts[2::6]) and min(counts[2::6]) > max(counts[3::6] + counts[5::6])
    for lost in working(decision.target):
        assert any(lost not in working(standby) for standby in decision.directive.standbys)
    assert not decision.unsurvivable


@pytest.mark.parametrize("seed", range(3))
def test_it_goes_on_any_twelve_with_a_layer_each_to_spare(seed):
    choices, header = random.Random(seed), quantised(kimi_k2(), "Q4_K")
    layer_gib = 9.1
    shares = [choices.uniform(1, 5) for _ in range(12)]
    machines = [
        (round(560 * share / sum(shares) + layer_gib), choices.choice((4, 16, 64)), choices.uniform(2, 9))
        for share in shares
    ]
    assert decided(header, machines).target.sizing.context >= 32768


def test_the_record_of_the_most_shards_and_parts_is_within_a_configmap():
    parts = [
        Part(size=(48 << 30) + n, header_size=n, validator=sha256(bytes(n)).hexdigest())
        for n in range(MAX_PARTS)
    ]
    model = MODEL.model_copy(update={"parts": tuple(parts)})
    decision = decided(quantised(kimi_k2(), "Q4_K"), [(24, 8, 5)] * MAX_SHARDS, model=model)
    assert len(decision.directive.standbys) > MAX_SHARDS / 2
    assert len(gzip.compress(decision.model_dump_json().encode(), 6)) < 1 << 20
