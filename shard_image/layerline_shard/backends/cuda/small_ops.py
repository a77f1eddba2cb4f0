"""Launches the kernels that need no choice of tiles."""

import torch
from torch import Tensor

from layerline.models.features import Activation
from layerline.protocol.model_location import WireType
from layerline.protocol.wire_types import wire_row_bytes
from layerline_shard.backends.cuda.kernels import row_ops, wire
from layerline_shard.backends.cuda.launcher import Launcher, ceil_div
from layerline_shard.backends.cuda.weight_layouts import GROUP_COLUMNS, Matrix
from layerline_shard.backends.interface import Norm

COPY: int = row_ops.COPY.value
ADD: int = row_ops.ADD.value
ZERO: int = row_ops.ZERO.value
_VALUES = 1024  # how many values one program handles
_EMBEDDED_ROWS, _EMBEDDED_BLOCKS = 4, 8
_ANGLES = 128
_NARROW_HEAD = 512  # a program normalises several heads of up to this size


def embed(launch: Launcher, table: Matrix, tokens: Tensor, scale: float) -> Tensor:
    out = launch.empty(len(tokens), table.columns)
    blocks = ceil_div(table.columns, table.layout.block_groups * GROUP_COLUMNS)
    grid = ceil_div(len(tokens), _EMBEDDED_ROWS), ceil_div(blocks, _EMBEDDED_BLOCKS)
    arguments = (
        tokens,
        len(tokens),
        table.held,
        table.codebook,
        table.count * table.rows,
        table.columns,
        float(scale),
        out,
    )
    launch(row_ops.embed, grid, *arguments, LAYOUT=table.layout, ROWS=_EMBEDDED_ROWS, BLOCKS=_EMBEDDED_BLOCKS)
    return out


def rope_cos_sin(
    launch: Launcher, positions: Tensor, frequencies: Tensor, magnitude: float, ratio: int = 1
) -> Tensor:
    out = launch.empty(len(positions), 2 * len(frequencies))
    arguments = positions, len(positions), ratio, frequencies, len(frequencies), float(magnitude), out
    launch(row_ops.rope_cos_sin, (ceil_div(out.numel(), 2 * _ANGLES),), *arguments, ANGLES=_ANGLES)
    return out


def add_normalised(launch: Launcher, residual: Tensor, x: Tensor, norm: Norm) -> None:
    arguments = residual, x, norm.weight, float(norm.epsilon), x.shape[1]
    launch(row_ops.add_normalised, (len(x),), *arguments, COLUMNS=4 * _VALUES, num_warps=8)


def soft_cap(launch: Launcher, x: Tensor, cap: float) -> None:
    launch(row_ops.soft_cap, _grid_for(x), x, x.shape[1], float(cap), COLUMNS=_VALUES)


def query_scales(launch: Launcher, positions: Tensor, period: int, slope: float) -> Tensor:
    out = launch.empty(len(positions), 1)
    arguments = positions, len(positions), period, float(slope), out
    launch(row_ops.query_scales, (ceil_div(len(out), _VALUES),), *arguments, ROWS=_VALUES)
    return out


def combine(launch: Launcher, source: Tensor, target: Tensor, operation: int) -> None:
    """Changes `target` by `source`, which is broadcast. `operation` is COPY, ADD, ZERO or a `Gating`."""
    (tokens, heads, size), strides = target.shape, source.expand_as(target).stride()
    arguments = source, *strides, target, *target.stride()[:2], heads, size, int(operation)
    launch(row_ops.combine, (tokens, ceil_div(heads * size, _VALUES)), *arguments, VALUES=_VALUES)


def normalize(launch: Launcher, x: Tensor, norm: Norm, out: Tensor) -> None:
    (tokens, heads, size), weights = x.shape, norm.weight.numel()
    if out.shape != x.shape or weights not in (size, heads * size):
        raise ValueError("the norm does not match its input or its output")
    narrow = size <= _NARROW_HEAD
    tile_heads, columns = (4, _VALUES // 4) if narrow else (1, 4 * _VALUES)
    launch(
        row_ops.normalize,
        (tokens, ceil_div(heads, tile_heads)),
        x,
        *x.stride()[:2],
        out,
        *out.stride()[:2],
        norm.weight,
        0 if weights == size else size,
        float(norm.epsilon),
        heads,
        size,
        HEADS=tile_heads,
        COLUMNS=columns,
        num_warps=4 if narrow else 8,
    )


def activate(launch: Launcher, both: Tensor, activation: Activation, limits: tuple[float, float]) -> Tensor:
    """Returns the activation of rows that have the gate and up side by side."""
    out = launch.empty(len(both), both.shape[1] // 2)
    arguments = both, out, out.shape[1], int(activation), *map(float, limits)
    launch(row_ops.activate, _grid_for(out), *arguments, COLUMNS=_VALUES)
    return out


def encode(launch: Launcher, x: Tensor, kind: WireType) -> Tensor:
    data = launch.empty(len(x), wire_row_bytes(kind, x.shape[1]), dtype=torch.uint8)
    options = {"num_warps": 8, "enable_fp_fusion": False}  # fused arithmetic would round unlike a CPU's
    launch(wire.encode, (len(x),), x, x.shape[1], data, data.shape[1], KIND=kind, BLOCKS=64, **options)
    return data


def decode(launch: Launcher, data: Tensor, kind: WireType, out: Tensor) -> None:
    launch(wire.decode, _grid_for(out), data, data.shape[1], out, out.shape[1], KIND=kind, COLUMNS=_VALUES)


def compile_embedding(launch: Launcher, table: Matrix) -> None:
    embed(launch.compiling(), table, launch.empty(1, dtype=torch.int64), 1)


def compile_small_ops(launch: Launcher, wire_type: WireType) -> None:
    """Compiles the small kernels that a layer with these settings needs."""
    launch, x = launch.compiling(), launch.empty(1, 1)
    rope_cos_sin(launch, launch.empty(1, dtype=torch.int32), launch.empty(1, dtype=torch.float64), 1)
    add_normalised(launch, x, x, Norm(x, 1))
    soft_cap(launch, x, 1)
    query_scales(launch, launch.empty(1, dtype=torch.int32), 1, 1)
    combine(launch, x, x[None], COPY)
    for head in (launch.empty(1, 1, 1), launch.empty(1, 1, _NARROW_HEAD + 1)):
        normalize(launch, head, Norm(head, 1), head)
    activate(launch, x, Activation.SITU, (1, 1))
    if wire_type != "f32":
        decode(launch, encode(launch, x, wire_type), wire_type, x)


def _grid_for(x: Tensor) -> tuple[int, int]:
    return len(x), ceil_div(x.shape[1], _VALUES)
