"""The rows and the tokens of a step, and the pools that go with them, on each kind of device."""

from dataclasses import replace

import pytest

from layerline.models.profile import PartProfile
from layerline.planner.candidate import Limits
from layerline.planner.layout import plan_layout
from layerline.planner.replanning import replace_lost, spread, step_towards
from layerline.protocol.api_settings import ApiSettings
from layerline.protocol.pool_sizes import max_running_for, window_pool_pages
from support.gpu_probes import GIB, cpu_state, expert_model, gpu_state, pod_states, probed
from support.planning import MIB, grouped_model, model, plan_of

# This has about the sizes of Llama 3 8B in Q4_K_M.
LAYER = PartProfile(weight_bytes=140 * MIB, macs=218_000_000, kv_bytes_per_token=4096)
WIDTHS = {"hidden": 4096, "feed_forward": 18432, "attention_width": 10240, "wire_bytes": 16384}
LLAMA = model(context=8192, vocabulary=128256, **WIDTHS).model_copy(update={"layers": (LAYER,) * 32})
LONG = LLAMA.model_copy(update={"context": 1 << 18})
H100 = pod_states("a", [80 * GIB], 8 * GIB)


def steps(states, profile=LLAMA, **limits):
    sizing = plan_layout(profile, probed(states), Limits(**limits)).sizing
    return sizing.step_rows, sizing.step_tokens


def test_a_large_card_gets_large_steps_and_a_pool_for_all_their_rows():
    sizing = plan_layout(LLAMA, probed(H100), Limits()).sizing
    assert (sizing.step_rows, sizing.step_tokens, sizing.pages * 16) == (256, 2048, 256 * 2048)


def test_a_pipeline_with_a_cpu_or_an_old_gpu_keeps_the_default_steps():
    small = pod_states("a", [4 * GIB], 8 * GIB)
    assert (
        steps({"b": cpu_state("b", 64 * GIB)}) == steps(small | {"b": cpu_state("b", 64 * GIB)}) == (64, 256)
    )
    assert steps(H100 | {"b": gpu_state("b", 80 * GIB, None)}) == (64, 256)


@pytest.mark.parametrize(("tokens", "rows"), [(32, 64), (128, 128), (256, 256), (4096, 256)])
def test_the_users_limit_on_a_step_wins(tokens, rows):
    assert steps(H100, step_tokens=tokens) == (rows, tokens)


def test_a_slow_card_gets_shorter_steps():
    (gpu,) = probed(H100)
    assert plan_layout(LLAMA, [replace(gpu, macs_per_second=2e13)], Limits()).sizing.step_tokens == 512


def test_larger_steps_cost_a_short_context_nothing_and_always_fit():
    seen = set()
    for mib in range(6000, 12000, 300):
        (gpu,) = probed(pod_states("a", [mib], 8 * GIB))
        layout = plan_layout(LLAMA, [gpu], Limits())
        default = plan_layout(LLAMA, [replace(gpu, large_steps=False)], Limits()).sizing
        assert layout.sizing.context == default.context
        assert layout.placements[0].memory.total <= gpu.capacity
        seen.add(layout.sizing.step_rows)
    assert seen == {64, 128, 256}


@pytest.mark.parametrize("cards_gib", [[16], [24], [24, 12], [8, 16]])
def test_a_long_open_context_gives_a_little_way_to_large_steps(cards_gib):
    shards = probed(pod_states("a", [gib * GIB for gib in cards_gib], 16 * GIB))
    layout = plan_layout(LONG, shards, Limits())
    longest = plan_layout(LONG, [replace(gpu, large_steps=False) for gpu in shards], Limits()).sizing.context
    assert 7 / 8 * longest <= layout.sizing.context < longest
    assert layout.sizing.step_rows == 256 and layout.sizing.step_tokens >= 512
    assert all(placed.memory.total <= placed.shard.capacity for placed in layout.placements)
    # Planning again, with that context or an open one, changes nothing.
    for context in (layout.sizing.context, None):
        again = spread(LONG, plan_of(layout), shards, Limits(context=context))
        assert plan_of(again) == plan_of(layout)


def test_no_context_is_given_up_that_would_gain_nothing():
    (gpu,) = probed(pod_states("a", [16 * GIB], 8 * GIB))
    full = plan_layout(LONG, [replace(gpu, large_steps=False)], Limits())
    assert plan_layout(LONG, [gpu], Limits(step_tokens=64)).sizing.context >= full.sizing.context
    ample = plan_layout(
        LLAMA.model_copy(update={"context": 131072}), [replace(gpu, capacity=22900 * MIB)], Limits()
    )
    assert (ample.sizing.context, ample.sizing.step_rows, ample.sizing.step_tokens) == (131072, 256, 1024)
    beside_cpu = [gpu, *probed({"b": cpu_state("b", 8 * GIB)})]
    assert plan_layout(LONG, beside_cpu, Limits()).context_given_up == 0


def test_a_card_full_of_whole_layers_does_not_hold_back_the_steps_of_one_with_host_experts():
    profile = expert_model(layers=40, expert_mib=400).model_copy(update=WIDTHS)
    for mib in range(2400, 2900, 50):
        layout = plan_layout(
            profile, probed(pod_states("a", [4 * GIB, mib], 64 * GIB)), Limits(objective="latency")
        )
        assert layout.has_host_experts and layout.sizing.step_tokens > 256


def test_a_split_leaves_room_for_large_steps_on_every_card_if_that_costs_little():
    def layout(second_gb_per_second):
        states = pod_states("a", [5 * GIB], 8 * GIB)
        states |= pod_states("b", [24 * GIB], 8 * GIB, card_gb_per_second=second_gb_per_second)
        return plan_layout(LLAMA, probed(states), Limits(objective="latency"))

    # The objective alone would fill the first card, which is the faster.
    assert layout(800).sizing.step_rows == 256
    assert layout(100).sizing.step_rows < 256


def test_windows_and_slots_let_every_row_run_unless_the_batch_is_limited():
    def sizing(batch_size):
        limits = Limits(context=8192).with_batch_limits(ApiSettings(batch_size=batch_size))
        return plan_layout(grouped_model("fwr"), probed(H100), limits).sizing

    crowd = sizing(None)
    assert max_running_for(crowd.state_slots) >= 256
    assert crowd.window_pages >= window_pool_pages(1024, crowd.step_tokens, 256)
    assert sizing(2).pages * 16 == 4 * 8192 and sizing(2).state_slots < 64


def test_a_standby_on_a_cpu_and_the_move_back_have_the_default_steps():
    gpu, cpu = shards = probed(H100 | {"b": cpu_state("b", 128 * GIB)})
    large = plan_of(plan_layout(LLAMA, [gpu], Limits()))
    standby = plan_of(replace_lost(LLAMA, large, [cpu]))
    assert (standby.sizing.step_rows, standby.sizing.step_tokens) == (64, 256)
    assert step_towards(LLAMA, standby, large, shards).sizing == large.sizing
    during = large.sizing.within(standby.sizing)
    assert (during.step_rows, during.step_tokens) == (64, 256)
