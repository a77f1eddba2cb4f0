"""The block that keeps a recurrent state where attention keeps KV: Gated DeltaNet, KDA or Mamba-2."""

from dataclasses import dataclass, replace

from layerline.models.cache_spec import CacheSpec
from layerline.models.features import Gating, StateRule, StateShape
from layerline.models.gguf_header import TensorInfo
from layerline.models.projection import Projection, keep_rows
from layerline.models.rank_share import RankShare, block_values


@dataclass(frozen=True)
class Recurrent:
    """Projections into a recurrence, whose result is normalised, gated and projected back.

    A tensor-parallel rank has some key heads, with the heads that share them. Its projections and `shape` are
    then its own, but the small tensors stay whole, and `head_runs` and `channel_runs` say what it takes.
    """

    norm: TensorInfo | None
    shape: StateShape
    channels: tuple[Projection, ...]  # one for all that the convolution reads, or one for each of three parts
    gate: Projection
    decay: Projection
    beta: Projection | None
    conv: tuple[TensorInfo, ...]  # one after another, they are [channel, tap]
    decay_bias: TensorInfo
    decay_rate: TensorInfo
    # Its one row normalises each head. In Mamba-2 it has a row for each key head's heads together.
    output_norm: TensorInfo
    output: Projection
    gating: Gating = Gating.SILU
    gate_first: bool = False  # the gate applies before `output_norm`, and not after it
    tiled: bool = False  # head h has key head h % key_heads, where otherwise neighbours share one
    # If these are set, `gate` and `decay` give only short vectors, from which these make the whole ones.
    gate_up: Projection | None = None
    decay_up: Projection | None = None
    conv_bias: TensorInfo | None = None
    skip: TensorInfo | None = None
    decay_floor: float = 0.0  # if set, the negative bound that a decay's logarithm approaches
    rank: int = 0
    ranks: int = 1

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (CacheSpec(self.shape),)

    @property
    def inputs(self) -> tuple[Projection, ...]:
        """The projections that read the residual stream."""
        return tuple(filter(None, (*self.channels, self.gate, self.decay, self.beta)))

    @property
    def projections(self) -> tuple[Projection, ...]:
        return tuple(filter(None, (*self.inputs, self.gate_up, self.decay_up, self.output)))

    @property
    def width(self) -> int:
        """How many values the block's ops produce for one token, before the output projection."""
        produced = sum(projection.matrix.rows for projection in self.projections[:-1])
        return produced + self.shape.heads * self.shape.value_size

    def head_runs(self, width: int, offset: int = 0) -> tuple[range, ...]:
        """Returns this rank's part of a whole model's list with `width` items for each head."""
        tiles = self.shape.heads // self.shape.key_heads if self.tiled else 1
        size = self.shape.heads // tiles * width
        starts = (offset + (tile * self.ranks + self.rank) * size for tile in range(tiles))
        return tuple(range(start, start + size) for start in starts)

    def channel_runs(self) -> tuple[range, ...]:
        """Returns this rank's part of the whole model's convolution channels."""
        shape = self.shape
        keys, values = shape.key_heads * shape.key_size, shape.heads * shape.value_size
        values_first = shape.rule is StateRule.MAMBA2
        first_key = self.ranks * values * values_first + self.rank * keys
        key_runs = [range(start, start + keys) for start in (first_key, first_key + self.ranks * keys)]
        if values_first:
            return *self.head_runs(shape.value_size), *key_runs
        return *key_runs, *self.head_runs(shape.value_size, 2 * self.ranks * keys)

    def obstacle(self, ranks: int) -> str | None:
        """Returns why the block cannot be divided among `ranks`, or None if it can."""
        shape, output = self.shape, self.output.matrix
        if shape.key_heads % ranks:
            return f"its recurrent layers have {shape.key_heads} key heads"
        if len(self.head_runs(shape.value_size)[0]) // ranks % block_values(output):
            return f"{output.name} would be cut inside a {output.type.name} block"
        return None

    def for_rank(self, share: RankShare) -> "Recurrent":
        """Returns one rank's part of the block. The short vectors are whole on every rank."""
        whole, rank, ranks = self.shape, share.rank, share.ranks
        shape = replace(whole, heads=whole.heads // ranks, key_heads=whole.key_heads // ranks)
        own = replace(self, shape=shape, rank=rank, ranks=ranks)

        def by_head(projection: Projection) -> Projection:
            return keep_rows(projection, *own.head_runs(projection.matrix.rows // whole.heads))

        if len(self.channels) == 1:
            channels: tuple[Projection, ...] = (keep_rows(self.channels[0], *own.channel_runs()),)
        else:
            queries, keys, values = self.channels
            channels = share.rows(queries), share.rows(keys), by_head(values)
        return replace(
            own,
            channels=channels,
            gate=self.gate if self.gate_up else by_head(self.gate),
            gate_up=self.gate_up and by_head(self.gate_up),
            decay=self.decay if self.decay_up else by_head(self.decay),
            decay_up=self.decay_up and by_head(self.decay_up),
            beta=self.beta and by_head(self.beta),
            output=share.columns(self.output, *own.head_runs(shape.value_size)),
        )
