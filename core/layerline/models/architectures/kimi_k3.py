"""Kimi K3: Kimi Linear's layers, which attend to earlier residuals, with experts in a latent space."""

from dataclasses import replace

from layerline.models.connection_builder import ResidualAttentions
from layerline.models.feed_forward import Experts
from layerline.models.feed_forward_builder import with_situ
from layerline.models.latent_builder import LatentAttentionBuilder
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer, Mixer
from layerline.models.recurrent_builder import kimi_delta_attention
from layerline.models.routing import read_routing


def kimi_k3(model: LayerBuilder) -> Architecture:
    model.value("rope.freq_base")  # The converter copies it, though nothing rotates.
    attention, connections = LatentAttentionBuilder(model, rotary=False), ResidualAttentions(model)
    kv_heads = model.per_layer("attention.head_count_kv", least=0)
    routing, latent = read_routing(model, sigmoid=True), model.count("expert_latent_length", 0, least=0)
    width, shared = model.count("expert_feed_forward_length"), model.count("expert_shared_count", least=0)
    dense_layers = model.count("leading_dense_block_count", 0, least=0)

    def mixer(i: int) -> Mixer:
        if not kv_heads[i]:
            return kimi_delta_attention(model, i)
        block = attention.of(i)
        if not model.holds(i, "attn_gate.weight"):
            return block
        return replace(block, gate=model.unbiased(i, "attn_gate", block.output.matrix.columns, model.hidden))

    def experts(i: int) -> Experts:
        block = model.experts(i, routing, width, latent=latent, latent_role="ffn_routed")
        if not (latent and model.holds(i, "ffn_routed_norm.weight")):
            return block
        return replace(block, latent_norm=model.norm(i, "ffn_routed_norm", latent))

    def layer(i: int) -> Layer:
        if i < dense_layers:
            return Layer(mixer(i), model.norm(i, "ffn_norm"), model.mlp(i))
        dense = model.shared_expert(i, shared * width) if shared else None
        return Layer(mixer(i), model.norm(i, "ffn_norm"), dense, experts(i))

    return model.build(
        lambda i: connections.around(i, with_situ(model, layer(i))), head_connection=connections.head()
    )
