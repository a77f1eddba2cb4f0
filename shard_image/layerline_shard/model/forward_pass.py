"""What a step does to consecutive layers, from the bytes that come in to the rows that go out.

It stands apart from the model, which a recording would otherwise tie into a cycle.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.layout import Architecture
from layerline.models.rope import Rope
from layerline.protocol.model_location import WireType
from layerline.protocol.wire_types import wire_row_bytes
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import Backend, Rows
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.distributed.tp_group import TPGroup
from layerline_shard.model.layers import Head, Layer


def pack_tokens(tokens: Sequence[int]) -> bytes:
    """As a pass from the first layer takes them."""
    return struct.pack(f"{len(tokens)}q", *tokens)


def to_rank_local_tokens(tokens: bytes, model: Architecture) -> bytes:
    """Packed tokens as rows of a rank's part of the embedding, where the others' tokens have zeros."""
    ids, count = np.frombuffer(tokens, np.int64), model.tokens_per_rank
    if (ids >= model.vocabulary).any():
        raise ValueError("a token is outside the vocabulary")
    return np.where(ids // count == model.rank, ids % count, count).tobytes()


@dataclass(frozen=True)
class LayerStack:
    ops: Backend[Any]
    layers: Sequence[tuple[Layer, LayerCache]]
    frequencies: Mapping[Rope, NDArray[np.float64]]
    wire_type: WireType

    def run(self, x: Tensor, batch: Batch) -> None:
        turns = self._rope_tables(batch)
        for index, (layer, cache) in enumerate(self.layers):
            if index:
                self.round(x)
            layer.run(x, turns, cache, batch)

    def run_tail_rows(self, x: Tensor, batch: Batch, tails: Sequence[int]) -> Tensor:
        """Of a single layer. Returns so many last rows of each span, and of the others only stores the KV."""
        ((layer, cache),) = self.layers
        qkv = layer.store(x, self._rope_tables(batch), cache, batch)
        rows, tail = batch.tails(tails)
        wanted = x[rows]
        if rows:
            layer.finish(wanted, qkv[rows], cache, tail)
        return wanted

    def round(self, x: Tensor) -> None:
        """What a cut would do between two layers, so that it does not matter where the cuts are."""
        if self.wire_type != "f32":
            self.ops.decode(self.ops.encode(x, self.wire_type), self.wire_type, x)

    def _rope_tables(self, batch: Batch) -> dict[Rope, Tensor]:
        return {
            rope: self.ops.rope_cos_sin(batch, own, rope.magnitude) for rope, own in self.frequencies.items()
        }


@dataclass(frozen=True)
class ForwardPass:
    """A back end's `Work`. It takes tokens if it has the embedding, and gives logits if it has the head.

    Otherwise it takes or gives rows of the wire type.
    """

    model: Architecture
    embedding: Any
    stack: LayerStack
    head: Head | None
    tp_group: TPGroup | None = None

    @property
    def row_bytes(self) -> int:
        if self.embedding is None:
            return wire_row_bytes(self.stack.wire_type, self.model.hidden)
        return len(pack_tokens([0]))

    @property
    def in_tp_group(self) -> bool:
        return self.tp_group is not None

    def body(self, given: Rows, batch: Batch) -> Tensor:
        x = self.read_input(given)
        self.stack.run(x, batch)
        return x

    def read_input(self, given: Rows) -> Tensor:
        ops, kind = self.stack.ops, self.stack.wire_type
        data = torch.as_tensor(given, device=ops.device)
        if self.embedding is not None:
            rows = ops.embed(self.embedding, data.view(torch.int64).ravel(), self.model.embedding_scale)
            if not self.tp_group:
                return rows
            x = self.tp_group.zeros("embedded", rows)
            self.tp_group.all_reduce_add(x, rows)
            return x
        if kind == "f32":
            return data.view(torch.float32)
        x = ops.scratch_rows("input", len(given), self.model.hidden)
        ops.decode(data, kind, x)
        return x

    def ending(self, x: Tensor) -> Tensor:
        if self.head:
            return self.head.logits(x)
        return x if self.stack.wire_type == "f32" else self.stack.ops.encode(x, self.stack.wire_type)
