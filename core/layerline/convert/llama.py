"""What the llama architecture's settings and tensors are called in a GGUF."""

import numpy as np
from gguf import GGUFWriter, RopeScalingType

from layerline.convert.checkpoint import Floats, StoredTensor
from layerline.convert.config import Config
from layerline.convert.files import invalid, unsupported
from layerline.convert.weights import Weight

ARCHITECTURE = "llama"


def add_settings(writer: GGUFWriter, config: Config) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_base)
    if config.rope.rope_type == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope.factor)


def computed_tensors(config: Config) -> dict[str, Floats]:
    """llama3 scaling divides slow frequencies by its factor, keeps fast ones and blends those between."""
    rope = config.rope
    if rope.rope_type != "llama3":
        return {}
    frequencies = config.rope_base ** -(np.arange(0, config.head_size, 2) / config.head_size)
    turns = rope.original_max_position_embeddings * frequencies / (2 * np.pi)
    kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    return {"rope_freqs.weight": (1 / (kept + (1 - kept) / rope.factor)).astype(np.float32)}


def map_weights(config: Config, checkpoint: dict[str, StoredTensor]) -> list[Weight]:
    # Old checkpoints store the rotary frequencies, which transformers also computes afresh.
    unused = {name: tensor for name, tensor in checkpoint.items() if not name.endswith("rotary_emb.inv_freq")}

    def take(module: str, *shape: int) -> StoredTensor:
        tensor = unused.pop(f"{module}.weight", None)
        if tensor is None:
            raise invalid(f"tensor {module}.weight is in none of its safetensors files")
        if tensor.shape != shape:
            raise invalid(f"tensor {tensor.name} has shape {tensor.shape}, and config.json implies {shape}")
        return tensor

    width, inner, head = config.hidden_size, config.intermediate_size, config.head_size
    queries, keys = config.num_attention_heads * head, config.kv_heads * head
    embedding = take("model.embed_tokens", config.vocab_size, width)
    output = None
    if not config.tie_word_embeddings or "lm_head.weight" in unused:
        output = Weight("output.weight", take("lm_head", config.vocab_size, width), is_output=True)
        # Like transformers, believe a stored head that differs over a config that calls it tied.
        if config.tie_word_embeddings and _equal(output, Weight(output.name, embedding)):
            output = None

    weights = [Weight("token_embd.weight", embedding, is_output=output is None)]
    for layer in range(config.num_hidden_layers):
        for name, module, shape, rotated in (
            ("attn_norm", "input_layernorm", (width,), None),
            ("attn_q", "self_attn.q_proj", (queries, width), head),
            ("attn_k", "self_attn.k_proj", (keys, width), head),
            ("attn_v", "self_attn.v_proj", (keys, width), None),
            ("attn_output", "self_attn.o_proj", (width, queries), None),
            ("ffn_norm", "post_attention_layernorm", (width,), None),
            ("ffn_gate", "mlp.gate_proj", (inner, width), None),
            ("ffn_up", "mlp.up_proj", (inner, width), None),
            ("ffn_down", "mlp.down_proj", (width, inner), None),
        ):
            source = take(f"model.layers.{layer}.{module}", *shape)
            weights.append(Weight(f"blk.{layer}.{name}.weight", source, rotated))
    weights.append(Weight("output_norm.weight", take("model.norm", width)))
    if unused:
        raise unsupported(f"the llama architecture has no place for tensor {min(unused):.100}")
    return [*weights, output] if output else weights


def _equal(first: Weight, second: Weight) -> bool:
    return all(map(np.array_equal, first.slices(), second.slices()))
