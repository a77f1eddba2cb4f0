"""Ways to break one detail of a model's layout, each of which a comparison of logits must notice."""

import dataclasses
import functools
from dataclasses import replace

from layerline.models.attention import LatentAttention, QueryScale, SelfAttention
from layerline.models.compressed_attention import CompressedAttention, CompressedKv, Compressor, RowIndexer
from layerline.models.connections import HyperConnection, ResidualAttention
from layerline.models.features import Activation, ExpertRouting, ExpertScoring, Gating
from layerline.models.feed_forward import MLP, Experts
from layerline.models.indexer import Indexer, LayerNorm, Sparsity
from layerline.models.layout import Architecture, Layer
from layerline.models.ngram_embedding import DilatedConvolution, HashHead, NgramEmbedding, NgramHash
from layerline.models.per_layer_embedding import PerLayerInput
from layerline.models.projection import Projection, flattened, rows_of
from layerline.models.recurrent import Recurrent
from layerline.models.rope import Rope, Yarn, yarn_magnitude
from support.family_case import WINDOW


def changed(node, kind, change):
    """The layout with `change` made to everything of that kind in it."""

    @functools.cache
    def rope(original):  # layers share these, by identity
        return rebuilt(original)

    def visit(node):
        if isinstance(node, tuple):
            return tuple(map(visit, node))
        if isinstance(node, Rope):
            return rope(node)
        return rebuilt(node) if dataclasses.is_dataclass(node) else node

    def rebuilt(node):
        node = replace(node, **{name: visit(value) for name, value in vars(node).items()})
        return (
            replace(node, **(change(node) if callable(change) else change))
            if isinstance(node, kind)
            else node
        )

    return visit(node)


def bias_of(role):
    return Projection, lambda p: {"bias": None} if f".{role}." in p.matrix.name else {}


def _with_rope_everywhere(model):
    return {"blocks": changed(model, SelfAttention, lambda _: {"rope": model.ropes[0]}).blocks}


def _with_norms_by_head(block):
    query, key = (replace(norm, shape=(block.kv.key_size,)) for norm in (block.query_norm, block.key_norm))
    return {"norms_span_heads": False, "query_norm": query, "key_norm": key}


def _with_another_latent_space(layer):
    if not layer.experts:
        return {}
    other = Projection(rows_of(layer.dense.up.matrix, 0, layer.experts.latent_down.matrix.rows))
    return {"experts": replace(layer.experts, latent_down=other)}


def _with_residual_queries_exchanged(layer):
    attention, ffn = layer.attention_connection, layer.ffn_connection
    return {
        "attention_connection": replace(attention, query=ffn.query),
        "ffn_connection": replace(ffn, query=attention.query),
    }


def _with_a_layers_query_in_the_head(model):
    return {"head_connection": model.blocks[-1].ffn_connection}


def _with_one_block_less(sparsity):
    budget = sparsity.budget - 1
    return {"budget": budget, "shared": sparsity.shared and replace(sparsity.shared, width=budget)}


def _dense_where(condition):
    return (
        SelfAttention | LatentAttention,
        lambda b: {"sparsity": None} if b.sparsity and condition(b.sparsity) else {},
    )


def _with_one_row_less(rows):
    if not rows.budget:
        return {}
    budget, shared = rows.budget - 1, rows.shared_selection
    return {"budget": budget, "shared_selection": shared and replace(shared, width=budget)}


def _only_window_where(condition):
    return (
        CompressedAttention,
        lambda b: {"compressed": None} if b.compressed and condition(b.compressed) else {},
    )


def _with_shared_columns_shifted(kind, field, makes):
    """The layers that only copy rows or keys into their cache take them from one column earlier."""

    def shifted(block):
        shared = getattr(block, field)
        return {} if makes(block) else {field: replace(shared, start=shared.start - 1)}

    return kind, shifted


FEATURES = {
    **{f"{role} bias": bias_of(role) for role in ("attn_q", "attn_k", "attn_v", "attn_output")},
    **{f"{role} bias": bias_of(f"ffn_{role}") for role in ("gate", "up", "down", "gate_inp")},
    **{f"experts' {role} bias": bias_of(f"ffn_{role}_exps") for role in ("gate", "up", "down")},
    "layout": (Rope, lambda rope: {"halves": not rope.halves}),
    "partial rotation": (Rope, {"width": 32, "divisors": None, "short_divisors": None}),
    "scale": (Rope, {"scale": 1.0}),
    "divisors": (Rope, {"divisors": None}),
    "short divisors": (Rope, {"short_context": 0}),
    "long divisors": (Rope, {"short_context": 1 << 20}),
    "magnitude": (Rope, {"magnitude": 1.0}),
    "local base": (Rope, {"base": 500.0}),
    "YaRN's blend": (Rope, {"yarn": None}),
    "YaRN's truncation": (Yarn, lambda yarn: {"truncate": not yarn.truncate}),
    "YaRN's betas": (Yarn, {"fast": 32.0, "slow": 1.0}),
    "query norm": (SelfAttention, {"query_norm": None}),
    "key norm": (SelfAttention, {"key_norm": None}),
    "window": (SelfAttention, {"window": 0}),
    "exact window": (SelfAttention, lambda block: {"window": block.window and block.window + 1}),
    "full layers": (SelfAttention, {"window": WINDOW}),
    "score cap": (SelfAttention, {"cap": 0.0}),
    "sinks": (SelfAttention, {"sinks": None}),
    "attention's post-norm": (SelfAttention, {"post_norm": None}),
    "network's post-norm": (Layer, {"dense_post_norm": None}),
    "activation": (MLP, {"activation": Activation.SILU}),
    "embedding scale": (Architecture, {"embedding_scale": 1.0}),
    "logit cap": (Architecture, {"logit_cap": 0.0}),
    "score gain": (LatentAttention, {"scale": 64**-0.5}),
    "shared experts": (Layer, lambda layer: {"dense": None} if layer.experts else {}),
    "experts used": (ExpertRouting, lambda routing: {"used": routing.used - 1}),
    "normalisation": (ExpertRouting, lambda routing: {"normalize": not routing.normalize}),
    "routed scale": (ExpertRouting, {"scale": 1.0}),
    "sigmoid": (ExpertRouting, {"scoring": ExpertScoring.SOFTMAX}),
    "groups": (ExpertRouting, {"groups": 1, "groups_used": 1}),
    "groups' ranking": (ExpertRouting, lambda routing: {"group_best": 3 - routing.group_best}),
    "choice bias": (Experts, {"choice_bias": None}),
    "half rotation": (Rope, lambda rope: {"width": 2 * rope.width}),
    "YaRN's multiplier": (Rope, lambda rope: {"magnitude": yarn_magnitude(rope.scale)}),
    "layers without RoPE": (Architecture, _with_rope_everywhere),
    "query scale": (SelfAttention, {"query_scale": None}),
    "query scale's period": (QueryScale, lambda scale: {"period": 2 * scale.period}),
    "norms across heads": (SelfAttention, _with_norms_by_head),
    "value norm": (SelfAttention, {"normed_values": False}),
    "unscaled scores": (SelfAttention, lambda block: {"scale": block.kv.key_size**-0.5}),
    "KV's source": (SelfAttention, lambda block: {"kv_source": block.kv_source and block.kv_source - 2}),
    "output gate": (SelfAttention, {"gate": None}),
    "per-layer inputs": (Layer, {"per_layer_input": None}),
    "per-layer order": (PerLayerInput, {"start": 0}),
    "output scale": (Layer, {"output_scale": None}),
    "sum's post-norm": (Layer, {"ffn_post_norm": None}),
    "order of fused experts": (Experts, lambda e: {"mlps": replace(e.mlps, gate=e.mlps.up, up=e.mlps.gate)}),
    "experts' scales": (Projection, {"scale": None}),
    "experts' norm": (Experts, {"norm": None}),
    "router's norm": (Experts, {"router_norm": None}),
    "experts' post-norm": (Experts, {"post_norm": None}),
    "embedding norm": (Architecture, {"normed_embedding": False}),
    "post-norms' epsilon": (Architecture, {"post_norm_epsilon": None}),
    "logit scale": (Architecture, {"logit_scale": 1.0}),
    "tiled heads": (Recurrent, lambda block: {"tiled": not block.tiled}),
    "decay and beta": (Recurrent, lambda block: {"decay": block.beta, "beta": block.decay}),
    "decay and gate": (Recurrent, lambda block: {"decay_up": block.gate_up, "gate_up": block.decay_up}),
    "decay's bias": (Recurrent, lambda block: {"decay_bias": block.decay_rate}),
    "gate's function": (Recurrent, lambda b: {"gating": Gating(Gating.SILU + Gating.SIGMOID - b.gating)}),
    "gate's place": (Recurrent, lambda block: {"gate_first": not block.gate_first}),
    "order of channels": (Recurrent, lambda block: {"channels": block.channels[::-1]}),
    "order of convolutions": (Recurrent, lambda block: {"conv": block.conv[::-1]}),
    "convolution's bias": (Recurrent, {"conv_bias": None}),
    "skip": (Recurrent, lambda block: {"skip": block.decay_bias}),
    "norm's groups": (Recurrent, lambda block: {"output_norm": flattened(block.output_norm)}),
    "selection": _dense_where(lambda _: True),
    "shared selection": _dense_where(lambda sparsity: not sparsity.indexer),
    "budget": (Sparsity, _with_one_block_less),
    "newest block": (Sparsity, {"pinned": 0}),
    "unfinished block": (Sparsity, {"tail": False}),
    "a list for each head": (Sparsity, {"lists": 1}),
    "indexer's ReLU": (Indexer, lambda indexer: {"rectified": not indexer.rectified}),
    "indexer's rotation": (Indexer, {"rope": None}),
    "indexer's query norm": (Indexer, {"query_norm": None}),
    "indexer's key norm": (Indexer, {"key_norm": None}),
    "heads' weights": (Indexer, {"weights": None}),
    "keys' LayerNorm": (Indexer, {"layer_norm": None}),
    "keys' bias": (LayerNorm, lambda norm: {"bias": norm.weight}),
    "pooling's gate": (Indexer, lambda indexer: {"pool_gate": indexer.key}),
    "pooling's bias": (Indexer, {"pool_bias": None}),
    "no RoPE": (SelfAttention, {"rope": Rope(64, 10_000.0, halves=True)}),
    "no latent RoPE": (LatentAttention, {"rope": Rope(32, 10_000.0, halves=False)}),
    "shared expert's gate": (MLP, {"output_gate": None}),
    "squared ReLU": (MLP, lambda mlp: {"gate": mlp.up, "activation": Activation.SILU}),
    "latent space": (Layer, _with_another_latent_space),
    "residual queries": (Layer, _with_residual_queries_exchanged),
    "head's residual query": (Architecture, _with_a_layers_query_in_the_head),
    "banked residuals": (ResidualAttention, {"banks": False}),
    "situ": (MLP, {"activation": Activation.CLAMPED_SILU}),
    "situ's limit of up": (MLP, lambda mlp: {"limits": (mlp.limits[0], 0.0)}),
    "latent norm": (Experts, {"latent_norm": None}),
    "latent output gate": (LatentAttention, {"gate": None}),
    "decay's floor": (Recurrent, {"decay_floor": 0.0}),
    "compressed layers' RoPE": (Rope, lambda rope: {"base": 500.0 if rope.yarn else rope.base}),
    "window layers' RoPE": (Rope, lambda rope: {} if rope.yarn else {"base": 50.0}),
    "window beside the rows": (CompressedAttention, lambda block: {"window": block.window + 1}),
    "sinks beside the rows": (CompressedAttention, lambda block: {"sinks": block.kv_norm}),
    "heads' query norm": (CompressedAttention, lambda block: {"normed_queries": not block.normed_queries}),
    "compressed rows": _only_window_where(lambda rows: rows.budget),
    "heavily compressed rows": _only_window_where(lambda rows: not rows.budget),
    "rows' budget": (CompressedKv, _with_one_row_less),
    "compressor's gate": (Compressor, lambda compressor: {"gate": compressor.gate and compressor.values}),
    "compressor's bias": (Compressor, {"bias": None}),
    "keys' compressor": (RowIndexer, lambda indexer: {"compressor": replace(indexer.compressor, bias=None)}),
    "rows' key norm": (RowIndexer, {"key_norm": None}),
    "candidates": (RowIndexer, {"within": None}),
    "shared rows": _with_shared_columns_shifted(CompressedKv, "shared_rows", lambda rows: rows.compressor),
    "shared keys": _with_shared_columns_shifted(RowIndexer, "shared", lambda indexer: indexer.key),
    "later indexer": (CompressedKv, lambda rows: {} if rows.compressor else {"indexer": None}),
    "Sinkhorn's iterations": (HyperConnection, {"iterations": 1}),
    "lagging connections": (HyperConnection, lambda connection: {"first": True}),
    "clamps": (MLP, {"activation": Activation.SILU}),
    "square root of softplus": (ExpertRouting, {"scoring": ExpertScoring.SIGMOID}),
    "n-grams": (Layer, {"ngram_embedding": None}),
    "multipliers' order": (NgramHash, lambda hashing: {"multipliers": hashing.multipliers[::-1]}),
    "n-grams' lengths": (HashHead, lambda head: {"length": max(2, head.length - 1)}),
    "heads' rows": (HashHead, lambda head: {"rows": head.rows - 1}),
    "gates' weights": (NgramEmbedding, lambda block: {"gate_weights": block.gate_weights * 3}),
    "hash's reset": (NgramHash, {"padding_resets": False}),
    "token map": (NgramHash, {"token_map": ()}),
    "n-grams' convolution": (NgramEmbedding, {"convolution": None}),
    "dilation": (DilatedConvolution, {"dilation": 1}),
    "routing by token": (Experts, {"token_table": None}),
}
