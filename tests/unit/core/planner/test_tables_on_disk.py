"""Plans for models whose n-gram tables, in their published shapes, go on the shards' disks."""

import random
from dataclasses import replace
from functools import cache

import pytest

from layerline.control.decide import decide
from layerline.errors import LayerlineError
from layerline.models.profile import profile_of
from layerline.models.registry import read_architecture
from layerline.planner.candidate import Candidate, Limits
from layerline.planner.disk_room import has_disk_for_move
from layerline.planner.layout import plan_layout
from layerline.planner.replanning import replace_lost, step_towards
from layerline.planner.shard_capacity import candidates_from
from layerline.planner.side_by_side import plan_side_by_side
from layerline.planner.tp_groups import as_candidates
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.shard_state import Disk
from support.large_fleets import observe
from support.published_shapes import deepseek_v41_flash, quantised, qwen38_flash_next

GIB = 1 << 30
TABLE = 384_016_682 * 272  # Q8_0
LIMITS = Limits(context=4096)


@cache
def v41():
    return quantised(deepseek_v41_flash(), "IQ2_XXS")


@cache
def profile(ranks=1):
    return profile_of(read_architecture(v41()), ModelOptions(tensor_parallel=ranks))


def shards(*disks, memory=128, pool=None):
    return [
        Candidate(f"s{i}", memory * GIB, 0, 1e10, 1e11, disk=gib * GIB, disk_pool=pool)
        for i, gib in enumerate(disks)
    ]


def observed(*disks):
    seen = observe(v41(), [(160, 16, 5)] * len(disks))
    states = {
        name: state.model_copy(update={"disk": Disk(pool=name, room=gib * GIB)})
        for (name, state), gib in zip(seen.states.items(), disks, strict=True)
    }
    return replace(seen, states=states)


def decided(*disks):
    return decide(observed(*disks), None, None, serving=False, rebalance=False)


def test_tables_count_as_disk_and_not_as_memory_or_as_reading():
    layers = profile().layers
    assert [i for i, layer in enumerate(layers) if layer.disk_bytes] == [1, 14]
    assert TABLE < layers[14].disk_bytes < 1.004 * TABLE
    assert max(layer.weight_bytes for layer in layers) < 4 * GIB
    assert layers[14].read_bytes < layers[8].read_bytes + (200 << 20)
    assert profile(4).layers[14].disk_bytes == pytest.approx(layers[14].disk_bytes / 4, rel=1e-4)
    assert profile().history == 3


def test_qwen38_at_two_bits_needs_less_memory_than_its_table_takes_disk():
    qwen = profile_of(read_architecture(quantised(qwen38_flash_next(), "IQ2_XXS")))
    (placed,) = plan_layout(qwen, shards(50, memory=32), LIMITS).placements
    assert placed.memory.total < 32 * GIB < 40 * GIB < placed.disk_bytes
    assert (qwen.history, qwen.window) == (2, 10)


@pytest.mark.parametrize("seed", range(12))
def test_a_table_goes_only_where_the_disk_holds_it(seed):
    choices = random.Random(seed)
    disks = choices.choices([0, 50, 100, 200], k=4)
    try:
        layout = plan_layout(profile(), shards(*disks, memory=200), LIMITS)
    except LayerlineError as refusal:
        assert "for want of disk" in str(refusal) and sum(gib // 100 for gib in disks) < 2
        return
    for placed, gib in zip(layout.placements, disks, strict=True):
        count = len({1, 14} & set(placed.layers.indices)) if placed.layers else 0
        assert count * TABLE * 0.999 <= placed.disk_bytes <= gib * GIB


def test_a_refusal_says_whether_disk_or_memory_is_lacking():
    wanted = r"97\.7 GiB for layer 1 and 97\.7 GiB for layer 14\. .* 195\.3 GiB on s0, which has 150\.0 GiB"
    with pytest.raises(LayerlineError, match=wanted):
        plan_layout(profile(), shards(150, memory=256), LIMITS)
    with pytest.raises(LayerlineError, match=r"in whole layers \d\d\.\d GiB are missing"):
        plan_layout(profile(), shards(150, memory=64), LIMITS)


def test_shards_and_ranks_that_share_a_disk_do_not_each_count_on_all_of_it():
    assert plan_layout(profile(), shards(100, 100), LIMITS)
    assert plan_layout(profile(), shards(200, 200, pool="one"), LIMITS)
    assert plan_layout(profile(2), as_candidates([shards(100, 100)]), LIMITS)
    for ranks, sharing in (
        (1, shards(150, 150, pool="one")),
        (2, as_candidates([shards(150, 150, pool="one")])),
    ):
        with pytest.raises(LayerlineError, match="for want of disk"):
            plan_layout(profile(ranks), sharing, LIMITS)


def test_shards_on_one_disk_keep_their_tables_though_each_now_sees_less_room():
    plan, present = decided(100, 100, 0).target, observed(190, 190, 0).present
    # Of a disk of 290 GiB, each one's cache has taken 100 from the other's room.
    pair = [replace(shard, capacity=1000 * GIB, disk_pool="one") for shard in present[:2]]
    layout = replace_lost(profile(), plan, pair)
    assert [round(placed.disk_bytes / TABLE) for placed in layout.placements] == [1, 1]
    with pytest.raises(LayerlineError, match="for want of disk"):
        replace_lost(profile(), plan, [pair[0], replace(pair[1], disk=50 * GIB)])


def test_ranks_on_one_disk_keep_their_tables_though_each_now_sees_less_room():
    # Of a disk of 250 GiB, each one's cache has taken 98 from the other's room.
    disk = Disk(pool="one", room=152 * GIB, held=profile(2).disk_bytes(range(40)))
    states = {name: state.model_copy(update={"disk": disk}) for name, state in observed(0, 0).states.items()}
    ranks = candidates_from(states, dict.fromkeys(states), None)
    assert plan_layout(profile(2), as_candidates([ranks]), LIMITS)


def test_standby_plans_keep_tables_off_small_disks():
    decision = decided(200, 200, 10, 10)
    small = list(observed(200, 200, 10, 10).states)[2:]
    assert len(decision.directive.standbys) >= 4
    for plan in (decision.target, *decision.directive.standbys):
        assert all(stage.layers.start > 14 for stage in plan.stages if stage.leader.name in small)
    assert "node-0" in decision.unsurvivable and "node-0" not in decided(200, 200, 200, 200).unsurvivable


def test_a_move_or_an_upgrade_needs_disk_for_the_old_table_and_the_new():
    old, new = (range(5), range(5, 40), range(0)), (range(0), range(5), range(5, 40))
    assert has_disk_for_move(profile(), shards(100, 200, 100), old, new)
    assert not has_disk_for_move(profile(), shards(100, 100, 100), old, new)

    def on(*disks):
        return [replace(shard, capacity=1000 * GIB) for shard in observed(*disks).present]

    plan, target = decided(100, 100, 0).target, decided(0, 100, 100).target
    for disks, arrives in ((100, 200, 100), True), ((100, 100, 100), False):
        step = step_towards(profile(), plan, target, on(*disks))
        assert (step.placements[0].layers is None) == arrives
    assert plan_side_by_side(profile(), plan, profile(), plan, on(200, 200, 0))
    assert not plan_side_by_side(profile(), plan, profile(), plan, on(100, 200, 0))
