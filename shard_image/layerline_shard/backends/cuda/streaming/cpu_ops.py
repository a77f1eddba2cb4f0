"""Launches the kernels that repeat the CPU's arithmetic."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerline.models.features import Activation
from layerline_shard.backends.cuda.kernels import cpu_rows
from layerline_shard.backends.cuda.kernels.cpu_panels import unpack_panels
from layerline_shard.backends.cuda.kernels.cpu_products import multiply_as_cpu
from layerline_shard.backends.cuda.launcher import Launcher, ceil_div
from layerline_shard.backends.cuda.streaming.formats import (
    PART_COLUMNS,
    Arithmetic,
    InstructionSet,
    PanelFormat,
)
from layerline_shard.backends.cuda.streaming.host_stack import HostStack
from layerline_shard.backends.cuda.streaming.places import TILE_PLACES, Places
from layerline_shard.backends.interface import Linear

_TILE_ROWS = 64
_ROWS_A_PROGRAM, _PARTS_A_PROGRAM = 16, 128


class Quantized(NamedTuple):
    """Rows of activations in the form that the CPU gives them for one arithmetic."""

    codes: Tensor
    terms: Tensor  # each group's step and sum
    scales: Tensor
    outliers: Tensor  # 1 for each row whose remainder is multiplied too


class Unpacked(NamedTuple):
    """The matrices of some experts, as `unpack_panels` writes them."""

    levels: Tensor
    factors: Tensor
    scales: Tensor


@dataclass(frozen=True)
class CpuOps:
    """The steps of the CPU's `add_experts` for one instruction set, on the GPU."""

    launch: Launcher
    cpu: InstructionSet

    def compile(self, panel_format: PanelFormat) -> None:
        """Compiles every kernel that experts of this type need, without any weights."""
        ops, columns = replace(self, launch=self.launch.compiling()), panel_format.arithmetic.block_columns
        x, integers = self.launch.empty(1, columns), self.launch.no_integers
        stack = HostStack(panel_format, PART_COLUMNS, columns, (), self.launch.empty(0, dtype=torch.int8))
        places = Places(np.zeros(1, np.int64), [0, 1], integers, integers, integers)
        quantized, weights = (
            ops.quantize(x, panel_format.arithmetic),
            ops.unpack(stack, 1, self.launch.no_bytes),
        )
        ops.multiply(quantized, integers, Linear(stack), weights, places, range(1), x)
        ops.activate(x, x, Activation.SILU, (0.0, 0.0))
        ops.sum_experts(x, integers, x)

    def quantize(self, x: Tensor, arithmetic: Arithmetic) -> Quantized:
        launch, (rows, columns) = self.launch, x.shape
        held_rows, blocks = rows if arithmetic.parts == 1 else 2 * rows, columns // arithmetic.block_columns
        codes, scales = launch.empty(held_rows, columns, dtype=torch.int8), launch.empty(held_rows, blocks)
        terms = launch.empty(held_rows, columns // arithmetic.group_columns, dtype=torch.int32)
        outliers, each = launch.empty(rows, dtype=torch.int32), _PARTS_A_PROGRAM // arithmetic.parts
        launch(
            cpu_rows.quantize_as_cpu,
            (ceil_div(rows * blocks, each),),
            *(x, x.stride(0), rows, blocks, codes, terms, scales),
            ARITHMETIC=arithmetic._replace(has_mins=False),
            BLOCKS=each,
            num_warps=8,
        )
        if arithmetic.parts > 1:
            arguments = x, x.stride(0), rows, columns // PART_COLUMNS, outliers
            grid = (ceil_div(rows, _ROWS_A_PROGRAM),)
            launch(cpu_rows.find_outliers, grid, *arguments, LANES=self.cpu.lanes, ROWS=_ROWS_A_PROGRAM)
        return Quantized(codes, terms, scales, outliers)

    def unpack(self, stack: HostStack, experts: int, panels: Tensor) -> Unpacked:
        """Unpacks `panels`, which hold so many of the stack's experts."""
        launch, arithmetic, rows = self.launch, stack.format.arithmetic, experts * stack.rows
        groups = 0 if arithmetic.form == "narrow" else stack.columns // arithmetic.group_columns
        blocks = 0 if arithmetic.form == "level" else stack.columns // arithmetic.block_columns
        out = Unpacked(  # The product's last tile may read past the last row.
            launch.empty(rows + -stack.rows % _TILE_ROWS, stack.columns, dtype=torch.int8),
            launch.empty(groups * rows + _TILE_ROWS, dtype=torch.int32),
            launch.empty(blocks * (1 + arithmetic.has_mins) * rows + _TILE_ROWS),
        )
        tiles, parts = rows // PART_COLUMNS, stack.columns // PART_COLUMNS
        constants = {"FORMAT": stack.format._replace(levels=()), "LANES": self.cpu.lanes, "num_warps": 8}
        launch(
            unpack_panels,
            (tiles, ceil_div(parts, 8)),
            panels,
            stack.level_table,
            tiles,
            parts,
            *out,
            **constants,
        )
        return out

    def multiply(
        self,
        x: Quantized,
        sources: Tensor,
        linear: Linear[HostStack],
        weights: Unpacked,
        places: Places,
        slots: range,
        out: Tensor,
    ) -> None:
        """Writes the rows of `out` for the places of `slots`, whose experts are in `weights`."""
        stack, first_tile = linear.matrix, places.first_tiles[slots.start]
        rows = self._tile_rows(stack.format.arithmetic)
        self.launch(
            multiply_as_cpu,
            (places.first_tiles[slots.stop] - first_tile, ceil_div(stack.rows, rows)),
            *(*x, len(x.outliers), sources, places.tiles, first_tile),
            *(*weights, slots.start, len(slots), stack.rows // PART_COLUMNS, stack.columns // PART_COLUMNS),
            *self.launch.optional(linear.scale),
            *self.launch.optional(linear.bias),
            out,
            ARITHMETIC=stack.format.arithmetic,
            FUSED=self.cpu.fused,
            PLACES=TILE_PLACES,
            ROWS=rows,
            **self.launch.architecture.register_limit(),
        )

    def _tile_rows(self, arithmetic: Arithmetic) -> int:
        """Returns as many as the registers hold. Long blocks need more of those, and so do Radeon cards."""
        card = self.launch.architecture
        on_radeon = card.is_amd and card.warp_size == 32
        return _TILE_ROWS >> (arithmetic.parts == 8) >> (on_radeon and arithmetic.parts > 1)

    def activate(
        self, gates: Tensor, ups: Tensor, activation: Activation, limits: tuple[float, float]
    ) -> None:
        """Replaces `ups` with the activation's result."""
        parts = ups.numel() // PART_COLUMNS
        self.launch(
            cpu_rows.activate_as_cpu,
            (ceil_div(parts, _PARTS_A_PROGRAM),),
            *(gates, ups, parts, int(activation), *map(float, limits)),
            FUSED=self.cpu.fused,
            PARTS=_PARTS_A_PROGRAM,
            num_warps=8,
        )

    def sum_experts(self, outputs: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        """Returns each token's weighted sum of the `outputs` at its `places`."""
        (rows, used), parts = weights.shape, outputs.shape[1] // PART_COLUMNS
        out = self.launch.empty(rows, outputs.shape[1])
        self.launch(
            cpu_rows.sum_experts_as_cpu,
            (ceil_div(rows, _ROWS_A_PROGRAM), ceil_div(parts, 8)),
            *(outputs, places, weights, rows, used, parts, out),
            FUSED=self.cpu.fused,
            ROWS=_ROWS_A_PROGRAM,
            num_warps=8,
        )
        return out
