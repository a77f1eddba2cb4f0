"""The attention blocks as plain data, and how tensor-parallel ranks divide their heads."""

from dataclasses import dataclass, replace
from itertools import accumulate

from layerline.models.cache_spec import CacheSpec
from layerline.models.features import KvShape
from layerline.models.gguf_header import TensorInfo
from layerline.models.indexer import Sparsity
from layerline.models.projection import Projection
from layerline.models.rank_share import RankShare, columns_obstacle
from layerline.models.rope import Rope


@dataclass(frozen=True)
class QueryScale:
    """Multiplies queries by 1 + slope * log(1 + position // period)."""

    period: int
    slope: float


@dataclass(frozen=True)
class SelfAttention:
    """Multi-head or grouped-query attention, with the norms around it."""

    norm: TensorInfo | None
    # Side by side, their results are the queries, keys and values, less those that come from elsewhere.
    qkv: tuple[Projection, ...]
    output: Projection
    heads: int
    kv: KvShape
    rope: Rope | None
    scale: float
    window: int = 0  # the sliding window in tokens, or 0 for the whole context
    cap: float = 0.0  # the soft cap on scores, or 0 for none
    query_norm: TensorInfo | None = None
    key_norm: TensorInfo | None = None
    norms_span_heads: bool = False  # those two norms take all heads as one vector
    normed_values: bool = False  # each head's value goes through a norm without weights
    values_from_keys: bool = False  # the values are the keys before their norm and rotation
    kv_source: int | None = None  # the earlier layer whose keys and values it attends to
    query_scale: QueryScale | None = None
    gate: Projection | None = None  # its sigmoid multiplies the heads' results
    sinks: TensorInfo | None = None
    first_head: int = 0  # where a rank's heads start among the model's, all of which `sinks` has
    post_norm: TensorInfo | None = None
    sparsity: Sparsity | None = None

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        own = (CacheSpec(self.kv, self.window),) if self.kv_source is None else ()
        return own + (self.sparsity.caches if self.sparsity else ())

    @property
    def inputs(self) -> tuple[Projection, ...]:
        return *self.qkv, *filter(None, [self.gate])

    @property
    def projections(self) -> tuple[Projection, ...]:
        return *self.inputs, *(self.sparsity.projections if self.sparsity else ()), self.output

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        """The floats in one token's queries, keys and values."""
        kv = self.kv
        return self.heads * kv.key_size, kv.heads * kv.key_size, kv.heads * kv.value_size

    @property
    def width(self) -> int:
        """The floats that the block produces for one token before it attends."""
        projected = sum(projection.matrix.rows for projection in self.inputs)
        if self.sparsity:  # The rows are copied, to have the indexer's queries beside them.
            projected += projected + self.sparsity.width
        if self.norms_span_heads and self.query_norm and self.key_norm:
            whole = self.query_norm.columns + self.key_norm.columns
            projected += 2 * whole * (whole > sum(self.qkv_widths[:2]))  # A rank gathers the others' heads.
        return projected + self.values_from_keys * sum(self.qkv_widths)

    def obstacle(self, ranks: int) -> str | None:
        """Returns why `ranks` cannot divide the block, or None if they can."""
        if self.kv.heads % ranks:
            return f"it has {self.kv.heads} key heads"
        return columns_obstacle(self.output, ranks)

    def for_rank(self, share: RankShare) -> "SelfAttention":
        widths = self.qkv_widths
        if self.qkv[0].matrix.rows == sum(widths):
            runs = map(share.of, widths, accumulate(widths, initial=0))
            qkv: tuple[Projection, ...] = (share.rows(self.qkv[0], *runs),)
        else:
            qkv = tuple(map(share.rows, self.qkv))
        return replace(
            self,
            qkv=qkv,
            gate=self.gate and share.rows(self.gate),
            output=share.columns(self.output),
            heads=self.heads // share.ranks,
            first_head=share.of(self.heads).start,
            kv=replace(self.kv, heads=self.kv.heads // share.ranks),
            sparsity=self.sparsity and self.sparsity.for_rank(share),
        )


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's multi-head latent attention.

    All heads' keys and values derive from one short vector, and only that and a shared key are cached. That
    key is the part that RoPE rotates.
    """

    norm: TensorInfo
    query: Projection  # gives the queries, or what `query_norm` and `query_up` make them from
    query_norm: TensorInfo | None
    query_up: Projection | None
    latent: Projection  # gives what is cached
    latent_norm: TensorInfo
    keys: Projection  # for each head, from the unrotated part of its query to the latent space
    values: Projection  # for each head, from the latent space to its value
    output: Projection
    heads: int
    kv: KvShape
    rope: Rope | None
    scale: float
    gate: Projection | None = None  # its sigmoid multiplies the heads' results
    sparsity: Sparsity | None = None

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return CacheSpec(self.kv), *(self.sparsity.caches if self.sparsity else ())

    @property
    def projections(self) -> tuple[Projection, ...]:
        inputs = (
            self.query,
            self.query_up,
            self.latent,
            self.gate,
            *(self.sparsity.projections if self.sparsity else ()),
        )
        return tuple(filter(None, (*inputs, self.keys, self.values, self.output)))

    @property
    def width(self) -> int:
        """The floats in each head's query, that query in the latent space, and the mix that it attends to."""
        queries = (self.query_up or self.query).matrix.rows
        gates = 2 * self.gate.matrix.rows if self.gate else 0
        selecting = self.sparsity.width if self.sparsity else 0
        return queries + (self.heads + 1) * self.kv.key_size + self.keys.matrix.rows + gates + selecting

    def obstacle(self, ranks: int) -> str | None:
        """Returns why `ranks` cannot divide the block, or None if they can."""
        return f"it has {self.heads} heads" if self.heads % ranks else columns_obstacle(self.output, ranks)

    def for_rank(self, share: RankShare) -> "LatentAttention":
        """Divides the heads. They all read the one latent vector, so every rank computes and caches that."""
        return replace(
            self,
            query=self.query if self.query_up else share.rows(self.query),
            query_up=self.query_up and share.rows(self.query_up),
            gate=self.gate and share.rows(self.gate),
            keys=share.matrices(self.keys),
            values=share.matrices(self.values),
            output=share.columns(self.output),
            heads=self.heads // share.ranks,
        )
