"""Sparse attention as plain data: which positions a token sees, and the indexer that picks them."""

from dataclasses import dataclass, replace

from layerline.models.cache_spec import CacheSpec
from layerline.models.connections import Carried
from layerline.models.features import KvShape
from layerline.models.gguf_header import TensorInfo
from layerline.models.projection import Projection
from layerline.models.rank_share import RankShare
from layerline.models.rope import Rope


@dataclass(frozen=True)
class LayerNorm:
    """A norm that centres its input first, and adds a bias last."""

    weight: TensorInfo
    bias: TensorInfo
    epsilon: float


@dataclass(frozen=True)
class Indexer:
    """Scores earlier tokens by small keys, which it caches and all its heads share.

    A key goes through `layer_norm`, pooling, `key_norm` and `rope`, in that order. Its score is the sum, over
    the heads, of weight * relu(query @ key).
    """

    query: Projection  # It reads the block's input, or in latent attention what the queries are made from.
    key: Projection
    weights: Projection | None = None  # gives each head's weight, which is otherwise 1
    query_norm: TensorInfo | None = None
    key_norm: TensorInfo | None = None
    layer_norm: LayerNorm | None = None
    rope: Rope | None = None  # the attention's own, for the first dimensions of each head
    rectified: bool = True  # if this is not set, there is no ReLU
    # So many tokens' keys are pooled into one, which rotates as the first of them. It is their mean, or with
    # a gate their sum under the softmax of the gate's results plus `pool_bias`, which is [token, dimension].
    ratio: int = 1
    pool_gate: Projection | None = None
    pool_bias: TensorInfo | None = None

    @property
    def size(self) -> int:
        return self.key.matrix.rows

    @property
    def heads(self) -> int:
        return self.query.matrix.rows // self.size

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """The keys and, if they are pooled, what the next one needs of the recent tokens."""
        keys = CacheSpec(KvShape.of_rows(self.size, ratio=self.ratio))
        recent = CacheSpec(KvShape.of_rows(self.size * (1 + bool(self.pool_gate)), exact=True), self.ratio)
        return (keys, recent) if self.ratio > 1 else (keys,)

    @property
    def projections(self) -> tuple[Projection, ...]:
        return tuple(filter(None, (self.query, self.key, self.pool_gate, self.weights)))

    @property
    def query_width(self) -> int:
        """The floats in one token's queries and their weights."""
        return self.heads * (self.size + bool(self.weights))


@dataclass(frozen=True)
class Sparsity:
    """Limits each token's attention to the `budget` best blocks of positions.

    If keys are pooled, a block is one key's tokens. Otherwise it is as good as its best token.
    """

    indexer: Indexer | None  # Without one, the layer takes the selection that an earlier one left.
    budget: int
    block: int = 1
    lists: int = 1  # The indexer's heads and the attention's are divided among so many selections.
    pinned: int = 0  # so many of the newest blocks are always among the best
    tail: bool = False  # the tokens after the last whole block are seen too
    shared: Carried | None = None  # where the selection is left for later layers, or found

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return self.indexer.caches if self.indexer else ()

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.indexer.projections if self.indexer else ()

    @property
    def query_width(self) -> int:
        return self.indexer.query_width if self.indexer else 0

    @property
    def width(self) -> int:
        """The floats that selecting produces for one token."""
        if not self.indexer:
            return 0
        projected = sum(projection.matrix.rows for projection in self.projections)
        return projected + self.query_width + self.indexer.size + self.lists * self.budget

    def for_rank(self, share: RankShare) -> "Sparsity":
        """Divides the lists, which go with the key heads. A single one is worked out by every rank."""
        if self.lists == 1:
            return self
        assert self.indexer
        assert not (self.indexer.weights or self.shared)
        indexer = replace(self.indexer, query=share.rows(self.indexer.query))
        return replace(self, indexer=indexer, lists=self.lists // share.ranks)
