"""DeepSeek V2, V3 and R1: latent attention, and after a few dense layers, routed and shared experts."""

from dataclasses import replace

from gguf.constants import ExpertGatingFuncType, GGMLQuantizationType

from layerline.models.features import ExpertRouting, KvShape
from layerline.models.layer_builder import MAX_HEAD_SIZE, LayerBuilder
from layerline.models.layout import Architecture, LatentAttention, Layer
from layerline.models.metadata_reader import invalid
from layerline.models.projection import Projection, rows_of
from layerline.models.rope import Rope, read_rope, yarn_magnitude

# Older files leave the groups of experts out, so V2 and V3 are known by their numbers of layers and experts.
# The values are the number of groups, and how many of them a token uses.
_PUBLISHED_GROUPS = {(60, 160): (8, 3), (61, 256): (8, 4)}


def deepseek2(model: LayerBuilder) -> Architecture:
    # The layers for multi-token prediction come last, and are not run.
    stored = model.layers
    model.layers -= model.count("nextn_predict_layers", 0, least=0, most=stored - 1)
    model.ignore_tensors(tuple(f"blk.{i}." for i in range(model.layers, stored)))

    attention = _Attention(model)
    routing, width = _routing(model), model.count("expert_feed_forward_length")
    dense_layers = model.count("leading_dense_block_count", 0, least=0)
    shared = model.count("expert_shared_count", least=0)

    def layer(i: int) -> Layer:
        if i < dense_layers:
            return Layer(attention.of(i), model.norm(i, "ffn_norm"), model.mlp(i))
        experts = model.experts(i, routing, width)
        if model.holds(i, "exp_probs_b.bias"):
            experts = replace(experts, choice_bias=model.part(i, "exp_probs_b.bias", routing.experts))
        dense = model.mlp(i, width=shared * width, suffix="_shexp") if shared else None
        return Layer(attention.of(i), model.norm(i, "ffn_norm"), dense, experts)

    return model.build(layer)


def _routing(model: LayerBuilder) -> ExpertRouting:
    """Reads how experts are chosen, filling in what older files leave out."""
    routing = model.routing()
    softmax, sigmoid = ExpertGatingFuncType.SOFTMAX, ExpertGatingFuncType.SIGMOID
    # Some files with a sigmoid do not say so, but only that kind of router has a bias.
    usual = sigmoid if model.holds(model.layers - 1, "exp_probs_b.bias") else softmax
    gating = model.one_of("expert_gating_func", usual, softmax, sigmoid)
    groups, used = _PUBLISHED_GROUPS.get((model.layers, routing.experts), (1, 1))
    groups = model.count("expert_group_count", groups, least=0) or 1
    used = model.count("expert_group_used_count", min(used, groups), least=0, most=groups) or groups
    best, size = 2 if gating == sigmoid else 1, routing.experts // groups
    if routing.experts % groups or used * size < routing.used or (groups > 1 and size < best):
        raise invalid(
            f"{routing.used} of {routing.experts} experts cannot come from {used} of {groups} groups"
        )
    return replace(
        routing,
        sigmoid=gating == sigmoid,
        normalize=model.one_of("expert_weights_norm", False, True),
        scale=model.amount("expert_weights_scale", 1.0),
        groups=groups,
        groups_used=used,
        group_best=best,
    )


class _Attention:
    """Reads the settings of latent attention once, and lays it out for each layer."""

    def __init__(self, model: LayerBuilder) -> None:
        self._model = model
        # Newer files keep keys and values in two tensors. There, the usual size keys describe the KV cache,
        # and those that end in _mla describe the heads.
        self._apart = model.has("attention.key_length_mla")
        suffix = "_mla" if self._apart else ""
        self._key_size = model.head_size(f"attention.key_length{suffix}")
        self._value_size = model.head_size(f"attention.value_length{suffix}")
        self._query_rank = model.count("attention.q_lora_rank", 0, least=0)
        rank = model.head_size("attention.kv_lora_rank")
        rotated = model.head_size("rope.dimension_count")
        if rotated >= self._key_size:
            raise invalid(
                f"a key of {self._key_size} dimensions cannot have {rotated} rotated ones and others"
            )
        self._kv = KvShape(1, rank + rotated, rank, latent=True)
        model.one_of("attention.head_count_kv", model.heads, 1)
        if self._apart:
            model.one_of("attention.key_length", self._kv.key_size)
            model.one_of("attention.value_length", self._kv.value_size)
        self._rope, self._scale = self._read_rope()

    def of(self, i: int) -> LatentAttention:
        model, queries = self._model, self._model.heads * self._key_size
        if rank := self._query_rank:
            query = model.projection(i, "attn_q_a", rank, model.hidden)
        else:
            query = model.projection(i, "attn_q", queries, model.hidden)
        keys, values = self._keys_and_values(i)
        return LatentAttention(
            norm=model.norm(i, "attn_norm"),
            query=query,
            query_norm=model.norm(i, "attn_q_a_norm", rank) if rank else None,
            query_up=model.projection(i, "attn_q_b", queries, rank) if rank else None,
            latent=model.projection(i, "attn_kv_a_mqa", self._kv.key_size, model.hidden),
            latent_norm=model.norm(i, "attn_kv_a_norm", self._kv.value_size),
            keys=keys,
            values=values,
            output=model.projection(i, "attn_output", model.hidden, model.heads * self._value_size),
            heads=model.heads,
            kv=self._kv,
            rope=self._rope,
            scale=self._scale,
        )

    def _read_rope(self) -> tuple[Rope, float]:
        """Returns RoPE's settings and the scale of the scores.

        YaRN's gain goes to the whole score here, where other models give it to the rotated dimensions.
        """
        model = self._model
        model.one_of("rope.scaling.attn_factor", 1.0)
        rope = read_rope(model, MAX_HEAD_SIZE, model.context, halves=False)
        gain = (
            yarn_magnitude(rope.scale, model.amount("rope.scaling.yarn_log_multiplier")) if rope.yarn else 1
        )
        return replace(rope, magnitude=1.0), gain**2 * self._key_size**-0.5

    def _keys_and_values(self, i: int) -> tuple[Projection, Projection]:
        """Returns each head's key and value projections, which an older file holds in one tensor."""
        model, rank, nope_size = self._model, self._kv.value_size, self._key_size - self._rope.width
        key_shape, value_shape = (model.heads, rank, nope_size), (model.heads, self._value_size, rank)
        if self._apart:
            return (
                Projection(model.part(i, "attn_k_b.weight", *key_shape)),
                Projection(model.part(i, "attn_v_b.weight", *value_shape)),
            )
        head_rows = nope_size + self._value_size
        both = model.part(i, "attn_kv_b.weight", model.heads * head_rows, rank)
        keys, values = rows_of(both, 0, nope_size), rows_of(both, nope_size, self._value_size)
        held_keys, stride = (
            replace(both, shape=key_shape, type=GGMLQuantizationType.F16),
            head_rows * both.row_bytes,
        )
        return (
            Projection(held_keys, parts=(keys,), stride=stride, transposed=True),
            Projection(replace(both, shape=value_shape), parts=(values,), stride=stride),
        )
