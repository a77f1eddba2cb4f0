"""Runs the blocks that an architecture lays out, over a backend's fused ops.

Torch only makes views here, so that a backend can record a pass and replay it.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from layerline.models import layout
from layerline.models.layout import Architecture
from layerline.models.rope import Rope
from layerline.protocol.model_location import WireType
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import Attention, LayerRequirements, Linear, Norm
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.model.layer_loader import LayerLoader


class _Residual:
    """Adds a block's output to the residual stream.

    Under tensor parallelism each rank computes a partial output, its share, and the shares are summed.
    """

    def __init__(self, load: LayerLoader) -> None:
        self._ops, self._tp_group = load.ops, load.tp_group

    def share(self, x: Tensor) -> Tensor:
        """Returns the tensor to accumulate into: zeros in a tensor-parallel group, and otherwise `x`."""
        return self._tp_group.zeros("share", x) if self._tp_group else x

    def add(self, x: Tensor, share: Tensor) -> None:
        """Adds every rank's share to `x`. A single rank has already accumulated into `x`."""
        if self._tp_group:
            self._tp_group.all_reduce_add(x, share)

    def add_product(
        self, x: Tensor, share: Tensor, rows: Tensor, linear: Linear[Any], post_norm: Norm | None = None
    ) -> None:
        """Accumulates `linear(rows)` into `share`, and adds the total to `x`, after any `post_norm`."""
        self._ops.project_onto(share, rows, linear, None if self._tp_group else post_norm)
        if self._tp_group:
            self._tp_group.all_reduce_add(x, share, post_norm)


class Layer:
    """One transformer layer: attention, and then a dense MLP, a mixture of experts, or both."""

    def __init__(self, layer: layout.Layer, load: LayerLoader) -> None:
        self._ops = load.ops
        self._residual = _Residual(load)
        self._rope = layer.attention.rope
        self._attention: _SelfAttention | _LatentAttention
        if isinstance(layer.attention, layout.LatentAttention):
            self._attention = _LatentAttention(layer.attention, load)
        else:
            self._attention = _SelfAttention(layer.attention, load)
        self._norm = load.norm(layer.ffn_norm)
        self._dense = layer.dense and load.mlp(layer.dense)
        self._post_norm = load.optional_norm(layer.dense_post_norm)
        self._experts = layer.experts and _Experts(layer.experts, load)

    def requirements(self, cache: LayerCache, wire_type: WireType) -> LayerRequirements:
        routing = self._experts.routing if self._experts else None
        return LayerRequirements(cache, self._attention.settings, routing, wire_type)

    def run(self, x: Tensor, cos_sin: Mapping[Rope, Tensor], cache: LayerCache, batch: Batch) -> None:
        """Updates the residual stream `x` in place."""
        self.finish(x, self.store(x, cos_sin, cache, batch), cache, batch)

    def store(self, x: Tensor, cos_sin: Mapping[Rope, Tensor], cache: LayerCache, batch: Batch) -> Tensor:
        """Runs the part that later tokens depend on, which ends with storing the keys and values.

        It returns the rows that `finish` takes its queries from.
        """
        qkv = self._attention.project(x)
        self._ops.rotate_and_store(qkv, cos_sin[self._rope], cache, batch, self._attention.settings)
        return qkv

    def finish(self, x: Tensor, qkv: Tensor, cache: LayerCache, batch: Batch) -> None:
        """Runs attention and the MLP for rows that `store` has run, and updates `x` in place."""
        attention, residual = self._attention, self._residual
        values = attention.values(self._ops.attend(qkv, cache, batch, attention.settings))
        residual.add_product(x, residual.share(x), values, attention.output, attention.post_norm)
        share = residual.share(x)
        if self._dense:
            # This must read `x` before the experts change it.
            gated = self._ops.gate(x, self._norm, self._dense)
        if self._experts:
            self._experts.run(share, x, self._norm)
        if self._dense:
            residual.add_product(x, share, gated, self._dense.down, self._post_norm)
        else:
            residual.add(x, share)


class Head:
    """The final norm and the output projection, which turn the residual stream into logits."""

    def __init__(self, model: Architecture, output: Any, load: LayerLoader) -> None:
        self.output = output
        self._ops, self._tp_group, self._model = load.ops, load.tp_group, model
        self._norm = load.norm(model.tensors[layout.OUTPUT_NORM])
        self._linears = [Linear(output)]
        self._cap = model.logit_cap

    def logits(self, x: Tensor) -> Tensor:
        logits = self._ops.project(x, self._norm, self._linears)
        if self._cap:
            self._ops.soft_cap(logits, self._cap)
        if self._tp_group:
            return self._tp_group.all_gather(logits, self._model.tokens_per_rank)[:, : self._model.vocabulary]
        return logits


class _SelfAttention:
    """The projections of multi-head or grouped-query attention."""

    def __init__(self, block: layout.SelfAttention, load: LayerLoader) -> None:
        self._ops = load.ops
        self._norm = load.norm(block.norm)
        self._qkv = [load.linear(projection) for projection in block.qkv]
        self.output = load.linear(block.output)
        self.post_norm = load.optional_norm(block.post_norm)
        sinks = load.vector(block.sinks)
        self.settings = Attention(
            block.heads,
            block.kv,
            block.scale,
            rotate_halves=block.rope.halves,
            query_norm=load.optional_norm(block.query_norm),
            key_norm=load.optional_norm(block.key_norm),
            window=block.window,
            cap=block.cap,
            sinks=None if sinks is None else sinks.narrow(0, block.first_head, block.heads).clone(),
        )

    def project(self, x: Tensor) -> Tensor:
        return self._ops.project(x, self._norm, self._qkv)

    def values(self, mixed: Tensor) -> Tensor:
        return mixed


class _LatentAttention:
    """The projections of multi-head latent attention (MLA).

    Queries are projected into the latent space, so that no head's keys or values are ever formed.
    """

    post_norm = None

    def __init__(self, block: layout.LatentAttention, load: LayerLoader) -> None:
        self._ops = load.ops
        self._norm = load.norm(block.norm)
        self._inputs = [load.linear(block.query), load.linear(block.latent)]
        self._query_norm = load.optional_norm(block.query_norm)
        self._query_up = [load.linear(block.query_up)] if block.query_up else []
        self._keys = load.linear(block.keys).matrix
        self._values = load.linear(block.values).matrix
        self.output = load.linear(block.output)
        self.settings = Attention(
            block.heads,
            block.kv,
            block.scale,
            rotate_halves=block.rope.halves,
            rotate_from=block.kv.value_size,
            key_norm=load.norm(block.latent_norm),
        )

    def project(self, x: Tensor) -> Tensor:
        """Returns rows of the latent-space queries, followed by the one latent key that all heads share."""
        ops, heads, kv = self._ops, self.settings.heads, self.settings.kv
        rotary_size = kv.key_size - kv.value_size
        projected = ops.project(x, self._norm, self._inputs)[:, None]
        queries, latent = projected.tensor_split([-kv.key_size], dim=2)
        qkv: Tensor = ops.scratch_rows("qkv", len(x), (heads + 1) * kv.key_size).unflatten(1, (heads + 1, -1))
        ops.copy(latent, qkv[:, heads:])
        if self._query_norm:
            queries = ops.project(self._gathered(queries).flatten(1), self._query_norm, self._query_up)
        queries = queries.view(len(x), heads, -1)
        absorbed = ops.project_heads(self._gathered(queries[..., :-rotary_size]), self._keys)
        ops.copy(absorbed.unflatten(1, (heads, -1)), qkv[:, :heads, :-rotary_size])
        ops.copy(queries[..., -rotary_size:], qkv[:, :heads, -rotary_size:])
        return qkv.flatten(1)

    def values(self, mixed: Tensor) -> Tensor:
        """Projects attention's result from the latent space to each head's values."""
        return self._ops.project_heads(mixed.unflatten(1, (self.settings.heads, -1)), self._values)

    def _gathered(self, view: Tensor) -> Tensor:
        """Returns a contiguous copy of `view`."""
        tokens, heads, size = view.shape
        contiguous = self._ops.scratch_rows("gathered", tokens, heads * size).view(view.shape)
        self._ops.copy(view, contiguous)
        return contiguous


class _Experts:
    """A mixture of experts: the router, and the experts' MLPs as stacked matrices."""

    def __init__(self, block: layout.Experts, load: LayerLoader) -> None:
        self._ops = load.ops
        self.routing = block.routing
        self._router = [load.linear(block.router)]
        self._choice_bias = load.vector(block.choice_bias)
        self._mlps = load.mlp(block.mlps)

    def run(self, residual: Tensor, x: Tensor, norm: Norm) -> None:
        """Routes each row of `x`, and adds its experts' weighted outputs to `residual`."""
        ops = self._ops
        chosen, weights = ops.route(ops.project(x, norm, self._router), self.routing, self._choice_bias)
        ops.add_experts(residual, x, norm, self._mlps, chosen, weights)
