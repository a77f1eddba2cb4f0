"""Kimi Linear: mostly layers of Kimi Delta Attention, and some of latent attention with no RoPE."""

from layerline.models.latent_builder import LatentAttentionBuilder
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer
from layerline.models.recurrent_builder import kimi_delta_attention
from layerline.models.routing import read_routing


def kimi_linear(model: LayerBuilder) -> Architecture:
    model.value("rope.freq_base")  # The converter copies it, though nothing rotates.
    attention = LatentAttentionBuilder(model, rotary=False)
    kv_heads = model.per_layer("attention.head_count_kv", least=0)
    routing = read_routing(model, sigmoid=True, normalize=True)
    width, shared = model.count("expert_feed_forward_length"), model.count("expert_shared_count", least=0)
    dense_layers = model.count("leading_dense_block_count", 0, least=0)

    def layer(i: int) -> Layer:
        mixer = attention.of(i) if kv_heads[i] else kimi_delta_attention(model, i)
        if i < dense_layers:
            return Layer(mixer, model.norm(i, "ffn_norm"), model.mlp(i))
        dense = model.shared_expert(i, shared * width) if shared else None
        return Layer(mixer, model.norm(i, "ffn_norm"), dense, model.experts(i, routing, width))

    return model.build(layer)
