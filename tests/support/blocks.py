"""Makes random tensors of every GGUF type, as a file stores them."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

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
    values, size = gguf.GGML_QUANT_SIZES[kind]
    if values == 1:
        return gguf.quantize(rng.standard_normal((rows, columns), np.float32), kind).view(np.uint8)
    blocks = rng.integers(0, 256, (rows * columns // values, size), np.uint8)
    if fill is not None:
        blocks[:] = fill
    for offset in _HALVES.get(kind, (0,)):
        factors = rng.uniform(-0.02, 0.02, (len(blocks), 1)).astype(np.float16)
        blocks[:, offset : offset + 2] = factors.view(np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = rng.integers(118, 124, len(blocks))
    if kind == Type.IQ1_M:  # the top nibble of its scattered factor
        blocks[:, -1] = blocks[:, -1] & 0x0F | 0x20
    return blocks.reshape(rows, -1)
