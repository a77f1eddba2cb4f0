"""DeepSeek V4's attention as plain data, and how tensor-parallel ranks divide it.

A token sees a sliding window, and beyond it only compressed rows, each of which stands for a group of tokens.
Every row is both the key and the value of all heads. RoPE rotates its last dimensions, as the group's first
position.
"""

from dataclasses import dataclass, replace

from layerline.models.cache_spec import CacheId, CacheSpec
from layerline.models.connections import Carried
from layerline.models.features import KvShape
from layerline.models.gguf_header import TensorInfo
from layerline.models.projection import Projection
from layerline.models.rank_share import RankShare, columns_obstacle
from layerline.models.rope import GroupRope, Rope

_ROWS_CACHE = 1  # A layer's compressed rows come after its window.


@dataclass(frozen=True)
class Compressor:
    """Makes one normalised row of every `ratio` tokens: their values' sum under their gates' softmax."""

    values: Projection
    norm: TensorInfo
    ratio: int
    gate: Projection | None = None  # A ratio of 1 needs none.
    bias: TensorInfo | None = None  # [place in the group, gate]
    overlap: bool = False  # the first half of a token's values and gates counts in the next group

    @property
    def projections(self) -> tuple[Projection, ...]:
        return tuple(filter(None, (self.values, self.gate)))

    @property
    def width(self) -> int:
        """The floats in one token's values and gates."""
        return sum(projection.matrix.rows for projection in self.projections)

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """What the next row needs of the recent tokens."""
        recent = CacheSpec(KvShape.of_rows(self.width, exact=True), self.ratio * (1 + self.overlap))
        return (recent,) if self.ratio > 1 else ()


@dataclass(frozen=True)
class Candidates:
    """The blocks to which an indexer's choice is narrowed: the newest, and those with the best rows."""

    blocks: Carried
    block: int


@dataclass(frozen=True)
class RowIndexer:
    """Picks compressed rows by small keys, whose score is the sum over heads of weight * relu(query @ key).

    The keys come from `compressor`, or by `key` from the rows before their rotation, or else from `shared`.
    """

    query: Projection  # It reads what the attention's queries are made from.
    weights: Projection
    compressor: Compressor | None = None
    key: Projection | None = None
    key_norm: TensorInfo | None = None
    shared: Carried | None = None  # where each new key is left for later layers, or found
    proposes: Candidates | None = None
    within: Candidates | None = None

    @property
    def size(self) -> int:
        return self.query.matrix.rows // self.weights.matrix.rows


@dataclass(frozen=True)
class CompressedKv:
    """The compressed rows that a layer sees, and where they come from.

    A layer reads the cache of `source`, or has its own. That it fills from `compressor`, or else from
    `shared_rows`, so that a layer far from the one that makes the rows can be on another shard.
    """

    ratio: int
    compressor: Compressor | None = None
    source: int | None = None
    shared_rows: Carried | None = None  # where each new row is left for later layers, or found
    budget: int = 0  # how many rows a token sees, or 0 for all
    indexer: RowIndexer | None = None
    shared_selection: Carried | None = None  # where the indexer's choice is left for later layers, or found

    @property
    def compressors(self) -> tuple[Compressor, ...]:
        return tuple(filter(None, (self.compressor, self.indexer.compressor if self.indexer else None)))


@dataclass(frozen=True)
class CompressedAttention:
    """Attention in which one softmax spans the window, any compressed rows and each head's sink.

    The result is rotated back by the token's own position, since the values are rotated too.
    """

    norm: TensorInfo
    query: Projection  # gives what `query_norm` and `query_up` make the queries from
    query_norm: TensorInfo
    query_up: Projection
    kv: Projection
    kv_norm: TensorInfo
    sinks: TensorInfo
    groups: Projection  # a stack, with a matrix for each group of heads' results
    output: Projection
    rope: Rope
    window: int
    normed_queries: bool  # each head's query goes through a norm without weights
    compressed: CompressedKv | None = None
    first_head: int = 0  # where a rank's heads start among the model's, all of which `sinks` has

    @property
    def size(self) -> int:
        return self.kv.matrix.rows

    @property
    def heads(self) -> int:
        return self.query_up.matrix.rows // self.size

    @property
    def indexer(self) -> RowIndexer | None:
        return self.compressed.indexer if self.compressed else None

    @property
    def group_rope(self) -> GroupRope | None:
        compressor = self.compressed.compressor if self.compressed else None
        return GroupRope(self.rope, compressor.ratio) if compressor and compressor.ratio > 1 else None

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """The window, and then any of these: the rows, the indexer's keys and each compressor's."""
        window, compressed = CacheSpec(KvShape.of_rows(self.size), self.window), self.compressed
        if not compressed or compressed.source is not None:
            return (window,)
        sizes = self.size, *([self.indexer.size] if self.indexer else [])
        rows = (CacheSpec(KvShape.of_rows(size, ratio=compressed.ratio)) for size in sizes)
        return window, *rows, *(cache for compressor in compressed.compressors for cache in compressor.caches)

    @property
    def borrowed_caches(self) -> tuple[CacheId, ...]:
        source = self.compressed.source if self.compressed else None
        return () if source is None else (CacheId(source, _ROWS_CACHE),)

    @property
    def inputs(self) -> tuple[Projection, ...]:
        """The matrices that read the block's input."""
        compressors = self.compressed.compressors if self.compressed else ()
        compressing = (projection for compressor in compressors for projection in compressor.projections)
        return self.query, *([self.indexer.weights] if self.indexer else []), self.kv, *compressing

    @property
    def projections(self) -> tuple[Projection, ...]:
        indexing = (self.indexer.query, self.indexer.key) if self.indexer else ()
        return *self.inputs, *filter(None, indexing), self.query_up, self.groups, self.output

    @property
    def widths(self) -> tuple[int, ...]:
        """The floats produced for one token: the queries, which all layers have alike, and then the rest."""
        queries = self.query_up.matrix.rows
        rest = sum(projection.matrix.rows for projection in self.projections) - queries
        return queries, rest + (self.compressed.budget if self.compressed else 0)

    def obstacle(self, ranks: int) -> str | None:
        """Returns why `ranks` cannot divide the block, or None if they can."""
        groups = self.groups.matrix.shape[0]
        return f"it has {groups} groups of heads" if groups % ranks else columns_obstacle(self.output, ranks)

    def for_rank(self, share: RankShare) -> "CompressedAttention":
        """Divides the groups of heads. All heads read the same rows, so every rank makes and picks those."""
        return replace(
            self,
            query_up=share.rows(self.query_up),
            groups=share.matrices(self.groups),
            output=share.columns(self.output),
            first_head=share.of(self.heads).start,
        )
