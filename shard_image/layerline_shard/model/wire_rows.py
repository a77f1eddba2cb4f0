"""Converts between the stream that layers update and the rows that travel between stages.

The residual and any per-layer embeddings are encoded apart, so that neither affects the other's rounding.
Encoding values that have been rounded once changes nothing, so the embeddings are the same after any number
of stages.
"""

from typing import Any

import torch
from torch import Tensor

from layerline.models.layout import Architecture
from layerline.protocol.model_location import WireType
from layerline.protocol.wire_types import wire_row_bytes
from layerline_shard.backends.interface import Backend
from layerline_shard.model.scratch import contiguous

_FLOAT_BYTES = 4


class WireRows:
    """Encodes and decodes one model's stream in one wire type."""

    def __init__(self, ops: Backend[Any], model: Architecture, kind: WireType) -> None:
        self.row_bytes = model.wire_bytes(kind)
        self._ops, self._kind, self._width = ops, kind, model.stream_width
        # The ops copy only floats, so a row's parts are placed by those.
        self._hidden, self._edge = model.hidden, wire_row_bytes(kind, model.hidden) // _FLOAT_BYTES

    def encode(self, stream: Tensor) -> Tensor:
        ops = self._ops
        if self._kind == "f32":
            return stream
        if self._width == self._hidden:
            return ops.encode(stream, self._kind)
        rows = ops.scratch_rows("wire", len(stream), self.row_bytes // _FLOAT_BYTES)
        for values, encoded in self._parts(stream, rows):
            data = ops.encode(contiguous(ops, "wire part", values), self._kind)
            ops.copy(data.view(torch.float32)[:, None], encoded[:, None])
        return rows.view(torch.uint8)

    def decode(self, data: Tensor) -> Tensor:
        ops = self._ops
        if self._kind == "f32":
            return data.view(torch.float32)
        stream = ops.scratch_rows("input", len(data), self._width)
        if self._width == self._hidden:
            ops.decode(data, self._kind, stream)
            return stream
        for values, encoded in self._parts(stream, data.view(torch.float32)):
            part = ops.scratch_rows("wire part", *values.shape)
            ops.decode(contiguous(ops, "wire bytes", encoded).view(torch.uint8), self._kind, part)
            ops.copy(part[:, None], values[:, None])
        return stream

    def round(self, x: Tensor) -> None:
        """Rounds contiguous rows as sending them would, so that the split does not change the output."""
        if self._kind != "f32":
            self._ops.decode(self._ops.encode(x, self._kind), self._kind, x)

    def round_per_layer_embeddings(self, stream: Tensor) -> None:
        """Rounds them in a new stream, so that the first stage sees what the others will."""
        if self._kind != "f32" and self._width > self._hidden:
            vectors = stream[:, self._hidden :]
            rounded = contiguous(self._ops, "wire part", vectors)
            self.round(rounded)
            self._ops.copy(rounded[:, None], vectors[:, None])

    def _parts(self, stream: Tensor, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pairs each part of the stream with its place in the encoded rows."""
        return list(
            zip(stream.tensor_split([self._hidden], 1), rows.tensor_split([self._edge], 1), strict=True)
        )
