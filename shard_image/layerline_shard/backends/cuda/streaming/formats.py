"""Each quantised type's block and arithmetic, as the kernels of shard_image/native/cpu/matmul have them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerline.models.ggml_types import TensorType
from layerline_shard.backends import _native

PART_COLUMNS = 32


class InstructionSet(NamedTuple):
    """What the CPU's layout and its bits depend on."""

    lanes: int
    fused: bool  # whether a multiplication and an addition are rounded once


INSTRUCTION_SETS = {
    "avx512": InstructionSet(16, fused=True),
    "avx2": InstructionSet(8, fused=True),
    "neon": InstructionSet(4, fused=True),
    "portable": InstructionSet(8, fused=False),
}


class Arithmetic(NamedTuple):
    """How a block of weights meets activations. Types that agree in this share a product kernel."""

    # The form of activations. A "narrow" block is one part. A "wide" block sums its groups as whole numbers,
    # with whole factors, and a "level" block sums them as floats.
    form: str
    parts: int  # of 32 columns, in a block
    group_columns: int = PART_COLUMNS  # that share a factor
    has_mins: bool = False  # whether weights also have an offset, with a scale of its own

    @property
    def block_columns(self) -> int:
        return self.parts * PART_COLUMNS


class Grid(NamedTuple):
    """A type whose codes each name an entry of four or eight weights."""

    entry_columns: int
    scale_bits: int
    signed: str  # what has a sign of its own: "weights", "entries", "scales" or nothing
    unit: float


class PanelFormat(NamedTuple):
    """One tensor type's block. The sizes are for one row of a panel."""

    name: str
    arithmetic: Arithmetic
    code_bits: int
    part_bytes: int
    header_bytes: int
    levels: tuple[int, ...]  # by code or, in a grid, by a weight's number in its entry
    grid: Grid | None = None


def _plain(
    name: str, arithmetic: Arithmetic, header_bytes: int, levels: range | tuple[int, ...]
) -> PanelFormat:
    """Describes a type that has a code for each weight."""
    bits = (len(levels) - 1).bit_length()
    return PanelFormat(name, arithmetic, bits, bits * PART_COLUMNS // 8, header_bytes, tuple(levels))


def _with_grid(
    name: str, group_columns: int, code_bits: int, header_bytes: int, grid: Grid, levels: tuple[int, ...]
) -> PanelFormat:
    """A part holds the low byte of each entry's code, and any signs of single weights."""
    part_bytes = PART_COLUMNS // grid.entry_columns + PART_COLUMNS // 8 * (grid.signed == "weights")
    arithmetic = Arithmetic("level", 8, group_columns)
    return PanelFormat(name, arithmetic, code_bits, part_bytes, header_bytes, levels, grid)


_NARROW, _NARROW_WITH_MINS = Arithmetic("narrow", 1), Arithmetic("narrow", 1, has_mins=True)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# In a grid, a number of two bits that is 3 means the same as 1.
_IQ1, _IQ2, _IQ2_GRID = (-8, 0, 8, 0), (8, 25, 43, 25), Grid(8, 4, "weights", 0.125)

FORMATS = {
    TensorType[one.name]: one
    for one in (
        _plain("MXFP4", _NARROW, 1, _TWICE_E2M1),
        _plain("Q8_0", _NARROW, 2, (*range(128), *range(-128, 0))),
        _plain("Q4_0", _NARROW, 2, range(-8, 8)),
        _plain("Q5_0", _NARROW, 2, range(-16, 16)),
        _plain("Q4_1", _NARROW_WITH_MINS, 4, range(16)),
        _plain("Q5_1", _NARROW_WITH_MINS, 4, range(32)),
        _plain("IQ4_NL", _NARROW, 2, _NON_LINEAR),
        _plain("Q2_K", Arithmetic("wide", 8, 16, has_mins=True), 20, range(4)),
        _plain("Q3_K", Arithmetic("wide", 8, 16), 18, range(-4, 4)),
        _plain("Q4_K", Arithmetic("wide", 8, has_mins=True), 16, range(16)),
        _plain("Q5_K", Arithmetic("wide", 8, has_mins=True), 16, range(32)),
        _plain("Q6_K", Arithmetic("wide", 8, 16), 18, range(-32, 32)),
        _plain("IQ4_XS", Arithmetic("wide", 8), 10, _NON_LINEAR),
        _plain("Q1_0", Arithmetic("level", 4), 2, (-1, 1)),
        _plain("Q2_0", Arithmetic("level", 2), 2, range(-1, 3)),
        _plain("TQ2_0", Arithmetic("level", 8), 2, range(-1, 3)),
        _plain("NVFP4", Arithmetic("level", 2, 16), 4, _TWICE_E2M1),
        _with_grid("IQ1_S", 32, 12, 22, Grid(8, 4, "scales", 0.125), _IQ1),
        _with_grid("IQ1_M", 16, 12, 28, Grid(8, 3, "entries", 0.125), _IQ1),
        _with_grid("IQ2_XXS", 32, 8, 6, _IQ2_GRID, _IQ2),
        _with_grid("IQ2_XS", 16, 9, 14, _IQ2_GRID, _IQ2),
        _with_grid("IQ2_S", 16, 12, 26, _IQ2_GRID, _IQ2),
        _with_grid("IQ3_XXS", 32, 8, 6, Grid(4, 4, "weights", 0.5), (*range(2, 30, 4), 31)),
        _with_grid("IQ3_S", 32, 10, 22, Grid(4, 4, "weights", 1.0), tuple(range(1, 16, 2))),
        _with_grid("TQ1_0", 32, 13, 26, Grid(8, 0, "", 1.0), (-1, 0, 1, 0)),
    )
}


def level_table(panel_format: PanelFormat) -> NDArray[np.int8]:
    """Returns each code's level or, for a grid, its entry's levels before their signs."""
    levels, grid = np.array(panel_format.levels, np.int8), panel_format.grid
    if grid is None:
        return levels
    words = np.frombuffer(_native.codebook_words(TensorType[panel_format.name]), np.uint16)
    column = np.arange(grid.entry_columns)
    first_bits = column % 2 * 8 + (column // 2 * 2 if grid.entry_columns == 8 else column // 2 * 4 + 1)
    numbers: NDArray[np.int64] = words[: 1 << panel_format.code_bits, None] >> first_bits & len(levels) - 1
    return levels[numbers]
