"""Writes sparse GGUF files with Llama 3.1's shapes in Q4_K_M's types, for `layerline plan` to size."""

import argparse
from pathlib import Path

import gguf

from support import synthetic_model

# Layers, context, hidden, feed-forward, heads, key heads and vocabulary.
SIZES = {
    "8B": (32, 131072, 4096, 14336, 32, 8, 128256),
    "70B": (80, 131072, 8192, 28672, 64, 8, 128256),
    "405B": (126, 131072, 16384, 53248, 128, 8, 128256),
}


def write_hollow(path, sizes):
    layers, context, hidden, feed_forward, heads, kv_heads, _ = sizes
    writer, tensors = gguf.GGUFWriter(path, "llama"), synthetic_model.llama(sizes).tensors.values()
    writer.add_block_count(layers)
    writer.add_context_length(context)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(feed_forward)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    for tensor in tensors:
        writer.add_tensor_info(tensor.name, tensor.shape, None, tensor.size, tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    sizes = [path.stat().st_size, *(tensor.size for tensor in tensors)]
    with path.open("ab") as file:
        file.truncate(sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, sizes in SIZES.items():
        write_hollow(folder / f"{name}.gguf", sizes)
