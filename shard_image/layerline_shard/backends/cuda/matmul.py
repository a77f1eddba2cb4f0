"""Launches the matrix products."""

from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from layerline.models.features import Activation
from layerline_shard.backends.cuda import small_ops
from layerline_shard.backends.cuda.experts import ExpertChoice
from layerline_shard.backends.cuda.kernels import activations, matmul
from layerline_shard.backends.cuda.launcher import Launcher, ceil_div
from layerline_shard.backends.cuda.product_tiles import (
    BLOCK_COLUMNS,
    Tile,
    choose_tile,
    dialect,
    keeps_busy,
    part_blocks,
    register_limit,
    tiles_for,
)
from layerline_shard.backends.cuda.weight_layouts import GROUP_COLUMNS, PANEL_ROWS, Layout, Matrix
from layerline_shard.backends.interface import FeedForward, Linear, Norm

STORE: int = matmul.STORE.value
ADD: int = matmul.ADD.value
_MATRICES_AT_ONCE = 3
_HELD_GROUPS: int = activations.BLOCK_GROUPS.value + activations.SUM_GROUPS.value  # for each block


class Operand:
    """Rows of activations and their optional norm, which the first product that needs them quantises.

    The rows may be some of wider rows' columns. Without `choice`, they use a stack's matrices in turn. With
    it, they are either its tokens' rows or its slots'.
    """

    def __init__(
        self, launch: Launcher, x: Tensor, norm: Norm | None = None, choice: ExpertChoice | None = None
    ) -> None:
        if x.stride(1) != 1 and x.shape[1] > 1:
            raise ValueError("the columns of a product's input must be contiguous")
        if norm and norm.weight.numel() != x.shape[1]:
            raise ValueError("the norm does not match its input")
        self._launch, self._x, self._choice = launch, _aligned(launch, x), choice
        self._norm = norm and Norm(_aligned(launch, norm.weight.view(1, -1)), norm.epsilon)
        self._slots = choice.chosen.numel() if choice else len(x)
        self._quantized: dict[torch.dtype, tuple[Tensor, Tensor, bool]] = {}

    def project(
        self, linears: Sequence[Linear[Matrix]], mixable: Collection[tuple[Layout, Layout]] = ()
    ) -> Tensor:
        """Returns the products side by side. Two layouts share a launch if they are among the `mixable`."""
        *columns, width = accumulate((linear.matrix.rows for linear in linears), initial=0)
        out = self._launch.empty(self._slots, width)
        for some in _launches([linear.matrix.layout for linear in linears], mixable):
            self.multiply([linears[i] for i in some], [columns[i] for i in some], out)
        return out

    def gate(self, mlp: FeedForward[Matrix]) -> Tensor:
        """Returns the input of the MLP's down projection."""
        gate, up = mlp.gate, mlp.up
        if gate and gate.matrix.rows != up.matrix.rows:
            raise ValueError("the gate does not match the up projection")
        if gate and gate.matrix.layout != up.matrix.layout:
            return small_ops.activate(self._launch, self.project([gate, up]), mlp.activation, mlp.limits)
        if (gate is None) != (mlp.activation == Activation.RELU_SQUARED):
            raise ValueError("only the squared ReLU needs no gate")
        out, linears = self._launch.empty(self._slots, up.matrix.rows), [gate, up] if gate else [up]
        self.multiply(linears, [0] * len(linears), out, int(mlp.activation), mlp.limits)
        return out

    def multiply(
        self,
        linears: Sequence[Linear[Matrix]],
        columns: Sequence[int],
        out: Tensor,
        epilogue: int = STORE,
        limits: tuple[float, float] = (0, 0),
        tile: Tile | None = None,
    ) -> None:
        """Launches up to three products, each into `out` from its column on. Equal layouts come together.

        `epilogue` is STORE, ADD or an `Activation`, for which two linears are the gate and up.
        """
        self._check(linears, columns, out)
        if not self._slots:
            return
        launch, matrices = self._launch, [linear.matrix for linear in linears]
        first, last = matrices[0], matrices[-1]
        layouts = [matrix.layout for matrix in matrices]
        results = self._slots * sum(matrix.rows for matrix in matrices)
        tile = tile or choose_tile(launch, layouts, *self._tokens_and_usual_slots(first.count), results)
        slot_tiles, choosing = self._slot_tiles(tile, first.count)
        if epilogue >= 0 and len(linears) == 2:
            row_tiles = [_row_tiles(first, tile.rows // 2)]
        else:
            row_tiles = [_row_tiles(matrix, tile.rows) for matrix in matrices]
        blocks, tiles = part_blocks(first.layout, first.columns), slot_tiles * sum(row_tiles)
        is_whole = tile.for_prefill or keeps_busy(launch, tile, tiles)
        parts = 1 if is_whole else ceil_div(first.columns, blocks * BLOCK_COLUMNS)
        launch(
            matmul.multiply,
            (slot_tiles, sum(row_tiles), parts),
            *self._input(layouts),
            *_matrix_arguments(launch, linears, columns),
            *(*row_tiles, 1)[:2],
            layouts.count(first.layout),
            first.codebook,
            last.codebook,
            *choosing,
            blocks,
            launch.empty(tiles * parts if parts > 1 else 0, tile.slots, tile.rows),
            launch.counters,
            out,
            out.stride(0),
            epilogue,
            *map(float, limits),
            LAYOUT=first.layout,
            OTHER=last.layout,
            PAIRS=tile.rows // matmul.PAIR.value,
            WARPS=tile.warps,
            SLOTS=tile.slots,
            STAGES=tile.stages,
            FOR_PREFILL=tile.for_prefill,
            DIALECT=dialect(launch.architecture, launch.device.type != "cpu"),
            num_warps=tile.warps,
            num_stages=1,  # for the other loops
            **register_limit(launch.architecture),
        )

    def _check(self, linears: Sequence[Linear[Matrix]], columns: Sequence[int], out: Tensor) -> None:
        """On a GPU a wrong shape would go unnoticed, or end the process."""
        count = self._choice.experts if self._choice else linears[0].matrix.count
        for linear, column in zip(linears, columns, strict=True):
            matrix = linear.matrix
            fits = len(out) == self._slots and column + matrix.rows <= out.shape[1] and out.stride(1) == 1
            if not fits or (matrix.count, matrix.columns) != (count, self._x.shape[1]):
                raise ValueError("the matrix does not match its input or its output")
            if linear.scale is not None and len(linear.scale) != count:
                raise ValueError("a scale does not match its matrix")
            if linear.bias is not None and linear.bias.numel() != count * matrix.rows:
                raise ValueError("a bias does not match its matrix")

    def _tokens_and_usual_slots(self, count: int) -> tuple[int, int]:
        """The second is how many slots a matrix should have room for. Tokens choose experts unevenly."""
        tokens = len(self._choice.chosen) if self._choice else self._slots // count
        return tokens, min(tokens, ceil_div(3 * self._slots, 2 * count))

    def _slot_tiles(self, tile: Tile, count: int) -> tuple[int, tuple[Any, ...]]:
        """Returns the number of tiles of slots, and the arguments from which a program finds its own."""
        choice, matrices, members = self._choice, self._launch.no_integers, self._launch.no_integers
        if not choice:
            tiles, choosing = count * ceil_div(self._slots // count, tile.slots), matmul.IN_TURN
        elif len(choice.chosen) == 1:  # One token's slots share no expert.
            tiles, choosing, matrices = self._slots, matmul.BY_SLOT, choice.chosen
        else:
            matrices, members = choice.tiles(tile.slots)
            tiles, choosing = len(matrices), matmul.LISTED
        return tiles, (choosing.value, count, self._slots, self._slots // len(self._x), matrices, members)

    def _input(self, layouts: Sequence[Layout]) -> tuple[Any, ...]:
        """Returns the arguments for the activations, with the tasks of quantising them if it is not done."""
        launch, x, norm = self._launch, self._x, self._norm
        kind = torch.float16 if layouts[0].element else torch.int8
        with_sums, tasks = any(layout.factor_bits == 12 for layout in layouts), 0
        if kind not in self._quantized or with_sums > self._quantized[kind][2]:
            blocks, each = ceil_div(x.shape[1], BLOCK_COLUMNS), activations.TASK_BLOCKS.value
            tasks = len(x) * ceil_div(blocks, each) if norm else ceil_div(len(x) * blocks, each)
            codes = launch.empty(blocks * _HELD_GROUPS, len(x), GROUP_COLUMNS, dtype=kind)
            self._quantized[kind] = codes, launch.empty(*codes.shape[:2]), with_sums
        normed = *launch.optional(norm.weight if norm else None), float(norm.epsilon if norm else 0)
        return (
            launch.tickets,
            tasks,
            x,
            x.stride(0),
            *x.shape,
            *normed,
            *self._quantized[kind][:2],
            int(with_sums),
        )


def compile_product(launch: Launcher, matrices: Sequence[Matrix]) -> None:
    """Compiles every variant that any number of tokens could need to multiply by these in one launch."""
    launch, columns = launch.compiling(), BLOCK_COLUMNS
    linears = [Linear(Matrix(matrix.layout, matrix.held, 1, 1, columns)) for matrix in matrices]
    for tile in tiles_for(launch.architecture, [matrix.layout for matrix in matrices]):
        operand = Operand(launch, launch.empty(1, columns))
        operand.multiply(linears, [0] * len(linears), launch.empty(1, 1), tile=tile)


def compile_mixed_products(launch: Launcher, linears: Sequence[Linear[Matrix]]) -> set[tuple[Layout, Layout]]:
    """Compiles a product for the first two quantised layouts of `linears`, and returns that pair if any."""
    by_layout = {
        linear.matrix.layout: linear.matrix for linear in linears if not linear.matrix.layout.element
    }
    if len(by_layout) < 2 or launch.architecture.is_rdna:
        return set()
    first, second = list(by_layout.values())[:2]
    compile_product(launch, [first, second])
    return {(first.layout, second.layout)}


def _launches(layouts: Sequence[Layout], mixable: Collection[tuple[Layout, Layout]]) -> list[list[int]]:
    """Returns the indices of the matrices that each launch takes."""
    launches: list[list[int]] = []
    for index in sorted(range(len(layouts)), key=lambda index: layouts.index(layouts[index])):
        for some in launches:
            first, last, own = layouts[some[0]], layouts[some[-1]], layouts[index]
            if len(some) < _MATRICES_AT_ONCE and (own == last or (first == last and (first, own) in mixable)):
                some.append(index)
                break
        else:
            launches.append([index])
    return launches


def _matrix_arguments(
    launch: Launcher, linears: Sequence[Linear[Matrix]], columns: Sequence[int]
) -> list[Any]:
    """Returns the arguments for three matrices, which repeat the last if there are fewer."""
    arguments: list[Any] = []
    present = 0
    for place in range(_MATRICES_AT_ONCE):
        index = min(place, len(linears) - 1)
        linear = linears[index]
        (scale, scaled), (bias, biased) = launch.optional(linear.scale), launch.optional(linear.bias)
        arguments += linear.matrix.held, linear.matrix.rows, scale, bias, columns[index]
        present |= (scaled | biased << 1) << 2 * place
    return [*arguments, present]


def _aligned(launch: Launcher, x: Tensor) -> Tensor:
    """Returns `x`, or a copy if its rows are off the 16-byte bounds that the compiled kernels count on."""
    if x.storage_offset() % 4 == 0 and (x.stride(0) % 4 == 0 or x.shape[1] % GROUP_COLUMNS):
        return x
    copy = launch.empty(*x.shape)
    small_ops.combine(launch, x[:, None], copy[:, None], small_ops.COPY)
    return copy


def _row_tiles(matrix: Matrix, size: int) -> int:
    """Returns how many tiles of `size` rows cover one matrix, which in a stack may start inside a panel."""
    straddles = matrix.count > 1 and matrix.rows % PANEL_ROWS
    return ceil_div(matrix.rows + (PANEL_ROWS - 1 if straddles else 0), size)
