"""How a GPU holds a matrix.

Floats are rows, padded to whole groups of 32 columns. Most quantised types share one scheme, in which

    weight = scale * factor * level(code) + offset * offset's factor

A panel of 16 rows is a run of blocks, and a block has one to eight groups of 32 columns. It holds its codes'
low bits, their high bits, its factors, and then its scales.

- On tensor cores, four threads share a row, and thread t has columns 4t to 4t + 3 of each half of a group. So
  codes are in slabs of [row, thread] words, in which those four columns have the same place in the four
  bytes. Codes that index a table are instead neighbouring nibbles.
- Factors and scales have the 16 rows side by side, a word at a time.

The types with a codebook, and TQ1_0, would grow in that scheme. Their blocks keep the file's words, with the
16 rows side by side as well, and then the rows' scales.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from layerline_shard.backends.quantization.codebooks import CODEBOOK_FIELDS, codebook

PANEL_ROWS = 16
GROUP_COLUMNS = 32
CODEBOOK_HEADER_WORDS = 8


class Layout(NamedTuple):
    """The widths of a tensor type's fields in the common scheme."""

    low_bits: int  # a code's low bits, or 0 for floats
    high_bits: int = 0
    zero: int = 0  # subtracted from a code
    table: str = ""  # the table of levels that codes index, if any
    # A group's factors are a signed byte (8), six bits for the scale and six for the offset (12), or a byte
    # for each half (16). That byte is signed or, if there is an offset, four bits for each of the two. If
    # the block has no scale, it is an unsigned E4M3.
    factor_bits: int = 0
    # A block's scale is an exponent (8), a float16 (16), or a float16 and the offset (32).
    scale_bits: int = 16
    block_groups: int = 1
    stored_as: str = ""  # the type's name, if a block keeps the file's words
    stored_words: int = 0  # and how many of those a row has
    element: str = ""  # the type's name, if it is one of floats

    @property
    def is_centred(self) -> bool:
        """Whether codes are held in two's complement, which spares a kernel the subtraction of `zero`."""
        return (
            self.low_bits > 1 and not self.stored_as and 2 * self.zero == 1 << self.low_bits + self.high_bits
        )

    @property
    def has_two_terms(self) -> bool:
        """Whether a group takes two dots, because each half has a scale or because it has an offset."""
        halved = self.factor_bits == 16 or self.stored_as in ("IQ1_M", "IQ2_XS", "IQ2_S")
        return halved or (self.scale_bits == 32 and not self.factor_bits)

    @property
    def step_groups(self) -> int:
        """How many groups a product takes in one turn of its loop."""
        return 1 if self.element else max(self.block_groups, 4)

    @property
    def block_size(self) -> int:
        """The words in one block of a panel, or for floats the values in one group of a row."""
        if self.element:
            return GROUP_COLUMNS
        group_bits = GROUP_COLUMNS * (self.low_bits + self.high_bits) + self.factor_bits
        row_bits = 32 * self.stored_words or self.block_groups * group_bits
        return PANEL_ROWS * (row_bits + self.scale_bits) // 32


def _as_stored(name: str, words: int, *, zero: int = 128, scale_bits: int = 16) -> dict[str, Layout]:
    """Returns the entry for a type that keeps the file's words, from which a kernel makes codes of 8 bits."""
    return {
        name: Layout(8, zero=zero, scale_bits=scale_bits, block_groups=8, stored_as=name, stored_words=words)
    }


LAYOUTS = {
    **{name: Layout(0, element=name) for name in ["F32", "F16", "BF16", "F8_E4M3"]},
    "Q8_0": Layout(8, zero=128),
    "Q4_0": Layout(4, zero=8),
    "Q4_1": Layout(4, scale_bits=32),
    "Q5_0": Layout(4, 1, zero=16),
    "Q5_1": Layout(4, 1, scale_bits=32),
    "Q2_K": Layout(2, factor_bits=16, scale_bits=32, block_groups=8),
    "Q3_K": Layout(2, 1, zero=4, factor_bits=16, block_groups=8),
    "Q4_K": Layout(4, factor_bits=12, scale_bits=32, block_groups=8),
    "Q5_K": Layout(4, 1, factor_bits=12, scale_bits=32, block_groups=8),
    "Q6_K": Layout(4, 2, zero=32, factor_bits=16, block_groups=8),
    "IQ4_NL": Layout(4, table="non_linear"),
    "IQ4_XS": Layout(4, table="non_linear", factor_bits=8, block_groups=8),
    "MXFP4": Layout(4, table="micro_floats", scale_bits=8),
    "NVFP4": Layout(4, table="micro_floats", factor_bits=16, scale_bits=0, block_groups=2),
    "Q1_0": Layout(1, zero=1, block_groups=4),  # whose code counts twice
    "Q2_0": Layout(2, zero=1, block_groups=2),
    "TQ2_0": Layout(2, zero=1, block_groups=8),
    **_as_stored("TQ1_0", 13, zero=1),
    **_as_stored("IQ1_S", 12),
    **_as_stored("IQ1_M", 14, scale_bits=0),
    **_as_stored("IQ2_XXS", 16),
    **_as_stored("IQ2_XS", 18),
    **_as_stored("IQ2_S", 20),
    **_as_stored("IQ3_XXS", 24),
    **_as_stored("IQ3_S", 27),
}
# Kernels widen bfloat16 and E4M3 by shifts. The interpreter is not exact with one, and older cards lack the
# other.
ELEMENTS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.int16, "F8_E4M3": torch.uint8}


@dataclass(frozen=True)
class Matrix:
    """A weight matrix, or a stack of them, on the GPU."""

    layout: Layout
    held: Tensor  # has a row for each panel
    count: int  # how many matrices are stacked, one below another
    rows: int  # the rows of each matrix
    columns: int

    @property
    def codebook(self) -> Tensor:
        """The header that `low_bits.stored_quads` reads, and then any codebook as words of four codes."""
        return _codebook_words(self.layout.stored_as, self.held.device)


@cache  # They are never freed, because graphs point at them.
def _codebook_words(name: str, device: torch.device) -> Tensor:
    words = torch.zeros(CODEBOOK_HEADER_WORDS, dtype=torch.int32)
    if name in CODEBOOK_FIELDS:
        levels = codebook(name, torch.device("cpu"))
        if name.startswith("IQ1"):  # in eighths, with the one that a kernel takes off twice if it is negative
            levels = 8 * levels + 1
        words = torch.cat([words, (levels + 128).to(torch.uint8).view(torch.int32).flatten()])
    held = torch.empty_like(words, device=device)
    entries = held.data_ptr() + 4 * CODEBOOK_HEADER_WORDS
    words[:CODEBOOK_HEADER_WORDS] = (entries + torch.arange(4)).view(torch.int32)
    return held.copy_(words)
