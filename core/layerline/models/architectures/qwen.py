"""Qwen 2 and 2.5, which have biases, and Qwen 3, which normalises queries and keys."""

from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer


def qwen2(model: LayerBuilder) -> Architecture:
    model.value("use_parallel_residual")  # Early converters wrote it for every model, and no Qwen has one.
    rope = model.rope(halves=True)
    return model.build(lambda i: Layer(model.attention(i, rope), model.norm(i, "ffn_norm"), model.mlp(i)))


def qwen3(model: LayerBuilder) -> Architecture:
    rope = model.rope(halves=True)
    return model.build(
        lambda i: Layer(model.attention(i, rope, qk_norm=True), model.norm(i, "ffn_norm"), model.mlp(i))
    )


def qwen3moe(model: LayerBuilder) -> Architecture:
    rope, routing = model.rope(halves=True), model.routing()
    width = model.count("expert_feed_forward_length", model.feed_forward // routing.used)

    def layer(i: int) -> Layer:
        attention = model.attention(i, rope, qk_norm=True)
        return Layer(attention, model.norm(i, "ffn_norm"), experts=model.experts(i, routing, width))

    return model.build(layer)
