"""Runs one layer's experts on the GPU, while their weights pass through it."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.features import Activation
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.cuda.kernels import cpu_rows
from layerline_shard.backends.cuda.kernels.cpu_products import multiply_as_cpu
from layerline_shard.backends.cuda.launcher import Launcher, ceil_div
from layerline_shard.backends.cuda.streaming.panels import (
    PART_COLUMNS,
    HostStack,
    InstructionSet,
    PanelFormat,
)
from layerline_shard.backends.cuda.streaming.uploads import Uploader
from layerline_shard.backends.device_copies import make_current, to_device, to_host
from layerline_shard.backends.interface import FeedForward, Linear

_TILE_PLACES, _TILE_ROWS = 64, 64
_ROWS_A_PROGRAM, _PARTS_A_PROGRAM = 16, 64
_WARPS = 8


class Quantized(NamedTuple):
    """Rows of activations in the form that the CPU gives them for one size of block."""

    codes: Tensor
    steps: Tensor
    scales: Tensor
    outliers: Tensor  # 1 for each row whose remainder is multiplied too


class Places(NamedTuple):
    """The tokens' choices, grouped by expert. A place is one token's use of one expert."""

    experts: NDArray[np.int64]  # those that some token chose, in order
    first_tiles: list[int]  # for each of those, and then the number of tiles
    tiles: Tensor
    tokens: Tensor  # for each place
    of_choices: Tensor  # each choice's place


@dataclass(frozen=True, eq=False)
class StreamedExperts:
    """One layer's experts. Their matrices stay in host memory, and their biases and scales are on the GPU."""

    launch: Launcher
    host: NativeBackend  # whose threads fill the pinned buffers
    cpu: InstructionSet
    copy_stream: Any
    piece_bytes: int
    mlps: FeedForward[HostStack]
    count: int
    bytes_per_weight: float

    def run(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Returns what the host's `add_experts` adds to zeros for `x`, which is already normalised.

        It waits for `chosen`, so it cannot be part of a graph, and it uses the host's threads.
        """
        launch, mlps = self.launch, self.mlps
        make_current(launch.device)
        places = _group(to_host(chosen), self.count, launch.device)
        uploader = Uploader(launch, self.host, self.copy_stream, self.piece_bytes)
        inner = quantize(launch, self.cpu, self._gated(x, places, uploader), mlps.down.matrix.format.parts)
        each_place = torch.arange(len(places.tokens), dtype=torch.int32, device=launch.device)
        outputs = self._multiply(inner, each_place, mlps.down, places, uploader)
        return sum_experts(launch, self.cpu, outputs, places.of_choices, weights.contiguous())

    def _gated(self, x: Tensor, places: Places, uploader: Uploader) -> Tensor:
        mlps, in_blocks_of = self.mlps, cache(lambda parts: quantize(self.launch, self.cpu, x, parts))

        def product(linear: Linear[HostStack]) -> Tensor:
            return self._multiply(
                in_blocks_of(linear.matrix.format.parts), places.tokens, linear, places, uploader
            )

        ups = product(mlps.up)
        activate(
            self.launch, self.cpu, product(mlps.gate) if mlps.gate else ups, ups, mlps.activation, mlps.limits
        )
        return ups

    def _multiply(
        self, x: Quantized, sources: Tensor, linear: Linear[HostStack], places: Places, uploader: Uploader
    ) -> Tensor:
        out = self.launch.empty(len(sources), linear.matrix.rows)
        for slots, panels in uploader.pieces(linear.matrix, places.experts):
            _multiply_piece(self.launch, self.cpu, x, sources, linear, places, slots, panels, out)
        return out


def _group(chosen: NDArray[np.int32], count: int, device: torch.device) -> Places:
    if chosen.min() < 0 or chosen.max() >= count:
        raise ValueError("there is no such expert")
    choices = np.argsort(chosen.astype(np.min_scalar_type(count)), axis=None, kind="stable")
    of_choices = np.empty_like(choices)
    of_choices[choices] = np.arange(len(choices))
    sizes = np.bincount(chosen.ravel())
    experts = np.flatnonzero(sizes)
    ends, tile_counts = np.cumsum(sizes)[experts], -(-sizes[experts] // _TILE_PLACES)
    first_tiles = np.concatenate([[0], np.cumsum(tile_counts)])
    slots = np.repeat(np.arange(len(experts)), tile_counts)
    firsts = (ends - sizes[experts])[slots] + (np.arange(len(slots)) - first_tiles[slots]) * _TILE_PLACES
    tables = (
        np.stack([experts[slots], slots, firsts, ends[slots] - 1], 1),
        choices // chosen.shape[1],
        of_choices,
    )
    tiles, tokens, places = (to_device(table.astype(np.int32), device) for table in tables)
    return Places(experts, first_tiles.tolist(), tiles, tokens, places)


def quantize(launch: Launcher, cpu: InstructionSet, x: Tensor, block_parts: int) -> Quantized:
    rows, parts = len(x), x.shape[1] // PART_COLUMNS
    held_rows = rows if block_parts == 1 else 2 * rows
    out = Quantized(
        launch.empty(held_rows, x.shape[1], dtype=torch.int8),
        launch.empty(held_rows, parts, dtype=torch.int8),
        launch.empty(held_rows, parts),
        launch.empty(rows, dtype=torch.int8),
    )
    source, programs = (x, x.stride(0), rows, parts), ceil_div(rows, _ROWS_A_PROGRAM)
    constants = {"ROWS": _ROWS_A_PROGRAM, "num_warps": _WARPS}
    grid = programs, ceil_div(parts, 8)
    launch(cpu_rows.quantize_as_cpu, grid, *source, *out[:3], PARTS=block_parts, **constants)
    if block_parts > 1:
        launch(cpu_rows.find_outliers, (programs,), *source, out.outliers, LANES=cpu.lanes, **constants)
    return out


def _multiply_piece(
    launch: Launcher,
    cpu: InstructionSet,
    x: Quantized,
    sources: Tensor,
    linear: Linear[HostStack],
    places: Places,
    slots: range,
    panels: Tensor,
    out: Tensor,
) -> None:
    stack, first_tile = linear.matrix, places.first_tiles[slots.start]
    launch(
        multiply_as_cpu,
        (places.first_tiles[slots.stop] - first_tile, ceil_div(stack.rows, _TILE_ROWS)),
        *x,
        len(x.outliers),
        stack.columns // PART_COLUMNS,
        sources,
        places.tiles,
        first_tile,
        panels,
        slots.start,
        len(slots),
        stack.rows,
        *launch.optional(linear.scale),
        *launch.optional(linear.bias),
        out,
        FORMAT=stack.format,
        CPU=cpu,
        PLACES=_TILE_PLACES,
        ROWS=_TILE_ROWS,
        num_warps=_WARPS,
    )


def activate(
    launch: Launcher,
    cpu: InstructionSet,
    gates: Tensor,
    ups: Tensor,
    activation: Activation,
    limits: tuple[float, float],
) -> None:
    """Replaces `ups` with the activation's result."""
    parts = ups.numel() // PART_COLUMNS
    arguments = gates, ups, parts, int(activation), *map(float, limits)
    constants = {"FUSED": cpu.fused, "PARTS": _PARTS_A_PROGRAM, "num_warps": _WARPS}
    launch(cpu_rows.activate_as_cpu, (ceil_div(parts, _PARTS_A_PROGRAM),), *arguments, **constants)


def sum_experts(
    launch: Launcher, cpu: InstructionSet, outputs: Tensor, places: Tensor, weights: Tensor
) -> Tensor:
    (rows, used), parts = weights.shape, outputs.shape[1] // PART_COLUMNS
    out, grid = launch.empty(rows, outputs.shape[1]), (ceil_div(rows, _ROWS_A_PROGRAM), ceil_div(parts, 8))
    constants = {"FUSED": cpu.fused, "ROWS": _ROWS_A_PROGRAM, "num_warps": _WARPS}
    launch(cpu_rows.sum_experts_as_cpu, grid, outputs, places, weights, rows, used, parts, out, **constants)
    return out


def compile_streaming(launch: Launcher, cpu: InstructionSet, panel_format: PanelFormat) -> None:
    """Compiles every kernel that experts of this type need, without any weights."""
    launch, columns = launch.compiling(), panel_format.parts * PART_COLUMNS
    x, integers = launch.empty(1, columns), launch.no_integers
    stack = Linear(HostStack(panel_format, PART_COLUMNS, columns, ()))
    places = Places(np.zeros(1, np.int64), [0, 1], integers, integers, integers)
    quantized = quantize(launch, cpu, x, panel_format.parts)
    _multiply_piece(launch, cpu, quantized, integers, stack, places, range(1), launch.no_bytes, x)
    activate(launch, cpu, x, x, Activation.SILU, (0.0, 0.0))
    sum_experts(launch, cpu, x, integers, x)
