"""Runs multi-head and grouped-query attention."""

from torch import Tensor

from layerline.models import attention
from layerline.models.features import Gating
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import Attention
from layerline_shard.model.indexer import Selector
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.model.mixer import Caches, PositionTables


class SelfAttention:
    """The `Mixer` of multi-head or grouped-query attention."""

    def __init__(self, block: attention.SelfAttention, load: LayerLoader) -> None:
        self._ops, self._block = load.ops, block
        self._norm = load.optional_norm(block.norm)
        self.inputs = [load.linear(projection) for projection in block.inputs]
        self.output = load.linear(block.output)
        self.post_norm = load.post_norm(block.post_norm)
        self._value_norm = load.plain_norm(block.kv.value_size) if block.normed_values else None
        self._wide_norms = _NormsAcrossHeads(block, load) if block.norms_span_heads else None
        sinks = load.vector(block.sinks)
        self.settings = Attention(
            block.heads,
            block.kv,
            block.scale,
            rotate_halves=bool(block.rope and block.rope.halves),
            query_norm=None if self._wide_norms else load.optional_norm(block.query_norm),
            key_norm=None if self._wide_norms else load.optional_norm(block.key_norm),
            window=block.window,
            cap=block.cap,
            sinks=None if sinks is None else sinks.narrow(0, block.first_head, block.heads).clone(),
        )
        self._gate_width = block.gate.matrix.rows if block.gate else 0
        self._selector = Selector(block.sparsity, load) if block.sparsity else None
        self._selector_width = block.sparsity.query_width if block.sparsity else 0

    def store(
        self, x: Tensor, tables: PositionTables, caches: Caches, batch: Batch, carried: Tensor
    ) -> Tensor:
        """Returns rows of the queries, any keys and values, any gate, and any indexer's queries."""
        ops, rows = self._ops, self._store_kv(x, tables, caches, batch)
        if not self._selector:
            return rows
        stored = ops.scratch_rows("indexed qkv", len(x), rows.shape[1] + self._selector_width)
        own, selecting = stored.tensor_split([rows.shape[1]], dim=1)
        ops.copy(rows[:, None], own[:, None])
        self._selector.store((x, self._norm), (x, self._norm), tables, caches[1:], batch, selecting)
        return stored

    def mix(self, stored: Tensor, caches: Caches, batch: Batch, carried: Tensor) -> Tensor:
        rows, selecting = stored.tensor_split([stored.shape[1] - self._selector_width], dim=1)
        qkv = self._without_gate(rows)
        if self._selector:
            selection = self._selector.select(selecting, caches[1:], batch, carried)
            mixed = self._ops.attend_sparse(qkv, caches[0], batch, self.settings, selection)
        else:
            mixed = self._ops.attend(qkv, caches[0], batch, self.settings)
        if self._gate_width:
            self._ops.multiply(mixed[:, None], rows[:, None, -self._gate_width :], Gating.SIGMOID)
        return mixed

    def _store_kv(self, x: Tensor, tables: PositionTables, caches: Caches, batch: Batch) -> Tensor:
        ops, block = self._ops, self._block
        rows = ops.project(x, self._norm, self.inputs)
        if self._wide_norms:
            self._wide_norms.apply(rows)
        if block.kv_source is None:
            rows = self._with_values(rows)
        qkv, cos_sin = self._without_gate(rows), tables[block.rope] if block.rope else None
        ops.rotate_and_store(
            qkv, cos_sin, caches[0] if block.kv_source is None else None, batch, self.settings
        )
        if block.query_scale:
            ops.multiply(qkv[:, None, : block.qkv_widths[0]], tables[block.query_scale][:, None])
        return rows

    def _without_gate(self, rows: Tensor) -> Tensor:
        return rows[:, : -self._gate_width] if self._gate_width else rows

    def _with_values(self, rows: Tensor) -> Tensor:
        """Returns the projected rows with their values as they are to be stored."""
        ops, block = self._ops, self._block
        queries, keys, values = block.qkv_widths
        source = start = queries + keys
        if block.values_from_keys:
            assert not block.gate
            projected, rows, source = rows, ops.scratch_rows("qkv", len(rows), start + values), queries
            ops.copy(projected[:, None], rows[:, None, :start])
        given, stored = (
            rows[:, at : at + values].unflatten(1, (block.kv.heads, -1)) for at in (source, start)
        )
        if self._value_norm:
            ops.normalize(given, self._value_norm, stored)
        elif block.values_from_keys:
            ops.copy(given, stored)
        return rows


class _NormsAcrossHeads:
    """Normalises all of a token's queries as one vector, and likewise its keys."""

    def __init__(self, block: attention.SelfAttention, load: LayerLoader) -> None:
        self._ops, self._tp_group = load.ops, load.tp_group
        self._rank = block.first_head // block.heads
        queries, keys, _ = block.qkv_widths
        self._width = queries + keys
        parts = ((block.query_norm, slice(queries)), (block.key_norm, slice(queries, self._width)))
        self._norms = [(load.norm(norm), columns) for norm, columns in parts if norm]

    def apply(self, qkv: Tensor) -> None:
        """Works in place. A rank has only some heads, so it gathers the others' to get the same result."""
        ops = self._ops
        if not self._tp_group:
            for norm, columns in self._norms:
                ops.normalize(qkv[:, None, columns], norm, qkv[:, None, columns])
            return
        by_rank = self._tp_group.all_gather(qkv, self._width).unflatten(1, (-1, self._width))
        for norm, columns in self._norms:
            whole = ops.scratch_rows("all heads", len(qkv), len(norm.weight))
            parts = whole.unflatten(1, (by_rank.shape[1], -1))
            ops.copy(by_rank[..., columns], parts)
            ops.normalize(whole[:, None], norm, whole[:, None])
            ops.copy(parts[:, self._rank, None], qkv[:, None, columns])
