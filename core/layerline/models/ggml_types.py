"""The tensor types that a GGUF header can name, and the size of each one's block.

The released `gguf` package lacks the newest of them, so its list cannot be used.
"""

from enum import IntEnum


class TensorType(IntEnum):
    """A tensor type, with its number in a GGUF file."""

    F32 = 0
    F16 = 1
    Q4_0 = 2
    Q4_1 = 3
    Q5_0 = 6
    Q5_1 = 7
    Q8_0 = 8
    Q8_1 = 9
    Q2_K = 10
    Q3_K = 11
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    Q8_K = 15
    IQ2_XXS = 16
    IQ2_XS = 17
    IQ3_XXS = 18
    IQ1_S = 19
    IQ4_NL = 20
    IQ3_S = 21
    IQ2_S = 22
    IQ4_XS = 23
    I8 = 24
    I16 = 25
    I32 = 26
    I64 = 27
    F64 = 28
    IQ1_M = 29
    BF16 = 30
    TQ1_0 = 34
    TQ2_0 = 35
    MXFP4 = 39
    NVFP4 = 40
    Q1_0 = 41
    Q2_0 = 42
    F8_E4M3 = 43


# The bytes in a block of each type, by the number of values in it.
_BLOCK_BYTES = {
    1: {"F8_E4M3": 1, "F16": 2, "BF16": 2, "F32": 4, "F64": 8, "I8": 1, "I16": 2, "I32": 4, "I64": 8},
    32: {"MXFP4": 17, "IQ4_NL": 18, "Q4_0": 18, "Q4_1": 20, "Q5_0": 22, "Q5_1": 24, "Q8_0": 34, "Q8_1": 36},
    64: {"Q2_0": 18, "NVFP4": 36},
    128: {"Q1_0": 18},
    256: {"IQ1_S": 50, "IQ1_M": 56, "TQ1_0": 54, "TQ2_0": 66, "IQ2_XXS": 66, "IQ2_XS": 74, "IQ2_S": 82}
    | {"IQ3_XXS": 98, "IQ3_S": 110, "IQ4_XS": 136}
    | {"Q2_K": 84, "Q3_K": 110, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210, "Q8_K": 292},
}
# The values, and then the bytes, in a block of each type.
BLOCK_SIZES = {
    TensorType[name]: (values, size) for values, sizes in _BLOCK_BYTES.items() for name, size in sizes.items()
}
