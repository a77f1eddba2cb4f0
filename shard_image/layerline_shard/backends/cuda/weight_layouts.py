"""How a GPU holds a matrix.

Floats are rows, padded to whole groups of 32 columns. All quantised types share one scheme, in which

    weight = scale * factor * level(code) + offset * offset's factor

A panel of 16 rows is a run of blocks, and a block has one or eight groups of 32 columns. It holds each
group's codes, low bits and then high bits, then each group's factors, and then its scales. Each of these
fields has the 16 rows side by side, a word at a time, so that neighbouring threads read neighbouring words.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

PANEL_ROWS = 16
GROUP_COLUMNS = 32


class Layout(NamedTuple):
    """The widths of a tensor type's fields in the common scheme."""

    low_bits: int  # a code's low bits, or 0 for floats
    high_bits: int = 0
    zero: int = 0  # subtracted from a code, or from its entry in the table
    table: str = ""  # the table of levels that codes index, if any
    # A group's factors are a signed byte (8), six bits for the scale and six for the offset (12), or a byte
    # for each half (16). That byte is signed or, if there is an offset, four bits for each of the two.
    factor_bits: int = 0
    # A block's scale is an exponent (8), a float16 (16), or a float16 and the offset (32).
    scale_bits: int = 16


FLOATS = Layout(0)
LAYOUTS = {
    **dict.fromkeys(["F32", "F16", "BF16"], FLOATS),
    "Q8_0": Layout(8, zero=128),
    "Q4_0": Layout(4, zero=8),
    "Q4_1": Layout(4, scale_bits=32),
    "Q5_0": Layout(4, 1, zero=16),
    "Q5_1": Layout(4, 1, scale_bits=32),
    "Q2_K": Layout(2, factor_bits=16, scale_bits=32),
    "Q3_K": Layout(2, 1, zero=4, factor_bits=16),
    "Q4_K": Layout(4, factor_bits=12, scale_bits=32),
    "Q5_K": Layout(4, 1, factor_bits=12, scale_bits=32),
    "Q6_K": Layout(4, 2, zero=32, factor_bits=16),
    "IQ4_NL": Layout(4, zero=128, table="non_linear"),
    "IQ4_XS": Layout(4, zero=128, table="non_linear", factor_bits=8),
    "MXFP4": Layout(4, zero=128, table="micro_floats", scale_bits=8),
}
# Kernels widen bfloat16 by a shift, since Triton's interpreter is not exact with it.
ELEMENTS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.int16}


@dataclass(frozen=True)
class Matrix:
    """A weight matrix, or a stack of them, on the GPU."""

    layout: Layout
    held: Tensor  # has a row for each panel
    count: int  # how many matrices are stacked, one below another
    rows: int  # the rows of each matrix
    columns: int
