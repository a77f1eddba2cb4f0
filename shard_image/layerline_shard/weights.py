"""Fetches single tensors by byte range, through one small buffer."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.gguf_header import TensorInfo
from layerline.plan import ModelLocation
from layerline.sources.ranges import read_pieces
from layerline_shard.backends import Backend
from layerline_shard.backends.dequantize import dequantize

_BUFFER_BYTES = 1 << 20


class Weights:
    """`on_bytes` hears of each piece, and may raise to abandon the load."""

    def __init__(
        self, location: ModelLocation, backend: Backend[Any], on_bytes: Callable[[TensorInfo, int], None]
    ) -> None:
        self._location = location
        self._backend = backend
        self._on_bytes = on_bytes

    def matrix(self, info: TensorInfo) -> Any:
        return self._backend.load_matrix(info, self._rows(info))

    def vector(self, info: TensorInfo) -> Tensor:
        (row,) = self._rows(info)
        return dequantize(torch.from_numpy(row), info.type)[0].to(self._backend.device, copy=True)

    def _rows(self, info: TensorInfo) -> Iterator[NDArray[np.uint8]]:
        rows = min(info.rows, max(1, _BUFFER_BYTES // info.row_bytes))
        buffer = memoryview(bytearray(rows * info.row_bytes))
        for piece in read_pieces(self._location, info.offset, info.size, buffer):
            self._on_bytes(info, len(piece))
            yield np.frombuffer(piece, np.uint8).reshape(-1, info.row_bytes)
