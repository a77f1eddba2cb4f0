"""Describes where a step's tokens are: in the batch, in their sequences and in the KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk


@dataclass(frozen=True)
class Batch:
    """The sequence chunks of one step, as arrays that kernels can read. Each token is one row."""

    # Each chunk has four columns: its first row, length, position, and first entry in `pages`.
    chunks: NDArray[np.int32]
    pages: NDArray[np.int32]  # every chunk's page table, one after another
    rows: int
    context: int  # the planned context length, which picks LongRoPE's factors

    @cached_property
    def positions(self) -> NDArray[np.int64]:
        """Each row's position in its sequence."""
        return np.arange(self.rows) + np.repeat(self.chunks[:, 2] - self.chunks[:, 0], self.chunks[:, 1])

    @cached_property
    def row_pages(self) -> NDArray[np.int32]:
        """The page that takes each row's keys and values."""
        entries = np.repeat(self.chunks[:, 3], self.chunks[:, 1]) + self.positions // PAGE_TOKENS
        return np.asarray(self.pages[entries])

    def tails(self, counts: Sequence[int]) -> tuple[list[int], "Batch"]:
        """Returns the numbers of the last `counts[i]` rows of each chunk, and a batch of only those rows."""
        rows: list[int] = []
        table = []
        for (row, length, position, first_page), count in zip(self.chunks.tolist(), counts, strict=True):
            if count:
                table.append((len(rows), count, position + length - count, first_page))
                rows += range(row + length - count, row + length)
        return rows, replace(self, chunks=np.array(table, np.int32), rows=len(rows))


def batch_of(chunks: Sequence[SequenceChunk], context: int = 0) -> Batch:
    """Builds the batch for a step's chunks. Raises ValueError if one has the wrong number of pages."""
    table: list[tuple[int, int, int, int]] = []
    pages: list[int] = []
    rows = 0
    for chunk in chunks:
        position, length, own = chunk.position, chunk.length, chunk.pages[:]
        if not length or len(own) != pages_for(position + length):
            raise ValueError(f"a chunk that ends at position {position + length} has {len(own)} pages")
        table.append((rows, length, position, len(pages)))
        rows += length
        pages += own
    return Batch(np.array(table, np.int32), np.array(pages, np.int32), rows, context)
