"""Nemotron-H and Nemotron 3, whose layers each have one block: Mamba-2, attention with no RoPE, or an MLP."""

from collections.abc import Callable
from dataclasses import replace

from layerline.models.attention import SelfAttention
from layerline.models.features import Activation
from layerline.models.layer_builder import MAX_HEADS, LayerBuilder
from layerline.models.layout import Architecture, Layer
from layerline.models.metadata_reader import invalid
from layerline.models.recurrent_builder import mamba2
from layerline.models.routing import read_routing

_ACTIVATION = Activation.RELU_SQUARED


def nemotron_h(model: LayerBuilder) -> Architecture:
    widths = model.per_layer("feed_forward_length", least=0)
    return _hybrid(model, lambda i: Layer(dense=model.mlp(i, _ACTIVATION, widths[i])))


def nemotron_h_moe(model: LayerBuilder) -> Architecture:
    model.reserve_mtp_layers()
    model.value("expert_shared_count")  # However many there are, they make one MLP of the width below.
    shared = model.count("expert_shared_feed_forward_length")
    latent = model.count("moe_latent_size", 0, least=0)
    # Nemotron 3 Puzzle's layers differ in their experts' width, and in how many of them a token uses.
    widths = model.per_layer("expert_feed_forward_length", least=0)

    def experts(i: int) -> Layer:
        if not widths[i]:
            raise invalid(f"{model.name}.expert_feed_forward_length is 0 for layer {i}, which has experts")
        routing = read_routing(model, sigmoid=True, layer=i)
        return Layer(
            dense=model.shared_expert(i, shared, _ACTIVATION),
            experts=model.experts(i, routing, widths[i], _ACTIVATION, latent=latent),
        )

    return _hybrid(model, experts)


def _hybrid(model: LayerBuilder, feed_forward: Callable[[int], Layer]) -> Architecture:
    """Lays out the layers. One that has neither key heads nor an MLP's width is recurrent."""
    model.ignore_keys("rope.dimension_count", "rope.freq_base")  # The converter writes them for any model.
    heads = model.per_layer("attention.head_count", least=0, most=MAX_HEADS)
    kv_heads = model.per_layer("attention.head_count_kv", least=0)
    widths = model.per_layer("feed_forward_length", least=0)

    def attention(i: int) -> SelfAttention:
        return model.attention(i, None, heads=heads[i], kv=model.kv_shape(heads[i], kv_heads[i]))

    def layer(i: int) -> Layer:
        if widths[i]:
            return replace(feed_forward(i), ffn_norm=model.norm(i, "attn_norm"))
        return Layer(attention(i) if kv_heads[i] else mamba2(model, i))

    def mtp_layer(i: int) -> Layer:
        return replace(feed_forward(i), attention=attention(i), ffn_norm=model.norm(i, "post_attention_norm"))

    # All the norms are RMS norms, whichever key has their epsilon.
    key = "attention.layer_norm_rms_epsilon"
    return model.build(
        layer, mtp_layer=mtp_layer, epsilon_key=key if model.has(key) else "attention.layer_norm_epsilon"
    )
