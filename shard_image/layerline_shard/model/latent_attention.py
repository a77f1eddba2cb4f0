"""Runs multi-head latent attention (MLA)."""

from torch import Tensor

from layerline.models import attention
from layerline.models.features import Gating
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import Attention
from layerline_shard.model.indexer import Selector
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.model.mixer import Caches, PositionTables
from layerline_shard.model.scratch import contiguous


class LatentAttention:
    """The `Mixer` of latent attention.

    Queries are projected into the latent space, so that no head's keys or values are ever formed.
    """

    post_norm = None

    def __init__(self, block: attention.LatentAttention, load: LayerLoader) -> None:
        self._ops, self._rope = load.ops, block.rope
        self._norm = load.norm(block.norm)
        self.inputs = [load.linear(block.query), load.linear(block.latent)]
        self._gate = [load.linear(block.gate)] if block.gate else []
        self._query_norm = load.optional_norm(block.query_norm)
        self._selector = Selector(block.sparsity, load) if block.sparsity else None
        self._widths = [
            (block.heads + 1) * block.kv.key_size,
            block.gate.matrix.rows if block.gate else 0,
            block.sparsity.query_width if block.sparsity else 0,
        ]
        self._query_up = [load.linear(block.query_up)] if block.query_up else []
        self._keys = load.linear(block.keys).matrix
        self._values = load.linear(block.values).matrix
        self.output = load.linear(block.output)
        self.settings = Attention(
            block.heads,
            block.kv,
            block.scale,
            rotate_halves=bool(block.rope and block.rope.halves),
            rotate_from=block.kv.value_size,
            key_norm=load.norm(block.latent_norm),
        )

    def store(
        self, x: Tensor, tables: PositionTables, caches: Caches, batch: Batch, carried: Tensor
    ) -> Tensor:
        """Returns rows of the latent-space queries, the latent key, any gate and any indexer's queries."""
        ops, heads, kv = self._ops, self.settings.heads, self.settings.kv
        rows = ops.scratch_rows("qkv", len(x), sum(self._widths))
        own, gate, selecting = rows.split(self._widths, dim=1)
        if self._gate:
            ops.copy(ops.project(x, self._norm, self._gate)[:, None], gate[:, None])
        queries, latent = ops.project(x, self._norm, self.inputs).tensor_split([-kv.key_size], dim=1)
        qkv = own.unflatten(1, (heads + 1, -1))
        ops.copy(latent[:, None], qkv[:, heads:])
        if self._query_norm:
            short = contiguous(ops, "gathered", queries), self._query_norm
            if self._selector:
                self._selector.store((x, self._norm), short, tables, caches[1:], batch, selecting)
            queries = ops.project(*short, self._query_up)
        self._absorb(queries.view(len(x), heads, -1), qkv[:, :heads])
        cos_sin = tables[self._rope] if self._rope else None
        ops.rotate_and_store(own, cos_sin, caches[0], batch, self.settings)
        return rows

    def mix(self, stored: Tensor, caches: Caches, batch: Batch, carried: Tensor) -> Tensor:
        """Attends in the latent space, and projects the result to each head's values."""
        ops, (qkv, gate, selecting) = self._ops, stored.split(self._widths, dim=1)
        if self._selector:
            selection = self._selector.select(selecting, caches[1:], batch, carried)
            mixed = ops.attend_sparse(qkv, caches[0], batch, self.settings, selection)
        else:
            mixed = ops.attend(qkv, caches[0], batch, self.settings)
        values = ops.project_heads(mixed.unflatten(1, (self.settings.heads, -1)), self._values)
        if self._gate:
            ops.multiply(values[:, None], gate[:, None], Gating.SIGMOID)
        return values

    def _absorb(self, queries: Tensor, out: Tensor) -> None:
        """Takes the queries into the latent space, all but the part that meets the shared key."""
        ops, kv = self._ops, self.settings.kv
        unshared, shared = queries.tensor_split([queries.shape[2] - kv.key_size + kv.value_size], dim=2)
        absorbed = ops.project_heads(contiguous(ops, "gathered", unshared), self._keys)
        ops.copy(absorbed.unflatten(1, (out.shape[1], -1)), out[..., : kv.value_size])
        if shared.shape[2]:
            ops.copy(shared, out[..., kv.value_size :])
