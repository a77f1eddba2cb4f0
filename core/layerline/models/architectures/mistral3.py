"""Ministral 3 and Devstral 2: Llama, with queries that grow past the context that it was first trained on."""

from dataclasses import replace

from layerline.models.attention import QueryScale
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer
from layerline.models.rope import read_original_context, yarn_magnitude


def mistral3(model: LayerBuilder) -> Architecture:
    rope = model.rope(halves=False)
    # YaRN's usual gain is divided by one with this slope, so the usual slope of 1 cancels it.
    yarn_slope = model.amount("rope.scaling.yarn_log_multiplier", 0.0)
    if rope.yarn:
        rope = replace(rope, magnitude=rope.magnitude / yarn_magnitude(rope.scale, yarn_slope / 10))
    slope = model.amount("attention.temperature_scale", 0.0)
    scale = QueryScale(read_original_context(model, model.context), slope) if slope else None

    def layer(i: int) -> Layer:
        attention = replace(model.attention(i, rope), query_scale=scale)
        return Layer(attention, model.norm(i, "ffn_norm"), model.mlp(i))

    return model.build(layer)
