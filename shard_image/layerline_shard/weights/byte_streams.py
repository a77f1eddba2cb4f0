"""Bytes arrive in pieces of one size and are wanted in another."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from layerline.models.gguf_header import TensorInfo


def regrouped(pieces: Iterable[memoryview], size: int) -> Iterator[memoryview]:
    """The same bytes through one buffer of `size`; only the last group may be shorter."""
    buffer, filled = np.empty(size, np.uint8), 0
    for piece in pieces:
        rest = np.frombuffer(piece, np.uint8)  # numpy copies without the GIL
        while count := min(len(rest), size - filled):
            buffer[filled : filled + count] = rest[:count]
            rest, filled = rest[count:], (filled + count) % size
            if not filled:
                yield buffer.data
    if filled:
        yield buffer.data[:filled]


def whole_rows(pieces: Iterable[memoryview], row_bytes: int) -> Iterator[NDArray[np.uint8]]:
    """The same bytes as rows, a group lasting until the next. Only a row that pieces share is copied."""
    shared, filled = np.empty((1, row_bytes), np.uint8), 0
    for piece in pieces:
        rest = np.frombuffer(bytearray(piece) if piece.readonly else piece, np.uint8)  # torch wants to write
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
    groups: Iterable[NDArray[np.uint8]], whole: TensorInfo, rows: Iterable[range], columns: range
) -> Iterator[NDArray[np.uint8]]:
    """Some rows of a tensor, and of those some columns, which must be whole blocks."""
    start, stop = (replace(whole, shape=(edge,)).row_bytes for edge in (columns.start, columns.stop))
    wanted, passed = np.zeros(whole.rows, bool), 0
    for run in rows:
        wanted[run.start : run.stop] = True
    for group in groups:
        own = group[wanted[passed : passed + len(group)], start:stop]
        passed += len(group)
        if len(own):
            yield own
