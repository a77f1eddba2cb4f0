"""Lays out sparse attention's indexers from a GGUF's keys and tensors, under llama.cpp's names."""

from dataclasses import replace
from typing import NamedTuple

from layerline.models.attention import LatentAttention, SelfAttention
from layerline.models.indexer import Indexer, LayerNorm, Sparsity
from layerline.models.layer_builder import MAX_HEADS, LayerBuilder
from layerline.models.metadata_reader import invalid, unsupported
from layerline.protocol.plan import PAGE_TOKENS

MAX_TOP_K = 1 << 16
MAX_BLOCK_TOKENS = 1024
# A selection holds positions as float32, which counts no further.
_MAX_CONTEXT = 1 << 24
_LAYER_NORM_EPSILON = 1e-6


class IndexerSizes(NamedTuple):
    heads: int
    size: int
    top_k: int


def read_indexer_sizes(model: LayerBuilder) -> IndexerSizes:
    if model.context > _MAX_CONTEXT:
        raise unsupported(f"sparse attention supports a context of up to {_MAX_CONTEXT:,} tokens")
    return IndexerSizes(
        model.count("attention.indexer.head_count", most=MAX_HEADS),
        model.head_size("attention.indexer.key_length"),
        model.count("attention.indexer.top_k", most=MAX_TOP_K),
    )


def ratio_fault(ratio: int) -> str | None:
    """Returns why a cache cannot have a row for every so many tokens, or None if it can."""
    if PAGE_TOKENS % ratio and ratio % PAGE_TOKENS:
        return f"keys are pooled over {ratio} tokens, which neither divides {PAGE_TOKENS} nor is a multiple"
    return None


class LatentIndexers:
    """GLM's indexers, whose queries come from the same short vector as latent attention's.

    `own` says for each layer with attention whether it has one. The others share the latest selection.
    """

    def __init__(self, model: LayerBuilder, own: dict[int, bool], *, pooled: bool = False) -> None:
        self._model, self._own = model, own
        self._sizes = read_indexer_sizes(model)
        self._epsilon = model.amount("attention.layer_norm_epsilon", _LAYER_NORM_EPSILON)
        self._ratio = model.count("attention.indexer.kpool", least=2, most=MAX_BLOCK_TOKENS) if pooled else 1
        if fault := ratio_fault(self._ratio):
            raise unsupported(fault)
        if pooled:
            model.one_of("attention.indexer.kpool_select_tail", True)
        self._budget, spare = divmod(self._sizes.top_k, self._ratio)
        if spare:
            raise invalid(f"{model.name}.attention.indexer.top_k is not a multiple of its kpool")
        if not next(iter(own.values()), True):
            raise invalid(f"layer {min(own)} has no indexer, and no earlier layer has one for it to share")
        self._shared = None if all(own.values()) else model.carry(self._budget)

    def added_to(self, i: int, attention: LatentAttention) -> LatentAttention:
        """Makes a layer's attention sparse. That of an MTP layer without an indexer stays as it is."""
        model, pooled = self._model, self._ratio > 1
        if i >= model.layers and not model.holds(i, "indexer.attn_k.weight"):
            return attention
        indexer = self._indexer(i, attention) if self._own.get(i, True) else None
        # Files for older programs repeat an indexer in the layers that share its selection.
        if not indexer:
            model.ignore_tensors((f"blk.{i}.indexer",))
        sparsity = Sparsity(indexer, self._budget, self._ratio, tail=pooled, shared=self._shared)
        return replace(attention, sparsity=sparsity)

    def _indexer(self, i: int, attention: LatentAttention) -> Indexer:
        model, (heads, size, _), pooled = self._model, self._sizes, self._ratio > 1
        if not attention.query_up:
            raise invalid(f"{model.name}.attention.q_lora_rank is missing, which its indexer needs")
        _check_rotation(attention, size)
        norm = model.norm(i, "indexer.k_norm", size), model.part(i, "indexer.k_norm.bias", size)
        return Indexer(
            query=model.unbiased(i, "indexer.attn_q_b", heads * size, attention.query.matrix.rows),
            key=model.unbiased(i, "indexer.attn_k", size, model.hidden),
            weights=model.unbiased(i, "indexer.proj", heads, model.hidden),
            layer_norm=LayerNorm(*norm, self._epsilon),
            rope=attention.rope,
            ratio=self._ratio,
            pool_gate=model.unbiased(i, "indexer_compressor_gate", size, model.hidden) if pooled else None,
            pool_bias=model.part(i, "indexer_compressor_ape.weight", self._ratio, size) if pooled else None,
        )


def normed_indexer(model: LayerBuilder, i: int, attention: SelfAttention) -> Indexer:
    """Lays out an indexer that reads the block's input, with RMS norms and without weights for its heads."""
    heads, size, _ = read_indexer_sizes(model)
    _check_rotation(attention, size)
    return Indexer(
        query=model.unbiased(i, "indexer.q_proj", heads * size, model.hidden),
        key=model.unbiased(i, "indexer.k_proj", size, model.hidden),
        query_norm=model.norm(i, "indexer.q_norm", size),
        key_norm=model.norm(i, "indexer.k_norm", size),
        rope=attention.rope,
    )


def _check_rotation(attention: SelfAttention | LatentAttention, size: int) -> None:
    if attention.rope and attention.rope.width > size:
        raise invalid(
            f"an indexer's key of {size} dimensions cannot have {attention.rope.width} rotated ones"
        )
