"""When the planner keeps routed experts in host memory, which ones, and within what memory."""

import random
import re
from itertools import combinations, combinations_with_replacement, pairwise

import pytest

from layerline.errors import LayerlineError
from layerline.models.profile import profile_of
from layerline.models.registry import read_architecture
from layerline.planner.candidate import Limits
from layerline.planner.expected_speed import expected_speed
from layerline.planner.fit_check import PodOutline, check_fit
from layerline.planner.host_experts import without_hosts
from layerline.planner.layout import plan_layout
from layerline.planner.memory_model import GPU_HOST_GROWTH_BYTES, MemoryModel
from layerline.planner.replanning import replace_lost, spread
from layerline.planner.side_by_side import plan_side_by_side
from layerline.planner.tp_groups import as_candidates
from layerline.protocol.plan import Sizing
from layerline.protocol.shard_state import LoadedLayers
from layerline.quantity import parse_bytes
from support.gpu_probes import GIB, HOST_PROCESS_MIB, cpu_state, expert_model, gpu_state, pod_states, probed
from support.planning import MIB, model, plan_of, span
from support.published_shapes import gpt_oss_120b, kimi_k2, quantised

GPT_OSS = profile_of(read_architecture(gpt_oss_120b()))
FIXED = Limits(context=1024, cache_tokens=1024, step_tokens=256)


def on_host(layout):
    return {placed.shard.name: placed.host_experts for placed in layout.placements if placed.layers}


@pytest.mark.parametrize("objective", ["throughput", "latency"])
@pytest.mark.parametrize("cpu_offload", [False, True])
def test_a_120b_model_on_a_24_gb_card_with_128_gib_has_its_experts_on_the_host(objective, cpu_offload):
    shards = probed(pod_states("pod", [24 * GIB], 128 * GIB, cpu=cpu_offload))
    layout = plan_layout(GPT_OSS, shards, Limits(objective=objective))
    (stage,) = (placed for placed in layout.placements if placed.layers)
    assert (stage.shard.name, stage.layers, layout.sizing.context) == ("pod", span(0, 36), 131072)
    # A layer's experts are three matrices of 2,880 squared for each of 128, at 17 bytes for 32 weights.
    layer_bytes = 3 * 2880 * 2880 * 128 * 17 // 32
    assert 24 <= len(stage.host_experts) <= 29
    assert 0 < stage.memory.host - len(stage.host_experts) * layer_bytes < 1 << 30
    assert 23 << 30 < stage.memory.total < 24 << 30
    assert (layout.sizing.step_tokens, layout.sizing.step_rows) == (4096, 64)
    if cpu_offload:
        whole = plan_layout(GPT_OSS, without_hosts(shards), Limits(objective=objective))
        ours, theirs = expected_speed(GPT_OSS, layout), expected_speed(GPT_OSS, whole)
        assert ours.decode > 1.2 * theirs.decode and ours.prefill > 2 * theirs.prefill


@pytest.mark.parametrize(
    "states",
    [
        pod_states("pod", [80 * GIB], 128 * GIB, cpu=True),
        pod_states("pod", [24 * GIB] * 3, 128 * GIB),
        # This card has room for a short context only, and no longer one is bought with speed.
        pod_states("pod", [62 * GIB], 128 * GIB),
        # The GPU's own host is far slower than another machine.
        pod_states("pod", [24 * GIB], 128 * GIB, cores=1, gb_per_second=1) | {"b": cpu_state("b", 128 * GIB)},
    ],
)
def test_experts_stay_with_their_layers_where_all_fits_or_that_is_faster(states):
    for objective in ("latency", "throughput"):
        assert not plan_layout(GPT_OSS, probed(states), Limits(objective=objective)).has_host_experts


def test_a_long_context_does_not_push_most_experts_off_the_card():
    profile = expert_model(layers=40, context=1 << 18, dense_mib=30, expert_mib=400, kv_bytes=2048)
    for cpu_offload in (False, True):
        layout = plan_layout(
            profile, probed(pod_states("pod", [12 * GIB], 64 * GIB, cpu=cpu_offload)), Limits()
        )
        # The card would hold 128,000 tokens with no expert on it.
        assert 32768 <= layout.sizing.context < 65536 and len(on_host(layout)["pod"]) < 28


def test_a_long_context_leaves_room_for_the_steps_that_stream_experts():
    profile = profile_of(read_architecture(quantised(kimi_k2(), "Q2_K")))
    sizing = plan_layout(profile, probed(pod_states("pod", [24 * GIB], 512 * GIB)), Limits()).sizing
    assert sizing.step_tokens >= 2048 and 32768 <= sizing.context < profile.context


@pytest.mark.parametrize("drift_mib", [-40, 0, 40])
def test_planning_again_on_the_same_machine_changes_no_layers_side(drift_mib):
    changed = 0
    for card_mib in range(16 * GIB, 18 * GIB, 128):
        plan = plan_of(plan_layout(GPT_OSS, probed(pod_states("pod", [card_mib], 128 * GIB)), Limits()))
        shards = probed(pod_states("pod", [card_mib + drift_mib], 128 * GIB))
        changed += bool(spread(GPT_OSS, plan, shards, Limits(context=plan.sizing.context)).moved_bytes)
    # Only a card that has shrunk may have to give up another layer's experts.
    assert changed <= (drift_mib < 0)


def best_by_brute_force(profile, gpus, cpu, objective):
    """Tries each split, with each set of layers on the host, and never both in the host's memory at once."""
    count, memory = len(profile.layers), MemoryModel(profile, Sizing(context=1024, pages=64, step_tokens=256))

    def seconds(device, size):
        return size / device.bytes_per_second + size / device.macs_per_second

    def stage_seconds(shard, start, end, hosting):
        parts, times = profile.layers[start:end], []
        room = shard.capacity - memory.estimate(start, end, shard.process, shard.backend, shard.threads).total
        for size in range(len(parts) + 1 if hosting and shard.host else 1):
            for chosen in combinations(parts, size):
                moved = sum(part.expert_bytes for part in chosen)
                if size and moved + memory.host_workspace(shard.host.threads) > shard.host.capacity:
                    continue
                if room + moved - bool(size) * memory.staging >= 0:
                    read = sum(part.expert_macs for part in chosen)
                    time = seconds(shard, sum(part.macs for part in parts) - read) + 300e-6
                    times.append(time + (size and seconds(shard.host, read) + size * 60e-6))
        return min(times, default=float("inf"))

    costs = []
    for shards, hosting in (([*gpus, cpu], False), (gpus, True)):
        for cuts in combinations_with_replacement(range(count + 1), len(shards) - 1):
            stages = zip(shards, pairwise([0, *cuts, count]), strict=True)
            times = [
                stage_seconds(shard, start, end, hosting) for shard, (start, end) in stages if start < end
            ]
            costs.append(max(times) if objective == "throughput" else sum(times))
    return min(costs)


def test_the_choice_equals_brute_force():
    outcomes = set()
    for seed in range(120):
        rng = random.Random(seed)
        sizes = [0] * rng.randint(0, 1) + [rng.choice([300, 1000])] * rng.randint(3, 5)
        profile = expert_model(dense_mib=rng.choice([1, 20, 200]), expert_mib=sizes)
        needed = sum(layer.weight_bytes for layer in profile.layers) // MIB
        cards = [600 + rng.randint(0, needed // 2 - 200) for _ in range(rng.randint(1, 2))]
        host_mib = 2000 * len(cards) + rng.randint(500, needed + 1000)
        *gpus, cpu = probed(pod_states("pod", cards, host_mib, cpu=True, gb_per_second=rng.choice([20, 200])))
        objective = rng.choice(["throughput", "latency"])
        best = best_by_brute_force(profile, gpus, cpu, objective)
        try:
            layout = plan_layout(profile, [*gpus, cpu], FIXED.model_copy(update={"objective": objective}))
        except LayerlineError:
            assert best == float("inf"), seed
            outcomes.add("refused")
            continue
        assert layout.costs[0] / 1e9 == pytest.approx(best, rel=1e-4), seed
        outcomes.add(layout.has_host_experts)
        # Whatever is chosen, the pod stays within its request.
        used = [placed for placed in layout.placements if placed.layers]
        taken = sum(p.memory.total if p.shard.device == "cpu" else p.memory.host for p in used)
        assert taken + len(cards) * (HOST_PROCESS_MIB * MIB + GPU_HOST_GROWTH_BYTES) < host_mib * MIB, seed
    assert outcomes == {True, False, "refused"}


def test_a_pods_gpus_divide_its_memory_and_cores_and_count_their_own_experts_as_free():
    states = pod_states("pod", [4 * GIB] * 2, 20 * GIB, cpu=True)
    first, second, cpu = probed(states)
    assert first.host == second.host and (first.host.threads, first.host.bytes_per_second) == (8, 40e9)
    assert 2 * first.host.capacity == pytest.approx(cpu.capacity - cpu.process, abs=1)

    def after_loading(name, own):
        memory = own.memory.host or own.memory
        memory = memory.model_copy(
            update={"free": memory.free - (5 << 30), "held": (name == "pod") * (5 << 30)}
        )
        held = LoadedLayers(revision="r", layers=(0,), host_experts=(0,), host_bytes=5 << 30)
        memory = own.memory.model_copy(update={"host": memory}) if own.memory.host else memory
        return own.model_copy(update={"memory": memory, "holdings": (held,) * (name == "pod")})

    assert probed({name: after_loading(name, own) for name, own in states.items()}) == [first, second, cpu]


def test_a_cpu_shard_on_the_same_cores_gives_up_its_part_of_them():
    states = pod_states("pod", [3 * GIB], 7 * GIB)
    other = cpu_state("other", 3 * GIB)
    states["other"] = other.model_copy(
        update={"capabilities": other.capabilities.model_copy(update={"core_pool": "pod"})}
    )
    gpu, cpu = plan_layout(expert_model(), probed(states), FIXED).placements
    assert gpu.host_experts and cpu.layers and gpu.shard.host.threads + cpu.shard.threads == 16


def test_the_refusal_says_how_much_host_memory_would_do():
    def layout(host_mib):
        return plan_layout(GPT_OSS, probed(pod_states("pod", [24 * GIB], host_mib)), Limits())

    with pytest.raises(LayerlineError, match="routed experts in host memory") as refusal:
        layout(4 * GIB)
    more = parse_bytes(re.search(r"with (\S+) GiB more of that", str(refusal.value))[1] + "Gi") // MIB
    assert layout(4 * GIB + more).has_host_experts
    with pytest.raises(LayerlineError):
        layout(3 * GIB + more)


def test_groups_old_shards_and_dense_models_keep_nothing_on_the_host():
    pair = probed(pod_states("pod", [3 * GIB] * 2, 64 * GIB))
    for profile, shards in [
        (expert_model().model_copy(update={"ranks": 2}), as_candidates([pair])),
        (expert_model(), probed({"old": gpu_state("old", 3 * GIB, None)})),
        (model(layers=80), pair),
    ]:
        with pytest.raises(LayerlineError, match="does not fit") as refusal:
            plan_layout(profile, shards, FIXED)
        assert "host memory" not in str(refusal.value)


def test_pinned_layers_may_have_their_experts_on_the_host():
    states = pod_states("a", [3584], 16 * GIB) | pod_states("b", [24 * GIB], 16 * GIB)
    layout = plan_layout(expert_model(), probed(states, a=span(0, 6), b=span(6, 8)), FIXED)
    assert on_host(layout) == {"a": (0, 1, 2, 3), "b": ()}


def test_a_stage_whose_range_shifts_keeps_its_layers_where_they_are():
    states = pod_states("a", [4 * GIB], 16 * GIB) | pod_states("b", [4 * GIB], 16 * GIB)
    profile = expert_model(layers=12, dense_mib=5)
    plan = plan_of(plan_layout(profile, probed(states, a=span(0, 6), b=span(6, 12)), FIXED))
    assert [stage.host_experts for stage in plan.stages] == [(0, 1, 2), (6, 7, 8)]
    shifted = spread(profile, plan, probed(states, a=span(0, 8), b=span(8, 12)), FIXED)
    assert on_host(shifted) == {"a": (0, 1, 2, 6, 7), "b": (8,)}
    assert shifted.moved_bytes == 2 * 1005 * MIB


def test_after_a_loss_the_pool_shrinks_before_any_expert_leaves_the_card():
    def survivor(card_mib):
        profile = expert_model(context=4096, kv_bytes=4096)
        shards = probed(pod_states("a", [card_mib], 32 * GIB) | pod_states("b", [card_mib], 32 * GIB))
        plan = plan_of(plan_layout(profile, shards, Limits()))
        assert not plan.has_host_experts and plan.sizing.step_rows == 256
        return plan.sizing, replace_lost(profile, plan, shards[:1])

    before, layout = survivor(10 * GIB)
    assert not layout.has_host_experts and layout.sizing.pages < before.pages
    before, layout = survivor(6 * GIB)
    assert len(on_host(layout)["a"]) == 4 and layout.sizing.context == before.context


@pytest.mark.parametrize(("host_gib", "fits"), [(24, True), (12, False)])
def test_two_models_side_by_side_need_room_for_both_on_the_host(host_gib, fits):
    shards = probed(pod_states("pod", [4 * GIB], host_gib * GIB))
    old, new = expert_model(dense_mib=10, expert_mib=[2000] * 4), expert_model(dense_mib=10)
    plans = [plan_of(plan_layout(profile, shards, FIXED)) for profile in (old, new)]
    found = plan_side_by_side(old, plans[0], new, plans[1], shards)
    assert bool(found) == fits
    if found:
        both = plans[0].stages[0].memory, found[1].placements[0].memory
        assert sum(memory.total for memory in both) <= shards[0].capacity


def test_the_forecast_of_a_pod_counts_its_request():
    def check(request_gib):
        gpus = probed(pod_states("today", [24 * GIB], 4 * GIB))
        check_fit(GPT_OSS, PodOutline("new", "g", request_gib << 30, gpus=gpus, cpus=0).devices, Limits())

    check(48)
    with pytest.raises(LayerlineError, match="does not fit"):
        check(32)


@pytest.mark.parametrize("cpu_offload", [False, True])
def test_an_integrated_gpu_has_its_hosts_memory_once(cpu_offload):
    gpu, *cpus = shards = probed(pod_states("spark", [None], 120 * GIB, cpu=cpu_offload))
    assert gpu.host is None and 116 << 30 < gpu.capacity < 118 << 30
    assert not any(cpu.capacity for cpu in cpus)
    assert on_host(plan_layout(GPT_OSS, shards, Limits())) == {"spark": ()}
    with pytest.raises(LayerlineError, match="uses its pod's or machine's own memory"):
        plan_layout(GPT_OSS, probed(pod_states("spark", [None], 56 * GIB, cpu=cpu_offload)), Limits())
