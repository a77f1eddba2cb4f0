"""What most families share: the part of config.json that decides the arithmetic, and its GGUF form.

A family is a subclass. Its defaults are those of transformers, and what a GGUF would lose is refused.
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from gguf import GGUFWriter
from pydantic import Field, PrivateAttr, model_validator

from layerline.convert.json_files import invalid, unsupported
from layerline.convert.quantization import Weight
from layerline.convert.rope import Count, Positive, RopeConfig
from layerline.convert.safetensors_reader import Floats, StoredTensor
from layerline.convert.weight_mapping import Transform, WeightMapper, unchanged
from layerline.models.layer_builder import HEAD_SIZE_MULTIPLE, MAX_EXPERTS, MAX_HEAD_SIZE, MAX_LAYERS
from layerline.record import Record

Vocabulary = Annotated[int, Field(gt=0, le=1 << 21)]
Layers = Annotated[int, Field(gt=0, le=MAX_LAYERS)]
Experts = Annotated[int, Field(gt=0, le=MAX_EXPERTS)]
CountOrZero = Annotated[int, Field(ge=0, lt=1 << 16)]
_TEXT_MODEL = "language_model."


class FamilyConfig(Record):
    """The settings in a family's config.json, with the methods that turn its checkpoint into a GGUF.

    The `add_` methods write metadata and the `map_` methods map tensors. A subclass overrides those that
    differ.
    """

    architecture: ClassVar[str]
    rope_kinds: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")
    rope_extras: ClassVar[tuple[str, ...]] = ()  # further keys of RoPE's settings that the family allows
    # Settings that have no field, because they may only be null or have one of these values.
    only_values: ClassVar[dict[str, tuple[object, ...]]] = {"hidden_act": ("silu", "swish")}
    # Whether the publisher's checkpoints name code of their own, which transformers has since taken in.
    names_own_code: ClassVar[bool] = False

    vocab_size: Vocabulary
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Layers
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count
    original_max_position_embeddings: Annotated[Count, Field(gt=1)] | None = None
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10_000
    rope_scaling: RopeConfig | None = None
    rope_parameters: RopeConfig | None = None
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    _mtp_layers: int = PrivateAttr(0)

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, settings: Any) -> Any:
        """Lifts the nested settings: the text's in a model with images, and each kind of layer's RoPE."""
        if not isinstance(settings, dict):
            return settings
        settings = text_settings(settings)
        ropes = settings.get("rope_parameters")
        if "local_rope" in cls.model_fields and isinstance(ropes, dict) and "full_attention" in ropes:
            return settings | {
                "rope_parameters": ropes["full_attention"],
                "local_rope": ropes.get("sliding_attention"),
            }
        return settings

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotated_size(self) -> int:
        if self.rope.partial_rotary_factor != 1:
            raise unsupported(f"partial_rotary_factor is not converted for {self.architecture}")
        return self.head_size

    @property
    def partly_rotated_size(self) -> int:
        """What `rotated_size` is in a family that may rotate only the start of each head."""
        return int(self.head_size * self.rope.partial_rotary_factor)

    @property
    def rope(self) -> RopeConfig:
        """RoPE's settings, gathered from the several places where a config.json may have them."""
        rope = self.rope_scaling or self.rope_parameters or RopeConfig()
        elsewhere = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor or 1,
            "original_max_position_embeddings": max(2, self.max_position_embeddings),
        }
        filled = {key: value for key, value in elsewhere.items() if key not in rope.model_fields_set}
        if self.original_max_position_embeddings:
            filled["original_max_position_embeddings"] = self.original_max_position_embeddings
        return rope.model_copy(update=filled)

    @property
    def mtp_layers(self) -> int:
        """How many layers for multi-token prediction end the GGUF, as `for_checkpoint` has found."""
        return self._mtp_layers

    @property
    def drafting_prefixes(self) -> tuple[str, ...]:
        """The starts of tensors' names that only draft tokens, so that those `map_mtp` leaves may go."""
        return ()

    def for_checkpoint(self, checkpoint: dict[str, StoredTensor]) -> Self:
        """Returns the settings with what only the tensors tell: fine-tunes often drop the predictor."""
        config = self.model_copy()
        config._mtp_layers = int(self.has_mtp(self.text_tensors(checkpoint)))
        return config

    def has_mtp(self, checkpoint: dict[str, StoredTensor]) -> bool:
        """Returns whether `map_mtp` has a layer for multi-token prediction to convert."""
        return False

    def check(self) -> None:
        """Raises if the settings contradict each other, or cannot be converted."""
        if self.num_attention_heads % self.kv_heads:
            raise invalid("config.json: num_attention_heads is not a multiple of num_key_value_heads")
        check_head_size("the head size", self.head_size)
        self.rope.check(self.rope_kinds, self.rotated_size, self.rope_extras)

    def add_settings(self, writer: GGUFWriter) -> None:
        writer.add_vocab_size(self.vocab_size)
        writer.add_context_length(self.max_position_embeddings)
        writer.add_embedding_length(self.hidden_size)
        self.add_feed_forward_settings(writer)
        writer.add_block_count(self.num_hidden_layers + self.mtp_layers)
        if self.mtp_layers:
            writer.add_nextn_predict_layers(self.mtp_layers)
        writer.add_head_count(self.num_attention_heads)
        self.add_kv_settings(writer)
        writer.add_layer_norm_rms_eps(self.rms_norm_eps)
        self.add_rope_settings(writer)

    def add_token_settings(self, writer: GGUFWriter, folder: Path) -> None:
        """Writes any settings of the layers that follow from the tokenizer in `folder`."""

    def add_feed_forward_settings(self, writer: GGUFWriter) -> None:
        writer.add_feed_forward_length(self.intermediate_size)

    def add_kv_settings(self, writer: GGUFWriter) -> None:
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)

    def add_rope_settings(self, writer: GGUFWriter) -> None:
        self.rope.add_settings(writer, self.rotated_size, self.max_position_embeddings)

    def computed_tensors(self) -> dict[str, Floats]:
        """Returns the GGUF's tensors that come from the settings and not from the checkpoint."""
        return self.rope.tensors(self.rotated_size)

    def text_tensors(self, checkpoint: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Returns the tensors that text passes through, under the names that a model of text alone has."""
        if any(_TEXT_MODEL in name for name in checkpoint):
            checkpoint = {
                name.replace(_TEXT_MODEL, "", 1): tensor
                for name, tensor in checkpoint.items()
                if _TEXT_MODEL in name or name.startswith(("lm_head.", "mtp."))
            }
        # Old checkpoints store the rotary frequencies, which transformers also computes afresh.
        return {name: t for name, t in checkpoint.items() if not name.endswith("rotary_emb.inv_freq")}

    def map_weights(self, checkpoint: dict[str, StoredTensor]) -> list[Weight]:
        """Returns all of the GGUF's weights in order, and refuses a checkpoint with a tensor left over."""
        mapping = WeightMapper(self.text_tensors(checkpoint))
        self.map_embedding(mapping)
        for layer in range(self.num_hidden_layers):
            mapping.enter(layer)
            self.map_layer(mapping, layer)
        mapping.enter(None)
        self.map_output_norm(mapping)

        weights, head = mapping.weights, 0
        if not self.tie_word_embeddings or mapping.holds("lm_head.weight"):
            mapping.linear("output", "lm_head", self.vocab_size, self.hidden_size)
            # Like transformers, believe a stored head that differs over a config that calls it tied.
            if not (self.tie_word_embeddings and mapping.drop_last_if_copy_of(weights[0].name)):
                head = -1
        weights[head] = replace(weights[head], is_output=True)
        if self.mtp_layers:
            self.map_mtp(mapping)
        mapping.enter(None)
        mapping.skip("mtp.", *self.drafting_prefixes)
        if mapping.unused:
            raise unsupported(f"{self.architecture} has no place for tensor {min(mapping.unused):.100}")
        return weights

    def map_norm(self, mapping: WeightMapper, role: str, module: str, width: int | None = None) -> None:
        mapping.copy(f"{role}.weight", f"{module}.weight", width or self.hidden_size)

    def map_output_norm(self, mapping: WeightMapper) -> None:
        self.map_norm(mapping, "output_norm", "model.norm")

    def map_embedding(self, mapping: WeightMapper) -> None:
        mapping.linear("token_embd", "model.embed_tokens", self.vocab_size, self.hidden_size)

    def map_layer(self, mapping: WeightMapper, layer: int) -> None:
        self.map_norm(mapping, "attn_norm", "input_layernorm")
        self.map_attention(mapping)
        self.map_feed_forward(mapping, layer)

    def map_mtp(self, mapping: WeightMapper) -> None:
        """Maps the first layer for multi-token prediction, as the GGUF's layer after the model's last."""
        raise NotImplementedError

    def map_attention(self, mapping: WeightMapper) -> None:
        self.map_projections(mapping, self.attention_bias, self.attention_bias)

    def map_projections(
        self,
        mapping: WeightMapper,
        qkv_bias: bool,
        output_bias: bool,
        queries: Transform = unchanged,
        keys: Transform = unchanged,
    ) -> None:
        """Maps attention's four projections. The transforms `queries` and `keys` are given whole heads."""
        hidden, size, heads = self.hidden_size, self.head_size, self.num_attention_heads
        for letter, count, change in (
            ("q", heads, queries),
            ("k", self.kv_heads, keys),
            ("v", self.kv_heads, unchanged),
        ):
            role, module = f"attn_{letter}", f"self_attn.{letter}_proj"
            mapping.linear(role, module, count * size, hidden, bias=qkv_bias, change=change, multiple=size)
        mapping.linear("attn_output", "self_attn.o_proj", hidden, heads * size, bias=output_bias)

    def map_feed_forward(self, mapping: WeightMapper, layer: int) -> None:
        self.map_norm(mapping, "ffn_norm", "post_attention_layernorm")
        self.map_mlp(mapping, layer)

    def map_post_normed_feed_forward(self, mapping: WeightMapper, layer: int) -> None:
        """Is `map_feed_forward` for a family that has a norm after each block too."""
        self.map_norm(mapping, "post_attention_norm", "post_attention_layernorm")
        self.map_norm(mapping, "ffn_norm", "pre_feedforward_layernorm")
        self.map_mlp(mapping, layer)
        self.map_norm(mapping, "post_ffw_norm", "post_feedforward_layernorm")

    def map_mlp(self, mapping: WeightMapper, layer: int) -> None:
        mapping.mlp("mlp", self.hidden_size, self.intermediate_size)


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of the text's settings, which a model with images nests in its own."""
    if (text := settings.get("text_config")) and isinstance(text, dict):
        return text | {key: settings[key] for key in ("bos_token_id", "eos_token_id") if settings.get(key)}
    return dict(settings)


def check_head_size(what: str, size: int) -> None:
    if not 0 < size <= MAX_HEAD_SIZE or size % HEAD_SIZE_MULTIPLE:
        raise unsupported(f"{what} is {size}, not a multiple of {HEAD_SIZE_MULTIPLE} up to {MAX_HEAD_SIZE}")


def add_experts(writer: GGUFWriter, count: int, used: int) -> None:
    if used > count:
        raise invalid(f"config.json: num_experts_per_tok is {used}, and there are {count} experts")
    writer.add_expert_count(count)
    writer.add_expert_used_count(used)


def add_window(
    writer: GGUFWriter, window: int, layer_types: list[str] | None, layers: int, period: int
) -> None:
    """Writes the sliding window and its pattern. `period` applies if there are no `layer_types`.

    A GGUF says that the last of every so many layers sees the whole context, so any other pattern is refused.
    """
    if layer_types is not None:
        period = layer_types.index("full_attention") + 1 if "full_attention" in layer_types else layers + 1
        if layer_types != [
            "sliding_attention" if (i + 1) % period else "full_attention" for i in range(layers)
        ]:
            raise unsupported("its layer_types do not repeat as some sliding layers and then a full one")
    writer.add_sliding_window(window)
    writer.add_sliding_window_pattern(period)


def add_sliding_layers(
    writer: GGUFWriter, window: int, layer_types: list[str] | None, usual: list[bool]
) -> list[bool]:
    """Writes the sliding window and whether each layer has it, and returns that list.

    `usual` has an item for each layer, and applies if there are no `layer_types`.
    """
    sliding = [kind == "sliding_attention" for kind in layer_types] if layer_types else usual
    if len(sliding) != len(usual) or set(layer_types or ()) - {"sliding_attention", "full_attention"}:
        raise unsupported("its layer_types do not make each layer either sliding or full")
    writer.add_sliding_window(window)
    writer.add_sliding_window_pattern(sliding)
    return sliding
