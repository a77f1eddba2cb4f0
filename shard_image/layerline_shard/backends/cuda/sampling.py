"""Samples and scores rows of logits on the GPU, so that only ids and scores are copied to the host."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.protocol.proto.layerline_pb2 import Sampling
from layerline_shard.backends.cuda.kernels import logit_summaries, sample_table, sampling, scoring
from layerline_shard.backends.cuda.launcher import Launcher, ceil_div
from layerline_shard.backends.device_copies import to_device

_FLOAT_RANGE = 1e-30, 1e30


class SampleBatch(NamedTuple):
    """What to do with some rows of logits."""

    table: NDArray[np.int32]  # flat, as kernels/sample_table.py describes
    rows: int
    processed: bool = False  # some row has biases, penalties or a mask
    drafted: bool = False  # some row has a draft token
    alternatives: int | None = None  # the most that a row has, or None if no row is scored


def settings_row(settings: Sampling) -> NDArray[np.int32]:
    """Returns a row of the table that samples with `settings`, but has no biases and no counts yet."""
    row = np.zeros(sample_table.COLUMNS.value, np.int32)
    row[sample_table.COUNTS.value :] = -1
    row[: sample_table.TOP_K.value].view(np.uint64)[0] = settings.seed
    row[sample_table.TOP_K.value] = min(settings.top_k, 2**31 - 1)
    temperature, least = settings.temperature, 2.0**-sample_table.NEGLIGIBLE_BITS.value
    row.view(np.float32)[sample_table.SCALE.value : sample_table.POSITION.value] = (
        _within_range(math.log2(math.e) / temperature) if temperature > 0 else 0,
        math.log2(max(_share(settings.min_p), least)),
        _share(settings.top_p),
        _within_range(settings.typical_p) if settings.typical_p else 0,
        _within_range(settings.repetition_penalty or 1),
        settings.frequency_penalty,
        settings.presence_penalty,
    )
    return row


class SamplingKernels:
    """Launches the kernels for up to `max_rows` rows of a vocabulary, and owns their memory.

    The processed logits and the counts are allocated when they are first needed.
    """

    def __init__(self, launch: Launcher, vocabulary: int, max_rows: int) -> None:
        self._launch, self._vocabulary, self.max_rows = launch, vocabulary, max_rows
        # Twice a step's rows let two alternating batches keep their counts on the device.
        self.num_count_rows = 2 * max_rows
        self._spans = ceil_div(vocabulary, logit_summaries.SPAN.value)
        self._groups = self._spans * logit_summaries.LANES.value
        self._summaries = launch.empty(max_rows, logit_summaries.FIELDS.value, self._groups)
        self._processed = launch.empty(0)
        self._counts = launch.empty(0, dtype=torch.int16)

    def set_counts(self, row: int, tokens: NDArray[np.uint32], counts: NDArray[np.uint32]) -> None:
        """Replaces a whole row of the penalty counts, after the work that has been queued so far."""
        if not len(self._counts):
            self._counts = self._launch.empty(self.num_count_rows, self._vocabulary, dtype=torch.int16)
        entries = np.zeros(self._vocabulary, np.uint16)
        entries[tokens] = np.minimum(counts, sample_table.MAX_COUNT_ENTRY.value - 1) + 1
        to_device(entries.view(np.int16), self._launch.device, into=self._counts[row])

    def run(self, batch: SampleBatch, logits: Tensor, last_tokens: Tensor) -> Tensor:
        """Returns int32 rows that start with a token, which is -1 if a logit is not finite.

        A row that is scored goes on as kernels/scoring.py describes.
        """
        launch, rows, vocabulary, counts = self._launch, batch.rows, self._vocabulary, self._counts
        if batch.processed and not len(self._processed):
            self._processed = launch.empty(self.max_rows, vocabulary)
        width = 1 if batch.alternatives is None else 2 + 2 * batch.alternatives
        table, results = to_device(batch.table, launch.device), launch.empty(rows, width, dtype=torch.int32)
        inputs = logits, logits.stride(0), vocabulary, table
        summarized = *inputs, counts, self._processed, self._summaries
        outputs = self._groups, results, width
        launch(logit_summaries.summarize, (self._spans, rows), *summarized, 0, num_warps=4)
        launch(sampling.pick, (rows,), *summarized, *outputs, last_tokens, num_warps=8)
        if batch.drafted:
            launch(
                sampling.accept, (rows,), vocabulary, table, counts, results, width, last_tokens, num_warps=1
            )
        if batch.alternatives is not None:
            launch(logit_summaries.summarize, (self._spans, rows), *summarized, 1, num_warps=4)
            launch(scoring.score, (rows,), *inputs, self._summaries, *outputs, num_warps=8)
        return results


def compile_sampling(launch: Launcher) -> None:
    batch = SampleBatch(settings_row(Sampling()), 1, drafted=True, alternatives=0)
    SamplingKernels(launch.compiling(), 1, 1).run(batch, launch.empty(1, 1), launch.no_integers)


def _share(value: float) -> float:
    """Clamps `value` to [0, 1]. NaN counts as 0."""
    return min(value, 1.0) if value > 0 else 0.0


def _within_range(value: float) -> float:
    """Keeps a positive value from becoming 0 or infinity in float32."""
    return min(max(value, _FLOAT_RANGE[0]), _FLOAT_RANGE[1])
