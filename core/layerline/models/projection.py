"""A matrix as a shard holds it, which may be put together or cut out of the file's tensors."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate

from layerline.models.gguf_header import TensorInfo


@dataclass(frozen=True)
class Projection:
    """A matrix, or a stack of them with one for each expert or head, as a shard holds it."""

    matrix: TensorInfo
    bias: TensorInfo | None = None
    parts: tuple[TensorInfo, ...] = ()  # runs of its rows, if the file does not keep them together
    stride: int = 0  # if set, `parts` has only the first, and the next starts so many bytes after each
    among: TensorInfo | None = None  # the tensor in which the parts alternate with other projections'
    transposed: bool = False  # each part must be transposed, and is then float16
    # If this is set, `matrix` is only one rank's part, which is read out of the whole projection.
    cut: "ProjectionSlice | None" = None
    scale: TensorInfo | None = None  # a factor for each matrix's products, which applies before the bias

    def all_parts(self) -> tuple[TensorInfo, ...]:
        """Returns where each run of rows is in the file, or nothing if they lie together."""
        if not self.stride:
            return self.parts
        (first,) = self.parts
        count = math.prod(self.matrix.shape) // math.prod(first.shape)
        return tuple(replace(first, offset=first.offset + i * self.stride) for i in range(count))


@dataclass(frozen=True)
class ProjectionSlice:
    """The rows and columns of a projection that one tensor-parallel rank holds."""

    whole: Projection
    rows: tuple[range, ...]  # ascending, and counted through the whole stack
    columns: tuple[range, ...]  # ascending, and whole blocks


def rows_of(matrix: TensorInfo, start: int, count: int) -> TensorInfo:
    """Returns some consecutive rows of a matrix as a tensor of their own."""
    return replace(matrix, shape=(count, matrix.columns), offset=matrix.offset + start * matrix.row_bytes)


def flattened(tensor: TensorInfo) -> TensorInfo:
    return replace(tensor, shape=(tensor.rows * tensor.columns,))


def consecutive(whole: Projection, *widths: int) -> tuple[Projection, ...]:
    """Takes runs of these widths from the first rows of a matrix without a bias."""
    return tuple(
        Projection(rows_of(whole.matrix, first, width), scale=whole.scale)
        for width, first in zip(widths, accumulate(widths, initial=0), strict=False)
    )


def interleaved(whole: Projection, *widths: int) -> tuple[Projection, ...]:
    """Takes apart a matrix or a stack whose rows repeat runs of these widths, as for each head or expert."""
    matrix, period = whole.matrix, sum(widths)
    return tuple(
        Projection(
            replace(matrix, shape=(*matrix.shape[:-2], matrix.shape[-2] // period * width, matrix.columns)),
            parts=(rows_of(matrix, first, width),),
            stride=period * matrix.row_bytes,
            among=matrix,
            scale=whole.scale,
        )
        for width, first in zip(widths, accumulate(widths, initial=0), strict=False)
    )


def keep_rows(whole: Projection, *runs: range) -> Projection:
    """Keeps some runs of rows, from each matrix if the projection is a stack."""
    matrix = whole.matrix
    firsts = range(0, matrix.rows, matrix.shape[-2])
    rows = tuple(range(first + run.start, first + run.stop) for first in firsts for run in runs)
    held = replace(matrix, shape=(*matrix.shape[:-2], sum(map(len, runs)), matrix.columns))
    return replace(whole, matrix=held, cut=ProjectionSlice(whole, rows, (range(matrix.columns),)))


def keep_columns(whole: Projection, *runs: range, bias: bool) -> Projection:
    """Keeps some runs of columns. The ranks' products are added up, so only one may keep the `bias`."""
    matrix = whole.matrix
    return replace(
        whole,
        matrix=replace(matrix, shape=(*matrix.shape[:-1], sum(map(len, runs)))),
        bias=whole.bias if bias else None,
        cut=ProjectionSlice(whole, (range(matrix.rows),), runs),
    )
