"""Works out the part of a model that one rank of a tensor-parallel group holds.

A rank has some heads of each attention, some columns of each MLP and some rows of the vocabulary. It takes
the rows of a matrix that produces those and the columns of one that reads them, so the ranks' results add up.
"""

import math
from dataclasses import dataclass, replace
from itertools import accumulate

from gguf.constants import GGML_QUANT_SIZES

from layerline.errors import LayerlineError
from layerline.models.gguf_header import TensorInfo
from layerline.models.layout import MLP, Architecture, LatentAttention, Layer, SelfAttention
from layerline.models.projection import Projection, ProjectionSlice, keep_columns, keep_rows
from layerline.protocol.model_location import MAX_RANKS

_LEAST_COLUMNS = 32


def partition_for_rank(model: Architecture, rank: int, ranks: int) -> Architecture:
    """Returns one rank's part of the model. No part is larger than rank 0's.

    It raises `InvalidSpec`, naming the degrees that would work, if `ranks` does not divide the model.
    """
    if ranks == 1:
        return model
    if why := _obstacle(model, ranks):
        degrees = [str(degree) for degree in range(2, MAX_RANKS + 1) if not _obstacle(model, degree)]
        others = f"these would: {', '.join(degrees)}" if degrees else "no degree above 1 would"
        raise LayerlineError(
            "InvalidSpec", f"a tensor degree of {ranks} does not divide this model, since {why}; {others}"
        )
    return replace(
        model, blocks=tuple(map(_RankPartitioner(rank, ranks).layer, model.blocks)), rank=rank, ranks=ranks
    )


def _obstacle(model: Architecture, ranks: int) -> str | None:
    """Returns why the model cannot be divided among `ranks`, or None if it can."""
    for layer in model.blocks:
        attention, output = layer.attention, layer.attention.output.matrix
        if not attention.kv.latent and attention.kv.heads % ranks:
            return f"it has {attention.kv.heads} key heads"
        if attention.heads % ranks:
            return f"it has {attention.heads} heads"
        if output.columns // ranks % _block_values(output):
            return f"{output.name} would be cut inside a {output.type.name} block"
        for mlp in filter(None, (layer.dense, layer.experts.mlps if layer.experts else None)):
            if (blocks := _num_blocks(mlp.down.matrix)) < ranks:
                return f"{mlp.down.matrix.name} is only {blocks} block{'s' * (blocks > 1)} wide"
    return None


def _block_values(matrix: TensorInfo) -> int:
    return int(GGML_QUANT_SIZES[matrix.type][0])


def _cut_multiple(matrix: TensorInfo) -> int:
    """Returns the number of columns at whose multiples an MLP's down projection may be cut."""
    return math.lcm(_block_values(matrix), _LEAST_COLUMNS)


def _num_blocks(matrix: TensorInfo) -> int:
    """Returns how many such runs of columns the matrix has."""
    return -(-matrix.columns // _cut_multiple(matrix))


@dataclass(frozen=True)
class _RankPartitioner:
    """Cuts each layer down to what one rank holds."""

    rank: int
    ranks: int

    def layer(self, layer: Layer) -> Layer:
        attention, experts = layer.attention, layer.experts
        return replace(
            layer,
            attention=self._latent(attention)
            if isinstance(attention, LatentAttention)
            else self._attention(attention),
            dense=layer.dense and self._mlp(layer.dense),
            experts=experts and replace(experts, mlps=self._mlp(experts.mlps)),
        )

    def _attention(self, whole: SelfAttention) -> SelfAttention:
        kv = whole.kv
        if len(whole.qkv) == 1:
            widths = (whole.heads * kv.key_size, kv.heads * kv.key_size, kv.heads * kv.value_size)
            runs = map(self._share, widths, accumulate(widths, initial=0))
            qkv: tuple[Projection, ...] = (keep_rows(whole.qkv[0], *runs),)
        else:
            qkv = tuple(map(self._some_rows, whole.qkv))
        return replace(
            whole,
            qkv=qkv,
            output=self._columns(whole.output, self._share(whole.output.matrix.columns)),
            heads=whole.heads // self.ranks,
            first_head=self._share(whole.heads).start,
            kv=replace(kv, heads=kv.heads // self.ranks),
        )

    def _latent(self, whole: LatentAttention) -> LatentAttention:
        """Divides the heads. They all read the one latent vector, so every rank computes and caches that."""
        return replace(
            whole,
            query=whole.query if whole.query_up else self._some_rows(whole.query),
            query_up=whole.query_up and self._some_rows(whole.query_up),
            keys=self._some_matrices(whole.keys),
            values=self._some_matrices(whole.values),
            output=self._columns(whole.output, self._share(whole.output.matrix.columns)),
            heads=whole.heads // self.ranks,
        )

    def _mlp(self, whole: MLP) -> MLP:
        down = whole.down.matrix
        start, stop = (
            min(down.columns, _cut_multiple(down) * -(-edge * _num_blocks(down) // self.ranks))
            for edge in (self.rank, self.rank + 1)
        )
        own = range(start, stop)
        gate, up = keep_rows(whole.gate, own), keep_rows(whole.up, own)
        return replace(whole, gate=gate, up=up, down=self._columns(whole.down, own))

    def _share(self, count: int, offset: int = 0) -> range:
        """Returns this rank's equal share of `count` items that start at `offset`."""
        size = count // self.ranks
        return range(offset + self.rank * size, offset + (self.rank + 1) * size)

    def _some_rows(self, whole: Projection) -> Projection:
        return keep_rows(whole, self._share(whole.matrix.rows))

    def _some_matrices(self, whole: Projection) -> Projection:
        stack = whole.matrix
        held = replace(stack, shape=(stack.shape[0] // self.ranks, *stack.shape[1:]))
        return replace(
            whole,
            matrix=held,
            cut=ProjectionSlice(whole, (self._share(stack.rows),), (range(stack.columns),)),
        )

    def _columns(self, whole: Projection, own: range) -> Projection:
        return keep_columns(whole, own, bias=self.rank == 0)
