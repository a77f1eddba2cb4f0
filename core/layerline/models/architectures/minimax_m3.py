"""MiniMax M3: each key head attends to the blocks that its own indexer head picks."""

from dataclasses import replace

from layerline.models.features import Activation
from layerline.models.indexer import Sparsity
from layerline.models.indexer_builder import MAX_BLOCK_TOKENS, normed_indexer, read_indexer_sizes
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer
from layerline.models.metadata_reader import unsupported
from layerline.models.routing import read_routing


def minimax_m3(model: LayerBuilder) -> Architecture:
    if not model.has("attention.indexer.head_count"):
        raise unsupported(
            "this early minimax-m3 file was converted without the model's indexers; use a newer one"
        )
    rope, routing = model.rope(halves=True), read_routing(model, sigmoid=True)
    width, shared = model.count("expert_feed_forward_length"), model.count("expert_shared_count")
    dense_layers = model.count("leading_dense_block_count", 0, least=0)
    indexed = model.layer_flags("attention.indexer.types", lambda i: i >= dense_layers)
    heads, _, budget = read_indexer_sizes(model)
    if heads != model.kv.heads:
        raise unsupported(f"its indexer has {heads} heads, not one for each of {model.kv.heads} key heads")
    block = model.count("attention.indexer.block_size", most=MAX_BLOCK_TOKENS)
    pinned = model.count("attention.indexer.local_blocks", least=0, most=budget)

    def layer(i: int) -> Layer:
        attention, norm = model.attention(i, rope, qk_norm=True), model.norm(i, "ffn_norm")
        if i in indexed:
            indexer = replace(normed_indexer(model, i, attention), rectified=False)
            attention = replace(attention, sparsity=Sparsity(indexer, budget, block, heads, pinned))
        if i < dense_layers:
            return Layer(attention, norm, model.mlp(i, Activation.CLAMPED))
        dense = model.shared_expert(i, shared * width, Activation.CLAMPED)
        return Layer(attention, norm, dense, model.experts(i, routing, width, Activation.CLAMPED))

    return model.build(layer)
