"""The headers of published models are understood, and whatever is not understood is refused."""

import contextlib

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from layerline.errors import LayerlineError
from layerline.models.features import ExpertRouting, ExpertScoring
from layerline.models.gguf_header import Header, TensorInfo
from layerline.models.profile import profile_of
from layerline.models.registry import read_architecture
from layerline.protocol.model_location import ModelOptions
from support.headers import attention, experts, head_sizes, header, network, norms


def yarn(factor):
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": 4096,
    }


def llama2_7b():
    keys = {"rope.dimension_count": 128, "expert_count": 0, "expert_used_count": 0, "vocab_size": 32000}
    layer = attention(4096, 4096, 4096) | network(4096, 11008) | norms(4096, "ffn")
    return header("llama", (32, 4096, 4096, 11008, 32, 32, 32000), keys, lambda _: layer)


def mixtral_8x7b():
    keys = {"rope.dimension_count": 128, "expert_count": 8, "expert_used_count": 2, "rope.freq_base": 1e6}
    layer = attention(4096, 4096, 1024) | norms(4096, "ffn") | {"ffn_gate_inp": (8, 4096)}
    for expert in range(8):
        layer |= network(4096, 14336, f".{expert}")
    return header("llama", (32, 32768, 4096, 14336, 32, 8, 32000), keys, lambda _: layer)


def qwen15_7b():
    layer = attention(4096, 4096, 4096) | network(4096, 11008) | norms(4096, "ffn")
    layer |= {f"attn_{role}.bias": (4096,) for role in "qkv"}
    keys = {"use_parallel_residual": True, "rope.freq_base": 1e6}
    return header("qwen2", (32, 32768, 4096, 11008, 32, 32, 151936), keys, lambda _: layer)


def qwen3_coder_30b():
    keys = head_sizes(128) | {"expert_count": 128, "expert_used_count": 8, "rope.freq_base": 1e7}
    keys |= {"expert_feed_forward_length": 768, "expert_shared_feed_forward_length": 0}
    layer = attention(2048, 4096, 512) | experts(2048, 768, 128)
    layer |= norms(2048, "ffn") | norms(128, "attn_q", "attn_k")
    return header("qwen3moe", (48, 262144, 2048, 5472, 32, 4, 151936), keys, lambda _: layer)


def gemma2_27b():
    keys = head_sizes(128) | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    layer = (
        attention(4608, 4096, 2048) | network(4608, 36864) | norms(4608, "ffn", "post_attention", "post_ffw")
    )
    return header("gemma2", (46, 8192, 4608, 36864, 32, 16, 256000), keys, lambda _: layer, ())


def gemma3_27b():
    keys = head_sizes(128) | {"attention.sliding_window": 1024, "rope.freq_base": 1e6}
    keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    layer = attention(5376, 4096, 2048) | network(5376, 21504) | norms(128, "attn_q", "attn_k")
    layer |= norms(5376, "ffn", "post_attention", "post_ffw")
    return header("gemma3", (62, 131072, 5376, 21504, 32, 16, 262144), keys, lambda _: layer, ())


def phi3_mini(context=4096, keys=None, rest=("output",)):
    layer = {"attn_qkv": (9216, 3072), "attn_output": (3072, 3072), "ffn_up": (16384, 3072)}
    layer |= {"ffn_down": (3072, 8192)} | norms(3072, "attn", "ffn")
    keys = {"rope.dimension_count": 96} | (keys or {})
    return header("phi3", (32, context, 3072, 8192, 32, 32, 32064), keys, lambda _: layer, rest)


def phi35_mini():
    keys = {"rope.scaling.original_context_length": 4096, "rope.scaling.attn_factor": 1.190238}
    keys |= {"attention.sliding_window": 262144}
    return phi3_mini(131072, keys, ("output", "rope_factors_long", "rope_factors_short"))


def gpt_oss_20b():
    keys = head_sizes(64) | yarn(32.0) | {"attention.sliding_window": 128, "rope.freq_base": 150000.0}
    keys |= {"expert_count": 32, "expert_used_count": 4, "expert_feed_forward_length": 2880}
    layer = attention(2880, 4096, 512) | experts(2880, 2880, 32)
    layer |= {f"{role}.bias": shape[:-1] for role, shape in layer.items() if len(shape) > 1}
    layer |= norms(2880, "post_attention") | {"attn_sinks": (64,)}
    return header("gpt-oss", (24, 131072, 2880, 2880, 64, 8, 201088), keys, lambda _: layer)


def deepseek_r1(layers=61):
    """Returns the header as first converted, with one tensor for keys and values and no expert groups."""
    keys = head_sizes(192, 128) | yarn(40.0) | {"rope.scaling.yarn_log_multiplier": 0.1}
    keys |= {"attention.q_lora_rank": 1536, "attention.kv_lora_rank": 512, "rope.dimension_count": 64}
    keys |= {"expert_count": 256, "expert_used_count": 8, "expert_feed_forward_length": 2048}
    keys |= {"expert_shared_count": 1, "expert_weights_scale": 2.5, "expert_weights_norm": True}
    keys |= {"expert_gating_func": 2, "leading_dense_block_count": 3}
    shared = {"attn_q_a": (1536, 7168), "attn_q_b": (24576, 1536), "attn_kv_a_mqa": (576, 7168)}
    shared |= {"attn_kv_b": (32768, 512), "attn_output": (7168, 16384)}
    shared |= norms(7168, "attn", "ffn") | norms(1536, "attn_q_a") | norms(512, "attn_kv_a")
    routed = experts(7168, 2048, 256) | network(7168, 2048, "_shexp") | {"exp_probs_b.bias": (256,)}
    sizes = (layers, 163840, 7168, 18432, 128, 128, 129280)
    return header("deepseek2", sizes, keys, lambda i: shared | (network(7168, 18432) if i < 3 else routed))


# The publishers' counts of parameters in all and for one token, in billions, and a layer's cached values.
PUBLISHED = {
    llama2_7b: (6.74, 6.74, 8192),
    mixtral_8x7b: (46.7, 12.9, 2048),
    qwen15_7b: (7.72, 7.72, 8192),
    qwen3_coder_30b: (30.5, 3.3, 1024),
    gemma2_27b: (27.2, 27.2, 4096),
    gemma3_27b: (27.0, 27.0, 4096),
    phi35_mini: (3.8, 3.8, 6144),
    gpt_oss_20b: (20.9, 3.6 + 0.58, 1024),  # Its count for a token leaves the embedding out.
    deepseek_r1: (671, 37, 576),
}


@pytest.mark.parametrize("make", PUBLISHED)
def test_the_profile_has_the_published_sizes(make):
    model, (total, active, cached) = read_architecture(make()), PUBLISHED[make]
    profile = profile_of(model)
    parts, embedding = [*profile.layers, profile.head], 0 if profile.tied else profile.embedding_bytes
    assert (embedding + sum(part.weight_bytes for part in parts)) / 2e9 == pytest.approx(total, rel=0.01)
    assert (embedding + sum(part.read_bytes for part in parts)) / 2e9 == pytest.approx(active, rel=0.02)
    assert (embedding / 2 + sum(part.macs for part in parts)) / 1e9 == pytest.approx(active, rel=0.02)
    assert {layer.kv_bytes_per_token for layer in profile.layers} == {2 * cached}
    halves = range(3), range(3, model.layers)
    assert {tensor for half in halves for tensor in model.tensors_for(half)} == set(model.tensors.values())


def test_keys_and_values_are_counted_by_their_own_types():
    options = ModelOptions(key_type="q8_0", value_type="q4_0")
    assert profile_of(read_architecture(llama2_7b()), options).layers[0].kv_bytes_per_token == 128 * (34 + 18)
    latent = profile_of(read_architecture(deepseek_r1()), options)
    assert latent.layers[0].kv_bytes_per_token == 18 * 34
    assert "key type, q8_0" in latent.notes[0]


def test_the_profile_counts_a_tensor_as_it_is_held():
    file, name = llama2_7b(), "blk.0.ffn_up.weight"
    file.tensors[name] = TensorInfo(name, (11008, 4096), Type.IQ2_XS, 0)
    profile = profile_of(read_architecture(file))
    assert profile.layers[1].weight_bytes - profile.layers[0].weight_bytes == 11008 * 16 * (512 - 78)


def attentions(make):
    return [layer.attention for layer in read_architecture(make()).blocks]


def test_what_the_files_leave_unsaid_is_as_in_the_publishers_configs():
    assert [(a.window, a.scale) for a in attentions(gemma2_27b)] == [(4096, 144**-0.5), (0, 144**-0.5)] * 23
    local, whole = (1024, 10_000, 1, 168**-0.5), (0, 1e6, 8, 168**-0.5)
    found = [(a.window, a.rope.base, a.rope.scale, a.scale) for a in attentions(gemma3_27b)]
    assert found == ([local] * 5 + [whole]) * 10 + [local] * 2
    assert {a.window for a in attentions(phi3_mini)} == {2047}
    assert {(a.window, a.rope.short_context) for a in attentions(phi35_mini)} == {(0, 4096)}
    assert [(a.window, a.rope.yarn.truncate) for a in attentions(gpt_oss_20b)] == [
        (128, False),
        (0, False),
    ] * 12
    routing = read_architecture(deepseek_r1()).blocks[-1].experts.routing
    assert routing == ExpertRouting(
        256, 8, ExpertScoring.SIGMOID, scale=2.5, groups=8, groups_used=4, group_best=2
    )


def test_layers_for_multi_token_prediction_are_not_loaded():
    file = deepseek_r1(layers=62)
    file.metadata["deepseek2.nextn_predict_layers"] = 1
    file.tensors["blk.61.nextn.enorm.weight"] = TensorInfo("blk.61.nextn.enorm.weight", (7168,), Type.F32, 0)
    assert profile_of(read_architecture(file)) == profile_of(read_architecture(deepseek_r1()))


@pytest.mark.parametrize(
    ("make", "key", "value"),
    [
        (llama2_7b, "llama.not_invented_yet", 1),
        (llama2_7b, "prism.hadamard.version", 1),
        (llama2_7b, "llama.attention.causal", False),
        (llama2_7b, "llama.attention.scale", 0.5),
        (llama2_7b, "llama.attention.max_alibi_bias", 8.0),
        (llama2_7b, "llama.attention.head_count_kv", np.array([32] * 32)),
        (llama2_7b, "llama.attention.key_length", 100),
        (llama2_7b, "llama.final_logit_softcapping", 30.0),
        (llama2_7b, "llama.rope.scaling.type", "dynamic"),
        (llama2_7b, "llama.rope.dimension_count", 130),
        (mixtral_8x7b, "llama.expert_used_count", 9),
        (mixtral_8x7b, "llama.expert_weights_scale", 2.0),
        (qwen3_coder_30b, "qwen3moe.attention.sliding_window", 512),
        (qwen3_coder_30b, "qwen3moe.pooling_type", 3),
        (qwen3_coder_30b, "qwen3moe.rope.dimension_sections", np.array([24, 20, 20, 0])),
        (gemma3_27b, "gemma3.attn_logit_softcapping", 50.0),
        (gpt_oss_20b, "gpt-oss.rope.scaling.yarn_attn_factor", 0.9),
        (deepseek_r1, "deepseek2.expert_gating_func", 3),
        (deepseek_r1, "deepseek2.attention.temperature_scale", 0.1),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused_by_name(make, key, value):
    file = make()
    file.metadata[key] = value
    with pytest.raises(LayerlineError, match=key.split(".", 1)[1]):
        read_architecture(file)


@pytest.mark.parametrize(
    ("make", "name", "shape", "message"),
    [
        (llama2_7b, "blk.3.attn_q_norm.weight", (128,), "is not part"),
        (llama2_7b, "blk.32.attn_norm.weight", (4096,), "is not part"),
        (llama2_7b, "output.bias", (32000,), "is not part"),
        (llama2_7b, "blk.0.attn_q.bias", (64,), "has shape"),
        (llama2_7b, "output_norm.weight", (32,), "has shape"),
        (llama2_7b, "blk.1.ffn_up.weight", None, "is missing"),
        (mixtral_8x7b, "blk.1.ffn_up.3.weight", None, "is missing"),
        (phi35_mini, "rope_factors_short.weight", None, "is missing"),
        (phi35_mini, "blk.0.ffn_up.bias", (16384,), "is not part"),
        (gpt_oss_20b, "blk.0.attn_sinks.weight", None, "is missing"),
    ],
)
def test_an_odd_tensor_is_refused_by_name(make, name, shape, message):
    file = make()
    file.tensors.pop(name, None)
    if shape:
        file.tensors[name] = TensorInfo(name, shape, Type.F32, 0)
    with pytest.raises(LayerlineError, match=f"{name}'? {message}"):
        read_architecture(file)


def test_another_architecture_is_refused_with_the_list_of_ours():
    with pytest.raises(LayerlineError, match=r"'mamba' is not supported.*deepseek2"):
        read_architecture(Header({"general.architecture": "mamba"}, {}))


@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(make=st.sampled_from(list(PUBLISHED)), data=st.data())
def test_any_value_of_any_key_is_refused_or_profiled(make, data):
    file = make()
    odd = st.sampled_from([0, 1, 1 << 31, 1e-300, np.array([0, 1]), np.array([]), ["a"]])
    values = odd | st.integers(-2, 300) | st.floats() | st.booleans() | st.text(max_size=2)
    file.metadata[data.draw(st.sampled_from(sorted(file.metadata)))] = data.draw(values)
    with contextlib.suppress(LayerlineError):
        model = read_architecture(file)
        assert all(0 < layer.read_bytes <= layer.weight_bytes for layer in profile_of(model).layers)
        assert all(np.isfinite(rope.frequencies()).all() for rope in model.ropes)


def test_googles_gemma_is_accepted_with_its_vision_keys_and_ollamas_forms_are_named():
    file = gemma3_27b()
    file.metadata.update({"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 27})
    assert profile_of(read_architecture(file)) == profile_of(read_architecture(gemma3_27b()))
    del file.metadata["gemma3.rope.freq_base"]
    for ollamas in (file, Header({"general.architecture": "gptoss"}, {})):
        with pytest.raises(LayerlineError, match="Ollama's own form"):
            read_architecture(ollamas)
