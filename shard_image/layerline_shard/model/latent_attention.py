"""Runs multi-head latent attention (MLA)."""

from torch import Tensor

from layerline.models import attention
from layerline.models.features import Gating
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import Attention
from layerline_shard.model.attention import Caches, PositionTables
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.model.scratch import contiguous


class LatentAttention:
    """The `Mixer` of latent attention.

    Queries are projected into the latent space, so that no head's keys or values are ever formed.
    """

    post_norm = None

    def __init__(self, block: attention.LatentAttention, load: LayerLoader) -> None:
        self._ops, self._rope = load.ops, block.rope
        self._norm = load.norm(block.norm)
        self._inputs = [load.linear(block.query), load.linear(block.latent)]
        self._gate = [load.linear(block.gate)] if block.gate else []
        self._gate_width = block.gate.matrix.rows if block.gate else 0
        self._query_norm = load.optional_norm(block.query_norm)
        self._qkv_width = (block.heads + 1) * block.kv.key_size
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
        """Returns rows of the latent-space queries, the one latent key that all heads share, and any gate."""
        ops, heads, kv = self._ops, self.settings.heads, self.settings.kv
        rotary_size = kv.key_size - kv.value_size
        rows = ops.scratch_rows("qkv", len(x), self._qkv_width + self._gate_width)
        if self._gate:
            ops.copy(ops.project(x, self._norm, self._gate)[:, None], rows[:, None, self._qkv_width :])
        projected = ops.project(x, self._norm, self._inputs)[:, None]
        queries, latent = projected.tensor_split([-kv.key_size], dim=2)
        qkv: Tensor = rows[:, : self._qkv_width].unflatten(1, (heads + 1, -1))
        ops.copy(latent, qkv[:, heads:])
        if self._query_norm:
            queries = ops.project(
                contiguous(ops, "gathered", queries[:, 0]), self._query_norm, self._query_up
            )
        queries = queries.view(len(x), heads, -1)
        absorbed = ops.project_heads(contiguous(ops, "gathered", queries[..., :-rotary_size]), self._keys)
        ops.copy(absorbed.unflatten(1, (heads, -1)), qkv[:, :heads, :-rotary_size])
        ops.copy(queries[..., -rotary_size:], qkv[:, :heads, -rotary_size:])
        cos_sin = tables[self._rope] if self._rope else None
        ops.rotate_and_store(qkv.flatten(1), cos_sin, caches[0], batch, self.settings)
        return rows

    def mix(self, stored: Tensor, caches: Caches, batch: Batch, carried: Tensor) -> Tensor:
        """Attends in the latent space, and projects the result to each head's values."""
        mixed = self._ops.attend(stored[:, : self._qkv_width], caches[0], batch, self.settings)
        values = self._ops.project_heads(mixed.unflatten(1, (self.settings.heads, -1)), self._values)
        if self._gate:
            self._ops.multiply(values[:, None], stored[:, None, self._qkv_width :], Gating.SIGMOID)
        return values
