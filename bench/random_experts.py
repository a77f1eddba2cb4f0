"""Writes a Qwen3 mixture of experts with seeded random weights: 1.1 GB in the types of Q4_K_M."""

import argparse
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from random_weights import LAYER_GAIN, RandomModel

LAYERS, HIDDEN, CONTEXT = 16, 1024, 8192
HEADS, KV_HEADS, HEAD_SIZE = 16, 4, 64
EXPERTS, EXPERTS_USED, EXPERT_WIDTH = 64, 8, 512


def describe(writer):
    writer.add_block_count(LAYERS)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(EXPERTS_USED * EXPERT_WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(EXPERTS_USED)
    writer.add_expert_feed_forward_length(EXPERT_WIDTH)


def add_weights(model):
    matrix, norm, vocabulary = model.matrix, model.norm, model.vocabulary
    matrix("token_embd", Type.Q4_K, vocabulary, HIDDEN, gain=HIDDEN**0.5)
    matrix("output", Type.Q6_K, vocabulary, HIDDEN)
    norm("output_norm", HIDDEN)
    for index in range(LAYERS):
        layer, finer = f"blk.{index}", Type.Q6_K if index % 2 else Type.Q4_K
        norm(f"{layer}.attn_norm", HIDDEN)
        norm(f"{layer}.attn_q_norm", HEAD_SIZE)
        norm(f"{layer}.attn_k_norm", HEAD_SIZE)
        norm(f"{layer}.ffn_norm", HIDDEN)
        matrix(f"{layer}.attn_q", Type.Q4_K, HEADS * HEAD_SIZE, HIDDEN)
        matrix(f"{layer}.attn_k", Type.Q4_K, KV_HEADS * HEAD_SIZE, HIDDEN)
        matrix(f"{layer}.attn_v", finer, KV_HEADS * HEAD_SIZE, HIDDEN)
        matrix(f"{layer}.attn_output", Type.Q4_K, HIDDEN, HEADS * HEAD_SIZE, gain=LAYER_GAIN)
        model.float_matrix(f"{layer}.ffn_gate_inp", EXPERTS, HIDDEN)
        matrix(f"{layer}.ffn_gate_exps", Type.Q4_K, EXPERTS, EXPERT_WIDTH, HIDDEN)
        matrix(f"{layer}.ffn_up_exps", Type.Q4_K, EXPERTS, EXPERT_WIDTH, HIDDEN)
        matrix(f"{layer}.ffn_down_exps", finer, EXPERTS, HIDDEN, EXPERT_WIDTH, gain=LAYER_GAIN)


def write_random_experts(path, vocabulary_of):
    model = RandomModel(path, "qwen3moe", vocabulary_of)
    describe(model.writer)
    add_weights(model)
    model.write()
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vocabulary_of", type=Path, help="a GGUF whose tokenizer it takes")
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    write_random_experts(options.output, options.vocabulary_of)
