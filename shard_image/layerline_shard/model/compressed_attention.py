"""Runs DeepSeek V4's attention over a sliding window and compressed rows."""

from torch import Tensor

from layerline.models import compressed_attention as layout
from layerline.models.features import KvShape
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import Attention
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.model.compressed_rows import CompressedRows, rotate_ends
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.model.mixer import Caches, PositionTables
from layerline_shard.model.scratch import contiguous


class CompressedAttention:
    """The `Mixer` of compressed attention.

    The queries are many times as wide as the input, so only `mix` makes them, for the tokens that need them.
    """

    post_norm = None

    def __init__(self, block: layout.CompressedAttention, load: LayerLoader) -> None:
        self._ops, self._block = load.ops, block
        self._norm, self._query_norm, self._kv_norm = map(
            load.norm, (block.norm, block.query_norm, block.kv_norm)
        )
        self.inputs = [load.linear(projection) for projection in block.inputs]
        self._compressed = CompressedRows(block.compressed, load) if block.compressed else None
        self._query_up = [load.linear(block.query_up)]
        self._groups = load.linear(block.groups).matrix
        self.output = load.linear(block.output)
        self.settings = Attention(
            block.heads,
            KvShape.of_rows(block.size),
            block.size**-0.5,
            rotate_from=block.size - block.rope.width,
            query_norm=load.plain_norm(block.size) if block.normed_queries else None,
            window=block.window,
            sinks=load.values(block.sinks).narrow(0, block.first_head, block.heads).clone(),
        )
        self._kept_widths = [
            block.query.matrix.rows,
            block.indexer.weights.matrix.rows if block.indexer else 0,
        ]

    def store(
        self, x: Tensor, tables: PositionTables, caches: Caches, batch: Batch, carried: Tensor
    ) -> Tensor:
        """Returns rows of what the queries are made from, any indexer's weights, and RoPE's table."""
        ops, block, kept_width = self._ops, self._block, sum(self._kept_widths)
        window, others = self._window_and_others(caches)
        projected, cos_sin = ops.project(x, self._norm, self.inputs), tables[block.rope]
        kept, kv, compressing = projected.tensor_split([kept_width, kept_width + block.size], dim=1)
        stored = ops.scratch_rows("qkv", len(x), kept_width + block.rope.width)
        ops.copy(kept[:, None], stored[:, None, :kept_width])
        ops.copy(cos_sin[:, None], stored[:, None, kept_width:])
        ops.normalize(kv[:, None], self._kv_norm, kv[:, None])
        rotate_ends(ops, kv[:, None], cos_sin)
        ops.store_rows(kv, window, batch)
        if self._compressed:
            self._compressed.store(
                compressing, tables[block.group_rope or block.rope], others, batch, carried
            )
        return stored

    def mix(self, stored: Tensor, caches: Caches, batch: Batch, carried: Tensor) -> Tensor:
        """Attends, and projects each group of heads' results."""
        ops, block = self._ops, self._block
        window, others = self._window_and_others(caches)
        short, weights, cos_sin = stored.split([*self._kept_widths, block.rope.width], dim=1)
        cos_sin, selection = contiguous(ops, "own rotation", cos_sin), None
        if self._compressed:
            selection = self._compressed.select(
                (short, self._query_norm), weights, cos_sin, others, batch, carried
            )
        queries = ops.project(short, self._query_norm, self._query_up)
        ops.rotate_and_store(queries, cos_sin, None, batch, self.settings)
        if self._compressed:
            mixed = ops.attend_sparse(queries, others[0], batch, self.settings, selection, window)
        else:
            mixed = ops.attend(queries, window, batch, self.settings)
        rotate_ends(ops, mixed.unflatten(1, (block.heads, -1)), cos_sin, inverse=True)
        return ops.project_heads(mixed.unflatten(1, (block.groups.matrix.shape[0], -1)), self._groups)

    def _window_and_others(self, caches: Caches) -> tuple[LayerCache, Caches]:
        """Takes out the window's cache, which leaves the compressed rows' first, be it borrowed or not."""
        place = len(self._block.borrowed_caches)
        return caches[place], caches[:place] + caches[place + 1 :]
