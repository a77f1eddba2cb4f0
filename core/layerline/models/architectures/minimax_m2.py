"""MiniMax M2: queries and keys normalised across all heads, and experts in every layer."""

from dataclasses import replace

from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer
from layerline.models.routing import read_routing


def minimax_m2(model: LayerBuilder) -> Architecture:
    rope, routing = model.rope(halves=True), read_routing(model, sigmoid=True, normalize=True)
    width = model.count("expert_feed_forward_length", model.feed_forward)

    def layer(i: int) -> Layer:
        attention = model.attention(i, rope)
        queries, keys, _ = attention.qkv_widths
        attention = replace(
            attention,
            query_norm=model.norm(i, "attn_q_norm", queries),
            key_norm=model.norm(i, "attn_k_norm", keys),
            norms_span_heads=True,
        )
        return Layer(attention, model.norm(i, "ffn_norm"), experts=model.experts(i, routing, width))

    return model.build(layer)
