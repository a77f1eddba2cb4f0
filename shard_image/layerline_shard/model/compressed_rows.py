"""Makes and caches the compressed rows of DeepSeek V4's attention, and picks those that each token sees."""

from typing import Any

from torch import Tensor

from layerline.models.compressed_attention import Candidates, CompressedKv, Compressor, RowIndexer
from layerline.models.connections import Carried
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import Backend, Norm
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.sparse import IndexerShape, Pooling, Ranking, Selection
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.model.mixer import Caches


def rotate_ends(ops: Backend[Any], heads: Tensor, cos_sin: Tensor, *, inverse: bool = False) -> None:
    """Rotates the last dimensions of a [token, head, dimension] view in place."""
    ops.rotate(heads[..., -cos_sin.shape[1] :], cos_sin, inverse=inverse)


def indexer_shapes(block: CompressedKv) -> tuple[IndexerShape, ...]:
    """Returns the shape of each selection that the layer makes."""
    if not (indexer := block.indexer):
        return ()
    budgets = block.budget, *([indexer.proposes.blocks.width] if indexer.proposes else [])
    return tuple(IndexerShape(indexer.weights.matrix.rows, indexer.size, budget) for budget in budgets)


class CompressedRows:
    """One layer's compressors and indexer. The methods take the layer's caches less its window."""

    def __init__(self, block: CompressedKv, load: LayerLoader) -> None:
        self._ops, self._block = load.ops, block
        self._compressors = [_Compressor(compressor, load) for compressor in block.compressors]
        self._indexer = _Indexer(block.indexer, load) if block.indexer else None

    def store(self, inputs: Tensor, cos_sin: Tensor, caches: Caches, batch: Batch, carried: Tensor) -> None:
        """Caches the new rows and keys. `inputs` has each compressor's values and gates side by side."""
        block, made = self._block, []
        if block.source is not None:
            return
        recent = caches[1 + bool(block.indexer) :]
        for number, compressor in enumerate(self._compressors):
            own, inputs = inputs.tensor_split([compressor.width], dim=1)
            made.append(compressor.run(own, recent[number:], batch, f"compressed rows {number}"))
        rows = made[0] if block.compressor else None
        if self._indexer and (indexer := block.indexer):
            keys = made[-1] if indexer.compressor else self._indexer.keys_of(rows)
            self._cache(keys, indexer.shared, cos_sin, caches[1], batch, carried)
        self._cache(rows, block.shared_rows, cos_sin, caches[0], batch, carried)

    def select(
        self,
        query_inputs: tuple[Tensor, Norm],
        weights: Tensor,
        cos_sin: Tensor,
        caches: Caches,
        batch: Batch,
        carried: Tensor,
    ) -> Selection | None:
        """Returns the rows that each token sees, or None for all. It overwrites the results of `project`."""
        block = self._block
        if not block.budget:
            return None
        if block.shared_selection:
            chosen = carried[:, None, block.shared_selection.columns]
        else:
            chosen = self._ops.scratch_rows("selection", len(weights), block.budget)[:, None]
        if self._indexer:
            self._indexer.select(query_inputs, weights, cos_sin, caches[1], batch, carried, chosen)
        return Selection(chosen)

    def _cache(
        self,
        new: Tensor | None,
        shared: Carried | None,
        cos_sin: Tensor,
        cache: LayerCache,
        batch: Batch,
        carried: Tensor,
    ) -> None:
        """Rotates, shares and stores the `new` rows, or stores those that an earlier layer has shared."""
        if new is None:
            assert shared
            new = carried[:, shared.columns]
        else:
            rotate_ends(self._ops, new[:, None], cos_sin)
            if shared:
                self._ops.copy(new[:, None], carried[:, None, shared.columns])
        self._ops.store_rows(new, cache, batch)


class _Compressor:
    """What a compressor does after its products."""

    def __init__(self, block: Compressor, load: LayerLoader) -> None:
        self._ops, self._norm, self.width = load.ops, load.norm(block.norm), block.width
        bias = load.values(block.bias).view(block.ratio, -1) if block.bias else None
        self._pooling = Pooling(block.ratio, bool(block.gate), bias, block.overlap)

    def run(self, inputs: Tensor, recent: Caches, batch: Batch, name: str) -> Tensor:
        """Returns the scratch rows called `name`, with the row of each token that ends a group."""
        ops, pooled = self._ops, inputs
        if self._pooling.ratio > 1:
            ops.store_rows(inputs, recent[0], batch)
            pooled = ops.pool(recent[0], batch, self._pooling)
        rows = ops.scratch_rows(name, *pooled.shape)
        ops.normalize(pooled[:, None], self._norm, rows[:, None])
        return rows


class _Indexer:
    """The weights of an indexer, but for those that read the block's input."""

    def __init__(self, block: RowIndexer, load: LayerLoader) -> None:
        self._ops, self._block = load.ops, block
        self._key = [load.linear(block.key)] if block.key else []
        self._key_norm = load.optional_norm(block.key_norm)
        self._query = [load.linear(block.query)]

    def keys_of(self, rows: Tensor | None) -> Tensor | None:
        """Returns the keys of new rows, if the layer makes any. It overwrites the results of `project`."""
        if rows is None:
            return None
        keys = self._ops.project(rows, None, self._key)
        if self._key_norm:
            self._ops.normalize(keys[:, None], self._key_norm, keys[:, None])
        return keys

    def select(
        self,
        query_inputs: tuple[Tensor, Norm],
        weights: Tensor,
        cos_sin: Tensor,
        keys: LayerCache,
        batch: Batch,
        carried: Tensor,
        out: Tensor,
    ) -> None:
        ops, block = self._ops, self._block
        queries = ops.project(*query_inputs, self._query).unflatten(1, (-1, block.size))
        rotate_ends(ops, queries, cos_sin)
        if proposed := _view_of(block.proposes, carried):
            ops.select(
                queries, weights, keys, batch, Ranking(block=proposed.block, pinned=1), proposed.blocks
            )
        ops.select(queries, weights, keys, batch, Ranking(), out, _view_of(block.within, carried))


def _view_of(candidates: Candidates | None, carried: Tensor) -> Selection | None:
    return Selection(carried[:, None, candidates.blocks.columns], candidates.block) if candidates else None
