"""Builds the table that the sampling kernels read for one step."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from layerline_shard.backends.cuda.kernels import sample_table as column
from layerline_shard.backends.cuda.sampling import SampleBatch
from layerline_shard.sampling.sample_plan import ChunkPlan


class TableBuilder:
    """Completes `rows`, which start as their sequences' settings, and appends the biases and masks."""

    def __init__(self, rows: NDArray[np.int32], vocabulary: int) -> None:
        self.rows, self._vocabulary = rows, vocabulary
        self._parts, self._size = [rows.reshape(-1)], rows.size
        self._drafted = False
        self._alternatives: int | None = None

    def add_biases(self, rows: NDArray[np.intp], biases: Sequence[NDArray[np.void]]) -> None:
        """Gives each of those rows its pairs of a token and a float32."""
        sizes = 2 * self.rows[rows, column.NUM_BIASES.value]
        ends = self._size + np.cumsum(sizes)
        self.rows[rows, column.BIASES.value] = ends - sizes
        self._parts.append(np.frombuffer(b"".join([own.tobytes() for own in biases]), np.int32))
        self._size = int(ends[-1])

    def add_chunk(self, own: ChunkPlan) -> None:
        chunk, rows = own.chunk, self.rows
        if chunk.HasField("scoring") and (own.scored or own.sampled):
            alternatives = min(chunk.scoring.alternatives, self._vocabulary)
            self._alternatives = max(alternatives, self._alternatives or 0)
            rows[own.scored.start : own.sampled.stop, column.ALTERNATIVES.value] = alternatives
            if own.scored:
                rows[own.scored.start : own.scored.stop, column.TARGET.value] = chunk.scoring.targets[:]
        if not own.sampled:
            return
        first, last = own.sampled.start, own.sampled.stop - 1
        rows[first, column.POSITION.value] = own.position
        if last > first:
            self._drafted, depths = True, np.arange(len(own.sampled))
            rows[first:last, column.DRAFT.value] = chunk.draft_tokens[:]
            rows[first : last + 1, column.NUM_ACCEPTED.value] = depths
            rows[first : last + 1, column.POSITION.value] = own.position + depths
        words = -(-self._vocabulary // 32)
        for row, mask in zip(own.sampled, chunk.masks, strict=False):
            rows[row, column.MASK.value] = self._size
            self._parts.append(np.frombuffer(mask.ljust(4 * words, b"\0"), np.int32, words))
            self._size += words

    def build(self, *, penalized: bool) -> SampleBatch:
        table = np.concatenate(self._parts) if (appended := len(self._parts) > 1) else self._parts[0]
        return SampleBatch(table, len(self.rows), penalized or appended, self._drafted, self._alternatives)
