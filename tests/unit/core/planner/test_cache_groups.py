"""Plans for models with sliding windows, recurrent state, and layers that share a cache."""

import random
from dataclasses import replace
from itertools import combinations_with_replacement, pairwise

import pytest

from layerline.errors import LayerlineError
from layerline.planner.candidate import Limits
from layerline.planner.fit_check import PodOutline
from layerline.planner.layout import plan_layout
from layerline.planner.memory_requests import choose_requests
from layerline.planner.replanning import replace_lost, spread, step_towards
from layerline.planner.side_by_side import plan_side_by_side
from layerline.protocol.api_settings import ApiSettings
from support.planning import MIB, grouped_model, plan_of, shard, split_of
from support.pools import num_running_at_once

WINDOWED, HYBRID = grouped_model("wwwf" * 2), grouped_model("rrrf" * 2)


def cache_bytes(profile, sizing, layers):
    """Counts the bytes that a shard allocates for these layers' pools."""
    total = 0
    for part in profile.layers[layers.start : layers.stop]:
        pages = sizing.window_pages if part.windowed and sizing.window_pages else sizing.pages
        total += 16 * pages * part.kv_bytes_per_token + sizing.state_slots * part.state_bytes
    return total


@pytest.mark.parametrize("profile", [WINDOWED, HYBRID], ids=["windowed", "hybrid"])
@pytest.mark.parametrize("mib", [1500, 2000, 100_000])
@pytest.mark.parametrize(
    "limits",
    [Limits(), Limits(cache_tokens=8192), Limits(objective="latency")],
    ids=["default", "8k", "latency"],
)
def test_eight_clients_run_at_once(profile, mib, limits):
    sizing = plan_layout(profile, [shard("a", mib // 2, speed=2), shard("b", mib // 2)], limits).sizing
    assert num_running_at_once(profile, sizing, clients=8, tokens=min(2000, 2 * sizing.pages - 32)) == 8


@pytest.mark.parametrize("profile", [WINDOWED, HYBRID], ids=["windowed", "hybrid"])
@pytest.mark.parametrize(
    ("limits", "api", "clients"),
    [
        (Limits(), ApiSettings(batch_size=50), 50),
        (Limits(cache_tokens=1 << 17), ApiSettings(), 32),
        (Limits(context=2048, cache_tokens=1 << 16), ApiSettings(), 32),
        (Limits(), ApiSettings(batch_tokens=1 << 17), 32),
    ],
)
def test_as_many_clients_run_at_once_as_the_limits_say(profile, limits, api, clients):
    sizing = plan_layout(profile, [shard("a", 100_000)], limits.with_batch_limits(api)).sizing
    assert num_running_at_once(profile, sizing, clients=clients, tokens=1500) == clients


def test_a_context_that_was_asked_for_costs_concurrency_and_no_other_does():
    shards = [shard("a", 2000)]
    chosen, asked = (plan_layout(HYBRID, shards, Limits(context=c)).sizing for c in (None, 1 << 17))
    assert chosen.context < asked.context and asked.state_slots < 8 <= chosen.state_slots


def test_a_window_that_saves_nothing_gets_no_pool():
    shards = [shard("a", 100_000)]
    assert plan_layout(WINDOWED, shards, Limits(cache_tokens=8192)).sizing.window_pages == 0
    assert 0 < plan_layout(WINDOWED, shards, Limits(cache_tokens=32768)).sizing.window_pages < 2048


def test_a_standby_with_a_small_pool_keeps_the_numbering_of_the_windows():
    shards = [shard("a", 1000), shard("b", 3000)]
    plan = plan_of(plan_layout(WINDOWED, shards, Limits(context=4096)))
    standby = replace_lost(WINDOWED, plan, shards[:1]).sizing
    assert plan.sizing.window_pages and standby.window_pages == standby.pages < plan.sizing.pages


def test_the_numbering_changes_before_any_layer_moves():
    shards = [shard("a", 9000), shard("b", 9000)]
    limits = Limits(context=16384)
    before = plan_of(plan_layout(WINDOWED.without_window_pool(), shards[:1], limits))
    target = plan_of(spread(WINDOWED, before, shards, limits))
    step = step_towards(WINDOWED, before, target, shards)
    assert (split_of(target), split_of(step)) == ("a4 b4", "a8") and step.sizing.window_pages


def test_a_refusal_counts_the_slots_and_names_the_layers_that_stay_together():
    with pytest.raises(LayerlineError, match="4,096 tokens of KV cache and 4 slots of recurrent state"):
        plan_layout(HYBRID, [shard("a", 900)], Limits())
    with pytest.raises(LayerlineError, match="Layers 2-7 share a KV cache"):
        plan_layout(grouped_model("wfwfWFWF"), [shard("a", 600), shard("b", 600)], Limits())


@pytest.mark.parametrize("cut", [3, 5, 7])
def test_a_pin_between_layers_that_share_a_cache_is_refused_with_the_cuts_that_are_allowed(cut):
    profile = grouped_model("wfwfWFWFf")
    with pytest.raises(LayerlineError, match=r"layers 2-7 share .* start or end at 0 to 2, 8 to 9") as raised:
        plan_layout(profile, [shard("a", 9000, pin=(0, cut)), shard("b", 9000)], Limits())
    assert raised.value.reason == "InvalidLayers"
    assert (
        split_of(plan_layout(profile, [shard("a", 9000, pin=(0, 2)), shard("b", 9000)], Limits())) == "a2 b7"
    )


@pytest.mark.parametrize("kinds", ["rrrf" * 2, "wfwfWFWF"])
def test_a_chosen_request_has_room_for_eight_clients(kinds):
    profile = grouped_model(kinds, slot_mib=50)
    pods = [PodOutline(name, "all", None, cores=1) for name in "ab"]
    memory = choose_requests(profile, pods, Limits())["all"]
    shards = [replace(pod, memory=memory, process=256 * MIB).devices[0] for pod in pods]
    sizing = plan_layout(profile, shards, Limits()).sizing
    assert sizing.context >= 8192 and num_running_at_once(profile, sizing, clients=8, tokens=1000) == 8


def random_case(seed):
    """Layers of all kinds and very unequal weights. `W` and `F` read the last `w` and `f` before them."""
    choices = random.Random(seed)
    kinds = "".join(choices.choices("wfrm", k=choices.randint(0, 3))) + "wf"
    kinds += "".join(choices.choices("wfrmWF", k=choices.randint(1, 5)))
    profile = grouped_model(kinds, context=choices.choice([2048, 32768]))
    parts = [
        p.model_copy(update={"weight_bytes": choices.choice([10, 100, 400]) * MIB}) for p in profile.layers
    ]
    shards = [shard(name, choices.randint(300, 2500), choices.choice([1, 3])) for name in "abc"]
    limits = Limits(objective=choices.choice(["latency", "throughput"]))
    return profile.model_copy(update={"layers": tuple(parts)}), shards, limits


def keeps_caches_together(profile, layers):
    return all(profile.layers[i].kv_source in (None, *layers) for i in layers)


def held_bytes(profile, sizing, layers):
    return sum(profile.layers[i].weight_bytes + cache_bytes(profile, sizing, range(i, i + 1)) for i in layers)


def check(profile, layout):
    used = [placed for placed in layout.placements if placed.layers]
    assert [i for placed in used for i in placed.layers.indices] == list(range(len(profile.layers)))
    assert bool(layout.sizing.state_slots) == any(part.state_bytes for part in profile.layers)
    assert layout.sizing.window_pages <= layout.sizing.pages
    for placed in used:
        assert keeps_caches_together(profile, placed.layers.indices)
        assert placed.memory.kv == cache_bytes(profile, layout.sizing, placed.layers.indices)
        assert placed.memory.total <= placed.shard.capacity
    return plan_of(layout)


def test_no_plan_of_any_kind_parts_a_cache_or_overfills_a_shard():
    seen = dict.fromkeys(["plans", "standbys", "steps", "pairs"], 0)
    for seed in range(40):
        profile, shards, limits = random_case(seed)
        try:
            plan = check(profile, plan_layout(profile, shards[:2], limits))
        except LayerlineError:
            continue
        seen["plans"] += 1
        for lost in shards[:2]:
            try:
                check(profile, replace_lost(profile, plan, [s for s in shards if s is not lost], limits))
                seen["standbys"] += 1
            except LayerlineError:
                pass
        target, now = check(profile, spread(profile, plan, shards, limits)), plan
        while split_of(now) != split_of(target) and (step := step_towards(profile, now, target, shards)):
            following = check(profile, step)
            for one in shards:
                old, new = (set(r.indices if (r := p.layers_of(one.name)) else ()) for p in (now, following))
                if new - old:
                    assert held_bytes(profile, following.sizing.within(now.sizing), old | new) < one.capacity
            now, seen["steps"] = following, seen["steps"] + 1
        if pair := plan_side_by_side(profile, plan, profile, target, shards):
            seen["pairs"] += 1
            check(profile, pair[1])
            assert num_running_at_once(profile, pair[0], clients=1, tokens=pair[0].context - 16) == 1
            for placed in (placed for placed in pair[1].placements if placed.layers):
                old = layers.indices if (layers := plan.layers_of(placed.shard.name)) else ()
                capacity = next(one.capacity for one in shards if one.name == placed.shard.name)
                assert held_bytes(profile, pair[0], old) + placed.memory.total <= capacity
    assert min(seen.values()) >= 10, seen


def test_the_split_is_the_best_of_those_that_keep_caches_together():
    for seed in range(40):
        profile, shards, _ = random_case(seed)
        shards, count = [replace(one, capacity=1 << 40) for one in shards], len(profile.layers)

        def pace(ranges, profile=profile, shards=shards):
            moved = (
                sum(p.weight_bytes + 2 * p.state_bytes for p in profile.layers[r.start : r.stop])
                for r in ranges
            )
            return max(size / one.bytes_per_second for size, one in zip(moved, shards, strict=True))

        every = (
            [range(*ends) for ends in pairwise([0, *cuts, count])]
            for cuts in combinations_with_replacement(range(count + 1), 2)
        )
        best = min(pace(split) for split in every if all(keeps_caches_together(profile, r) for r in split))
        placed = plan_layout(profile, shards, Limits(context=16)).placements
        assert pace([p.layers.indices if p.layers else range(0) for p in placed]) == pytest.approx(best), seed
