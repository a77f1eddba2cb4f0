"""SmolLM3, which is Llama with no RoPE in every fourth layer."""

from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer

NO_ROPE_PERIOD = 4


def smollm3(model: LayerBuilder) -> Architecture:
    rope = model.rope(halves=False)
    rotated = model.layer_flags("attention.rope_pattern", lambda i: (i + 1) % NO_ROPE_PERIOD > 0)

    def layer(i: int) -> Layer:
        attention = model.attention(i, rope if i in rotated else None)
        return Layer(attention, model.norm(i, "ffn_norm"), model.mlp(i))

    return model.build(layer)
