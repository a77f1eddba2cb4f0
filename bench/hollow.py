"""Writes sparse GGUF files in published shapes, for `layerline plan` to size.

They are Llama 3.1 in Q4_K_M's types, and in a folder for each type of their experts, Kimi K2 and DeepSeek
V4 Flash.
"""

import argparse
from pathlib import Path

from support import synthetic_model
from support.published_shapes import deepseek_v4_flash, kimi_k2, quantised, write_hollow

# Layers, context, hidden, feed-forward, heads, key heads and vocabulary.
SIZES = {
    "8B": (32, 131072, 4096, 14336, 32, 8, 128256),
    "70B": (80, 131072, 8192, 28672, 64, 8, 128256),
    "405B": (126, 131072, 16384, 53248, 128, 8, 128256),
}
EXPERT_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "Q2_K", "IQ3_XXS", "Q4_K", "Q8_0")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, sizes in SIZES.items():
        write_hollow(folder / f"{name}.gguf", synthetic_model.llama_header(sizes))
    for kind in EXPERT_TYPES:
        for name, shapes in {"K2": kimi_k2(), "V4-Flash": deepseek_v4_flash()}.items():
            write_hollow(folder / name / kind / f"{name}-{kind}.gguf", quantised(shapes, kind), parts=9)
