"""Tests the regrouping of a tensor's bytes into whole rows."""

from itertools import pairwise

import numpy as np

from layerline_shard.weights.byte_streams import whole_rows


def through_one_buffer(data, cuts):
    buffer = memoryview(bytearray(len(data)))
    for start, stop in pairwise([0, *cuts, len(data)]):
        buffer[: stop - start] = data[start:stop]
        yield buffer[: stop - start] if start % 2 else buffer[: stop - start].toreadonly()


def test_rows_come_whole_wherever_the_pieces_end():
    rng = np.random.default_rng(0)
    for _ in range(300):
        rows = rng.integers(256, size=rng.integers(1, 12, 2), dtype=np.uint8)
        cuts = sorted(rng.integers(rows.size + 1, size=rng.integers(20)))
        groups = whole_rows(through_one_buffer(rows.tobytes(), cuts), rows.shape[1])
        assert np.array_equal(np.vstack([group.copy() for group in groups]), rows)
