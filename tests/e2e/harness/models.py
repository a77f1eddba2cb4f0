"""The models that the tests put on the claim. Run as a module, it makes them ahead of time."""

import gguf

from layerline.models.layout import OUTPUT_NORM
from layerline.models.registry import read_architecture
from layerline.sources.disk.local_file import read_file_header
from support.models import converted

LAYERS_70B = 80
KV_BYTES_PER_TOKEN_AND_LAYER_70B = 2 * 1024 * 2


def small():
    return converted("135M", "Q8_0")


def medium():
    return converted("360M", "Q8_0")


def tensors_of_small(layers):
    """Those that a shard with these layers holds."""
    if layers is None:
        return set()
    model = read_architecture(read_file_header(small(), vocabulary=False))
    held = {t for i in range(layers["start"], layers["end"]) for t in model.layer_tensors(i).values()}
    if layers["start"] == 0:
        held.add(model.embedding)
    if layers["end"] == model.layers:
        held |= {model.output, model.tensors[OUTPUT_NORM]}
    return held


def write_70b_header(path):
    """Llama 3 70B's shapes in Q5_0 with SmolLM2's vocabulary. Returns the file's and a layer's size."""
    hidden, feed_forward, keys = 8192, 28672, 1024
    metadata = read_file_header(small(), vocabulary=True).metadata
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS_70B)
    writer.add_context_length(8192)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(feed_forward)
    writer.add_head_count(64)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, value in metadata.items():
        if key.startswith("tokenizer."):
            value = value.tolist() if hasattr(value, "tolist") else value
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)

    def add(name, *shape):
        kind = gguf.GGMLQuantizationType.Q5_0 if len(shape) == 2 else gguf.GGMLQuantizationType.F32
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = shape[0] * (shape[1] if len(shape) == 2 else 1) // block * block_bytes
        writer.add_tensor_info(f"{name}.weight", shape, None, size, kind)
        return size

    vocabulary = len(metadata["tokenizer.ggml.tokens"])
    total = (
        add("token_embd", vocabulary, hidden) + add("output", vocabulary, hidden) + add("output_norm", hidden)
    )
    shapes = {
        "attn_norm": [hidden],
        "attn_q": [hidden, hidden],
        "attn_k": [keys, hidden],
        "attn_v": [keys, hidden],
        "attn_output": [hidden, hidden],
        "ffn_norm": [hidden],
        "ffn_gate": [feed_forward, hidden],
        "ffn_up": [feed_forward, hidden],
        "ffn_down": [hidden, feed_forward],
    }
    layers = [
        sum(add(f"blk.{i}.{role}", *shape) for role, shape in shapes.items()) for i in range(LAYERS_70B)
    ]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header = gguf.GGUFWriter.ggml_pad(path.stat().st_size, gguf.GGUF_DEFAULT_ALIGNMENT)
    return header + total + sum(layers), layers[0]


if __name__ == "__main__":
    small()
    medium()
