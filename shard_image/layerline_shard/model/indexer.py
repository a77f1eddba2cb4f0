"""Runs the indexer of sparse attention, which picks the positions that each token sees."""

from torch import Tensor

from layerline.models.indexer import Indexer, Sparsity
from layerline.models.rope import GroupRope
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import Norm
from layerline_shard.backends.sparse import Pooling, Ranking, Selection
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.model.mixer import Caches, PositionTables


class Selector:
    """Gives a mixer its selection, from its own indexer or from the carried columns.

    The methods take the indexer's caches. Like a mixer, it scores only in its second half, which a prompt's
    last layer and an MTP head skip for most tokens.
    """

    def __init__(self, block: Sparsity, load: LayerLoader) -> None:
        self._ops, self._block = load.ops, block
        self._indexer = _Indexer(block.indexer, load) if block.indexer else None

    def store(
        self,
        inputs: tuple[Tensor, Norm | None],
        query_inputs: tuple[Tensor, Norm | None],
        tables: PositionTables,
        caches: Caches,
        batch: Batch,
        out: Tensor,
    ) -> None:
        """Caches the tokens' keys, and writes what `select` needs to `out`, which has `query_width` columns.

        Each input comes with the norm that it is to go through. It overwrites the results of `project`.
        """
        if self._indexer:
            self._indexer.store_keys(*inputs, tables, caches, batch, out)
            self._indexer.make_queries(*query_inputs, tables, out)

    def select(self, stored: Tensor, caches: Caches, batch: Batch, carried: Tensor) -> Selection:
        """Returns the selection for rows that `store` has written."""
        block = self._block
        if block.shared:
            rows = carried[:, block.shared.columns]
        else:
            rows = self._ops.scratch_rows("selection", len(stored), block.lists * block.budget)
        blocks = rows.unflatten(1, (block.lists, -1))
        if self._indexer and (indexer := block.indexer):
            ranking = Ranking(indexer.rectified, block.block // indexer.ratio, block.pinned)
            self._ops.select(*self._indexer.parts_of(stored), caches[0], batch, ranking, blocks)
        return Selection(blocks, block.block, block.tail)


class _Indexer:
    """The weights of an indexer. A token's stored row has its queries, and then any weights of its heads."""

    def __init__(self, block: Indexer, load: LayerLoader) -> None:
        self._ops, self._block = load.ops, block
        self._query = [load.linear(block.query)]
        self._inputs = [load.linear(p) for p in (block.key, block.pool_gate, block.weights) if p]
        self._query_norm, self._key_norm = map(load.optional_norm, (block.query_norm, block.key_norm))
        self._layer_norm = None
        if norm := block.layer_norm:
            self._layer_norm = Norm(load.values(norm.weight), norm.epsilon), load.values(norm.bias)
        bias = load.values(block.pool_bias).view(block.ratio, -1) if block.pool_bias else None
        self._pooling = Pooling(block.ratio, bool(block.pool_gate), bias)

    def parts_of(self, stored: Tensor) -> tuple[Tensor, Tensor | None]:
        block = self._block
        queries, weights = stored.tensor_split([block.heads * block.size], dim=1)
        return queries.unflatten(1, (block.heads, -1)), weights if block.weights else None

    def store_keys(
        self, x: Tensor, norm: Norm | None, tables: PositionTables, caches: Caches, batch: Batch, out: Tensor
    ) -> None:
        ops, block = self._ops, self._block
        projected = ops.project(x, norm, self._inputs)
        if (weights := self.parts_of(out)[1]) is not None:
            ops.copy(projected[:, None, -block.heads :], weights[:, None])
        keys = projected[:, : block.size]
        if self._layer_norm:
            ops.layer_norm(keys[:, None], *self._layer_norm)
        if block.ratio > 1:
            recent = caches[1]
            ops.store_rows(projected[:, : recent.shape.key_size], recent, batch)
            keys = ops.pool(recent, batch, self._pooling)
        if self._key_norm:
            ops.normalize(keys[:, None], self._key_norm, keys[:, None])
        if rope := block.rope:
            cos_sin = tables[GroupRope(rope, block.ratio) if block.ratio > 1 else rope]
            ops.rotate(keys[:, None, : rope.width], cos_sin, halves=rope.halves)
        ops.store_rows(keys, caches[0], batch)

    def make_queries(self, x: Tensor, norm: Norm | None, tables: PositionTables, out: Tensor) -> None:
        ops, (queries, _) = self._ops, self.parts_of(out)
        projected = ops.project(x, norm, self._query).view(queries.shape)
        if self._query_norm:
            ops.normalize(projected, self._query_norm, queries)
        else:
            ops.copy(projected, queries)
        if rope := self._block.rope:
            ops.rotate(queries[..., : rope.width], tables[rope], halves=rope.halves)
