"""Matrices that alternate in one tensor come out right, in any order and however the stream is cut."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from layerline.models.gguf_header import TensorInfo
from layerline.models.projection import Projection, interleaved
from layerline_shard.weights.interleaved_rows import InterleavedRows


@pytest.mark.parametrize("seed", range(20))
def test_one_pass_serves_every_matrix_and_a_repeat_takes_another(seed):
    rng = np.random.default_rng(seed)
    widths, repeats = rng.integers(1, 6, rng.integers(2, 5)).tolist(), int(rng.integers(1, 7))
    stored = rng.integers(0, 256, (repeats * sum(widths), 8), np.uint8)
    tensor, passes = TensorInfo("both", (len(stored), 2), Type.F32, 96), []

    def read():
        passes.append(1)
        buffer = np.empty_like(stored)  # A stream reuses its memory.
        for group in np.array_split(stored, rng.integers(1, len(stored) + 1)):
            buffer[: len(group)] = group
            yield buffer[: len(group)]

    reader, projections = InterleavedRows(), interleaved(Projection(tensor), *widths)
    expected = np.split(stored.reshape(repeats, -1, 8), np.cumsum(widths)[:-1], axis=1)
    order = rng.permutation(len(widths)).tolist()
    for count, index in enumerate([*order, order[0]]):
        found = np.concatenate(list(reader.rows(read(), tensor, projections[index].all_parts())))
        assert np.array_equal(found, expected[index].reshape(-1, 8))
        assert len(passes) == 1 + (count == len(widths))
