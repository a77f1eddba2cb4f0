"""Writes sparse GGUF files in published shapes, for `layerline plan` to size.

They are Llama 3.1 in Q4_K_M's types, and Kimi K2 in nine parts, with a folder for each type of its experts.
"""

import argparse
from pathlib import Path

from support import synthetic_model
from support.published_shapes import kimi_k2, quantised, write_hollow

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
        write_hollow(folder / "K2" / kind / f"K2-{kind}.gguf", quantised(kimi_k2(), kind), parts=9)
