"""Qwen3-Next, and Qwen3.5 and later: mostly Gated DeltaNet layers, and some of attention with a gate."""

from collections.abc import Callable

from layerline.models.attention import SelfAttention
from layerline.models.feed_forward import MLP, Experts
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer
from layerline.models.recurrent import Recurrent
from layerline.models.recurrent_builder import gated_delta_net

_FeedForward = Callable[[int], tuple[MLP, Experts | None]]


def qwen35(model: LayerBuilder) -> Architecture:
    return _hybrid(model, lambda i: (model.mlp(i), None), tiled=True)


def qwen35moe(model: LayerBuilder) -> Architecture:
    return _hybrid(model, experts_of(model), tiled=True)


def qwen3next(model: LayerBuilder) -> Architecture:
    return _hybrid(model, experts_of(model), tiled=False)


def _hybrid(model: LayerBuilder, feed_forward: _FeedForward, *, tiled: bool) -> Architecture:
    mixer = mixers_of(model, tiled=tiled)
    return model.build(lambda i: Layer(mixer(i), model.norm(i, "post_attention_norm"), *feed_forward(i)))


def mixers_of(model: LayerBuilder, *, tiled: bool) -> Callable[[int], Recurrent | SelfAttention]:
    """Reserves any MTP layer, and returns a function that lays out a layer's recurrence or attention."""
    model.reserve_mtp_layers()
    # The sections give an image's rows and columns their own frequencies. Text has one position for all.
    model.value("rope.dimension_sections")
    rope, interval = model.rope(halves=True), model.count("full_attention_interval", 4)
    recurrent = model.layer_flags("attention.recurrent_layers", lambda i: (i + 1) % interval > 0)

    return lambda i: (
        gated_delta_net(model, i, tiled=tiled)
        if i in recurrent
        else model.attention(i, rope, qk_norm=True, gate="interleaved")
    )


def experts_of(model: LayerBuilder) -> _FeedForward:
    routing = model.routing()
    width = model.count("expert_feed_forward_length")
    shared = model.count("expert_shared_feed_forward_length", 0, least=0) or model.feed_forward
    return lambda i: (model.shared_expert(i, shared, gated=True), model.experts(i, routing, width))
