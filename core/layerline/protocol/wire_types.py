"""Defines how one token's activations travel between two stages. All numbers are little-endian.

- f32, bf16: the values.
- f16: a float32 scale, and the values divided by it. The scale is the least power of two, from 1 up, that
  brings the row below 2^15, since real models have outliers past float16's range.
- q8_0: GGUF's blocks of 32, the last padded with zeros.
"""

from layerline.protocol.model_location import WireType

Q8_VALUES = 32


def wire_row_bytes(kind: WireType, hidden: int) -> int:
    """Returns the size of one token's activations, which are `hidden` values, in a wire type."""
    blocks = -(-hidden // Q8_VALUES)
    sizes = {"f32": 4 * hidden, "f16": 4 + 2 * hidden, "bf16": 2 * hidden, "q8_0": (2 + Q8_VALUES) * blocks}
    return sizes[kind]
