"""GLM-5 to 5.2, and GLM-5.3-Flash. Their latent attention sees only the positions that an indexer picks."""

from layerline.models.connection_builder import HyperConnections
from layerline.models.feed_forward_builder import clamped
from layerline.models.indexer_builder import LatentIndexers
from layerline.models.latent_builder import LatentAttentionBuilder
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer, Mixer
from layerline.models.recurrent_builder import kimi_delta_attention
from layerline.models.routing import read_routing

# Early files of GLM-5.2 do not say that layers share indexers, so it is known by its context.
_SHARING_CONTEXT = 1 << 20


def glm_dsa(model: LayerBuilder) -> Architecture:
    model.reserve_mtp_layers()
    model.value("rope.dimension_sections")  # These matter only in images.
    latent = LatentAttentionBuilder(model)
    shares = model.context >= _SHARING_CONTEXT
    indexed = model.layer_flags("attention.indexer.types", lambda i: not shares or i < 2 or i % 4 == 2)
    indexers = LatentIndexers(model, {i: i in indexed for i in range(model.layers)})
    return model.build(lambda i: _layer(model, i, indexers.added_to(i, latent.of(i))))


def glm5_next(model: LayerBuilder) -> Architecture:
    model.reserve_mtp_layers()
    model.value("rope.freq_base")  # The converter may copy it, though nothing rotates.
    model.value("attention.indexer.index_share_mtp")  # It only lets a drafter reuse a selection.
    model.value("expert_shared_feed_forward_length")  # The tensors' shapes are held to the usual product.
    latent, connections = LatentAttentionBuilder(model, rotary=False), HyperConnections(model)
    kv_heads = model.per_layer("attention.head_count_kv", least=0)
    indexed = model.layer_flags("attention.indexer.types", lambda _: True)
    indexers = LatentIndexers(
        model, {i: i in indexed for i in range(model.layers) if kv_heads[i]}, pooled=True
    )

    def layer(i: int) -> Layer:
        mixer = indexers.added_to(i, latent.of(i)) if kv_heads[i] else kimi_delta_attention(model, i)
        return clamped(model, i, _layer(model, i, mixer))

    return model.build(
        lambda i: connections.around(i, layer(i)),
        mtp_layer=layer,
        head_connection=connections.head(mean=True),
    )


def _layer(model: LayerBuilder, i: int, mixer: Mixer) -> Layer:
    routing, norm = read_routing(model, sigmoid=True), model.norm(i, "ffn_norm")
    width, shared = model.count("expert_feed_forward_length"), model.count("expert_shared_count")
    if i < model.count("leading_dense_block_count", 0, least=0):
        return Layer(mixer, norm, model.mlp(i))
    return Layer(mixer, norm, model.shared_expert(i, shared * width), model.experts(i, routing, width))
