"""Tests that the plan counts on streamed experts only with a card that can stream them."""

from layerline.models.profile import profile_of
from layerline.models.registry import read_architecture
from layerline.planner.candidate import Limits
from layerline.planner.layout import plan_layout
from support.gpu_probes import GIB, pod_states, probed
from support.published_shapes import gpt_oss_120b


def step_tokens_on(card):
    state = pod_states("pod", [16 * GIB], 128 * GIB)["pod"]
    capabilities = state.capabilities.model_copy(update={"instruction_set": card})
    shards = probed({"pod": state.model_copy(update={"capabilities": capabilities})})
    return plan_layout(profile_of(read_architecture(gpt_oss_120b())), shards, Limits()).sizing.step_tokens


def test_only_a_card_that_streams_experts_gets_the_longest_steps():
    assert step_tokens_on("sm_75") < step_tokens_on("sm_80") == step_tokens_on("gfx1100")
