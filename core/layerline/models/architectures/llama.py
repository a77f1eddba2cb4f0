"""Llama 2 and 3, Mistral and Mixtral."""

from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer


def llama(model: LayerBuilder) -> Architecture:
    rope, window = model.rope(halves=False), model.window()
    routing = model.routing() if model.count("expert_count", 0, least=0) else None

    def layer(i: int) -> Layer:
        attention, norm = model.attention(i, rope, window=window), model.norm(i, "ffn_norm")
        if routing:
            return Layer(attention, norm, experts=model.experts(i, routing, model.feed_forward))
        return Layer(attention, norm, model.mlp(i))

    return model.build(layer)
