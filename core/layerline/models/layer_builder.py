"""The settings and blocks that most architectures share, under llama.cpp's names."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from layerline.models.features import Activation, ExpertRouting, KvShape
from layerline.models.gguf_header import Header, TensorInfo
from layerline.models.layout import (
    EMBEDDING,
    MLP,
    OUTPUT,
    OUTPUT_NORM,
    Architecture,
    Experts,
    Layer,
    SelfAttention,
)
from layerline.models.metadata_reader import MetadataReader, invalid, unsupported
from layerline.models.projection import Projection, flattened
from layerline.models.rope import Rope, read_base, read_rope

MAX_LAYERS = 1024
MAX_EXPERTS = 1024
MAX_HEADS = 1024
MAX_HEAD_SIZE = 4096
HEAD_SIZE_MULTIPLE = 16
_STACKED_ROWS_MULTIPLE = 8


class LayerBuilder(MetadataReader):
    """What an architecture's function lays out its layers with.

    Each method reads the keys and tensors of one common block, which marks them as supported.
    """

    def __init__(self, header: Header, name: str) -> None:
        super().__init__(header, name)
        if EMBEDDING not in header.tensors:
            raise invalid(f"the file has no weights: tensor {EMBEDDING} is missing")
        self.layers = self.count("block_count", most=MAX_LAYERS)
        self.context = self.count("context_length")
        self.hidden = self.count("embedding_length")
        self.feed_forward = self.count("feed_forward_length")
        self.heads = self.count("attention.head_count", most=MAX_HEADS)
        self._stored: list[dict[str, TensorInfo]] = [{} for _ in range(self.layers)]

    @cached_property
    def kv(self) -> KvShape:
        heads = self.count("attention.head_count_kv", self.heads)
        if self.heads % heads:
            raise unsupported(f"{self.heads} query heads cannot share {heads} key heads evenly")
        usual = self.hidden // self.heads
        return KvShape(
            heads,
            self.head_size("attention.key_length", usual),
            self.head_size("attention.value_length", usual),
        )

    def head_size(self, key: str, default: int | None = None) -> int:
        size = self.count(key, default, most=MAX_HEAD_SIZE)
        if size % HEAD_SIZE_MULTIPLE:
            raise unsupported(f"the head size {size} ({key}) is not a multiple of {HEAD_SIZE_MULTIPLE}")
        return size

    def rope(self, *, halves: bool, truncate: bool = True) -> Rope:
        return read_rope(self, self.kv.key_size, self.context, halves=halves, truncate=truncate)

    def local_rope(self, usual: Rope) -> Rope:
        """Returns RoPE's settings for the sliding-window layers, which may have another base."""
        base = read_base(self, "rope.freq_base_swa", usual.base)
        return usual if base == usual.base else replace(usual, base=base)

    def window(self, default: int | None = 0) -> int:
        """Returns the sliding window in tokens, or 0 if there is none or it covers the whole context."""
        window = self.count("attention.sliding_window", default, least=0)
        return window if window < self.context else 0

    def sliding_layers(self, period: int) -> list[bool]:
        """Returns whether each layer has a sliding window.

        The last of every `period` layers sees the whole context, unless the file says otherwise.
        """
        key = "attention.sliding_window_pattern"
        pattern = self.value(key)
        if isinstance(pattern, list) and len(pattern) == self.layers and all(x in (0, 1) for x in pattern):
            return list(map(bool, pattern))
        period = self.count(key, period, least=0)
        return [period == 0 or (layer + 1) % period > 0 for layer in range(self.layers)]

    def routing(self) -> ExpertRouting:
        experts = self.count("expert_count", most=MAX_EXPERTS)
        return ExpertRouting(experts, self.count("expert_used_count", most=experts))

    def holds(self, layer: int, name: str) -> bool:
        """Returns whether the file has this tensor in this layer."""
        return f"blk.{layer}.{name}" in self.tensors

    def part(self, layer: int, name: str, *shape: int) -> TensorInfo:
        """Returns a layer's tensor, which must have this shape, and counts it among that layer's weights."""
        tensor = self._stored[layer][name] = self.tensor(f"blk.{layer}.{name}", *shape)
        return tensor

    def norm(self, layer: int, role: str, width: int | None = None) -> TensorInfo:
        return self.part(layer, f"{role}.weight", width or self.hidden)

    def projection(self, layer: int, role: str, *shape: int) -> Projection:
        """Returns a layer's matrix with its bias, if the file has one."""
        bias = self.part(layer, f"{role}.bias", *shape[:-1]) if self.holds(layer, f"{role}.bias") else None
        return Projection(self.part(layer, f"{role}.weight", *shape), bias and flattened(bias))

    def attention(self, layer: int, rope: Rope, *, window: int = 0, qk_norm: bool = False) -> SelfAttention:
        kv = self.kv
        widths = {
            "attn_q": self.heads * kv.key_size,
            "attn_k": kv.heads * kv.key_size,
            "attn_v": kv.heads * kv.value_size,
        }
        if self.holds(layer, "attn_qkv.weight"):
            widths = {"attn_qkv": sum(widths.values())}
        return SelfAttention(
            norm=self.norm(layer, "attn_norm"),
            qkv=tuple(self.projection(layer, role, width, self.hidden) for role, width in widths.items()),
            output=self.projection(layer, "attn_output", self.hidden, self.heads * kv.value_size),
            heads=self.heads,
            kv=kv,
            rope=rope,
            scale=kv.key_size**-0.5,
            window=window,
            query_norm=self.norm(layer, "attn_q_norm", kv.key_size) if qk_norm else None,
            key_norm=self.norm(layer, "attn_k_norm", kv.key_size) if qk_norm else None,
        )

    def mlp(
        self, layer: int, activation: Activation = Activation.SILU, width: int | None = None, suffix: str = ""
    ) -> MLP:
        width = width or self.feed_forward
        return MLP(
            self.projection(layer, f"ffn_gate{suffix}", width, self.hidden),
            self.projection(layer, f"ffn_up{suffix}", width, self.hidden),
            self.projection(layer, f"ffn_down{suffix}", self.hidden, width),
            activation,
        )

    def experts(
        self, layer: int, routing: ExpertRouting, width: int, activation: Activation = Activation.SILU
    ) -> Experts:
        if width % _STACKED_ROWS_MULTIPLE or self.hidden % _STACKED_ROWS_MULTIPLE:
            raise unsupported(
                f"experts of {width} by {self.hidden} are not a multiple of {_STACKED_ROWS_MULTIPLE}"
            )
        mlps = MLP(
            self._stack(layer, "ffn_gate", routing.experts, width, self.hidden),
            self._stack(layer, "ffn_up", routing.experts, width, self.hidden),
            self._stack(layer, "ffn_down", routing.experts, self.hidden, width),
            activation,
        )
        return Experts(self.projection(layer, "ffn_gate_inp", routing.experts, self.hidden), routing, mlps)

    def build(
        self, layer: Callable[[int], Layer], *, embedding_scale: float = 1.0, logit_cap: float = 0.0
    ) -> Architecture:
        """Calls `layer` for each index, and adds the embedding and the head."""
        vocabulary = self.tensors[EMBEDDING].rows
        self.tensor(EMBEDDING, vocabulary, self.hidden)
        blocks = tuple(map(layer, range(self.layers)))
        self.tensor(OUTPUT_NORM, self.hidden)
        self.optional(OUTPUT, vocabulary, self.hidden)
        return Architecture(
            name=self.name,
            hidden=self.hidden,
            context=self.context,
            norm_epsilon=self.amount("attention.layer_norm_rms_epsilon"),
            blocks=blocks,
            tensors=self.tensors,
            stored=tuple(self._stored[: self.layers]),
            embedding_scale=embedding_scale,
            logit_cap=logit_cap,
        )

    def _stack(self, layer: int, role: str, experts: int, *shape: int) -> Projection:
        """Returns one projection of all the experts, as a stack with a matrix for each."""
        if not self.holds(layer, f"{role}.{experts - 1}.weight"):
            return self.projection(layer, f"{role}_exps", experts, *shape)
        # The first Mixtral files have a tensor for each expert.
        parts = tuple(self.part(layer, f"{role}.{expert}.weight", *shape) for expert in range(experts))
        for part in parts:
            if part.name not in self.tensors:
                raise invalid(f"tensor {part.name} is missing")
            if part.type != parts[0].type:
                raise unsupported(f"tensors {parts[0].name} and {part.name} differ in type")
        return Projection(replace(parts[0], shape=(experts, *shape)), parts=parts)
