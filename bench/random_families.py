"""Writes models with seeded random weights in published shapes, and in the types of llama-quantize's Q4_K_M.

They are Qwen3.5-2B (1.3 GB), 8 of Qwen3.5-35B-A3B's 40 layers (4.8 GB), and Gemma 4 E2B (3.4 GB).
"""

import argparse
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from random_weights import LAYER_GAIN, RandomModel

CONTEXT = 8192
QWEN_HIDDEN, QWEN_HEAD_SIZE, QWEN_KV_HEADS = 2048, 256, 2
STATE_SIZE, KEY_HEADS, CONV_WIDTH = 128, 16, 4


def finer(index, count):
    """Returns the type of a layer's values or `down`. The outer layers and every third get more bits."""
    inner = count // 8 <= index < 7 * count // 8
    return Type.Q4_K if inner and (index - count // 8) % 3 != 2 else Type.Q6_K


def describe(writer, layers, hidden, heads, kv_heads, head_size):
    writer.add_block_count(layers)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(hidden)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)


def add_mlp(model, name, down_type, hidden, width, *experts):
    """`name` has a place for each matrix's role."""
    model.matrix(name.format("gate"), Type.Q4_K, *experts, width, hidden)
    model.matrix(name.format("up"), Type.Q4_K, *experts, width, hidden)
    model.matrix(name.format("down"), down_type, *experts, hidden, width, gain=LAYER_GAIN)


def add_delta_net(model, layer, kind, heads):
    values = heads * STATE_SIZE
    channels = 2 * KEY_HEADS * STATE_SIZE + values
    model.matrix(f"{layer}.attn_qkv", kind, channels, QWEN_HIDDEN)
    model.matrix(f"{layer}.attn_gate", Type.Q4_K, values, QWEN_HIDDEN)
    model.matrix(f"{layer}.ssm_alpha", Type.Q4_K, heads, QWEN_HIDDEN)
    model.matrix(f"{layer}.ssm_beta", Type.Q4_K, heads, QWEN_HIDDEN)
    model.float_matrix(f"{layer}.ssm_conv1d", channels, CONV_WIDTH)
    model.floats(f"{layer}.ssm_dt.bias", np.zeros(heads))
    model.floats(f"{layer}.ssm_a", -np.geomspace(0.01, 4, heads))
    model.norm(f"{layer}.ssm_norm", STATE_SIZE)
    model.matrix(f"{layer}.ssm_out", Type.Q4_K, QWEN_HIDDEN, values, gain=LAYER_GAIN)


def add_gated_attention(model, layer, kind, heads):
    queries, keys = heads * QWEN_HEAD_SIZE, QWEN_KV_HEADS * QWEN_HEAD_SIZE
    model.matrix(f"{layer}.attn_q", Type.Q4_K, 2 * queries, QWEN_HIDDEN)
    model.matrix(f"{layer}.attn_k", Type.Q4_K, keys, QWEN_HIDDEN)
    model.matrix(f"{layer}.attn_v", kind, keys, QWEN_HIDDEN)
    model.norm(f"{layer}.attn_q_norm", QWEN_HEAD_SIZE)
    model.norm(f"{layer}.attn_k_norm", QWEN_HEAD_SIZE)
    model.matrix(f"{layer}.attn_output", Type.Q4_K, QWEN_HIDDEN, queries, gain=LAYER_GAIN)


def add_qwen_layers(model, layers, heads, state_heads):
    """Adds all that the two Qwen models have in common, which is all but the embeddings and the MLPs."""
    writer = model.writer
    describe(writer, layers, QWEN_HIDDEN, heads, QWEN_KV_HEADS, QWEN_HEAD_SIZE)
    writer.add_rope_dimension_count(QWEN_HEAD_SIZE // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_full_attention_interval(4)
    writer.add_ssm_conv_kernel(CONV_WIDTH)
    writer.add_ssm_state_size(STATE_SIZE)
    writer.add_ssm_group_count(KEY_HEADS)
    writer.add_ssm_time_step_rank(state_heads)
    writer.add_ssm_inner_size(state_heads * STATE_SIZE)
    model.norm("output_norm", QWEN_HIDDEN)
    for index in range(layers):
        model.norm(f"blk.{index}.attn_norm", QWEN_HIDDEN)
        model.norm(f"blk.{index}.post_attention_norm", QWEN_HIDDEN)
        if index % 4 == 3:
            add_gated_attention(model, f"blk.{index}", finer(index, layers), heads)
        else:
            add_delta_net(model, f"blk.{index}", finer(index, layers), state_heads)


def qwen35(model):
    layers, width = 24, 6144
    add_qwen_layers(model, layers, heads=8, state_heads=16)
    model.writer.add_feed_forward_length(width)
    model.matrix("token_embd", Type.Q6_K, model.vocabulary, QWEN_HIDDEN)
    for index in range(layers):
        add_mlp(model, f"blk.{index}.ffn_{{}}", finer(index, layers), QWEN_HIDDEN, width)


def qwen35moe(model):
    layers, experts, width, writer = 8, 256, 512, model.writer
    add_qwen_layers(model, layers, heads=16, state_heads=32)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(8)
    writer.add_expert_feed_forward_length(width)
    writer.add_expert_shared_feed_forward_length(width)
    model.matrix("token_embd", Type.Q4_K, model.vocabulary, QWEN_HIDDEN, gain=QWEN_HIDDEN**0.5)
    model.matrix("output", Type.Q6_K, model.vocabulary, QWEN_HIDDEN)
    for index in range(layers):
        model.float_matrix(f"blk.{index}.ffn_gate_inp", experts, QWEN_HIDDEN)
        model.float_matrix(f"blk.{index}.ffn_gate_inp_shexp", QWEN_HIDDEN)
        add_mlp(model, f"blk.{index}.ffn_{{}}_exps", finer(index, layers), QWEN_HIDDEN, width, experts)
        add_mlp(model, f"blk.{index}.ffn_{{}}_shexp", finer(index, layers), QWEN_HIDDEN, width)


def gemma4(model):
    layers, hidden, heads, own_kv, per_layer, writer = 35, 1536, 8, 15, 256, model.writer
    sliding = [index % 5 != 4 for index in range(layers)]
    widths = [6144 if index < own_kv else 12288 for index in range(layers)]
    describe(writer, layers, hidden, heads, 1, 512)
    writer.add_feed_forward_length(widths)
    writer.add_sliding_window(512)
    writer.add_sliding_window_pattern(sliding)
    writer.add_shared_kv_layers(layers - own_kv)
    writer.add_embedding_length_per_layer_input(per_layer)
    writer.add_key_length_swa(256)
    writer.add_value_length_swa(256)
    writer.add_rope_dimension_count(512)
    writer.add_rope_dimension_count_swa(256)
    writer.add_rope_freq_base_swa(1e4)
    writer.add_final_logit_softcapping(30.0)
    model.floats("rope_freqs.weight", [1.0] * 64 + [1e30] * 192)
    model.matrix("token_embd", Type.Q6_K, model.vocabulary, hidden)
    model.matrix("per_layer_token_embd", Type.Q6_K, model.vocabulary, layers * per_layer, gain=layers**0.5)
    model.float_matrix("per_layer_model_proj", layers * per_layer, hidden, dtype=np.float16)
    model.norm("per_layer_proj_norm", per_layer)
    model.norm("output_norm", hidden)
    for index in range(layers):
        layer, size, kind = f"blk.{index}", 256 if sliding[index] else 512, finer(index, layers)
        for name in ("attn_norm", "ffn_norm"):
            model.norm(f"{layer}.{name}", hidden)
        for name in ("post_attention_norm", "post_ffw_norm", "post_norm"):
            model.norm(f"{layer}.{name}", hidden, LAYER_GAIN)
        model.matrix(f"{layer}.attn_q", Type.Q4_K, heads * size, hidden)
        model.matrix(f"{layer}.attn_k", Type.Q4_K, size, hidden)
        model.matrix(f"{layer}.attn_v", kind, size, hidden)
        model.norm(f"{layer}.attn_q_norm", size)
        model.norm(f"{layer}.attn_k_norm", size, size**-0.5)  # Gemma 4 does not scale its scores
        model.matrix(f"{layer}.attn_output", Type.Q4_K, hidden, heads * size)
        add_mlp(model, f"{layer}.ffn_{{}}", kind, hidden, widths[index])
        model.matrix(f"{layer}.inp_gate", Type.Q4_K, per_layer, hidden)
        model.matrix(f"{layer}.proj", Type.Q4_K, hidden, per_layer)
        model.floats(f"{layer}.layer_output_scale.weight", [0.95])


# Each family has the function that describes it, and the size of its vocabulary.
FAMILIES = {"qwen35": (qwen35, 248_320), "qwen35moe": (qwen35moe, 248_320), "gemma4": (gemma4, 262_144)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vocabulary_of", type=Path, help="a GGUF whose tokenizer they take, and make larger")
    parser.add_argument("folder", type=Path, help="where to write random-FAMILY.gguf")
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=FAMILIES, help="all by default")
    options = parser.parse_args()
    for family in options.family:
        lay_out, vocabulary = FAMILIES[family]
        random = RandomModel(
            options.folder / f"random-{family}.gguf", family, options.vocabulary_of, vocabulary
        )
        lay_out(random)
        random.write()
