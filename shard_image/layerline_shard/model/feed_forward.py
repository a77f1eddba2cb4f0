"""Runs a layer's feed-forward blocks: a dense MLP, a mixture of experts, or both."""

from typing import NamedTuple

import torch
from torch import Tensor

from layerline.models import feed_forward
from layerline.models.features import Gating
from layerline.models.layout import Layer
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import Norm
from layerline_shard.model.expert_offload import AddOutputs, RoutedRows
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.model.residual import Residual
from layerline_shard.model.scratch import zeros
from layerline_shard.model.token_routing import routing_table


class FeedForwardBlocks:
    """The part of a layer that treats each token by itself. Its blocks all read the same residual."""

    def __init__(self, layer: Layer, load: LayerLoader) -> None:
        self._ops, self._residual = load.ops, Residual(load)
        self._norm = load.optional_norm(layer.ffn_norm)
        self._dense = layer.dense and load.mlp(layer.dense)
        output_gate = layer.dense and layer.dense.output_gate
        self._output_gate = [load.linear(output_gate)] if output_gate else []
        self._dense_post_norm = load.post_norm(layer.dense_post_norm)
        self._experts = layer.experts and _Experts(layer.experts, self._norm, load)
        self._post_norm = load.post_norm(layer.ffn_post_norm)
        self.routing = layer.experts.routing if layer.experts else None

    def run(self, x: Tensor, out: Tensor, batch: Batch) -> None:
        """Adds the blocks' output for `x` to `out`, which may be `x`."""
        residual, experts = self._residual, self._experts
        # Experts in host memory are sent their rows first, so that the device works on `gated` meanwhile.
        if experts:
            pending = experts.start(x, batch, overlap=bool(self._dense))
        if self._dense:
            gated = self._gated(x)  # This must read `x` before the experts change it.
        total = zeros(self._ops, "feed-forward", x) if self._post_norm else out
        if experts and experts.post_norm:
            own = zeros(self._ops, "experts", x)
            experts.finish(own, own, pending)
            residual.add_share_normalized(total, own, experts.post_norm)
        # Without norms of their own, both blocks' outputs cross between the ranks as one share.
        share = residual.share(total)
        if experts and not experts.post_norm:
            experts.finish(total, share, pending)
        if self._dense:
            residual.add_product(total, share, gated, self._dense.down, self._dense_post_norm)
        else:
            residual.add(total, share)
        if self._post_norm:
            residual.add_normalized(out, total, self._post_norm)

    def _gated(self, x: Tensor) -> Tensor:
        """Returns the input of the dense MLP's down projection, times any output gate."""
        assert self._dense
        gated = self._ops.gate(x, self._norm, self._dense)
        if self._output_gate:
            factors = self._ops.project(x, self._norm, self._output_gate)
            self._ops.multiply(gated[:, None], factors[:, None], Gating.SIGMOID)
        return gated


class _Pending(NamedTuple):
    """Experts that have been given their rows."""

    inputs: Tensor
    add_to: AddOutputs


class _Experts:
    """A mixture of experts: the router, and the experts' MLPs as stacked matrices."""

    def __init__(self, block: feed_forward.Experts, layer_norm: Norm | None, load: LayerLoader) -> None:
        self._ops, self._routing, self._residual = load.ops, block.routing, Residual(load)
        self._norm = load.optional_norm(block.norm) or layer_norm
        router_norm = block.router_norm
        self._router_norm = load.norm(router_norm, router_norm.columns**-0.5) if router_norm else self._norm
        self._router = [load.linear(block.router)]
        self._choice_bias = load.vector(block.choice_bias)
        self._mlps = load.routed_experts(block)
        self._latent_down = [load.linear(block.latent_down)] if block.latent_down else []
        self._latent_up = block.latent_up and load.linear(block.latent_up)
        self._latent_norm = load.optional_norm(block.latent_norm)
        self.post_norm = load.post_norm(block.post_norm)
        assert not (self._latent_norm and self.post_norm), "the ranks' outputs would be summed twice"
        self._token_table: Tensor | None = None
        if info := block.token_table:
            table = routing_table(load.integers(info), block.routing.experts, info.name)
            self._token_table = torch.from_numpy(table).to(load.ops.device)

    def start(self, x: Tensor, batch: Batch, *, overlap: bool) -> _Pending:
        """Routes each row of `x`. `overlap` says that other ops will be queued before `finish`."""
        ops, norm = self._ops, self._norm
        logits = ops.project(x, self._router_norm, self._router)
        if self._token_table is None:
            chosen, weights = ops.route(logits, self._routing, self._choice_bias)
        else:
            chosen, weights = ops.route_by_token(logits, self._routing, self._token_table, batch)
        if self._latent_up:
            x, norm = ops.project(x, norm, self._latent_down), None
        return _Pending(x, self._mlps.start(RoutedRows(x, norm, chosen, weights, batch), overlap=overlap))

    def finish(self, total: Tensor, share: Tensor, pending: _Pending) -> None:
        """Adds the experts' weighted outputs to this rank's `share` of `total`.

        A norm in the latent space needs the ranks' sum, so the output after one goes straight to `total`.
        """
        ops = self._ops
        if not self._latent_up:
            pending.add_to(share)
            return
        mixed = zeros(ops, "latent", pending.inputs)
        pending.add_to(mixed)
        if not self._latent_norm:
            ops.project_onto(share, mixed, self._latent_up)
            return
        normed = zeros(ops, "normalised latent", mixed)
        self._residual.add_share_normalized(normed, mixed, self._latent_norm)
        ops.project_onto(total, normed, self._latent_up)
