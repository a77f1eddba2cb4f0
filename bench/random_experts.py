"""Writes a Qwen3 mixture of experts with seeded random weights: 1.1 GB in the types of Q4_K_M."""

import argparse
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from layerline.models.gguf_header import read_header

LAYERS, HIDDEN, CONTEXT = 16, 1024, 8192
HEADS, KV_HEADS, HEAD_SIZE = 16, 4, 64
EXPERTS, EXPERTS_USED, EXPERT_WIDTH = 64, 8, 512
# So that the last token, not the layers' common drift, picks the experts, and streams differ.
LAYER_GAIN = 0.3
# The root mean square of a random scale times a random code.
_SPREAD = {Type.Q4_K: 168, Type.Q6_K: 1367}


def random_blocks(rng, kind, shape, deviation):
    """Random codes and scales, whose values have a mean of zero. Quantising floats would take minutes."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    count, factor = np.prod(shape) // values, deviation / _SPREAD[kind]
    blocks = rng.bit_generator.random_raw(count * size // 8).view(np.uint8).reshape(count, size)
    if kind == Type.Q4_K:
        # Each minimum equals its scale, and counts for half of the codes' range.
        blocks[:, :4] = np.float16([factor, 7.5 * factor]).view(np.uint8)
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 0x0F) * 0x11
    else:
        blocks[:, -2:] = np.float16([factor]).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def describe(writer, tokenizer):
    writer.add_name("random-experts")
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
    for key, value in tokenizer.items():
        kind = gguf.GGUFValueType.UINT32 if key.endswith("_id") else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)


def add_weights(writer, vocabulary):
    rng = np.random.default_rng(0)

    def matrix(name, kind, *shape, gain=1.0):
        blocks = random_blocks(rng, kind, shape, gain / shape[-1] ** 0.5)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)

    def norm(name, width):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))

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
        router = rng.standard_normal((EXPERTS, HIDDEN), np.float32) / np.float32(HIDDEN**0.5)
        writer.add_tensor(f"{layer}.ffn_gate_inp.weight", router)
        matrix(f"{layer}.ffn_gate_exps", Type.Q4_K, EXPERTS, EXPERT_WIDTH, HIDDEN)
        matrix(f"{layer}.ffn_up_exps", Type.Q4_K, EXPERTS, EXPERT_WIDTH, HIDDEN)
        matrix(f"{layer}.ffn_down_exps", finer, EXPERTS, HIDDEN, EXPERT_WIDTH, gain=LAYER_GAIN)


def write_random_experts(path, vocabulary_of):
    with vocabulary_of.open("rb") as file:
        metadata = read_header(file, vocabulary_of.stat().st_size).metadata
    writer = gguf.GGUFWriter(path, "qwen3moe")
    describe(writer, {key: value for key, value in metadata.items() if key.startswith("tokenizer.")})
    add_weights(writer, len(metadata["tokenizer.ggml.tokens"]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vocabulary_of", type=Path, help="a GGUF whose tokenizer it takes")
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    write_random_experts(options.output, options.vocabulary_of)
