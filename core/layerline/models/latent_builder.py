"""Lays out multi-head latent attention, under llama.cpp's names."""

from dataclasses import replace

from layerline.models.attention import LatentAttention
from layerline.models.features import KvShape
from layerline.models.ggml_types import TensorType
from layerline.models.layer_builder import MAX_HEAD_SIZE, LayerBuilder
from layerline.models.metadata_reader import invalid, unsupported
from layerline.models.projection import Projection, rows_of
from layerline.models.rope import Rope, read_rope, yarn_magnitude


class LatentAttentionBuilder:
    """Reads the settings of latent attention once, and lays it out for each layer.

    Without `rotary`, the key that all heads share is not rotated, and may be empty.
    """

    def __init__(self, model: LayerBuilder, *, rotary: bool = True) -> None:
        self._model = model
        # Newer files keep keys and values in two tensors. There, the usual size keys describe the KV cache,
        # and those that end in _mla describe the heads.
        self._apart = model.has("attention.key_length_mla")
        suffix = "_mla" if self._apart else ""
        self._key_size = model.head_size(f"attention.key_length{suffix}")
        self._value_size = model.head_size(f"attention.value_length{suffix}")
        self._query_rank = model.count("attention.q_lora_rank", 0, least=0)
        rank = model.head_size("attention.kv_lora_rank")
        key = "rope.dimension_count"
        rotated = model.head_size(key) if rotary or model.count(key, least=0) else 0
        if rotated >= self._key_size:
            raise invalid(
                f"a key of {self._key_size} dimensions cannot have {rotated} rotated ones and others"
            )
        self._shared_size = rotated
        self._kv = KvShape(1, rank + rotated, rank, latent=True)
        # A hybrid model's list has 0 for its recurrent layers.
        if not set(model.per_layer("attention.head_count_kv", 1, least=0)) <= {0, 1, model.heads}:
            raise unsupported(f"{model.name}.attention.head_count_kv must be 1 or the number of heads")
        if self._apart:
            # These follow from the others, and Kimi Linear's files have a value length that means nothing.
            model.ignore_keys("attention.key_length", "attention.value_length")
        self._rope: Rope | None = None
        self._scale: float = self._key_size**-0.5
        if rotary:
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
        model, rank, nope_size = self._model, self._kv.value_size, self._key_size - self._shared_size
        key_shape, value_shape = (model.heads, rank, nope_size), (model.heads, self._value_size, rank)
        if self._apart and not model.holds(i, "attn_kv_b.weight"):
            return (
                Projection(model.part(i, "attn_k_b.weight", *key_shape)),
                Projection(model.part(i, "attn_v_b.weight", *value_shape)),
            )
        head_rows = nope_size + self._value_size
        both = model.part(i, "attn_kv_b.weight", model.heads * head_rows, rank)
        keys, values = rows_of(both, 0, nope_size), rows_of(both, nope_size, self._value_size)
        held_keys, stride = (
            replace(both, shape=key_shape, type=TensorType.F16),
            head_rows * both.row_bytes,
        )
        return (
            Projection(held_keys, parts=(keys,), stride=stride, transposed=True),
            Projection(replace(both, shape=value_shape), parts=(values,), stride=stride),
        )
