"""The forward pass over consecutive layers, from a step's input bytes to its output rows.

A pass does not refer to the `ModelRunner`, because the runner's recordings would then form a reference cycle.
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
    """Packs token ids as the input of a pass that starts at the first layer."""
    return struct.pack(f"{len(tokens)}q", *tokens)


def to_rank_local_tokens(tokens: bytes, model: Architecture) -> bytes:
    """Maps packed token ids to rows of this rank's part of the embedding.

    The other ranks' tokens map to a row of zeros, so the sum over all ranks is the embedding.
    """
    ids, count = np.frombuffer(tokens, np.int64), model.tokens_per_rank
    if (ids >= model.vocabulary).any():
        raise ValueError("a token is outside the vocabulary")
    return np.where(ids // count == model.rank, ids % count, count).tobytes()


@dataclass(frozen=True)
class LayerStack:
    """Consecutive layers with their KV caches, ready to run on the backend `ops`."""

    ops: Backend[Any]
    layers: Sequence[tuple[Layer, LayerCache]]
    frequencies: Mapping[Rope, NDArray[np.float64]]
    wire_type: WireType

    def run(self, x: Tensor, batch: Batch) -> None:
        """Runs every layer on the residual stream `x`, in place."""
        cos_sin = self._rope_tables(batch)
        for index, (layer, cache) in enumerate(self.layers):
            if index:
                self.round_to_wire_type(x)
            layer.run(x, cos_sin, cache, batch)

    def run_tail_rows(self, x: Tensor, batch: Batch, tails: Sequence[int]) -> Tensor:
        """Runs a stack of a single layer, and returns the last `tails[i]` rows of each chunk.

        For the other rows it only stores the keys and values.
        """
        ((layer, cache),) = self.layers
        qkv = layer.store(x, self._rope_tables(batch), cache, batch)
        rows, tail = batch.tails(tails)
        wanted = x[rows]
        if rows:
            layer.finish(wanted, qkv[rows], cache, tail)
        return wanted

    def round_to_wire_type(self, x: Tensor) -> None:
        """Rounds `x` as sending it to another stage would, so that the split does not change the output."""
        if self.wire_type != "f32":
            self.ops.decode(self.ops.encode(x, self.wire_type), self.wire_type, x)

    def _rope_tables(self, batch: Batch) -> dict[Rope, Tensor]:
        return {
            rope: self.ops.rope_cos_sin(batch, own, rope.magnitude) for rope, own in self.frequencies.items()
        }


@dataclass(frozen=True)
class ForwardPass:
    """The `RecordablePass` of one stage.

    It takes tokens if it has the embedding, and returns logits if it has the head. Otherwise it takes or
    returns rows of the wire type.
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

    def body(self, inputs: Rows, batch: Batch) -> Tensor:
        x = self.read_input(inputs)
        self.stack.run(x, batch)
        return x

    def read_input(self, inputs: Rows) -> Tensor:
        """Turns the input bytes into the float32 residual stream, by embedding or by decoding them."""
        ops, kind = self.stack.ops, self.stack.wire_type
        data = torch.as_tensor(inputs, device=ops.device)
        if self.embedding is not None:
            rows = ops.embed(self.embedding, data.view(torch.int64).ravel(), self.model.embedding_scale)
            if not self.tp_group:
                return rows
            x = self.tp_group.zeros("embedded", rows)
            self.tp_group.all_reduce_add(x, rows)
            return x
        if kind == "f32":
            return data.view(torch.float32)
        x = ops.scratch_rows("input", len(inputs), self.model.hidden)
        ops.decode(data, kind, x)
        return x

    def ending(self, x: Tensor) -> Tensor:
        if self.head:
            return self.head.logits(x)
        return x if self.stack.wire_type == "f32" else self.stack.ops.encode(x, self.stack.wire_type)
