"""DeepSeek V4 and V4.1: a window, compressed rows and experts in every layer, between hyper-connections."""

from dataclasses import replace

from layerline.models.compressed_attention import CompressedAttention
from layerline.models.compressed_builder import CompressedAttentionBuilder, SharedRows
from layerline.models.connection_builder import HyperConnections
from layerline.models.features import ExpertRouting, ExpertScoring
from layerline.models.feed_forward_builder import clamped, routed_by_token
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer
from layerline.models.metadata_reader import invalid, unsupported
from layerline.models.ngram_builder import NgramEmbeddings
from layerline.models.routing import read_routing


def deepseek4(model: LayerBuilder) -> Architecture:
    # Many files declare the checkpoint's MTP layer, though they neither hold it nor count it as a block.
    if any(".nextn." in name for name in model.tensors):
        model.reserve_mtp_layers()
    model.value("nextn_predict_layers")
    attention, connections = CompressedAttentionBuilder(model, normed_queries=True), HyperConnections(model)
    model.one_of("embedding_length_out", connections.streams * model.hidden)
    routing = _read_routing(model)
    return model.build(
        lambda i: connections.around(i, _layer(model, i, attention.of(i, attention.own_rows(i)), routing)),
        head_connection=connections.head(),
        mtp_head_connection=connections.mtp_head,
    )


def deepseek41(model: LayerBuilder) -> Architecture:
    model.value("nextn_predict_layers")  # Its drafter is always another file.
    attention = CompressedAttentionBuilder(model, normed_queries=False)
    connections, rows = HyperConnections(model, lagging=True), SharedRows(model, attention)
    routing = _read_routing(model)
    routing = replace(routing, normalize=routing.normalize and routing.used > 1)
    ngrams = NgramEmbeddings(model, connections.streams)

    def layer(i: int) -> Layer:
        plain = _layer(model, i, attention.of(i, rows.of(i)), routing)
        return connections.around(i, replace(plain, ngram_embedding=ngrams.engram(i)))

    return model.build(layer, head_connection=connections.head())


def _read_routing(model: LayerBuilder) -> ExpertRouting:
    """Reads the routing. As in llama.cpp, its keys are required, since other families' defaults are wrong."""
    for key in ("expert_gating_func", "expert_weights_norm", "expert_weights_scale"):
        if not model.has(key):
            raise invalid(f"{model.name}.{key} is missing")
    routing = read_routing(model, sigmoid=False)
    if routing.scoring is not ExpertScoring.SQRT_SOFTPLUS or routing.groups > 1:
        raise unsupported(f"{model.name} must score its experts by the square root of softplus, in one group")
    return routing


def _layer(model: LayerBuilder, i: int, attention: CompressedAttention, routing: ExpertRouting) -> Layer:
    width, shared = model.count("expert_feed_forward_length"), model.count("expert_shared_count")
    experts = model.experts(i, routing, width)
    if i < model.count("hash_layer_count", 0, least=0):
        experts = routed_by_token(model, i, experts)
    model.optional(f"blk.{i}.exp_probs_b_vl.bias", routing.experts)  # It routes only images' tokens.
    layer = Layer(attention, model.norm(i, "ffn_norm"), model.shared_expert(i, shared * width), experts)
    return clamped(model, i, layer)
