"""Both objectives over links of all kinds, against trying every split."""

import random
from dataclasses import replace
from itertools import combinations, combinations_with_replacement, pairwise

import pytest

from layerline.models.profile import PartProfile
from layerline.planner.candidate import Limits
from layerline.planner.layout import plan_layout
from layerline.planner.replanning import replace_lost, spread
from layerline.protocol.links import COORDINATOR, Link
from support.planning import MIB, model, plan_of, shard, split_of

LATENCY = Limits(objective="latency")
MS = 1_000_000


def linked(shards, link):
    names = [COORDINATOR, *(one.name for one in shards)]
    links = {frozenset(pair): link(*pair) for pair in combinations(names, 2)}
    return [
        replace(one, links={name: links[frozenset((one.name, name))] for name in names if name != one.name})
        for one in shards
    ]


def random_case(seed):
    """A shard has room for a whole number of layers, so the judge needs no model of memory."""
    choices = random.Random(seed)
    pick, count = choices.choice, choices.randint(1, 6)
    parts = [PartProfile(weight_bytes=100 * MIB, macs=pick([0, 10**10, 10**11])) for _ in range(count)]
    profile = model(count).model_copy(update={"layers": tuple(parts), "wire_bytes": pick([2000, 16000])})
    rooms = [choices.randint(1, count) for _ in range(choices.randint(0, 3))]
    rooms.insert(choices.randint(0, len(rooms)), max(1, count - sum(rooms), choices.randint(1, count)))
    shards = [
        shard(f"s{i}", 100 * room + 50, pick([1, 1, 3, 50]), holds=frozenset(choices.sample(range(6), 2)))
        for i, room in enumerate(rooms)
    ]

    def link(*_):
        return Link(delay_seconds=pick([0, 0, 2e-4, 2e-3, 0.05, 0.4]), seconds_per_byte=pick([0, 1e-8, 2e-5]))

    return profile, linked(shards, link)


def judge(profile, stages):
    """The nanoseconds in each stage and on each link, and the layers moved."""
    times = [
        round(sum(100 * MIB / one.bytes_per_second + profile.layers[i].macs / 1e12 for i in layers) * 1e9)
        + 300_000
        for one, layers in stages
    ]
    pipeline = [one for one, _ in stages]
    seconds = [one.links[COORDINATOR].delay_seconds for one in (pipeline[0], pipeline[-1])]
    for link in (one.links[following.name] for one, following in pairwise(pipeline)):
        seconds.append(link.delay_seconds + profile.wire_bytes * link.seconds_per_byte)
    hops = [round(1e9 * second) for second in seconds if second >= 0.0005]
    return times, hops, sum(i not in one.holds for one, layers in stages for i in layers)


def pace(times, hops, _):
    return max(times + [hop for hop in hops if hop >= 5 * MS])


def by_latency(times, hops, moved, _):
    return sum(times) + sum(hops), moved


def by_throughput(times, hops, moved, best_pace):
    return pace(times, hops, moved) > 1.2 * best_pace, max(times), moved, sum(times) + sum(hops)


def every_split(profile, shards):
    count = len(profile.layers)
    for cuts in combinations_with_replacement(range(count + 1), len(shards) - 1):
        ranges = [range(*ends) for ends in pairwise([0, *cuts, count])]
        stages = [(one, layers) for one, layers in zip(shards, ranges, strict=True) if layers]
        if all(100 * MIB * len(layers) < one.capacity for one, layers in stages):
            yield stages


@pytest.mark.parametrize(("objective", "score"), [("latency", by_latency), ("throughput", by_throughput)])
def test_the_split_equals_brute_force(objective, score):
    swayed, limits = 0, Limits(context=16, cache_tokens=16, objective=objective)
    for seed in range(300):
        profile, shards = random_case(seed)
        layout = plan_layout(profile, shards, limits)
        stages = [(placed.shard, placed.layers.indices) for placed in layout.placements if placed.layers]
        assert stages in every_split(profile, shards), seed
        own, others = judge(profile, stages), [judge(profile, one) for one in every_split(profile, shards)]
        best_pace = min(pace(*other) for other in others)
        best = min(score(*other, best_pace) for other in others)
        assert score(*own, best_pace) == best, seed
        assert layout.costs == (best[:1] if objective == "latency" else (pace(*own), best[1])), seed
        blind = plan_layout(profile, [replace(one, links={}) for one in shards], limits)
        swayed += split_of(blind) != split_of(layout)
    assert swayed > 30


@pytest.mark.parametrize("objective", ["latency", "throughput"])
def test_planning_again_moves_nothing(objective):
    limits = Limits(context=16, cache_tokens=16, objective=objective)
    for seed in range(60):
        profile, shards = random_case(seed)
        first = plan_of(plan_layout(profile, shards, limits))
        used = [one for one in shards if first.layers_of(one.name)]
        assert spread(profile, first, used, limits).moved_bytes == 0, seed


def test_latency_fills_the_fastest_shards_and_uses_no_more_than_it_needs():
    shards = [
        shard("a", 2000),
        shard("b", 600, speed=3),
        shard("c", 2000, speed=2),
        shard("d", 2000, speed=2),
    ]
    assert split_of(plan_layout(model(), shards, LATENCY)) == "b5 c3"
    assert split_of(plan_layout(model(), shards, Limits())) == "a1 b3 c2 d2"


def test_a_smaller_wire_type_can_make_a_thin_link_worth_using():
    shards = linked([shard("a", 2000), shard("b", 2000)], lambda *_: Link(seconds_per_byte=1e-4))
    assert split_of(plan_layout(model(wire_bytes=16384), shards, Limits())) == "a8"
    assert split_of(plan_layout(model(wire_bytes=4352), shards, Limits())) == "a4 b4"


@pytest.mark.parametrize("between_shards", [0, 5])
def test_long_links_that_measure_a_little_differently_do_not_excuse_uneven_stages(between_shards):
    noise = random.Random(0)

    def link(one, _):
        return Link(delay_seconds=(between_shards if one else 5) * noise.uniform(0.95, 1.05))

    shards = linked([shard(name, 2000) for name in "abcd"], link)
    assert split_of(plan_layout(model(), shards, Limits())) == "a2 b2 c2 d2"


def test_a_latency_plan_moves_for_a_much_faster_shard_only():
    plan = plan_of(plan_layout(model(), [shard("a", 2000)], LATENCY))
    splits = [
        split_of(spread(model(), plan, [shard("a", 2000), shard("b", 2000, speed)], LATENCY))
        for speed in (1.05, 1.2)
    ]
    assert splits == ["a8", "b8"]


def test_lost_layers_stay_together_for_latency():
    plan = plan_of(plan_layout(model(), [shard("a", 2000)], LATENCY))
    idle = [shard("b", 2000), shard("c", 2000)]
    assert split_of(replace_lost(model(), plan, idle, LATENCY)) == "b8"
    assert split_of(replace_lost(model(), plan, idle)) == "b4 c4"
