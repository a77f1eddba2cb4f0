"""The published shapes of two large models, on mixes of cards and CPU nodes whose probes are made up."""

import random
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
from gguf import GGMLQuantizationType as Type

from layerline.errors import LayerlineError
from layerline.models.profile import profile_of
from layerline.models.registry import read_architecture
from layerline.planner.candidate import Limits
from layerline.planner.layer_split import Splitter
from layerline.planner.layout import plan_layout
from layerline.planner.pinned_layers import arrange
from layerline.planner.shard_capacity import candidates_from
from support.headers import attention, experts, head_sizes, header, network, norms
from support.planning import state

LIMITS = Limits(context=8192, cache_tokens=16384)
# GB, bytes a second and multiplications a second: roughly an H100, an RTX 4090, an RTX 3060 and a server.
KINDS = {
    "80": (80, 2600e9, 300e12),
    "24": (24, 850e9, 70e12),
    "12": (12, 300e9, 12e12),
    "cpu": (256, 120e9, 1e12),
}


def llama_70b():
    layer = attention(8192, 8192, 1024) | network(8192, 28672) | norms(8192, "ffn")
    return header("llama", (80, 131072, 8192, 28672, 64, 8, 128256), {}, lambda _: layer)


def qwen3_235b():
    keys = head_sizes(128) | {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 1536}
    layer = attention(4096, 8192, 512) | experts(4096, 1536, 128) | norms(4096, "ffn")
    layer |= norms(128, "attn_q", "attn_k")
    return header("qwen3moe", (94, 40960, 4096, 12288, 64, 4, 151936), keys, lambda _: layer)


def quantised(shapes):
    tensors = {n: replace(t, type=Type.Q4_K) if len(t.shape) > 1 else t for n, t in shapes.tensors.items()}
    return profile_of(read_architecture(replace(shapes, tensors=tensors)))


PROFILES = {"Llama-3.3-70B": quantised(llama_70b()), "Qwen3-235B": quantised(qwen3_235b())}


def probed(mix):
    states = {}
    for index, kind in enumerate(mix):
        gb, bandwidth, compute = KINDS[kind]
        plain = state(name := f"{kind}-{index}", gb * 10**9 >> 20, cores=1)
        own = {"bytes_per_second": bandwidth, "macs_per_second": compute}
        own |= {} if kind == "cpu" else {"device": "cuda:0", "backend": "triton"}
        states[name] = plain.model_copy(update={"capabilities": plain.capabilities.model_copy(update=own)})
    return candidates_from(states, dict.fromkeys(states), None)


def in_proportion(layers, shares):
    edges = [round(layers * total / sum(shares)) for total in accumulate(shares, initial=0)]
    return [range(*pair) for pair in pairwise(edges)]


def compare(profile, mix):
    """The planned bottleneck over that of each simple split that fits."""
    shards, layers = probed(mix), len(profile.layers)
    layout = plan_layout(profile, shards, LIMITS)
    used = [placed for placed in layout.placements if placed.layers]
    assert [layer for placed in used for layer in placed.layers.indices] == list(range(layers))
    assert all(placed.memory.total <= placed.shard.capacity for placed in used)
    splitter = Splitter(profile, layout.sizing, arrange(shards, profile))
    simple = [in_proportion(layers, shares) for shares in ([1] * len(shards), [s.capacity for s in shards])]
    ours = max(placed.seconds for placed in used)
    return [ours / max(splitter.seconds(ranges)) for ranges in simple if splitter.holds(ranges)]


@pytest.mark.parametrize(
    ("name", "total", "active"), [("Llama-3.3-70B", 70.6, 70.6), ("Qwen3-235B", 235, 22)]
)
def test_the_shapes_have_the_published_numbers_of_parameters(name, total, active):
    parts = (*PROFILES[name].layers, PROFILES[name].head)
    embedding = PROFILES[name].vocabulary * PROFILES[name].hidden
    held = sum(part.weight_bytes for part in parts) + PROFILES[name].embedding_bytes
    assert held * 8 / 4.5 == pytest.approx(total * 1e9, rel=0.03)
    assert sum(part.macs for part in parts) + embedding == pytest.approx(active * 1e9, rel=0.015)


@pytest.mark.parametrize(
    ("name", "mix"),
    [
        ("Llama-3.3-70B", "80 24 12"),
        ("Llama-3.3-70B", "24 12 cpu"),
        ("Qwen3-235B", "80 80 24 12"),
        ("Qwen3-235B", "80 24 24 12 cpu"),
    ],
)
def test_unequal_hardware_gains_much_over_a_simple_split(name, mix):
    ratios = compare(PROFILES[name], mix.split())
    assert ratios and max(ratios) < 0.8


@pytest.mark.parametrize("name", PROFILES)
def test_no_simple_split_is_ever_better(name):
    choices, ratios = random.Random(name), []
    for _ in range(60):
        mix = choices.choices(list(KINDS), k=choices.randint(2, 8))
        try:
            ratios += compare(PROFILES[name], mix)
        except LayerlineError as refusal:
            needed = 1.3 * sum(layer.weight_bytes for layer in PROFILES[name].layers)
            assert refusal.reason == "ModelDoesNotFit" and sum(KINDS[kind][0] for kind in mix) * 1e9 < needed
    assert len(ratios) > 40 and max(ratios) <= 1
