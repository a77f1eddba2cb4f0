"""The text of Kimi K3. Experts that come as MXFP4 stay so, bit for bit."""

from typing import Annotated

from gguf import GGUFWriter
from pydantic import AliasPath, Field

from layerline.convert.families.base import Layers
from layerline.convert.families.kimi_linear import KimiLinear
from layerline.convert.families.recurrent import decay_rates, keep_float
from layerline.convert.json_files import invalid
from layerline.convert.rope import Count, Positive
from layerline.convert.weight_mapping import WeightMapper


class KimiK3(KimiLinear):
    """Kimi Linear with attention over residuals, latent experts, more gates and another activation."""

    architecture = "kimi-k3"
    only_values = KimiLinear.only_values | {"hidden_act": ("situ",)}
    # The tensors show whether the gate is of full rank.
    further_linear_keys = ("gate_lower_bound", "use_full_rank_gate")

    activation_situ_beta: Positive
    activation_situ_linear_beta: Positive | None = None
    attn_res_block_size: Layers
    routed_expert_hidden_size: Count | None = None
    gate_lower_bound: Annotated[float, Field(gt=-1e30, lt=0)] | None = Field(
        None, validation_alias=AliasPath("linear_attn_config", "gate_lower_bound")
    )

    @property
    def expert_size(self) -> int:
        return self.routed_expert_hidden_size or self.hidden_size

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        name = self.architecture
        writer.add_float32(f"{name}.activation.situ_beta", self.activation_situ_beta)
        writer.add_float32(f"{name}.activation.situ_linear_beta", self.activation_situ_linear_beta or 0)
        writer.add_uint32(f"{name}.attn_res.block_size", self.attn_res_block_size)
        if self.routed_expert_hidden_size:
            writer.add_uint32(f"{name}.expert_latent_length", self.routed_expert_hidden_size)
        if self.gate_lower_bound:
            writer.add_float32(f"{name}.kda.gate_lower_bound", self.gate_lower_bound)

    def map_embedding(self, mapping: WeightMapper) -> None:
        super().map_embedding(mapping)
        self._map_residual_query(mapping, "output", "model.output_attn")

    def map_layer(self, mapping: WeightMapper, layer: int) -> None:
        super().map_layer(mapping, layer)
        self._map_residual_query(mapping, "attn", "self_attention")
        self._map_residual_query(mapping, "ffn", "mlp")

    def map_attention(self, mapping: WeightMapper) -> None:
        super().map_attention(mapping)
        if mapping.holds("self_attn.g_proj.weight"):
            width = self.num_attention_heads * self.v_head_dim
            mapping.linear("attn_gate", "self_attn.g_proj", width, self.hidden_size)

    def map_gate_and_rates(self, mapping: WeightMapper) -> None:
        heads, name = self.linear_num_heads, "self_attn.A_log"
        mapping.linear("ssm_g", "self_attn.g_proj", heads * self.linear_head_dim, self.hidden_size)
        # The publisher's vector is padded.
        rates = mapping.take(name, *mapping.shape_of(name)[:1])
        if rates.shape[0] < heads:
            raise invalid(f"tensor {rates.name} has fewer values than the {heads} heads")
        keep_float(mapping, "ssm_a", (heads,), rates, [range(heads)], decay_rates)

    def map_mlp(self, mapping: WeightMapper, layer: int) -> None:
        super().map_mlp(mapping, layer)
        if layer >= self.first_k_dense_replace and (latent := self.routed_expert_hidden_size):
            mapping.linear("ffn_routed_down", "mlp.routed_expert_down_proj", latent, self.hidden_size)
            mapping.linear("ffn_routed_up", "mlp.routed_expert_up_proj", self.hidden_size, latent)
            if mapping.holds("mlp.routed_expert_norm.weight"):
                self.map_norm(mapping, "ffn_routed_norm", "mlp.routed_expert_norm", latent)

    def _map_residual_query(self, mapping: WeightMapper, role: str, module: str) -> None:
        """Maps a norm's weights and a projection to one score as their product, which is all that counts."""
        hidden = self.hidden_size
        norm = mapping.take(f"{module}_res_norm.weight", hidden)
        projection = mapping.take(f"{module}_res_proj.weight", 1, hidden)
        mapping.derive(
            f"{role}_res_score.weight", (hidden,), projection, lambda row: row[0] * norm.read(0, hidden)
        )
