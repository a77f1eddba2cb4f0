"""Launches the matrix products, and chooses the kernel and the tiles for each."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from layerline_shard.backends.cuda.kernels import matmul, moe
from layerline_shard.backends.cuda.launcher import Launcher, ceil_div
from layerline_shard.backends.cuda.weight_layouts import FLOATS, GROUP_COLUMNS, PANEL_ROWS, Matrix
from layerline_shard.backends.interface import Linear, Norm

STORE: int = matmul.STORE.value
ADD: int = matmul.ADD.value
_SUMMED_ROWS = 512
_LISTED_SLOTS = 1024
_MIN_PART_GROUPS = 8
# With this many tokens or fewer, they seldom share an expert, so each uses the matrix-vector kernel.
_UNSHARED_TOKENS = 4


class Tile(NamedTuple):
    """The shape of one program's work in a product on tensor cores."""

    slots: int
    rows: int
    groups: int
    warps: int


# Each of these fits in the 99 KiB of shared memory that the smallest supported card gives a block.
TILES = (Tile(16, 64, 4, 4), Tile(64, 64, 2, 4), Tile(128, 128, 2, 8))


@dataclass(frozen=True)
class MatrixChoice:
    """Says which matrix of a stack each slot, or row of the result, uses. No token uses one twice."""

    launch: Launcher
    chosen: Tensor  # int32, as [token, slot]
    matrices: int

    @cached_property
    def lists(self) -> tuple[Tensor, Tensor]:
        """The slots that use each matrix, and how many they are."""
        tokens, slots = len(self.chosen), self.chosen.numel()
        members = self.launch.empty(self.matrices, tokens, dtype=torch.int32)
        counts = self.launch.empty(self.matrices, dtype=torch.int32)
        arguments = self.chosen, slots, tokens, members, counts
        self.launch(moe.list_members, (self.matrices,), *arguments, SLOTS=_LISTED_SLOTS)
        return members, counts


class Operand:
    """Rows of activations and their optional norm, prepared once for one product or several.

    The rows may be some of wider rows' columns.
    """

    def __init__(self, launch: Launcher, x: Tensor, norm: Norm | None = None) -> None:
        self._launch, self._x = launch, x
        self._norm = *launch.optional(norm.weight if norm else None), float(norm.epsilon if norm else 0)

    def multiply(
        self, linear: Linear[Matrix], out: Tensor, epilogue: int = STORE, choice: MatrixChoice | None = None
    ) -> None:
        """Multiplies the rows by `linear`, or by the matrices that `choice` picks from it, into `out`.

        `epilogue` is STORE, ADD or an `Activation`. With an activation, this product is the `up`, and `out`
        holds the gate if there is one.
        """
        matrix, slots = linear.matrix, choice.chosen.numel() if choice else len(self._x)
        # On a GPU a wrong shape would go unnoticed, or end the process.
        if self._x.shape[1] != matrix.columns or out.shape != (slots, matrix.rows) or out.stride(1) != 1:
            raise ValueError("the matrix does not match its input or its output")
        if linear.scale is not None and len(linear.scale) != matrix.count:
            raise ValueError("a scale does not match its matrix")
        if self._x.stride(1) != 1 and matrix.columns > 1:
            raise ValueError("the columns of a product's input must be contiguous")
        if len(choice.chosen) <= _UNSHARED_TOKENS if choice else slots == 1:
            self._as_vectors(linear, out, int(epilogue), choice)
        else:
            self._in_tiles(linear, out, int(epilogue), choice)

    def _as_vectors(
        self, linear: Linear[Matrix], out: Tensor, epilogue: int, choice: MatrixChoice | None
    ) -> None:
        launch, matrix = self._launch, linear.matrix
        launch(
            matmul.multiply_vector,
            (_row_tiles(matrix, PANEL_ROWS), len(out)),
            self._x,
            self._x.stride(0),
            *self._norm,
            matrix.held,
            matrix.codebook,
            matrix.rows,
            matrix.columns,
            *((choice.chosen, len(out) // len(self._x)) if choice else (launch.no_integers, 0)),
            *launch.optional(linear.scale),
            *launch.optional(linear.bias),
            out,
            out.stride(0),
            epilogue,
            LAYOUT=matrix.layout,
            ROWS=PANEL_ROWS,
            GROUPS=16 if matrix.layout == FLOATS else 64,
            num_warps=8,
        )

    def _in_tiles(
        self, linear: Linear[Matrix], out: Tensor, epilogue: int, choice: MatrixChoice | None
    ) -> None:
        launch, matrix = self._launch, linear.matrix
        tokens, groups = len(choice.chosen if choice else out), ceil_div(matrix.columns, GROUP_COLUMNS)
        # The grid allows each expert twice its even share of tokens. An expert with more loops over its
        # tiles.
        usual = min(tokens, ceil_div(2 * len(out), matrix.count))
        tile = next((tile for tile in TILES if usual <= tile.slots), TILES[-1])
        grid = ceil_div(usual, tile.slots), _row_tiles(matrix, tile.rows)
        # If there are too few tiles to occupy the multiprocessors, they are also split along the columns.
        spare = 2 * launch.processors // (grid[0] * grid[1])
        parts = 1 if choice else max(1, min(spare, groups // _MIN_PART_GROUPS))
        epilogue_arguments = *launch.optional(linear.bias), out, out.stride(0), epilogue
        partial = launch.empty(parts, tokens, matrix.rows) if parts > 1 else None
        launch(
            matmul.multiply_tiles,
            (*grid, matrix.count * parts),
            *self._halves,
            matrix.held,
            matrix.codebook,
            matrix.rows,
            groups,
            *(choice.lists if choice else (launch.no_integers, launch.no_integers)),
            tokens,
            len(out) // len(self._x) if choice else 0,
            parts,
            *launch.optional(linear.scale),
            *(
                epilogue_arguments
                if partial is None
                else (*launch.optional(None), partial, matrix.rows, STORE)
            ),
            LAYOUT=matrix.layout,
            ROWS=tile.rows,
            GROUPS=tile.groups,
            SLOTS=tile.slots,
            num_warps=tile.warps,
            num_stages=2 if matrix.held.dtype == torch.float32 else 3,
        )
        if partial is not None:
            _sum_parts(launch, partial, epilogue_arguments)

    @cached_property
    def _halves(self) -> tuple[Tensor, Tensor]:
        """The normalised rows as float16, and each row's scale."""
        launch, (rows, columns) = self._launch, self._x.shape
        halves = launch.empty(rows, ceil_div(columns, GROUP_COLUMNS) * GROUP_COLUMNS, dtype=torch.float16)
        scales = launch.empty(rows)
        arguments = self._x, self._x.stride(0), *self._norm, columns, halves, scales
        launch(matmul.to_halves, (rows,), *arguments, COLUMNS=4096, num_warps=8)
        return halves, scales


def compile_matmuls(launch: Launcher, matrix: Matrix) -> None:
    """Compiles every variant that any number of tokens could need with a matrix of this type."""
    launch, one = launch.compiling(), Linear(Matrix(matrix.layout, matrix.held, 1, 1, GROUP_COLUMNS))
    for tokens in (1, *(tile.slots for tile in TILES)):
        Operand(launch, launch.empty(tokens, GROUP_COLUMNS)).multiply(one, launch.empty(tokens, 1))
    _sum_parts(launch, launch.empty(2, 1, 1), (*launch.optional(None), launch.empty(1, 1), 1, STORE))
    if matrix.count > 1:
        _ = MatrixChoice(launch, launch.empty(1, 1, dtype=torch.int32), 1).lists


def _sum_parts(
    launch: Launcher, partial: Tensor, epilogue_arguments: tuple[Tensor, int, Tensor, int, int]
) -> None:
    parts, tokens, rows = partial.shape
    grid = tokens, ceil_div(rows, _SUMMED_ROWS)
    launch(matmul.sum_parts, grid, partial, parts, rows, *epilogue_arguments, ROWS=_SUMMED_ROWS)


def _row_tiles(matrix: Matrix, size: int) -> int:
    """Returns how many tiles of `size` rows cover one matrix, which in a stack may start inside a panel."""
    straddles = matrix.count > 1 and matrix.rows % PANEL_ROWS
    return ceil_div(matrix.rows + (PANEL_ROWS - 1 if straddles else 0), size)
