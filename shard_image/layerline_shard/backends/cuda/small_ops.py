"""Launches the kernels that need no choice of tiles."""

import torch
from torch import Tensor

from layerline.models.features import ExpertRouting
from layerline.protocol.model_location import WireType
from layerline.protocol.wire_types import wire_row_bytes
from layerline_shard.backends.cuda.kernels import moe, row_ops, wire
from layerline_shard.backends.cuda.launcher import Launcher, ceil_div, next_power_of_two
from layerline_shard.backends.cuda.weight_layouts import GROUP_COLUMNS, Matrix
from layerline_shard.backends.interface import Norm

_VALUES = 1024  # how many values one program handles
_EMBEDDED_ROWS, _EMBEDDED_GROUPS = 8, 16
_ANGLES = 128


def embed(launch: Launcher, table: Matrix, tokens: Tensor, scale: float) -> Tensor:
    out = launch.empty(len(tokens), table.columns)
    grid = ceil_div(len(tokens), _EMBEDDED_ROWS), ceil_div(table.columns, _EMBEDDED_GROUPS * GROUP_COLUMNS)
    arguments = tokens, len(tokens), table.held, table.count * table.rows, table.columns, float(scale), out
    launch(row_ops.embed, grid, *arguments, LAYOUT=table.layout, ROWS=_EMBEDDED_ROWS, GROUPS=_EMBEDDED_GROUPS)
    return out


def rope_cos_sin(launch: Launcher, positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
    out = launch.empty(len(positions), 2 * len(frequencies))
    arguments = positions, len(positions), frequencies, len(frequencies), float(magnitude), out
    launch(row_ops.rope_cos_sin, (ceil_div(out.numel(), 2 * _ANGLES),), *arguments, ANGLES=_ANGLES)
    return out


def add_normalised(launch: Launcher, residual: Tensor, x: Tensor, norm: Norm) -> None:
    arguments = residual, x, norm.weight, float(norm.epsilon), x.shape[1]
    launch(row_ops.add_normalised, (len(x),), *arguments, COLUMNS=4 * _VALUES, num_warps=8)


def soft_cap(launch: Launcher, x: Tensor, cap: float) -> None:
    launch(row_ops.soft_cap, _grid_for(x), x, x.shape[1], float(cap), COLUMNS=_VALUES)


def copy(launch: Launcher, source: Tensor, target: Tensor) -> None:
    tokens, heads, size = target.shape
    arguments = source, *source.stride()[:2], target, *target.stride()[:2], heads, size
    launch(row_ops.copy, (tokens, ceil_div(heads * size, _VALUES)), *arguments, VALUES=_VALUES)


def route(
    launch: Launcher, logits: Tensor, routing: ExpertRouting, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    chosen = launch.empty(len(logits), routing.used, dtype=torch.int32)
    weights = launch.empty(len(logits), routing.used)
    launch(
        moe.route,
        (len(logits),),
        logits,
        *launch.optional(bias),
        routing.experts,
        routing.used,
        int(routing.sigmoid),
        int(routing.normalize),
        float(routing.scale),
        routing.groups,
        routing.groups_used,
        routing.group_best,
        chosen,
        weights,
        EXPERTS=next_power_of_two(max(routing.experts, 32)),
        num_warps=1,
    )
    return chosen, weights


def choose_every_matrix(launch: Launcher, tokens: int, matrices: int) -> Tensor:
    """Returns the choice in which each token uses every matrix of a stack."""
    chosen, slots = launch.empty(tokens, matrices, dtype=torch.int32), tokens * matrices
    launch(moe.choose_every_matrix, (ceil_div(slots, _VALUES),), chosen, slots, matrices, SLOTS=_VALUES)
    return chosen


def add_expert_outputs(launch: Launcher, residual: Tensor, outputs: Tensor, weights: Tensor) -> None:
    arguments = residual, outputs, weights, weights.shape[1], residual.shape[1]
    launch(moe.add_expert_outputs, _grid_for(residual), *arguments, COLUMNS=_VALUES)


def encode(launch: Launcher, x: Tensor, kind: WireType) -> Tensor:
    data = launch.empty(len(x), wire_row_bytes(kind, x.shape[1]), dtype=torch.uint8)
    options = {"num_warps": 8, "enable_fp_fusion": False}  # fused arithmetic would round unlike a CPU's
    launch(wire.encode, (len(x),), x, x.shape[1], data, data.shape[1], KIND=kind, BLOCKS=64, **options)
    return data


def decode(launch: Launcher, data: Tensor, kind: WireType, out: Tensor) -> None:
    launch(wire.decode, _grid_for(out), data, data.shape[1], out, out.shape[1], KIND=kind, COLUMNS=_VALUES)


def compile_embedding(launch: Launcher, table: Matrix) -> None:
    embed(launch.compiling(), table, launch.empty(1, dtype=torch.int64), 1)


def compile_small_ops(launch: Launcher, routing: ExpertRouting | None, wire_type: WireType) -> None:
    """Compiles the small kernels that a layer with these settings needs."""
    launch, x = launch.compiling(), launch.empty(1, 1)
    rope_cos_sin(launch, launch.empty(1, dtype=torch.int32), launch.empty(1, dtype=torch.float64), 1)
    add_normalised(launch, x, x, Norm(x, 1))
    soft_cap(launch, x, 1)
    copy(launch, x[None], x[None])
    choose_every_matrix(launch, 1, 1)
    if routing:
        add_expert_outputs(launch, x, x, route(launch, x, routing, None)[1])
    if wire_type != "f32":
        decode(launch, encode(launch, x, wire_type), wire_type, x)


def _grid_for(x: Tensor) -> tuple[int, int]:
    return len(x), ceil_div(x.shape[1], _VALUES)
