"""Runs the connections, which give a block its input and take its output back into the residual streams."""

import math
from typing import Protocol

import torch
from torch import Tensor

from layerline.models import connections
from layerline.models.features import Gating
from layerline.models.projection import flattened
from layerline.models.rank_share import block_values
from layerline_shard.backends.interface import Norm, StreamMixing
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.model.scratch import contiguous, zeros
from layerline_shard.model.stream import Stream

_MAX_PARTS, _LEAST_PART_COLUMNS = 32, 128


class Connection(Protocol):
    """Stands between the stream and one block, or the head, which only reads."""

    def read(self, stream: Stream) -> tuple[Tensor, Tensor]:
        """Returns the block's input, and a row of weights for each token that `write` needs.

        Both are valid until a connection next reads.
        """

    def accumulator(self, stream: Stream) -> Tensor:
        """Returns the rows to which the block must add its output."""

    def write(self, stream: Stream, output: Tensor, weights: Tensor) -> None:
        """Takes the accumulator into the stream, whose rows may be only some of those that were read."""


def load_connection(block: connections.HeadConnection | None, load: LayerLoader) -> Connection:
    match block:
        case None:
            return _Plain()
        case connections.HyperConnection():
            return _HyperConnection(block, load)
        case connections.GatedConnection():
            return _GatedConnection(block, load)
        case connections.ResidualAttention():
            return _ResidualAttention(block, load)
        case connections.StreamSum():
            return _StreamSum(block, load)


class _Plain:
    """The usual residual connection, in which a block reads the only stream and adds straight to it."""

    def read(self, stream: Stream) -> tuple[Tensor, Tensor]:
        return stream.residual, stream.residual[:, :0]

    def accumulator(self, stream: Stream) -> Tensor:
        return stream.residual

    def write(self, stream: Stream, output: Tensor, weights: Tensor) -> None:
        pass


class _OfStreams:
    """What the connections of several streams have in common."""

    def __init__(self, streams: int, load: LayerLoader) -> None:
        self._ops, self._count, self._hidden = load.ops, streams, load.hidden

    def accumulator(self, stream: Stream) -> Tensor:
        return zeros(self._ops, "block output", stream.residual[:, : self._hidden])

    def write(self, stream: Stream, output: Tensor, weights: Tensor) -> None:
        shares, mixing = weights.tensor_split([self._count], dim=1)
        self._ops.update_streams(self._streams(stream), output, shares, mixing if mixing.shape[1] else None)

    def _streams(self, stream: Stream) -> Tensor:
        """Returns the residual as [token, stream, dimension]."""
        return torch.unflatten(stream.residual, 1, (-1, self._hidden))

    def _for_each_stream(self, value: float) -> Tensor:
        """Returns one row of constant weights, which `expand` repeats for every token."""
        return torch.full((1, self._count), value, device=self._ops.device)


class _HyperConnection(_OfStreams):
    def __init__(self, block: connections.HyperConnection, load: LayerLoader) -> None:
        super().__init__(block.streams, load)
        self._block = block
        matrix, scale = block.projection.matrix, load.vector(block.projection.scale)
        self._norm = load.plain_norm(matrix.columns)
        # Threads share out a product by rows, and this has too few. So its columns are cut into a stack.
        least = math.lcm(block_values(matrix), _LEAST_PART_COLUMNS)
        parts = 1 if matrix.columns % least else math.gcd(_MAX_PARTS, matrix.columns // least)
        self._stack = load.in_column_parts(matrix, parts)
        self._part_weights = torch.ones(1, parts, device=load.ops.device) * (1 if scale is None else scale)
        scales, bias = load.values(block.scales), load.values(block.bias)
        self._mixing = StreamMixing(block.streams, scales, bias, block.iterations, block.epsilon)

    def read(self, stream: Stream) -> tuple[Tensor, Tensor]:
        ops, block, streams = self._ops, self._block, self._streams(stream)
        weights = ops.mixing_weights(self._logits(stream.residual), self._mixing)
        own, for_output = weights.tensor_split([self._count], dim=1)
        if not block.lagging:
            return ops.sum_streams(streams, own), for_output
        previous = stream.carried[:, block.lagging.columns]
        x = (
            contiguous(ops, "block input", streams[:, 0])
            if block.first
            else ops.sum_streams(streams, previous)
        )
        ops.copy(own[:, None], previous[:, None])
        return x, for_output

    def _logits(self, residual: Tensor) -> Tensor:
        ops, weights = self._ops, self._part_weights.expand(len(residual), -1)
        normed = ops.scratch_rows("normalised streams", *residual.shape)
        ops.normalize(residual[:, None], self._norm, normed[:, None])
        products = ops.project_heads(normed.view(*weights.shape, -1), self._stack)
        return ops.sum_streams(products.view(*weights.shape, -1), weights)


class _GatedConnection(_OfStreams):
    def __init__(self, block: connections.GatedConnection, load: LayerLoader) -> None:
        super().__init__(block.streams, load)
        # Whatever is made from the normalised streams is divided by their number, so the norm does that.
        self._norm = load.norm(flattened(block.norm), 1 / block.streams)
        self._down, self._up = list(map(load.linear, block.down)), [load.linear(block.up)]
        self._rank = block.up.matrix.columns
        self._ones, self._twos = self._for_each_stream(1.0), self._for_each_stream(2.0)

    def read(self, stream: Stream) -> tuple[Tensor, Tensor]:
        ops, streams = self._ops, self._streams(stream)
        normed = ops.scratch_rows("normalised streams", *stream.residual.shape)
        by_stream = normed.view(streams.shape)
        ops.normalize(streams, self._norm, by_stream)
        short, injected = ops.project(normed, None, self._down).tensor_split([self._rank], dim=1)
        shares = injected
        if injected.shape[1]:
            shares = contiguous(ops, "stream shares", self._twos.expand_as(injected))
            ops.multiply(shares[:, None], injected[:, None], Gating.SIGMOID)
        short = contiguous(ops, "stream gate", short)
        ops.multiply(short[:, None], short[:, None], Gating.SIGMOID)
        ops.multiply(normed[:, None], ops.project(short, None, self._up)[:, None], Gating.SIGMOID)
        return ops.sum_streams(by_stream, self._ones.expand(len(normed), -1)), shares


class _ResidualAttention(_OfStreams):
    def __init__(self, block: connections.ResidualAttention, load: LayerLoader) -> None:
        super().__init__(block.streams, load)
        self._query: Norm = load.norm(block.query)
        self._banks = block.banks

    def read(self, stream: Stream) -> tuple[Tensor, Tensor]:
        used = self._streams(stream)[:, : self._count]
        return self._ops.sum_streams(used, self._ops.score_streams(used, self._query)), stream.residual[:, :0]

    def write(self, stream: Stream, output: Tensor, weights: Tensor) -> None:
        streams = self._streams(stream)
        if self._banks:
            self._ops.copy(streams[:, :1], streams[:, self._count, None])
            self._ops.copy(output[:, None], streams[:, :1])
        else:
            self._ops.add(streams[:, :1], output[:, None])


class _StreamSum(_OfStreams):
    def __init__(self, block: connections.StreamSum, load: LayerLoader) -> None:
        super().__init__(block.streams, load)
        self._carried, self._mean = block.weights, self._for_each_stream(1 / block.streams)

    def read(self, stream: Stream) -> tuple[Tensor, Tensor]:
        streams = self._streams(stream)
        weights = stream.carried[:, self._carried.columns] if self._carried else self._mean
        return self._ops.sum_streams(streams, weights.expand(len(streams), -1)), stream.residual[:, :0]
