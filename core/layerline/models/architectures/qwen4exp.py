"""Qwen3.8-Flash-Next: Qwen3.5's layers between gated connections, with an indexer and n-gram embeddings."""

from dataclasses import replace

from layerline.models.architectures.qwen_hybrid import experts_of, mixers_of
from layerline.models.attention import SelfAttention
from layerline.models.connection_builder import GatedConnections
from layerline.models.features import Gating
from layerline.models.indexer import Sparsity
from layerline.models.indexer_builder import MAX_BLOCK_TOKENS, normed_indexer, ratio_fault, read_indexer_sizes
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer
from layerline.models.metadata_reader import invalid, unsupported
from layerline.models.ngram_builder import NgramEmbeddings


def qwen4exp(model: LayerBuilder) -> Architecture:
    connections = GatedConnections(model)
    mixer_of, feed_forward = mixers_of(model, tiled=True), experts_of(model)
    ngrams, top_k = NgramEmbeddings(model, connections.streams), read_indexer_sizes(model).top_k
    ratios = model.per_layer("attention.compress_ratios", 0, least=0, most=MAX_BLOCK_TOKENS)

    def layer(i: int) -> Layer:
        mixer = mixer_of(i)
        if isinstance(mixer, SelfAttention):
            mixer = _sparse(model, i, mixer, ratios[i], top_k)
        else:
            mixer = replace(mixer, gating=Gating.SIGMOID)
        return connections.around(i, Layer(mixer, None, *feed_forward(i), ngram_embedding=ngrams.qwens(i)))

    return model.build(layer, head_connection=connections.head(), mtp_head_connection=connections.mtp_head)


def _sparse(model: LayerBuilder, i: int, attention: SelfAttention, ratio: int, top_k: int) -> SelfAttention:
    if not ratio:  # As in llama.cpp, the layer then sees every position.
        model.ignore_tensors((f"blk.{i}.indexer.",))
        return attention
    if fault := ratio_fault(ratio):
        raise unsupported(fault)
    if ratio == 1 or top_k % ratio:
        raise invalid(f"layer {i}'s compression ratio of {ratio} must be above 1, and divide {top_k}")
    indexer = replace(normed_indexer(model, i, attention), ratio=ratio)
    return replace(attention, sparsity=Sparsity(indexer, top_k // ratio, ratio, tail=True))
