"""The forward pass over consecutive layers, from a step's input bytes to its output rows.

A pass does not refer to the `ModelRunner`, because the runner's recordings would then form a reference cycle.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.attention import QueryScale
from layerline.models.layout import Architecture
from layerline.models.rope import GroupRope, Rope
from layerline.protocol.model_location import WireType
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.device_copies import row_index
from layerline_shard.backends.interface import Backend, Rows
from layerline_shard.model.embedding import Embedding, Head
from layerline_shard.model.layers import Layer
from layerline_shard.model.mixer import Caches, PositionTables
from layerline_shard.model.stream import updating
from layerline_shard.model.wire_rows import WireRows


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
    """Consecutive layers with the caches that they use, ready to run on the backend `ops`."""

    ops: Backend[Any]
    model: Architecture
    layers: Sequence[tuple[Layer, Caches]]
    frequencies: Mapping[Rope, NDArray[np.float64]]
    wire_type: WireType
    first: int = 0  # the first layer's index

    @cached_property
    def wire_in(self) -> WireRows:
        return WireRows(self.ops, self.model, self.wire_type, self.first)

    @cached_property
    def wire_out(self) -> WireRows:
        return WireRows(self.ops, self.model, self.wire_type, self.first + len(self.layers))

    def run(self, stream: Tensor, batch: Batch) -> None:
        """Runs every layer on `stream`, whose rows are as `Embedding` makes them, in place."""
        tables = self.position_tables(batch)
        with updating(self.ops, stream, self.model) as parts:
            for index, (layer, caches) in enumerate(self.layers):
                if index:
                    self.wire_out.round(parts.residual)
                layer.finish(parts, layer.store(parts, tables, caches, batch), caches, batch)

    def run_tail_rows(self, stream: Tensor, batch: Batch, rows: list[int], tail: Batch) -> Tensor:
        """Runs a stack of a single layer, and returns `rows`, which `Batch.tails` gave with `tail`.

        For the other rows it only writes the layer's cache.
        """
        ((layer, caches),) = self.layers
        with updating(self.ops, stream, self.model) as parts:
            stored = layer.store(parts, self.position_tables(batch), caches, batch)
        index = row_index(rows, stream.device)
        wanted = stream[index]
        if rows:
            stored = stored.only(index)
            with updating(self.ops, wanted, self.model) as parts:
                layer.finish(parts, stored, caches, tail)
        return wanted

    def position_tables(self, batch: Batch) -> PositionTables:
        """Returns what the layers need to know of the batch's positions."""
        ops, layers = self.ops, [layer for layer, _ in self.layers]
        tables: dict[Rope | GroupRope | QueryScale, Tensor] = {}
        for rope in dict.fromkeys(layer.rope for layer in layers if layer.rope):
            tables[rope] = ops.rope_cos_sin(batch, self.frequencies[rope], rope.magnitude)
        for group in dict.fromkeys(layer.group_rope for layer in layers if layer.group_rope):
            rope, ratio = group
            tables[group] = ops.rope_cos_sin(batch, self.frequencies[rope], rope.magnitude, ratio)
        # A model has at most one, so no call overwrites another's result.
        for scale in {layer.query_scale for layer in layers if layer.query_scale}:
            tables[scale] = ops.query_scales(batch, scale.period, scale.slope)
        return tables


@dataclass(frozen=True)
class ForwardPass:
    """The `RecordablePass` of one stage.

    It takes tokens if it has the embedding, and returns logits if it has the head. Otherwise it takes or
    returns rows of the wire type, or with `unrounded` returns the stream as it is.
    """

    embedding: Embedding | None
    stack: LayerStack
    head: Head | None
    unrounded: bool = False

    @property
    def row_bytes(self) -> int:
        return len(pack_tokens([0])) if self.embedding else self.stack.wire_in.row_bytes

    @property
    def in_tp_group(self) -> bool:
        return self.stack.model.ranks > 1

    def body(self, inputs: Rows, batch: Batch) -> Tensor:
        stream = self.read_input(inputs)
        self.stack.run(stream, batch)
        return stream

    def read_input(self, inputs: Rows) -> Tensor:
        """Turns the input bytes into the float32 stream, by embedding or by decoding them."""
        data = torch.as_tensor(inputs, device=self.stack.ops.device)
        if not self.embedding:
            return self.stack.wire_in.decode(data)
        stream = self.embedding.stream(data.view(torch.int64).ravel())
        self.stack.wire_in.round_per_layer_embeddings(stream)
        return stream

    def ending(self, x: Tensor) -> Tensor:
        if self.head:
            return self.head.logits(x)
        return x if self.unrounded else self.stack.wire_out.encode(x)
