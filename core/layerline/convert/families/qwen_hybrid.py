"""Qwen3-Next, and the text of Qwen3.5 and later, with their layer for multi-token prediction."""

from typing import Annotated, Literal

from gguf import GGUFWriter
from pydantic import Field

from layerline.convert.families.base import Experts, FamilyConfig, Layers, add_experts
from layerline.convert.families.recurrent import (
    Heads,
    add_ssm_settings,
    check_state,
    decay_rates,
    gather_rows,
    keep_float,
    runs_at,
)
from layerline.convert.json_files import invalid
from layerline.convert.rope import Count
from layerline.convert.safetensors_reader import Floats, StoredTensor
from layerline.convert.weight_mapping import WeightMapper
from layerline.models.features import StateRule, StateShape

_USUAL_SECTIONS = [11, 11, 10]


class _QwenHybrid(FamilyConfig):
    """What they share: layers of Gated DeltaNet or of gated attention, and norms whose weights lack a 1."""

    only_values = FamilyConfig.only_values | {
        "attention_bias": (False,),
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
        "use_sliding_window": (False,),
    }

    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 256
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] | None = 0.25
    linear_num_key_heads: Heads = 16
    linear_num_value_heads: Heads = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4
    full_attention_interval: Layers = 4
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None

    @property
    def state(self) -> StateShape:
        return StateShape(
            StateRule.DELTA,
            self.linear_num_value_heads,
            self.linear_num_key_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
            self.linear_conv_kernel_dim,
        )

    @property
    def recurrent_layers(self) -> list[bool]:
        """Whether each of the GGUF's layers is recurrent."""
        if self.layer_types is None:
            own = [(i + 1) % self.full_attention_interval > 0 for i in range(self.num_hidden_layers)]
        else:
            own = [kind == "linear_attention" for kind in self.layer_types]
        return own + [False] * self.mtp_layers

    @property
    def head_order(self) -> list[int]:
        """The checkpoint's value heads, in the order in which the GGUF has them."""
        return list(range(self.linear_num_value_heads))

    @property
    def rotated_size(self) -> int:
        return self.partly_rotated_size

    @property
    def drafting_prefixes(self) -> tuple[str, ...]:
        return ("mtp.",)

    def has_mtp(self, checkpoint: dict[str, StoredTensor]) -> bool:
        return "mtp.fc.weight" in checkpoint

    def check(self) -> None:
        super().check()
        check_state(self.state)
        if len(self.recurrent_layers) != self.num_hidden_layers:
            raise invalid("config.json: layer_types does not have num_hidden_layers items")

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        add_ssm_settings(writer, self.state)
        writer.add_array(f"{self.architecture}.attention.recurrent_layers", self.recurrent_layers)
        # Older builds of llama.cpp read only this.
        writer.add_full_attention_interval([*self.recurrent_layers, False].index(False) + 1)

    def map_norm(self, mapping: WeightMapper, role: str, module: str, width: int | None = None) -> None:
        mapping.copy(f"{role}.weight", f"{module}.weight", width or self.hidden_size, change=lambda w: w + 1)

    def map_layer(self, mapping: WeightMapper, layer: int) -> None:
        self.map_norm(mapping, "attn_norm", "input_layernorm")
        self.map_mixer(mapping, layer)
        self.map_norm(mapping, "post_attention_norm", "post_attention_layernorm")
        self.map_mlp(mapping, layer)

    def map_mixer(self, mapping: WeightMapper, layer: int) -> None:
        if self.recurrent_layers[layer]:
            self.map_recurrent_inputs(mapping)
            self._map_recurrence(mapping)
        else:
            self.map_attention(mapping)

    def map_attention(self, mapping: WeightMapper) -> None:
        hidden, size = self.hidden_size, self.head_size
        # Each head's query is followed by its gate.
        for letter, heads in (
            ("q", 2 * self.num_attention_heads),
            ("k", self.kv_heads),
            ("v", self.kv_heads),
        ):
            mapping.linear(f"attn_{letter}", f"self_attn.{letter}_proj", heads * size, hidden)
        mapping.linear("attn_output", "self_attn.o_proj", hidden, self.num_attention_heads * size)
        self.map_norm(mapping, "attn_q_norm", "self_attn.q_norm", size)
        self.map_norm(mapping, "attn_k_norm", "self_attn.k_norm", size)

    def map_recurrent_inputs(self, mapping: WeightMapper) -> None:
        """Maps the projections of a recurrent layer that read the residual stream."""
        raise NotImplementedError

    def map_mtp(self, mapping: WeightMapper) -> None:
        layer, hidden = self.num_hidden_layers, self.hidden_size
        mapping.enter(layer, "mtp.layers.0.")
        self.map_layer(mapping, layer)
        mapping.enter(layer, "mtp.")
        mapping.linear("nextn.eh_proj", "fc", hidden, 2 * hidden)
        self.map_norm(mapping, "nextn.enorm", "pre_fc_norm_embedding")
        self.map_norm(mapping, "nextn.hnorm", "pre_fc_norm_hidden")
        self.map_norm(mapping, "nextn.shared_head_norm", "norm")

    def head_runs(self, size: int, offset: int = 0) -> list[range]:
        """Returns the rows of a tensor that has `size` for each value head, in the GGUF's order."""
        return runs_at((offset + head * size for head in self.head_order), size)

    def channel_runs(self) -> list[range]:
        """Returns the rows of a tensor that has the queries, keys and values, in the GGUF's order."""
        state = self.state
        keys = 2 * state.key_heads * state.key_size
        return runs_at(range(0, keys, state.key_size), state.key_size) + self.head_runs(
            state.value_size, keys
        )

    def _map_recurrence(self, mapping: WeightMapper) -> None:
        state, heads, order = self.state, self.head_runs(1), self.head_order
        conv = mapping.take("linear_attn.conv1d.weight", state.conv_channels, 1, state.conv_width)
        keep_float(mapping, "ssm_conv1d.weight", conv.shape[::2], conv, self.channel_runs())
        rates, bias = (mapping.take(f"linear_attn.{name}", state.heads) for name in ("A_log", "dt_bias"))
        keep_float(mapping, "ssm_a", rates.shape, rates, heads, decay_rates)
        keep_float(mapping, "ssm_dt.bias", bias.shape, bias, heads)
        mapping.copy("ssm_norm.weight", "linear_attn.norm.weight", state.value_size)

        def reordered(rows: Floats) -> Floats:
            return rows.reshape(len(rows), state.heads, -1)[:, order].reshape(rows.shape)

        values = state.heads * state.value_size
        mapping.linear("ssm_out", "linear_attn.out_proj", self.hidden_size, values, change=reordered)


class _WithExperts(_QwenHybrid):
    """Such a model with routed experts, and a shared one that has a gate, in every layer."""

    only_values = _QwenHybrid.only_values | {
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
        "norm_topk_prob": (True,),
    }

    intermediate_size: Count = 1  # No layer has a dense MLP, and some configs leave this out.
    num_experts: Experts
    num_experts_per_tok: Experts
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512

    def add_feed_forward_settings(self, writer: GGUFWriter) -> None:
        add_experts(writer, self.num_experts, self.num_experts_per_tok)
        writer.add_expert_feed_forward_length(self.moe_intermediate_size)
        writer.add_expert_shared_feed_forward_length(self.shared_expert_intermediate_size)

    def map_mlp(self, mapping: WeightMapper, layer: int) -> None:
        hidden = self.hidden_size
        mapping.experts("mlp", self.num_experts, hidden, self.moe_intermediate_size)
        mapping.mlp("mlp.shared_expert", hidden, self.shared_expert_intermediate_size, suffix="_shexp")
        gate = mapping.take("mlp.shared_expert_gate.weight", 1, hidden)
        keep_float(mapping, "ffn_gate_inp_shexp.weight", (hidden,), gate)


class Qwen3Next(_WithExperts):
    """Qwen3-Next, whose recurrent layers have all the projections of one key head together."""

    architecture = "qwen3next"

    def map_recurrent_inputs(self, mapping: WeightMapper) -> None:
        state, hidden = self.state, self.hidden_size
        keys, values = state.key_size, state.heads // state.key_heads * state.value_size
        period = 2 * (keys + values)
        together = mapping.take("linear_attn.in_proj_qkvz.weight", state.key_heads * period, hidden)
        queries, own_keys, own_values, gates = (
            runs_at(range(first, together.shape[0], period), size)
            for first, size in ((0, keys), (keys, keys), (2 * keys, values), (2 * keys + values, values))
        )
        gather_rows(mapping, "attn_qkv.weight", together, queries + own_keys + own_values)
        gather_rows(mapping, "attn_gate.weight", together, gates)
        mapping.linear("ssm_ba", "linear_attn.in_proj_ba", 2 * state.heads, hidden)


class Qwen35(_QwenHybrid):
    """Qwen3.5. Its GGUF has the first value head of every key head, then the second, and so on."""

    architecture = "qwen35"
    rope_extras = ("mrope_section", "mrope_interleaved")

    num_key_value_heads: Count | None = 4

    @property
    def head_order(self) -> list[int]:
        sharing = self.linear_num_value_heads // self.linear_num_key_heads
        return sorted(super().head_order, key=lambda head: head % sharing)

    def add_rope_settings(self, writer: GGUFWriter) -> None:
        """Also writes the sections, which llama.cpp requires, though they matter only for images."""
        super().add_rope_settings(writer)
        sections = (self.rope.model_extra or {}).get("mrope_section", _USUAL_SECTIONS)
        if not (
            isinstance(sections, list)
            and len(sections) == len(_USUAL_SECTIONS)
            and all(type(size) is int and 0 <= size <= self.head_size for size in sections)
        ):
            raise invalid(f"config.json: mrope_section is {sections!r:.60}, and not three sizes")
        writer.add_rope_dimension_sections([*sections, 0])

    def map_recurrent_inputs(self, mapping: WeightMapper) -> None:
        for role, suffix, runs in (
            ("attn_qkv", "qkv", self.channel_runs()),
            ("attn_gate", "z", self.head_runs(self.linear_value_head_dim)),
            ("ssm_alpha", "a", self.head_runs(1)),
            ("ssm_beta", "b", self.head_runs(1)),
        ):
            source = mapping.take(
                f"linear_attn.in_proj_{suffix}.weight", sum(map(len, runs)), self.hidden_size
            )
            gather_rows(mapping, f"{role}.weight", source, runs)


class Qwen35Moe(_WithExperts, Qwen35):
    """Qwen3.5 with experts."""

    architecture = "qwen35moe"

    num_key_value_heads: Count | None = 2
