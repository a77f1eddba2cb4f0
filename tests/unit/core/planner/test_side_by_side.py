"""Room for a new model beside one that serves."""

import random

from layerline.planner.candidate import Limits
from layerline.planner.layout import plan_layout
from layerline.planner.memory_model import MemoryModel
from layerline.planner.side_by_side import plan_side_by_side
from support.planning import model, plan_of, shard, split_of

OLD = model(4, kv_bytes=10240)  # 10 MiB of KV for each layer and context


def beside(shards, new=OLD):
    old_plan, new_plan = (plan_of(plan_layout(profile, shards, Limits())) for profile in (OLD, new))
    return old_plan, plan_side_by_side(OLD, old_plan, new, new_plan, shards)


def test_with_room_to_spare_nothing_shrinks():
    old, (kept, layout) = beside([shard("a", 2000), shard("b", 2000)])
    assert (kept, layout.sizing, split_of(layout)) == (old.sizing, old.sizing, "a2 b2")


def test_the_pools_shrink_before_the_split_changes():
    old, (kept, layout) = beside([shard("a", 520), shard("b", 2000)])
    assert 64 <= kept.pages < old.sizing.pages
    assert split_of(layout) == "a2 b2"


def test_the_new_model_takes_another_split_if_it_must():
    _, (kept, layout) = beside([shard("a", 400), shard("b", 2000)])
    assert (kept.pages, split_of(layout)) == (64, "a1 b3")


def test_with_no_room_there_is_no_plan():
    assert beside([shard("a", 480), shard("b", 480)])[1] is None


def test_both_always_fit_and_the_old_pool_keeps_a_context():
    choices, found = random.Random(0), 0
    for _ in range(60):
        shards = [shard(name, choices.randint(400, 900), choices.choice([1, 2])) for name in "abc"]
        new = model(choices.randint(1, 6), choices.choice([1024, 8192]), choices.choice([1024, 2048]))
        old, shared = beside(shards, new)
        if shared:
            found, capacities = found + 1, {one.name: one.capacity for one in shards}
            memory = MemoryModel(OLD, shared[0])
            assert shared[0].pages * 16 >= old.sizing.context
            for place in (place for place in shared[1].placements if place.layers):
                held = old.layers_of(place.shard.name)
                taken = memory.estimate(held.start, held.end, 0, "native", 1).total if held else 0
                assert taken + place.memory.total <= capacities[place.shard.name]
    assert found > 30
