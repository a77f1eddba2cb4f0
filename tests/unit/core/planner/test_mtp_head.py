"""When a plan has the model's MTP head, and what it counts for it."""

import random
from dataclasses import replace

import pytest

from layerline.errors import LayerlineError
from layerline.planner.candidate import Limits
from layerline.planner.contexts import USEFUL_CONTEXT
from layerline.planner.fit_check import PodOutline
from layerline.planner.layout import plan_layout
from layerline.planner.memory_requests import choose_requests
from layerline.planner.replanning import replace_lost
from layerline.planner.side_by_side import plan_side_by_side
from support.planning import MIB, grouped_model, model, plan_of, shard, with_mtp


@pytest.mark.parametrize("seed", range(40))
def test_the_head_fits_and_costs_no_model_its_place_or_a_useful_context(seed):
    rng = random.Random(seed)
    plain = grouped_model(rng.choice(["ffff", "rrfrrf", "rf"]), context=rng.choice([8192, 1 << 17]))
    shards = [shard(f"s{i}", rng.randint(150, 1500)) for i in range(rng.randint(1, 3))]
    limits = Limits(context=rng.choice([None, None, 8192]))
    try:
        without = plan_layout(plain, shards, limits)
    except LayerlineError:
        return
    layout = plan_layout(with_mtp(plain), shards, limits)
    context, longest = layout.sizing.context, without.sizing.context
    assert context == longest or context >= max(USEFUL_CONTEXT, longest // 2)
    assert layout.sizing.mtp or layout == without
    assert all(placed.memory.total <= placed.shard.capacity for placed in layout.placements if placed.layers)


@pytest.mark.parametrize(
    ("mib", "context", "mtp"), [(860, 4096, False), (1000, 22_000, False), (1400, 50_000, True)]
)
def test_the_head_takes_only_memory_that_a_useful_context_leaves(mib, context, mtp):
    profile = with_mtp(model(context=1 << 17, kv_bytes=1024))
    sizing = plan_layout(profile, [shard("a", mib)], Limits()).sizing
    assert sizing.mtp == mtp and sizing.context >= context
    assert bool(profile.notes_under(sizing)) != mtp


def test_only_the_last_stage_counts_the_head_and_the_first_shares_its_embedding():
    limits, pins = Limits(context=1024, cache_tokens=1024), [(0, 4), (4, 8)]
    for shards, weights in [
        ([shard("a", 2000)], [100]),
        ([shard(str(p), 2000, pin=p) for p in pins], [0, 130]),
    ]:
        plain, headed = (plan_layout(p, shards, limits).placements for p in (model(), with_mtp(model())))
        assert [
            (b.memory.weights - a.memory.weights) / MIB for a, b in zip(plain, headed, strict=True)
        ] == weights
        assert MIB < headed[-1].memory.kv - plain[-1].memory.kv < 2 * MIB
    # The last stage has room for the head, but not for the embedding too.
    shards[1] = replace(shards[1], capacity=headed[1].memory.total - 10 * MIB)
    assert not plan_layout(with_mtp(model()), shards, limits).sizing.mtp


@pytest.mark.parametrize(("mib", "mtp"), [(900, False), (1000, True)])
def test_a_standby_plan_gives_up_the_head_if_it_must(mib, mtp):
    profile, shards = with_mtp(model()), [shard("a", mib), shard("b", mib)]
    plan = plan_of(plan_layout(profile, shards, Limits()))
    assert plan.sizing.mtp and replace_lost(profile, plan, shards[:1]).sizing.mtp == mtp


@pytest.mark.parametrize(("mib", "mtp"), [(1700, False), (1900, True)])
def test_the_heads_keep_no_upgrade_from_running_side_by_side(mib, mtp):
    profile, shards = with_mtp(model()), [shard("a", mib)]
    plan = plan_of(plan_layout(profile, shards, Limits()))
    kept, layout = plan_side_by_side(profile, plan, profile, plan, shards)
    assert plan.sizing.mtp and kept.mtp == layout.sizing.mtp == mtp


@pytest.mark.parametrize("count", [1, 3])
def test_the_chosen_requests_are_enough_for_the_planner_to_keep_the_head(count):
    profile = with_mtp(model(context=1 << 18, kv_bytes=8192))
    pods = [PodOutline(f"a-{i}", "a", None) for i in range(count)]
    request = choose_requests(profile, pods, Limits())["a"]
    shards = [replace(pod, memory=request, process=200 * MIB).devices[0] for pod in pods]
    assert plan_layout(profile, shards, Limits()).sizing.mtp


def test_a_last_pod_with_no_room_for_the_head_leaves_the_others_their_requests():
    pods = [PodOutline("a", "a", None), PodOutline("b", "b", 450 * MIB)]
    profile = with_mtp(model(), weight_mib=5000)
    assert choose_requests(profile, pods, Limits())["a"] >= choose_requests(model(), pods, Limits())["a"]
