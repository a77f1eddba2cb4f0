"""Phi-3, 3.5 and 4, which keep the gate and the up projection in one tensor."""

from layerline.models.feed_forward import MLP
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer
from layerline.models.projection import consecutive


def phi3(model: LayerBuilder) -> Architecture:
    rope, width = model.rope(halves=True), model.feed_forward
    # The first files of the 4k models, mini and medium, leave their window out.
    window = model.window(2047 if model.context == 4096 and model.layers in (32, 40) else 0)

    def layer(i: int) -> Layer:
        gate, up = consecutive(model.unbiased(i, "ffn_up", 2 * width, model.hidden), width, width)
        mlp = MLP(gate, up, model.projection(i, "ffn_down", model.hidden, width))
        return Layer(model.attention(i, rope, window=window), model.norm(i, "ffn_norm"), mlp)

    return model.build(layer)
