"""Gemma 2, and the text of Gemma 3."""

from gguf import GGUFWriter

from layerline.convert.families.base import FamilyConfig, Layers, Vocabulary, add_window
from layerline.convert.json_files import unsupported
from layerline.convert.rope import Count, Positive, RopeConfig
from layerline.convert.weight_mapping import WeightMapper
from layerline.models.architectures.gemma import query_divisor


class _Gemma(FamilyConfig):
    """What Gemma 2 and 3 share: sliding windows, a norm after each block, and norms that add 1."""

    only_values = {"hidden_activation": ("gelu_pytorch_tanh",)}

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256
    sliding_window: Count = 4096
    layer_types: list[str] | None = None

    @property
    def query_gain(self) -> float:
        """The factor that puts an unusual scale of scores into the queries, as a GGUF has no key for it."""
        sizes = self.num_hidden_layers, self.hidden_size, self.num_attention_heads, self.head_size
        return float((query_divisor(self.architecture, *sizes) / self.query_pre_attn_scalar) ** 0.5)

    def map_norm(
        self, mapping: WeightMapper, role: str, module: str, width: int | None = None, gain: float = 1
    ) -> None:
        size = width or self.hidden_size
        mapping.copy(f"{role}.weight", f"{module}.weight", size, change=lambda weight: (1 + weight) * gain)

    def map_feed_forward(self, mapping: WeightMapper, layer: int) -> None:
        self.map_post_normed_feed_forward(mapping, layer)


class Gemma2(_Gemma):
    """Gemma 2, which caps its attention scores and its logits."""

    architecture = "gemma2"

    attn_logit_softcapping: Positive | None = 50
    final_logit_softcapping: Positive | None = 30

    def add_settings(self, writer: GGUFWriter) -> None:
        if not self.attn_logit_softcapping or not self.final_logit_softcapping:
            raise unsupported("gemma2 needs both attn_logit_softcapping and final_logit_softcapping")
        super().add_settings(writer)
        add_window(writer, self.sliding_window, self.layer_types, self.num_hidden_layers, 2)
        writer.add_attn_logit_softcapping(self.attn_logit_softcapping)
        writer.add_final_logit_softcapping(self.final_logit_softcapping)

    def map_attention(self, mapping: WeightMapper) -> None:
        bias = self.attention_bias
        self.map_projections(mapping, bias, bias, queries=lambda rows: rows * self.query_gain)


class Gemma3(_Gemma):
    """The text model of Gemma 3. An image encoder in the checkpoint is left out."""

    architecture = "gemma3"
    only_values = _Gemma.only_values | {"attn_logit_softcapping": ()}

    # The published files leave out whatever has its default.
    vocab_size: Vocabulary = 262_208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Layers = 26
    num_attention_heads: Count = 8
    max_position_embeddings: Count = 131_072
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 10_000
    local_rope: RopeConfig | None = None
    sliding_window_pattern: Count = 6
    final_logit_softcapping: Positive | None = None

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        add_window(
            writer, self.sliding_window, self.layer_types, self.num_hidden_layers, self.sliding_window_pattern
        )
        local = self.local_rope or RopeConfig()
        local.check(("default",), self.head_size)
        named = "rope_theta" in local.model_fields_set
        writer.add_rope_freq_base_swa(local.rope_theta if named else self.rope_local_base_freq)
        if self.final_logit_softcapping:
            writer.add_final_logit_softcapping(self.final_logit_softcapping)

    def map_attention(self, mapping: WeightMapper) -> None:
        super().map_attention(mapping)
        self.map_norm(mapping, "attn_q_norm", "self_attn.q_norm", self.head_size, self.query_gain)
        self.map_norm(mapping, "attn_k_norm", "self_attn.k_norm", self.head_size)
