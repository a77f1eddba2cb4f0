"""Reads matrices that alternate in one tensor with one pass over it, and not a request for each run."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from layerline.models.gguf_header import TensorInfo

_Rows = NDArray[np.uint8]
_NumberedRows = tuple[NDArray[np.intp], _Rows]


class InterleavedRows:
    """Keeps the rows that one matrix passes over, until the matrices that they belong to take them.

    It keeps those of one tensor at a time.
    """

    def __init__(self) -> None:
        self._tensor: TensorInfo | None = None
        self._kept = deque[_NumberedRows]()

    def rows(
        self, stream: Iterable[_Rows], tensor: TensorInfo, parts: Iterable[TensorInfo]
    ) -> Iterator[_Rows]:
        """Yields the rows of `parts`, which are runs of the rows of `tensor` in ascending order.

        `stream` has all the tensor's rows, and is not started if those that were kept will do.
        """
        wanted = np.zeros(tensor.rows, bool)
        for part in parts:
            wanted[(part.offset - tensor.offset) // tensor.row_bytes :][: part.rows] = True
        kept, self._kept = self._kept, deque()
        if tensor == self._tensor and sum(wanted[numbers].sum() for numbers, _ in kept) == wanted.sum():
            # Each piece is freed as the matrix takes its place in memory.
            groups: Iterable[_NumberedRows] = map(deque.popleft, repeat(kept, len(kept)))
        else:
            groups = _numbered(stream)
        self._tensor = tensor
        for numbers, group in groups:
            own = wanted[numbers]
            if not own.all():
                self._kept.append((numbers[~own], group[~own]))
            if own.any():
                yield group[own]


def _numbered(groups: Iterable[_Rows]) -> Iterator[_NumberedRows]:
    passed = 0
    for group in groups:
        yield np.arange(passed, passed := passed + len(group)), group
