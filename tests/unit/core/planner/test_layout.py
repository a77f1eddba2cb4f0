"""The choice of context, split and pool, its refusals, pinned layers, and the capacity of shards."""

import random
import re
from dataclasses import replace
from itertools import combinations_with_replacement, pairwise

import pytest

from layerline.errors import LayerlineError
from layerline.models.profile import PartProfile
from layerline.planner.candidate import Candidate, Limits
from layerline.planner.layout import plan_layout
from layerline.planner.memory_model import MemoryModel, headroom
from layerline.planner.shard_capacity import candidates_from
from layerline.protocol.plan import Sizing, pages_for
from layerline.quantity import format_bytes, parse_bytes
from support.planning import MIB, model, shard, split_of, state

LIMITS = Limits(context=256, cache_tokens=512)
SIZING = Sizing(context=256, pages=pages_for(512), step_tokens=256)


def random_case(seed):
    """Few distinct sizes and speeds, so that ties are common."""
    choices = random.Random(seed)
    pick, layers, tied = choices.choice, choices.randint(1, 7), choices.random() < 0.5
    parts = tuple(
        PartProfile(
            weight_bytes=pick([50, 50, 90]) * MIB,
            macs=pick([0, 10**9]),
            kv_bytes_per_token=pick([1, 9]) << 12,
        )
        for _ in range(layers)
    )
    head = PartProfile(weight_bytes=pick([40, 120]) * MIB, macs=10**8)
    profile = model().model_copy(
        update={"layers": parts, "head": head, "embedding_bytes": 40 * MIB, "tied": tied}
    )
    shards = [
        Candidate(
            name=f"s{number}",
            capacity=choices.randint(40, 600) * MIB,
            process=pick([0, 30]) * MIB,
            bytes_per_second=pick([1e9, 1e9, 3e9, 1e8]),
            macs_per_second=pick([1e10, 1e11]),
            backend=pick(["native", "native", "native", "reference"]),
            holds=frozenset(range(*sorted(choices.choices(range(layers + 1), k=2)))),
        )
        for number in range(choices.randint(1, 4))
    ]
    return profile, shards


def judge(profile, stages):
    """The bytes missing, the slowest stage's nanoseconds and the bytes moved, worked out the long way."""
    missing = slowest = moved = 0
    for one, layers in stages:
        first, last = layers[0] == 0, layers[-1] == len(profile.layers) - 1
        parts = [profile.layers[layer] for layer in layers] + [profile.head] * last
        read = sum(part.weight_bytes for part in parts)
        needed = one.process + read + sum(512 * part.kv_bytes_per_token for part in parts)
        needed += profile.embedding_bytes if first and not (last and profile.tied) else 0
        needed += MemoryModel(profile, SIZING).workspace(layers.stop, one.backend, one.threads)
        missing += max(0, needed - one.capacity)
        seconds = read / one.bytes_per_second + sum(part.macs for part in parts) / one.macs_per_second
        slowest = max(slowest, round(1e9 * seconds))
        moved += sum(profile.layers[layer].weight_bytes for layer in layers if layer not in one.holds)
    return missing, slowest, moved


def brute_force(profile, shards):
    count = len(profile.layers)
    return min(
        judge(
            profile,
            [
                (s, range(*ends))
                for s, ends in zip(shards, pairwise([0, *cuts, count]), strict=True)
                if range(*ends)
            ],
        )
        for cuts in combinations_with_replacement(range(count + 1), len(shards) - 1)
    )


def refusal(*arguments):
    with pytest.raises(LayerlineError) as error:
        plan_layout(*arguments)
    return error.value


def test_the_planner_equals_brute_force():
    refused = 0
    for seed in range(600):
        profile, shards = random_case(seed)
        best = brute_force(profile, shards)
        if best[0]:
            assert f"{format_bytes(best[0])} are missing" in str(refusal(profile, shards, LIMITS)), seed
            refused += 1
        else:
            placed = plan_layout(profile, shards, LIMITS).placements
            stages = [(p.shard, p.layers.indices) for p in placed if p.layers]
            assert [layer for _, layers in stages for layer in layers] == list(range(len(profile.layers))), (
                seed
            )
            assert judge(profile, stages) == best, seed
    assert 100 < refused < 500


def test_a_pool_left_to_the_planner_overfills_no_shard():
    for seed in range(200):
        profile, shards = random_case(seed)
        if not brute_force(profile, shards)[0]:
            layout = plan_layout(profile, shards, Limits(context=256))
            assert all(p.memory.total <= p.shard.capacity for p in layout.placements if p.layers), seed
            assert layout.sizing.pages >= pages_for(layout.sizing.context)


def test_doing_what_a_refusal_says_makes_the_model_fit():
    shrunk = 0
    for seed in range(300):
        profile, shards = random_case(seed)
        if not brute_force(profile, shards)[0]:
            continue
        message = str(refusal(profile, shards, LIMITS))
        more = {
            shard.name: parse_bytes(found[1])
            for shard in shards
            if (found := re.search(rf"([\d.]+ \w+) more on ({shard.name}|each shard)", message))
        }
        # Added to a pod's limit, of which the planner leaves a share alone.
        gains = {name: size - (headroom(size) - headroom(0)) for name, size in more.items()}
        plan_layout(profile, [replace(s, capacity=s.capacity + gains.get(s.name, 0)) for s in shards], LIMITS)
        if smaller := re.search(r"or with a (context and )?KV cache of (\d+) tokens", message):
            tokens, shrunk = int(smaller[2]), shrunk + 1
            plan_layout(profile, shards, Limits(context=tokens if smaller[1] else 256, cache_tokens=tokens))
            refusal(profile, shards, Limits(context=min(256, tokens + 16), cache_tokens=tokens + 16))
    assert shrunk


def test_a_refusal_gives_the_bytes_needed_and_available():
    error = refusal(model(), [shard("a", 300), shard("b", 500)], Limits())
    assert error.reason == "ModelDoesNotFit"
    assert re.search(r"needs 858\.\d MiB, the shards have 800\.0 MiB available", str(error))


def test_layers_follow_speed_and_a_shard_that_would_slow_the_pipeline_gets_none():
    shards = [shard("a", 2000, speed=3), shard("b", 2000), shard("c", 2000, speed=0.1)]
    assert split_of(plan_layout(model(), shards, Limits())) == "a6 b2"


@pytest.mark.parametrize(
    ("own", "mib", "limits", "context", "pool"),
    [
        (8192, 9000, Limits(), 8192, 4 * 8192),
        (2048, 9000, Limits(), 2048, 4 * 2048),
        (131072, 906, Limits(), 10240, 10336),
        (8192, 9000, Limits(cache_tokens=5000), 5000, 5008),
        (8192, 9000, Limits(context=100), 100, 448),
    ],
)
def test_the_context_is_the_largest_that_fits(own, mib, limits, context, pool):
    sizing = plan_layout(model(context=own), [shard("a", mib)], limits).sizing
    assert (sizing.context, 16 * sizing.pages) == (context, pool)


def test_a_default_context_is_never_under_4096():
    error = refusal(model(context=8192), [shard("a", 850)], Limits())
    assert re.search(r"with 4,096 tokens of KV.* a context and KV cache of 3,\d\d\d tokens", str(error))


@pytest.mark.parametrize(
    ("limits", "words"),
    [(Limits(context=2000), "model's own 1,024"), (Limits(context=512, cache_tokens=256), "cannot hold")],
)
def test_limits_that_contradict_are_refused(limits, words):
    assert words in str(refusal(model(), [shard("a", 9000)], limits))


@pytest.mark.parametrize(
    ("pins", "split"),
    [
        ([(0, 1), (1, 8)], "a1 b7"),
        ([(5, 8), (0, 5)], "b5 a3"),
        ([(0, 2), None, None], "a2 b3 c3"),
        ([None, (3, 4), None], "a3 b1 c4"),
        ([(0, 6), (0, 6), (6, 8)], "a3 b3 c2"),
        ([(0, 8), None], "a8"),
    ],
)
def test_pins_are_kept_and_the_rest_is_shared(pins, split):
    shards = [shard(name, 2000, pin=pin) for name, pin in zip("abc", pins, strict=False)]
    assert split_of(plan_layout(model(), shards, Limits())) == split


@pytest.mark.parametrize(
    ("pins", "words"),
    [
        ([(0, 3), (5, 8)], "no shard is given layers 3-4, next to a and b"),
        ([(0, 3), (3, 7)], "no shard is given layer 7, next to b"),
        ([(0, 5), (3, 8)], "a and b overlap on layers 3-4"),
        ([(0, 4), (4, 9)], "b is pinned from 4 to 9"),
    ],
)
def test_gaps_and_overlaps_are_refused_by_name(pins, words):
    error = refusal(
        model(), [shard(name, 2000, pin=pin) for name, pin in zip("ab", pins, strict=True)], Limits()
    )
    assert error.reason == "InvalidLayers"
    assert words in str(error)


def test_shards_on_one_host_divide_its_memory_and_cores():
    states = {
        "a": state("a", 8000, free=5000, held=1000, pool="host", cores=8, speed=1),
        "b": state("b", 8000, free=5000, pool="host", cores=8, speed=3),
        "c": state("c", 8000, free=5000, held=1000, cores=8),
    }
    a, b, c = candidates_from(states, dict.fromkeys(states), None)
    room = 6000 * MIB - headroom(8000 * MIB)
    assert (a.capacity, b.capacity, c.capacity) == (room // 2, room // 2, room)
    assert (a.threads, b.threads, c.threads) == (4, 4, 8)
    assert a.bytes_per_second == b.bytes_per_second == 4 * 2e9


def test_scatter_between_the_probes_of_one_machine_is_not_taken_for_speed():
    probes = {"one/0": 1, "one/1": 1.5, "one/2": 4, "two/0": 1.5}
    states = {pool: state(pool, 8000, cores=1, speed=speed) for pool, speed in probes.items()}
    candidates = candidates_from(states, dict.fromkeys(states), None)
    assert [shard.bytes_per_second for shard in candidates] == [1.25e9, 1.25e9, 4e9, 1.5e9]


def test_threads_beyond_the_cores_add_no_speed():
    [one] = candidates_from({"a": state("a", 8000, cores=2)}, {"a": None}, 8)
    assert (one.threads, one.bytes_per_second) == (8, 2e9)
