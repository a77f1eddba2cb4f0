"""Builds the table that the sampling kernels read for one step."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from layerline_shard.backends.cuda.kernels import sample_table as column
from layerline_shard.backends.cuda.sampling import SampleBatch
from layerline_shard.sampling.sample_plan import ChunkPlan

_OWN_COLUMNS = np.array(
    [own.value for own in (column.POSITION, column.NUM_ACCEPTED, column.DRAFT, column.MASK)]
)


class TableBuilder:
    """Completes a step's rows, which start as their sequences' settings, and appends the biases and masks."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        # It is reused, since fresh pages cost more than the masks' copy.
        self._memory = np.empty(0, np.int32)

    def begin(self, rows: NDArray[np.int32]) -> None:
        self._rows, self._size = rows, rows.size
        self._drafted = False
        self._alternatives: int | None = None

    def add_biases(self, rows: NDArray[np.intp], biases: Sequence[NDArray[np.void]]) -> None:
        """Gives each of those rows its pairs of a token and a float32."""
        sizes = 2 * self._rows[rows, column.NUM_BIASES.value]
        start = self._append(b"".join([own.tobytes() for own in biases]))
        self._rows[rows, column.BIASES.value] = start + np.cumsum(sizes) - sizes

    def add_decode_scores(self, num_scored: NDArray[np.int64]) -> None:
        self._rows[: len(num_scored), column.ALTERNATIVES.value] = num_scored - 1
        self._alternatives = max(int(num_scored.max()) - 1, self._alternatives or 0)

    def add_chunks(self, chunks: Sequence[ChunkPlan]) -> None:
        """Gathers the chunks' values in lists, since an array operation for each would take far longer."""
        rows, size = self._rows, 4 * -(-self._vocabulary // 32)
        values: list[int] = []  # Each sampled row has its number and then its _OWN_COLUMNS.
        for own in chunks:
            if own.targets is not None and (own.scored or own.sampled):
                alternatives = min(own.chunk.scoring.alternatives, self._vocabulary)
                self._alternatives = max(alternatives, self._alternatives or 0)
                rows[own.scored.start : own.sampled.stop, column.ALTERNATIVES.value] = alternatives
                if own.targets:
                    rows[own.scored.start : own.scored.stop, column.TARGET.value] = own.targets
            self._drafted |= len(own.sampled) > 1
            position, drafted, masks = own.position, [*own.draft_tokens, -1], own.masks
            for depth, row in enumerate(own.sampled):
                mask = self._append(masks[depth][:size].ljust(size, b"\0")) if masks else -1
                values += row, position + depth, depth, drafted[depth], mask
        sampled = np.array(values, np.int32).reshape(-1, 1 + len(_OWN_COLUMNS))
        rows[sampled[:, :1], _OWN_COLUMNS] = sampled[:, 1:]

    def build(self, *, penalized: bool) -> SampleBatch:
        table = self._rows.reshape(-1)
        if appended := self._size > table.size:
            self._memory[: table.size] = table
            table = self._memory[: self._size]
        return SampleBatch(table, len(self._rows), penalized or appended, self._drafted, self._alternatives)

    def _append(self, words: bytes) -> int:
        """Adds to the end of the table, and returns where."""
        start, self._size = self._size, self._size + len(words) // 4
        if self._size > len(self._memory):
            self._memory = np.concatenate([self._memory, np.empty(self._size, np.int32)])
        self._memory[start : self._size] = np.frombuffer(words, np.int32)
        return start
