"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped gate."""

from dataclasses import replace

from layerline.models.features import Activation
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer


def gpt_oss(model: LayerBuilder) -> Architecture:
    rope = model.rope(halves=True, truncate=False)
    local = model.local_rope(rope)
    window, sliding = model.window(None), model.sliding_layers(2)
    routing, width = model.routing(), model.count("expert_feed_forward_length")

    def layer(i: int) -> Layer:
        attention = model.attention(i, local, window=window) if sliding[i] else model.attention(i, rope)
        return Layer(
            replace(attention, sinks=model.part(i, "attn_sinks.weight", model.heads)),
            model.norm(i, "post_attention_norm"),
            experts=model.experts(i, routing, width, Activation.CLAMPED),
        )

    return model.build(layer)
