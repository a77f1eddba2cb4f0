"""The text of Gemma 4."""

from typing import Annotated

import numpy as np
from gguf import GGUFWriter
from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from layerline.convert.families.base import (
    CountOrZero,
    Experts,
    FamilyConfig,
    add_experts,
    add_sliding_layers,
    check_head_size,
)
from layerline.convert.json_files import invalid, unsupported
from layerline.convert.rope import Count, Positive, RopeConfig
from layerline.convert.safetensors_reader import Floats
from layerline.convert.weight_mapping import WeightMapper

_STOPPED = 1e30  # the divisor of a frequency that is not to rotate


class _LayerConfig(BaseModel):
    """What one layer has in place of the model's usual settings."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4(FamilyConfig):
    """The text model of Gemma 4, whose full layers have heads of their own size and number."""

    architecture = "gemma4"
    rope_kinds = ("proportional",)
    only_values = {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "attention_bias": (False,),
        "use_bidirectional_attention": ("vision",),
    }

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    tie_word_embeddings: bool = True
    rope_parameters: RopeConfig | None = RopeConfig.model_validate(
        {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    )
    local_rope: RopeConfig | None = None
    sliding_window: Count = 512
    layer_types: list[str] | None = None
    final_logit_softcapping: Positive | None = None
    # Older files describe the full layers by these two, and newer ones each layer in `per_layer_config`.
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[int, _LayerConfig] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: CountOrZero = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: CountOrZero | None = 256
    enable_moe_block: bool = False
    num_experts: Experts | None = None
    top_k_experts: Experts | None = None
    moe_intermediate_size: Annotated[
        Count | None,
        Field(validation_alias=AliasChoices("moe_intermediate_size", "expert_intermediate_size")),
    ] = None

    @property
    def sliding(self) -> list[bool]:
        """Whether each layer has a window."""
        if self.layer_types:
            return [kind == "sliding_attention" for kind in self.layer_types]
        return [i % 6 < 5 for i in range(self.num_hidden_layers - 1)] + [False]

    @property
    def full_layers(self) -> tuple[int, int]:
        """The size and the number of the full layers' key heads."""
        if self.per_layer_config is None:
            heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            return self.global_head_dim, heads or self.kv_heads
        last = self.per_layer_config.get(self.num_hidden_layers - 1, _LayerConfig())
        return last.head_dim or self.head_size, last.num_key_value_heads or self.kv_heads

    @property
    def rotated_size(self) -> int:
        return self.full_layers[0]

    @property
    def first_shared(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def check(self) -> None:
        super().check()
        if len(self.sliding) != self.num_hidden_layers or self.sliding[-1]:
            raise invalid("config.json: layer_types must have one for each layer, and end with a full one")
        size, heads = self.full_layers
        check_head_size("the full layers' head size", size)
        if self.num_attention_heads % heads or self.first_shared < 1:
            raise invalid("config.json: the full layers' key heads, or num_kv_shared_layers, do not fit")
        local = self.local_rope or RopeConfig()
        local.check(("default",), self.head_size)
        if self.rope.factor != 1 or local.partial_rotary_factor != 1:
            raise unsupported("gemma4's RoPE is converted with no factor, and whole in the sliding layers")
        if own := self.per_layer_config:
            last = own.get(self.num_hidden_layers - 1)
            if [own.get(i) for i in range(len(self.sliding))] != [None if s else last for s in self.sliding]:
                raise unsupported("its per_layer_config is not the same for all full layers, and only those")
        if self.enable_moe_block and not self._experts:
            raise invalid("config.json: enable_moe_block needs num_experts, top_k_experts and their size")

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        add_sliding_layers(writer, self.sliding_window, self.layer_types, self.sliding)
        writer.add_shared_kv_layers(self.num_kv_shared_layers)
        writer.add_embedding_length_per_layer_input(self.hidden_size_per_layer_input or 0)
        if self.final_logit_softcapping:
            writer.add_final_logit_softcapping(self.final_logit_softcapping)
        if experts := self._experts:
            add_experts(writer, *experts[:2])
            writer.add_expert_feed_forward_length(experts[2])

    def add_feed_forward_settings(self, writer: GGUFWriter) -> None:
        writer.add_feed_forward_length(list(map(self._width, range(self.num_hidden_layers))))

    def add_kv_settings(self, writer: GGUFWriter) -> None:
        size, heads = self.full_layers
        writer.add_head_count_kv([self.kv_heads if slides else heads for slides in self.sliding])
        writer.add_key_length(size)
        writer.add_value_length(size)
        writer.add_key_length_swa(self.head_size)
        writer.add_value_length_swa(self.head_size)

    def add_rope_settings(self, writer: GGUFWriter) -> None:
        super().add_rope_settings(writer)
        writer.add_rope_dimension_count_swa(self.head_size)
        writer.add_rope_freq_base_swa((self.local_rope or RopeConfig()).rope_theta)

    def computed_tensors(self) -> dict[str, Floats]:
        pairs = self.rotated_size // 2
        rotating = np.arange(pairs) < int(pairs * self.rope.partial_rotary_factor)
        return {"rope_freqs.weight": np.where(rotating, 1, _STOPPED).astype(np.float32)}

    def map_embedding(self, mapping: WeightMapper) -> None:
        super().map_embedding(mapping)
        if size := self.hidden_size_per_layer_input:
            width = self.num_hidden_layers * size
            mapping.linear("per_layer_token_embd", "model.embed_tokens_per_layer", self.vocab_size, width)
            mapping.linear(
                "per_layer_model_proj", "model.per_layer_model_projection", width, self.hidden_size
            )
            self.map_norm(mapping, "per_layer_proj_norm", "model.per_layer_projection_norm", size)

    def map_layer(self, mapping: WeightMapper, layer: int) -> None:
        self.map_norm(mapping, "attn_norm", "input_layernorm")
        self._map_attention(mapping, layer)
        self.map_post_normed_feed_forward(mapping, layer)
        if size := self.hidden_size_per_layer_input:
            mapping.linear("inp_gate", "per_layer_input_gate", size, self.hidden_size)
            mapping.linear("proj", "per_layer_projection", self.hidden_size, size)
            self.map_norm(mapping, "post_norm", "post_per_layer_input_norm")
        mapping.copy("layer_output_scale.weight", "layer_scalar", 1)

    def map_mlp(self, mapping: WeightMapper, layer: int) -> None:
        hidden = self.hidden_size
        mapping.mlp("mlp", hidden, self._width(layer))
        if experts := self._experts:
            count, _, width = experts
            mapping.linear("ffn_gate_inp", "router.proj", count, hidden)
            mapping.copy("ffn_gate_inp.scale", "router.scale", hidden)
            mapping.expert_stacks("experts", count, hidden, width)
            mapping.copy("ffn_down_exps.scale", "router.per_expert_scale", count)
            self.map_norm(mapping, "pre_ffw_norm_2", "pre_feedforward_layernorm_2")
            for number in (1, 2):
                self.map_norm(mapping, f"post_ffw_norm_{number}", f"post_feedforward_layernorm_{number}")

    @property
    def _experts(self) -> tuple[int, int, int] | None:
        """How many experts there are, how many a token uses, and their width."""
        if self.enable_moe_block and self.num_experts and self.top_k_experts and self.moe_intermediate_size:
            return self.num_experts, self.top_k_experts, self.moe_intermediate_size
        return None

    def _width(self, layer: int) -> int:
        return self.intermediate_size * (2 if self.use_double_wide_mlp and layer >= self.first_shared else 1)

    def _map_attention(self, mapping: WeightMapper, layer: int) -> None:
        hidden, slides = self.hidden_size, self.sliding[layer]
        size, kv_heads = (self.head_size, self.kv_heads) if slides else self.full_layers
        mapping.linear("attn_q", "self_attn.q_proj", self.num_attention_heads * size, hidden)
        self.map_norm(mapping, "attn_q_norm", "self_attn.q_norm", size)
        if layer >= self.first_shared:
            mapping.skip("self_attn.k_proj.", "self_attn.v_proj.", "self_attn.k_norm.")
        else:
            mapping.linear("attn_k", "self_attn.k_proj", kv_heads * size, hidden)
            self.map_norm(mapping, "attn_k_norm", "self_attn.k_norm", size)
            if slides or not self.attention_k_eq_v:
                mapping.linear("attn_v", "self_attn.v_proj", kv_heads * size, hidden)
        mapping.linear("attn_output", "self_attn.o_proj", hidden, self.num_attention_heads * size)


class Gemma4Unified(Gemma4):
    """The Gemma 4 that has no encoders, nor per-layer embeddings."""

    sliding_window: Count = 1024
    hidden_size_per_layer_input: CountOrZero | None = 0
