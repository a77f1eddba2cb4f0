"""Gemma 2, and the text of Gemma 3: a norm after each block too, and layers that see only a window.

Their norms multiply by 1 + weight, and a GGUF holds that sum.
"""

from dataclasses import replace

from layerline.models.attention import SelfAttention
from layerline.models.features import Activation
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer
from layerline.models.metadata_reader import ollama_format_error
from layerline.models.rope import Rope

_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


def gemma2(model: LayerBuilder) -> Architecture:
    rope = model.rope(halves=True)
    local = model.local_rope(rope)
    window, sliding = model.window(4096), model.sliding_layers(2)
    cap = model.amount("attn_logit_softcapping", 50.0)

    def layer(i: int) -> Layer:
        attention = model.attention(i, local, window=window) if sliding[i] else model.attention(i, rope)
        return _layer(model, i, replace(attention, cap=cap))

    logit_cap = model.amount("final_logit_softcapping", 30.0)
    return model.build(layer, embedding_scale=model.hidden**0.5, logit_cap=logit_cap)


def gemma3(model: LayerBuilder) -> Architecture:
    if not model.has("rope.freq_base"):
        raise ollama_format_error(model.name)
    rope = model.rope(halves=True)
    local = model.local_rope(Rope(rope.width, 10_000.0, halves=True))
    window, sliding = model.window(), model.sliding_layers(6)
    has_local_layers = model.count("attention.sliding_window", 0, least=0) > 0

    def layer(i: int) -> Layer:
        if has_local_layers and sliding[i]:
            return _layer(model, i, model.attention(i, local, window=window, qk_norm=True))
        return _layer(model, i, model.attention(i, rope, qk_norm=True))

    logit_cap = model.amount("final_logit_softcapping", 0.0)
    return model.build(layer, embedding_scale=model.hidden**0.5, logit_cap=logit_cap)


def query_divisor(name: str, layers: int, hidden: int, heads: int, head_size: int) -> int:
    """Returns the number by whose square root attention scores are divided.

    No key holds it, so the 27B models, where it is not the head size, are known by their depth.
    """
    return max(1, hidden // heads) if layers == _LAYERS_OF_27B[name] else head_size


def _layer(model: LayerBuilder, i: int, attention: SelfAttention) -> Layer:
    scale = query_divisor(model.name, model.layers, model.hidden, model.heads, model.kv.key_size) ** -0.5
    return Layer(
        replace(attention, scale=scale, post_norm=model.norm(i, "post_attention_norm")),
        model.norm(i, "ffn_norm"),
        model.mlp(i, Activation.GELU),
        dense_post_norm=model.norm(i, "post_ffw_norm"),
    )
