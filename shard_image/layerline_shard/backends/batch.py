"""Where a step's tokens sit: in the batch, in their sequences and in the KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk


@dataclass(frozen=True)
class Batch:
    chunks: NDArray[np.int32]  # for each: its first row, length, position, and first entry in `pages`
    pages: NDArray[np.int32]
    rows: int
    context: int  # as planned, which picks LongRoPE's factors

    @cached_property
    def positions(self) -> NDArray[np.int64]:
        """Of each row."""
        return np.arange(self.rows) + np.repeat(self.chunks[:, 2] - self.chunks[:, 0], self.chunks[:, 1])

    @cached_property
    def row_pages(self) -> NDArray[np.int32]:
        """The page that takes each row's keys and values."""
        entries = np.repeat(self.chunks[:, 3], self.chunks[:, 1]) + self.positions // PAGE_TOKENS
        return np.asarray(self.pages[entries])

    def tails(self, counts: Sequence[int]) -> tuple[list[int], "Batch"]:
        """So many last rows of each span: their numbers, and a batch of them alone."""
        rows: list[int] = []
        table = []
        for (row, length, position, first_page), count in zip(self.chunks.tolist(), counts, strict=True):
            if count:
                table.append((len(rows), count, position + length - count, first_page))
                rows += range(row + length - count, row + length)
        return rows, replace(self, chunks=np.array(table, np.int32), rows=len(rows))


def batch_of(spans: Sequence[SequenceChunk], context: int = 0) -> Batch:
    table: list[tuple[int, int, int, int]] = []
    pages: list[int] = []
    rows = 0
    for span in spans:
        position, length, own = span.position, span.length, span.pages[:]
        if not length or len(own) != pages_for(position + length):
            raise ValueError(f"a span that ends at position {position + length} has {len(own)} pages")
        table.append((rows, length, position, len(pages)))
        rows += length
        pages += own
    return Batch(np.array(table, np.int32), np.array(pages, np.int32), rows, context)
