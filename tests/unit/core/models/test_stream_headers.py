"""Models with several residual streams, and their feed-forward settings, by their headers."""

from dataclasses import replace

import numpy as np
import pytest

from layerline.errors import LayerlineError
from layerline.models.features import Activation, ExpertRouting
from layerline.models.feed_forward_builder import clamped, routed_by_token
from layerline.models.ggml_types import TensorType
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Layer
from layerline.models.profile import profile_of
from layerline.models.registry import read_architecture
from layerline.models.tensor_parallel import partition_for_rank
from layerline.planner.candidate import Limits
from layerline.planner.layout import plan_layout
from layerline.protocol.model_location import ModelOptions
from layerline.rpc.channels import OPTIONS
from support.headers import attention, experts, head_sizes, header, network, norms
from support.planning import shard

HIDDEN = 7168


def kimi_k3(**changes):
    kv_heads = np.array([i % 4 == 3 or i == 92 for i in range(93)], int)
    keys = head_sizes(576, 512) | {"attention.key_length_mla": 192, "attention.value_length_mla": 128}
    keys |= {"attention.kv_lora_rank": 512, "attention.q_lora_rank": 1536, "rope.dimension_count": 64}
    keys |= {"ssm.conv_kernel": 4, "kda.head_dim": 128, "kda.gate_lower_bound": -5.0}
    keys |= {"expert_count": 896, "expert_used_count": 16, "expert_feed_forward_length": 3072}
    keys |= {"expert_shared_count": 2, "expert_latent_length": 3584, "leading_dense_block_count": 1}
    keys |= {"expert_weights_scale": 1.0, "expert_weights_norm": True, "expert_gating_func": 2}
    keys |= {"activation.situ_beta": 4.0, "activation.situ_linear_beta": 25.0, "attn_res.block_size": 12}
    width = 96 * 128
    linear = attention(HIDDEN, width, width) | {f"ssm_conv1d_{part}": (width, 1, 4) for part in "qkv"}
    linear |= {"ssm_f_a": (128, HIDDEN), "ssm_f_b": (width, 128), "ssm_g": (width, HIDDEN)}
    linear |= {"ssm_beta": (96, HIDDEN), "ssm_a": (96,), "ssm_dt.bias": (width,), "ssm_norm": (128,)}
    full = {"attn_q_a": (1536, HIDDEN), "attn_q_b": (96 * 192, 1536), "attn_kv_a_mqa": (576, HIDDEN)}
    full |= {"attn_k_b": (96, 512, 128), "attn_v_b": (96, 128, 512), "attn_gate": (width, HIDDEN)}
    full |= {"attn_output": (HIDDEN, width)} | norms(512, "attn_kv_a") | norms(1536, "attn_q_a")
    routed = experts(3584, 3072, 896) | network(HIDDEN, 6144, "_shexp") | norms(3584, "ffn_routed")
    routed |= {"ffn_routed_down": (3584, HIDDEN), "ffn_routed_up": (HIDDEN, 3584)}
    routed |= {"ffn_gate_inp": (896, HIDDEN), "exp_probs_b.bias": (896,)}

    def layer(i):
        own = norms(HIDDEN, "attn", "ffn") | {"attn_res_score": (HIDDEN,), "ffn_res_score": (HIDDEN,)}
        return own | (routed if i else network(HIDDEN, 33792)) | (full if kv_heads[i] else linear)

    file = header("kimi-k3", (93, 1 << 20, HIDDEN, 33792, 96, kv_heads, 163840), keys | changes, layer)
    for name in [name for name in file.tensors if name.endswith("ssm_a.weight")]:
        file.tensors[name.removesuffix(".weight")] = replace(
            file.tensors.pop(name), name=name[: -len(".weight")]
        )
    query = "output_res_score.weight"
    file.tensors[query] = replace(file.tensors["output_norm.weight"], name=query)
    return file


def test_kimi_k3_has_its_published_size_and_sends_only_what_it_has_banked():
    file = kimi_k3()
    model = read_architecture(file)
    profile = profile_of(model)
    held = sum(part.weight_bytes for part in (*profile.layers, profile.head)) + profile.embedding_bytes
    assert held == pytest.approx(sum(tensor.size for tensor in file.tensors.values()), rel=1e-5)
    assert held / 2 == pytest.approx(2.8e12, rel=0.01)
    assert [model.wire_bytes("f32", cut) // (4 * HIDDEN) for cut in (1, 12, 13, 84, 85, 92)] == [
        2,
        2,
        3,
        8,
        9,
        9,
    ]
    assert profile.wire_bytes == 9 * 4 * HIDDEN
    gated = partition_for_rank(model, 1, 8).blocks[3].attention
    assert gated.gate.matrix.rows == gated.output.matrix.columns == 12 * 128


@pytest.mark.parametrize("wire_type,all_fit", [("f32", False), ("q8_0", True)])
def test_a_step_of_a_wide_stream_leaves_room_in_its_message(wire_type, all_fit):
    profile = profile_of(read_architecture(kimi_k3()), ModelOptions(wire_type=wire_type))
    shards = [shard(name, 2 << 20) for name in "abcd"]
    tokens = plan_layout(profile, shards, Limits(context=4096, step_tokens=4096)).sizing.step_tokens
    assert (tokens == 4096) == all_fit
    assert 2048 <= tokens <= dict(OPTIONS)["grpc.max_send_message_length"] / 2 / profile.wire_bytes


@pytest.mark.parametrize(
    "key,value,message",
    [
        ("attn_res.block_size", 1, "attends to 94 residuals"),
        ("attn_res.block_size", 0, "block_size must be a whole number"),
        ("kda.gate_lower_bound", 5.0, "must be a negative number"),
        ("kda.gate_lower_bound", float("nan"), "must be a negative number"),
        ("activation.situ_beta", 0.0, "must be a positive number"),
        ("attention.indexer.top_k", 2048, "is not supported for kimi-k3"),
    ],
)
def test_settings_that_cannot_be_run_are_refused_by_name(key, value, message):
    with pytest.raises(LayerlineError, match=message):
        read_architecture(kimi_k3(**{key: value}))


def two_layers(keys, table_type=TensorType.I32):
    """Returns a builder, and its second layer, which has routed experts and a shared one."""
    shapes = experts(64, 32, 4) | network(64, 32, "_shexp") | {"ffn_gate_tid2eid": (100, 2)}
    file = header("x", (2, 64, 64, 32, 2, 2, 100), keys, lambda _: shapes)
    name = "blk.1.ffn_gate_tid2eid.weight"
    file.tensors[name] = replace(file.tensors[name], type=table_type)
    model = LayerBuilder(file, "x")
    return model, Layer(dense=model.shared_expert(1, 32), experts=model.experts(1, ExpertRouting(4, 2), 32))


@pytest.mark.parametrize(
    "keys,limits",
    [
        ({}, [0, 0]),
        ({"swiglu_clamp_exp": 10.0}, [10, 10]),
        ({"swiglu_clamp_exp": np.array([1.0, 2.0]), "swiglu_clamp_shexp": np.array([3.0, 4.0])}, [2, 4]),
        ({"swiglu_clamp_exp": np.array([1.0, 0.0]), "swiglu_clamp_shexp": 7.0}, [0, 7]),
    ],
)
def test_each_layer_has_its_own_limits_and_shared_experts_default_to_the_routed_ones(keys, limits):
    model, layer = two_layers(keys)
    layer = clamped(model, 1, layer)
    assert [(mlp.activation, mlp.limits) for mlp in (layer.experts.mlps, layer.dense)] == [
        (Activation.CLAMPED_SILU if limit else Activation.SILU, (limit, limit)) for limit in limits
    ]


@pytest.mark.parametrize("value", [-1.0, float("nan"), "7", np.array([1.0])])
def test_a_bad_limit_is_refused(value):
    model, layer = two_layers({"swiglu_clamp_exp": value})
    with pytest.raises(LayerlineError, match="swiglu_clamp_exp must have a number from 0 up for layer 1"):
        clamped(model, 1, layer)


def test_a_routing_table_must_hold_integers():
    model, layer = two_layers({})
    assert routed_by_token(model, 1, layer.experts).token_table.shape == (100, 2)
    model, layer = two_layers({}, TensorType.F32)
    with pytest.raises(LayerlineError, match="has type F32, not I32"):
        routed_by_token(model, 1, layer.experts)
