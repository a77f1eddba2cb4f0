"""Adds to feed-forward blocks the settings that only some architectures have, under llama.cpp's names."""

from dataclasses import replace

from layerline.models.features import Activation
from layerline.models.feed_forward import Experts
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Layer
from layerline.models.metadata_reader import invalid

_LEAST_LIMIT = 1e-6  # llama.cpp takes a smaller one for none


def clamped(model: LayerBuilder, i: int, layer: Layer) -> Layer:
    """Clamps SwiGLU at the file's limits, in the layer's experts and in its dense MLP or shared expert."""
    routed = _limit(model, "swiglu_clamp_exp", i, 0.0)
    dense = _limit(model, "swiglu_clamp_shexp", i, routed)
    if routed > _LEAST_LIMIT:
        layer = _in_experts(layer, Activation.CLAMPED_SILU, (routed, routed))
    return _in_dense(layer, Activation.CLAMPED_SILU, (dense, dense)) if dense > _LEAST_LIMIT else layer


def with_situ(model: LayerBuilder, layer: Layer) -> Layer:
    """Gives all the layer's MLPs Kimi K3's activation."""
    limits = model.amount("activation.situ_beta"), model.amount("activation.situ_linear_beta", 0.0)
    return _in_dense(_in_experts(layer, Activation.SITU, limits), Activation.SITU, limits)


def routed_by_token(model: LayerBuilder, i: int, experts: Experts) -> Experts:
    """Has a table choose each token's experts by its id, so that the router only weights them."""
    table = model.integers(i, "ffn_gate_tid2eid.weight", model.vocabulary, experts.routing.used)
    return replace(experts, token_table=table, choice_bias=None)


def _limit(model: LayerBuilder, key: str, i: int, default: float) -> float:
    value = model.value(key, default)
    limit = value[i] if isinstance(value, list) and i < len(value) else value
    if type(limit) not in (int, float) or not limit >= 0:
        raise invalid(f"{model.name}.{key} must have a number from 0 up for layer {i}, not {value!r:.60}")
    return float(limit)


def _in_dense(layer: Layer, activation: Activation, limits: tuple[float, float]) -> Layer:
    return replace(layer, dense=layer.dense and replace(layer.dense, activation=activation, limits=limits))


def _in_experts(layer: Layer, activation: Activation, limits: tuple[float, float]) -> Layer:
    if not (experts := layer.experts):
        return layer
    mlps = replace(experts.mlps, activation=activation, limits=limits)
    return replace(layer, experts=replace(experts, mlps=mlps))
