"""Regroups streams of bytes, which arrive in pieces of one size and are needed in another."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from layerline.models.gguf_header import TensorInfo


def whole_rows(pieces: Iterable[memoryview], row_bytes: int) -> Iterator[NDArray[np.uint8]]:
    """Yields the same bytes as arrays of whole rows, each of which is valid only until the next.

    A row is copied only if it straddles two pieces, or if its piece is read-only.
    """
    shared, filled = np.empty((1, row_bytes), np.uint8), 0
    for piece in pieces:
        # Torch needs writable arrays.
        rest = np.frombuffer(bytearray(piece) if piece.readonly else piece, np.uint8)
        if filled:
            count = min(len(rest), row_bytes - filled)
            shared[0, filled : filled + count] = rest[:count]
            rest, filled = rest[count:], (filled + count) % row_bytes
            if filled:
                continue
            yield shared
        filled = len(rest) % row_bytes
        if whole := len(rest) - filled:
            yield rest[:whole].reshape(-1, row_bytes)
        shared[0, :filled] = rest[whole:]


def cut_out(
    groups: Iterable[NDArray[np.uint8]], whole: TensorInfo, rows: Iterable[range], columns: Iterable[range]
) -> Iterator[NDArray[np.uint8]]:
    """Yields the given rows and columns of a tensor. The columns must be whole quantisation blocks."""
    spans = [
        slice(*(replace(whole, shape=(edge,)).row_bytes for edge in (run.start, run.stop))) for run in columns
    ]
    wanted, passed = np.zeros(whole.rows, bool), 0
    for run in rows:
        wanted[run.start : run.stop] = True
    for group in groups:
        own = [group[wanted[passed : passed + len(group)], span] for span in spans]
        passed += len(group)
        if len(own[0]):
            yield own[0] if len(own) == 1 else np.concatenate(own, axis=1)
