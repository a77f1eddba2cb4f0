"""Finds each expert's bytes in a matrix that the CPU backend has loaded.

A panel is as many rows as a vector has lanes, and is a run of blocks. Blocks of under 256 columns are dealt
out whole to four stripes of memory. A block of 256 columns has two of its eight parts in each stripe, and the
blocks' headers follow the stripes. So an expert has one range in each of those runs, and the ranges of some
experts, laid side by side, are a smaller stack in the same layout.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from layerline_shard.backends.cpu.panel_matrix import PanelMatrix
from layerline_shard.backends.cuda.streaming.formats import FORMATS, PART_COLUMNS, PanelFormat

_STRIPES = 4


@dataclass(frozen=True, eq=False)
class HostStack:
    """One matrix of each of a layer's experts, in host memory."""

    format: PanelFormat
    rows: int  # of one expert
    columns: int
    # These are views of the matrix's memory as [stripe, expert, word], for the codes and for any headers.
    runs: tuple[NDArray[np.float32], ...]
    level_table: Tensor  # on the GPU

    @property
    def expert_bytes(self) -> int:
        return sum(run[:, 0].nbytes for run in self.runs)


def is_streamable(matrix: PanelMatrix, experts: int, lanes: int) -> bool:
    """Whether the type has kernels, and every expert starts a panel in the first stripe."""
    if matrix.type not in FORMATS or matrix.rows // experts % PART_COLUMNS:
        return False
    arithmetic = FORMATS[matrix.type].arithmetic
    blocks = matrix.rows // experts // lanes * (matrix.columns // arithmetic.block_columns)
    return arithmetic.parts == 8 or blocks % _STRIPES == 0


def host_stack(matrix: PanelMatrix, experts: int, level_table: Tensor) -> HostStack:
    panel_format = FORMATS[matrix.type]
    words = matrix.memory.view(np.float32)  # The CPU's threads copy floats, and keep their bits.
    if panel_format.arithmetic.parts == 8:
        code_bytes = matrix.rows * matrix.columns // PART_COLUMNS * panel_format.part_bytes
        codes, headers = np.split(words, [code_bytes // words.itemsize])
        runs = [codes.reshape(_STRIPES, experts, -1), headers.reshape(1, experts, -1)]
    else:
        runs = [words.reshape(_STRIPES, experts, -1)]
    return HostStack(panel_format, matrix.rows // experts, matrix.columns, tuple(runs), level_table)
