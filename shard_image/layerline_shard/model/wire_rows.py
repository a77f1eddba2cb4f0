"""Converts between the stream that layers update and the rows that travel between stages.

The parts of the stream are encoded apart, so that none affects another's rounding. Encoding values that have
been rounded once changes nothing, so per-layer embeddings are the same after any number of stages. Residual
streams that are not yet in use stay behind. They are zeros, which do not affect the others' rounding either.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from layerline.models.layout import Architecture
from layerline.protocol.model_location import WireType
from layerline.protocol.wire_types import wire_row_bytes
from layerline_shard.backends.interface import Backend
from layerline_shard.model.scratch import contiguous
from layerline_shard.model.stream import Stream

_FLOAT_BYTES = 4


class WireRows:
    """Encodes and decodes one model's stream in one wire type, as it is before the layer `layer`."""

    def __init__(self, ops: Backend[Any], model: Architecture, kind: WireType, layer: int = 0) -> None:
        self.row_bytes = model.wire_bytes(kind, layer)
        self._ops, self._model, self._kind = ops, model, kind
        self._parts = model.wire_parts(kind, layer)
        self._all_sent = sum(len(columns) for columns, _ in self._parts) == model.stream_width

    def encode(self, stream: Tensor) -> Tensor:
        ops = self._ops
        if self._all_sent and self._kind == "f32":
            return stream
        if len(self._parts) == 1:
            sent = (
                stream
                if self._all_sent
                else contiguous(ops, "wire part", stream[:, : self._parts[0][0].stop])
            )
            return sent if self._kind == "f32" else ops.encode(sent, self._kind)
        rows = ops.scratch_rows("wire", len(stream), self.row_bytes // _FLOAT_BYTES)
        for values, encoded, kind in self._places(stream, rows):
            if kind != "f32":
                values = ops.encode(contiguous(ops, "wire part", values), kind).view(torch.float32)
            ops.copy(values[:, None], encoded[:, None])
        return rows.view(torch.uint8)

    def decode(self, data: Tensor) -> Tensor:
        ops = self._ops
        if self._all_sent and self._kind == "f32":
            return data.view(torch.float32)
        stream = ops.scratch_rows("input", len(data), self._model.stream_width)
        if not self._all_sent:
            ops.zero(stream)
        if len(self._parts) > 1:
            for values, encoded, kind in self._places(stream, data.view(torch.float32)):
                self._decode_part(contiguous(ops, "wire bytes", encoded).view(torch.uint8), kind, values)
        elif self._all_sent:
            ops.decode(data, self._kind, stream)
        else:
            self._decode_part(data, self._kind, stream[:, : self._parts[0][0].stop])
        return stream

    def round(self, x: Tensor) -> None:
        """Rounds contiguous rows as sending them would, so that the split does not change the output."""
        if self._kind != "f32":
            self._ops.decode(self._ops.encode(x, self._kind), self._kind, x)

    def round_per_layer_embeddings(self, stream: Tensor) -> None:
        """Rounds them in a new stream, so that the first stage sees what the others will."""
        if self._kind != "f32" and self._model.per_layer_embedding:
            vectors = Stream.of(stream, self._model).vectors
            rounded = contiguous(self._ops, "wire part", vectors)
            self.round(rounded)
            self._ops.copy(rounded[:, None], vectors[:, None])

    def _decode_part(self, data: Tensor, kind: WireType, values: Tensor) -> None:
        if kind == "f32":
            part = data.view(torch.float32)
        else:
            part = self._ops.scratch_rows("wire part", *values.shape)
            self._ops.decode(data, kind, part)
        self._ops.copy(part[:, None], values[:, None])

    def _places(self, stream: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor, WireType]]:
        """Pairs each part of the stream with its place in the encoded rows, which the ops copy as floats."""
        sizes = [wire_row_bytes(kind, len(columns)) // _FLOAT_BYTES for columns, kind in self._parts]
        for (columns, kind), encoded in zip(self._parts, rows.split(sizes, dim=1), strict=True):
            yield stream[:, columns.start : columns.stop], encoded, kind
