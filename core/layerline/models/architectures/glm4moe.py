"""GLM-4.5 to 4.7: plain attention that rotates half of each head, and DeepSeek's experts."""

from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer
from layerline.models.routing import read_routing


def glm4moe(model: LayerBuilder) -> Architecture:
    model.reserve_mtp_layers()
    model.value("rope.dimension_sections")  # GLM-4.5V has these, and they matter only in images.
    rope, routing = model.rope(halves=True), read_routing(model, sigmoid=True)
    width, shared = model.count("expert_feed_forward_length"), model.count("expert_shared_count", least=0)
    dense_layers = model.count("leading_dense_block_count", 0, least=0)

    def layer(i: int) -> Layer:
        attention = model.attention(i, rope, qk_norm=model.holds(0, "attn_q_norm.weight"))
        norm = model.norm(i, "post_attention_norm")
        if i < dense_layers:
            return Layer(attention, norm, model.mlp(i))
        dense = model.shared_expert(i, shared * width) if shared else None
        return Layer(attention, norm, dense, model.experts(i, routing, width))

    return model.build(layer)
