"""DeepSeek V2, V3 and R1, Kimi K2 and GLM-4.7-Flash.

They have latent attention, and after a few dense layers, routed and shared experts.
"""

from layerline.models.latent_builder import LatentAttentionBuilder
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer
from layerline.models.routing import read_routing

# Older files leave the groups of experts out, so V2 and V3 are known by their numbers of layers and experts.
# The values are the number of groups, and how many of them a token uses.
_PUBLISHED_GROUPS = {(60, 160): (8, 3), (61, 256): (8, 4)}


def deepseek2(model: LayerBuilder) -> Architecture:
    model.reserve_mtp_layers()
    attention = LatentAttentionBuilder(model)
    routing = read_routing(
        model,
        # Some files with a sigmoid do not say so, but only that kind of router has a bias.
        sigmoid=model.holds(model.layers - 1, "exp_probs_b.bias"),
        groups=_PUBLISHED_GROUPS.get((model.layers, model.routing().experts), (1, 1)),
    )
    width, shared = model.count("expert_feed_forward_length"), model.count("expert_shared_count", least=0)
    dense_layers = model.count("leading_dense_block_count", 0, least=0)

    def layer(i: int) -> Layer:
        if i < dense_layers:
            return Layer(attention.of(i), model.norm(i, "ffn_norm"), model.mlp(i))
        dense = model.shared_expert(i, shared * width) if shared else None
        return Layer(attention.of(i), model.norm(i, "ffn_norm"), dense, model.experts(i, routing, width))

    return model.build(layer)
