"""Tests each backend's encoding of activations against NumPy and `gguf`."""

import gguf
import numpy as np
import pytest
import torch

from layerline.protocol.wire_types import wire_row_bytes
from support.ops import backend, every_backend, on

every_kind = pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0"])


def rows_of_every_size(columns):
    """Returns rows from far below float16's subnormals to far above its range, with rounding ties."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((60, columns)) * 2.0 ** np.arange(-40, 20)[:, None]
    rows[::3] = rng.integers(-4096, 4096, (20, columns)) * 2.0 ** np.arange(-30, 10, 2)[:, None]
    rows[1], rows[2, :3], rows[4, 0] = 0, [127, 2.5, -0.5], 65520
    return rows.astype(np.float32)


def reference_encoding(rows, kind):
    """Returns the expected bytes, and the values that they stand for."""
    if kind == "f16":
        scales = (2.0 ** np.maximum(np.frexp(np.abs(rows).max(1, keepdims=True))[1] - 15, 0)).astype(
            np.float32
        )
        halves = (rows / scales).astype(np.float16)
        return np.hstack([scales.view(np.uint8), halves.view(np.uint8)]), halves * scales
    stored = gguf.GGMLQuantizationType[kind.upper()]
    with np.errstate(all="ignore"):
        data = gguf.quantize(np.pad(rows, ((0, 0), (0, -rows.shape[1] % 32 * (kind == "q8_0")))), stored)
    return data, gguf.dequantize(data, stored)[:, : rows.shape[1]]


def round_trip(ops, rows, kind):
    data, out = ops.encode(on(ops, rows), kind), on(ops, np.zeros_like(rows))
    ops.decode(data, kind, out)
    return data.cpu().numpy(), out.cpu().numpy()


@every_backend
@every_kind
@pytest.mark.parametrize("columns", [64, 41])
def test_every_backend_writes_and_reads_the_same_bytes(name, kind, columns):
    rows = rows_of_every_size(columns)
    (data, values), expected = round_trip(backend(name), rows, kind), reference_encoding(rows, kind)
    assert data.shape[1] == wire_row_bytes(kind, columns)
    assert np.array_equal(data, expected[0]) and np.array_equal(values, expected[1])
    assert np.isfinite(values).all()


@every_backend
@every_kind
def test_a_broken_row_stays_broken_and_spoils_no_other(name, kind):
    rows = np.ones((4, 64), np.float32)
    rows[:3, 40] = np.nan, np.inf, -np.inf
    assert np.isfinite(round_trip(backend(name), rows, kind)[1]).all(axis=1).tolist() == [
        False,
        False,
        False,
        True,
    ]


def test_bytes_of_the_wrong_length_never_reach_the_decoder():
    with pytest.raises(ValueError, match="bytes do not match"):
        backend("portable").decode(torch.zeros(1, 33, dtype=torch.uint8), "q8_0", torch.zeros(1, 32))
