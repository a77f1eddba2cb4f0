"""Plans that start from a running one: after a loss, for a newcomer, and the steps of a live move."""

import random

import pytest

from layerline.errors import LayerlineError
from layerline.planner.candidate import Limits
from layerline.planner.layout import plan_layout
from layerline.planner.replanning import replace_lost, spread, step_towards
from support.planning import MIB, model, plan_of, shard, split_of

LIMITS = Limits(cache_tokens=1024)


def running(shards, profile=None, limits=LIMITS):
    return plan_of(plan_layout(profile or model(), shards, limits))


def steps(profile, plan, target, shards):
    while split_of(plan) != split_of(target):
        before, plan = plan, plan_of(step_towards(profile, plan, target, shards))
        yield before, plan


def test_a_spare_takes_the_lost_layers_before_any_survivor():
    a, b, c, spare = (shard(name, 2000) for name in "abcs")
    layout = replace_lost(model(9), running([a, b, c], model(9)), [a, c, spare])
    assert (split_of(layout), layout.moved_bytes) == ("a3 s3 c3", 300 * MIB)


def test_survivors_keep_their_layers_and_share_the_lost_ones():
    a, b, c = shard("a", 2000), shard("b", 2000, speed=2), shard("c", 2000)
    layout = replace_lost(model(), running([a, b, c]), [a, c])
    assert (split_of(layout), layout.moved_bytes) == ("a4 c4", 400 * MIB)


def test_the_pool_shrinks_only_if_no_split_holds_it():
    profile, limits = model(kv_bytes=10240), Limits(cache_tokens=4096)  # 40 MiB of KV for each layer
    a, b = shard("a", 500), shard("b", 2000, speed=2)
    plan = running([a, b, shard("c", 2000)], profile, limits)
    whole = replace_lost(profile, plan, [a, shard("c", 2000)])
    assert (split_of(whole), whole.sizing) == ("a3 c5", plan.sizing)
    shrunk = replace_lost(profile, plan, [a, shard("c", 500)])
    assert (split_of(shrunk), shrunk.sizing.context, shrunk.sizing.pages) == ("a4 c4", 1024, 119)


def test_a_loss_is_refused_before_the_context_is_lowered():
    profile, a = model(context=65536), shard("a", 900)
    plan = running([a, shard("b", 900)], profile, Limits())
    assert plan_layout(profile, [a], Limits()).sizing.context < plan.sizing.context
    with pytest.raises(LayerlineError, match="does not fit"):
        replace_lost(profile, plan, [a])


def test_a_newcomer_goes_where_fewest_layers_move():
    a, b, new = (shard(name, 2000) for name in "abn")
    layout = spread(model(12), running([a, b], model(12)), [a, b, new], LIMITS)
    assert (split_of(layout), layout.moved_bytes) == ("a4 n4 b4", 400 * MIB)


@pytest.mark.parametrize(("speed", "split"), [(1.06, "a40 b40"), (1.5, "a46 b34")])
def test_layers_move_only_for_a_clear_gain(speed, split):
    plan = running([shard("a", 9000), shard("b", 9000)], model(80))
    assert split_of(spread(model(80), plan, [shard("a", 9000, speed), shard("b", 9000)], LIMITS)) == split


@pytest.mark.parametrize(("room", "path"), [(2000, ["a1 b4 c7"]), (531, ["a3 b2 c7", "a1 b4 c7"])])
def test_a_move_goes_a_few_layers_at_a_time_where_the_overlap_has_no_room(room, path):
    shards = [shard("a", 2000), shard("b", room), shard("c", 2000)]
    plan = running(shards, model(12))
    target = running([shard("a", 2000), shard("b", room, 4), shard("c", 2000, 7)], model(12))
    assert [split_of(step) for _, step in steps(model(12), plan, target, shards)] == path


def test_memory_that_shards_share_must_hold_both_copies():
    plan = running([shard("a", 1100)])
    shards = [shard(name, 550, memory_pool="host") for name in "ab"]
    path = [split_of(step) for _, step in steps(model(), plan, running(shards), shards)]
    assert path == ["a6 b2", "a4 b4"]


def test_full_shards_cannot_change_places_while_serving():
    a, b = shard("a", 450), shard("b", 450)
    assert step_towards(model(), running([a, b]), running([b, a]), [a, b]) is None


def test_any_move_that_keeps_the_order_can_be_made_live_and_loads_nothing_twice():
    several = 0
    for seed in range(150):
        choices = random.Random(seed)
        sizes = {name: 30 + 101 * choices.randint(4, 6) for name in "abcde"}
        plan, target = (
            running(
                [shard(n, sizes[n], choices.randint(1, 9)) for n in sorted(choices.sample("abcde", 4))],
                model(16),
            )
            for _ in range(2)
        )
        path = list(steps(model(16), plan, target, [shard(*item) for item in sizes.items()]))
        several += len(path) > 1
        for before, after in path:
            for stage in after.stages:
                had = set(layers.indices if (layers := before.layers_of(stage.leader.name)) else ())
                has = set(stage.layers.indices)
                assert 101 * len(had | has) < sizes[stage.leader.name], seed
                assert all(layer in target.layers_of(stage.leader.name).indices for layer in has - had), seed
    assert several > 30
