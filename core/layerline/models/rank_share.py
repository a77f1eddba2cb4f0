"""Cuts projections down to the rows or columns that one tensor-parallel rank holds."""

from dataclasses import dataclass, replace

from layerline.models.ggml_types import BLOCK_SIZES
from layerline.models.gguf_header import TensorInfo
from layerline.models.projection import Projection, ProjectionSlice, keep_columns, keep_rows


@dataclass(frozen=True)
class RankShare:
    """The share of `rank` among `ranks`, in whatever they divide equally."""

    rank: int
    ranks: int

    def of(self, count: int, offset: int = 0) -> range:
        """Returns this rank's share of `count` items that start at `offset`."""
        size = count // self.ranks
        return range(offset + self.rank * size, offset + (self.rank + 1) * size)

    def rows(self, whole: Projection, *runs: range) -> Projection:
        """Keeps some runs of rows, from each matrix if it is a stack. By default, it keeps an equal share."""
        return keep_rows(whole, *(runs or [self.of(whole.matrix.shape[-2])]))

    def matrices(self, whole: Projection) -> Projection:
        """Keeps an equal share of a stack's matrices."""
        stack = whole.matrix
        held = replace(stack, shape=(stack.shape[0] // self.ranks, *stack.shape[1:]))
        return replace(
            whole, matrix=held, cut=ProjectionSlice(whole, (self.of(stack.rows),), (range(stack.columns),))
        )

    def columns(self, whole: Projection, *runs: range) -> Projection:
        """Keeps some runs of columns, by default an equal share. Rank 0 keeps the bias."""
        return keep_columns(whole, *(runs or [self.of(whole.matrix.columns)]), bias=self.rank == 0)


def block_values(matrix: TensorInfo) -> int:
    return BLOCK_SIZES[matrix.type][0]


def columns_obstacle(projection: Projection, ranks: int) -> str | None:
    """Returns why `ranks` cannot have equal shares of a projection's columns, or None if they can."""
    matrix = projection.matrix
    if matrix.columns // ranks % block_values(matrix):
        return f"{matrix.name} would be cut inside a {matrix.type.name} block"
    return None
