"""How the CPU kernels hold a stack of experts, which shard_image/native/cpu/matmul defines.

A panel is as many rows as a vector has lanes, and is a run of blocks. A block has a header, with the rows'
scales side by side, and planes of codes, with a word for each row. Blocks of 32 columns are dealt out whole
to four stripes of memory. A block of 256 columns has two parts of 32 columns in each stripe, and the headers
follow the stripes. So an expert has one range in each of those runs, and the ranges of some experts, laid
side by side, are a smaller stack in the same layout.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerline.models.ggml_types import TensorType
from layerline_shard.backends.cpu.panel_matrix import PanelMatrix

STRIPES = 4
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


class PanelFormat(NamedTuple):
    """One tensor type's block. The sizes are for one row."""

    name: str
    parts: int  # of 32 columns
    code_bits: int
    header_bytes: int
    centre: int = 0  # subtracted from a code
    has_mins: bool = False  # whether the header has a second scale, for an offset


FORMATS = {
    TensorType[one.name]: one
    for one in (
        PanelFormat("MXFP4", 1, 4, 1),
        PanelFormat("Q8_0", 1, 8, 2),
        PanelFormat("Q4_0", 1, 4, 2, centre=8),
        PanelFormat("Q5_0", 1, 5, 2, centre=16),
        PanelFormat("Q4_1", 1, 4, 4, has_mins=True),
        PanelFormat("Q5_1", 1, 5, 4, has_mins=True),
        PanelFormat("IQ4_NL", 1, 4, 2),
        PanelFormat("Q2_K", 8, 2, 20, has_mins=True),
        PanelFormat("Q3_K", 8, 3, 18, centre=4),
        PanelFormat("Q4_K", 8, 4, 16, has_mins=True),
        PanelFormat("Q5_K", 8, 5, 16, has_mins=True),
        PanelFormat("Q6_K", 8, 6, 18, centre=32),
        PanelFormat("IQ4_XS", 8, 4, 10),
    )
}


@dataclass(frozen=True, eq=False)
class HostStack:
    """One matrix of each of a layer's experts, in host memory."""

    format: PanelFormat
    rows: int  # of one expert
    columns: int
    # These are views of the matrix's memory as [run, expert, word]: the stripes, and then any headers.
    runs: tuple[NDArray[np.float32], ...]

    @property
    def expert_bytes(self) -> int:
        return sum(run[:, 0].nbytes for run in self.runs)


def host_stack(matrix: PanelMatrix, experts: int, lanes: int) -> HostStack | None:
    """Returns None for a type that has no kernel, or for experts that do not fill the stripes evenly."""
    panel_format, rows = FORMATS.get(matrix.type), matrix.rows // experts
    if panel_format is None or rows % PART_COLUMNS:
        return None
    blocks = matrix.columns // (panel_format.parts * PART_COLUMNS)
    words = matrix.memory.view(np.float32)  # The CPU's threads copy floats, and keep their bits.
    if panel_format.parts == 1:
        if rows // lanes * blocks % STRIPES:
            return None
        return HostStack(panel_format, rows, matrix.columns, (words.reshape(STRIPES, experts, -1),))
    codes, headers = np.split(words, [matrix.rows * matrix.columns * panel_format.code_bits // 32])
    runs = codes.reshape(STRIPES, experts, -1), headers.reshape(1, experts, -1)
    return HostStack(panel_format, rows, matrix.columns, runs)
