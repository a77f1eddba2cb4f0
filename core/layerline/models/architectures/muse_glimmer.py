"""Muse Glimmer: gated attention, a norm after each block, and RoPE only in the layers that see a window."""

from dataclasses import replace

from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer

POST_NORM_EPSILON = 1e-8  # No key holds it.


def muse_glimmer(model: LayerBuilder) -> Architecture:
    local = model.local_rope(model.rope(halves=False))
    window, sliding = model.window(None), model.sliding_layers(4)

    def layer(i: int) -> Layer:
        rope, seen = (local, window) if sliding[i] else (None, 0)
        attention = model.attention(i, rope, window=seen, qk_norm=True, gate="apart")
        return Layer(
            replace(attention, post_norm=model.norm(i, "post_attention_norm")),
            model.norm(i, "ffn_norm"),
            model.mlp(i),
            dense_post_norm=model.norm(i, "post_ffw_norm"),
        )

    return replace(
        model.build(layer, logit_cap=model.amount("final_logit_softcapping", 0.0)),
        normed_embedding=True,
        post_norm_epsilon=POST_NORM_EPSILON,
        logit_scale=model.amount("logit_scale"),
    )
