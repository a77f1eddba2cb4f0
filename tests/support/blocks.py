"""Makes random tensors of every GGUF type, as a file stores them, and reads them as llama.cpp does."""

import functools
import importlib
import sys
import types

import gguf
import numpy as np

from layerline.models.ggml_types import BLOCK_SIZES
from layerline.models.ggml_types import TensorType as Type
from support.requirements import llama_cpp_models

# The CPU kernels unpack these types once for many tokens.
LOW_BIT_TYPES = [
    kind for kind in Type if kind.name.startswith(("IQ1", "IQ2", "IQ3", "TQ", "Q1_0", "Q2_0", "NVFP4"))
]
# These are the offsets of a block's float16 factors, for the types that do not have just one at the start.
_HALVES = {
    **dict.fromkeys([Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K], (0, 2)),
    **dict.fromkeys([Type.MXFP4, Type.NVFP4, Type.IQ1_M], ()),
    Type.Q2_K: (80, 82),
    Type.Q3_K: (108,),
    Type.Q6_K: (208,),
    Type.TQ1_0: (52,),
    Type.TQ2_0: (64,),
}


def random_rows(kind, rows, columns, rng, fill=None):
    """Returns rows whose blocks are random bits, so that every code occurs, or else the byte `fill`.

    The blocks' factors are always small and finite.
    """
    values, size = BLOCK_SIZES[kind]
    if kind == Type.F8_E4M3:  # any code but NaN
        codes = (
            rng.integers(0, 256, (rows, columns), np.uint8)
            if fill is None
            else np.full((rows, columns), fill, np.uint8)
        )
        return codes - (codes & 127 == 127)
    if values == 1:
        return gguf.quantize(
            rng.standard_normal((rows, columns), np.float32), gguf.GGMLQuantizationType(kind)
        ).view(np.uint8)
    blocks = rng.integers(0, 256, (rows * columns // values, size), np.uint8)
    if fill is not None:
        blocks[:] = fill
    for offset in _HALVES.get(kind, (0,)):
        factors = rng.uniform(-0.02, 0.02, (len(blocks), 1)).astype(np.float16)
        blocks[:, offset : offset + 2] = factors.view(np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = rng.integers(118, 124, len(blocks))
    if kind == Type.NVFP4:
        blocks[:, :4] = rng.integers(0, 32, (len(blocks), 4))
    if kind == Type.IQ1_M:  # the top nibble of its scattered factor
        blocks[:, -1] = blocks[:, -1] & 0x0F | 0x20
    return blocks.reshape(rows, -1)


@functools.cache
def newer_quants():
    """Returns `gguf.quants` from llama.cpp's source tree, which has types that the released one lacks."""
    # The package's own `__init__` would import from the released one.
    package = sys.modules["newer_gguf"] = types.ModuleType("newer_gguf")
    package.__path__ = [str(llama_cpp_models().parent / "gguf-py/gguf")]
    return importlib.import_module("newer_gguf.quants")


def dequantized(rows, kind):
    """Returns the values of a file's rows, by llama.cpp's own Python."""
    quants = newer_quants() if kind in (Type.Q1_0, Type.Q2_0, Type.F8_E4M3) else gguf.quants
    return quants.dequantize(rows, quants.GGMLQuantizationType(kind))
