"""GLM-4.5 to 4.7, and GLM-4.7-Flash, which is deepseek2 in a GGUF."""

from typing import Annotated

from pydantic import AliasChoices, Field

from layerline.convert.families.base import CountOrZero, Experts
from layerline.convert.families.deepseek2 import DeepseekV3, SigmoidExperts
from layerline.convert.json_files import unsupported
from layerline.convert.rope import Count, Positive
from layerline.convert.safetensors_reader import StoredTensor
from layerline.convert.weight_mapping import WeightMapper


class _Glm(SigmoidExperts):
    """What both share: DeepSeek V3's experts, and a layer for multi-token prediction after the last."""

    rms_norm_eps: Positive = 1e-5
    first_k_dense_replace: CountOrZero = 1
    n_group: Experts | None = 1
    topk_group: Experts | None = 1
    num_nextn_predict_layers: CountOrZero = Field(
        1, validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers")
    )

    def has_mtp(self, checkpoint: dict[str, StoredTensor]) -> bool:
        return f"model.layers.{self.num_hidden_layers}.eh_proj.weight" in checkpoint

    def map_mtp(self, mapping: WeightMapper) -> None:
        hidden = self.hidden_size
        mapping.enter(self.num_hidden_layers)
        self.map_layer(mapping, self.num_hidden_layers)
        mapping.linear("nextn.eh_proj", "eh_proj", hidden, 2 * hidden)
        for role, module in (
            ("enorm", "enorm"),
            ("hnorm", "hnorm"),
            ("shared_head_norm", "shared_head.norm"),
        ):
            self.map_norm(mapping, f"nextn.{role}", module)
        # Some checkpoints repeat the model's embedding and head here.
        tables = (
            ("embed_tokens", "embed_tokens", "token_embd"),
            ("shared_head_head", "shared_head.head", "output"),
        )
        for role, module, usual in tables:
            if mapping.holds(f"{module}.weight"):
                mapping.linear(f"nextn.{role}", module, self.vocab_size, hidden)
                mapping.drop_last_if_copy_of(f"{usual}.weight")


class Glm4Moe(_Glm):
    """GLM-4.5 to 4.7, which have plain attention."""

    architecture = "glm4moe"

    num_key_value_heads: Count | None = 8
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] | None = 0.5
    use_qk_norm: bool = False

    @property
    def rotated_size(self) -> int:
        return self.partly_rotated_size

    def map_attention(self, mapping: WeightMapper) -> None:
        self.map_projections(mapping, self.attention_bias, output_bias=False)
        if self.use_qk_norm:
            self.map_norm(mapping, "attn_q_norm", "self_attn.q_norm", self.head_size)
            self.map_norm(mapping, "attn_k_norm", "self_attn.k_norm", self.head_size)

    def map_feed_forward(self, mapping: WeightMapper, layer: int) -> None:
        self.map_norm(mapping, "post_attention_norm", "post_attention_layernorm")
        self.map_mlp(mapping, layer)


class Glm4MoeLite(_Glm, DeepseekV3):
    """GLM-4.7-Flash, which has latent attention."""

    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    mlp_layer_types: list[str] | None = None

    def check(self) -> None:
        super().check()
        kinds = [
            "dense" if i < self.first_k_dense_replace else "sparse" for i in range(self.num_hidden_layers)
        ]
        if self.mlp_layer_types not in (None, kinds):
            raise unsupported("its mlp_layer_types are not first_k_dense_replace dense ones, and then sparse")
