"""The part of config.json that decides the arithmetic. What a GGUF would lose is refused."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from layerline.convert.files import invalid, read_json, unsupported
from layerline.record import Record

Count = Annotated[int, Field(gt=0, lt=1 << 31)]
Positive = Annotated[float, Field(gt=0, lt=1e38)]

_LLAMA, _MISTRAL = "LlamaForCausalLM", "MistralForCausalLM"
_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
_ONLY_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "quantization_config": (),
}


class Rope(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")

    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Positive | None = None
    factor: Positive = 1
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    original_max_position_embeddings: Count = 8192


class _Kind(BaseModel):
    model_config = ConfigDict(extra="allow")

    architectures: list[str] = []
    auto_map: dict[str, Any] | None = None


class Config(Record):
    """The defaults are those of transformers."""

    vocab_size: Annotated[int, Field(gt=0, le=1 << 21)]
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Annotated[int, Field(gt=0, le=1 << 12)]
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    sliding_window: Count | None = 4096
    rope_theta: Positive = 10000
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or Rope()

    @property
    def rope_base(self) -> float:
        return self.rope.rope_theta or self.rope_theta


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    kind = read_json(path, _Kind)
    _check_kind(kind)
    config = read_json(path, Config)
    window, context = config.sliding_window, config.max_position_embeddings
    if kind.architectures == [_MISTRAL] and window and window < context:
        raise unsupported(f"its sliding_window ({window}) is shorter than its context ({context})")
    if config.num_attention_heads % config.kv_heads:
        raise invalid("config.json: num_attention_heads is not a multiple of num_key_value_heads")
    if config.head_size == 0 or config.head_size % 2:
        raise invalid(f"config.json: an attention head of size {config.head_size} cannot be rotated")
    _check_rope(config.rope)
    return config


def _check_kind(kind: _Kind) -> None:
    if kind.architectures not in ([_LLAMA], [_MISTRAL]):
        named = ", ".join(kind.architectures) or "not named"
        raise unsupported(f"its architecture is {named:.100}; only {_LLAMA} and {_MISTRAL} are converted")
    if "AutoModelForCausalLM" in (kind.auto_map or {}):
        raise unsupported("it brings its own model code (auto_map in config.json)")
    settings = kind.model_extra or {}
    for key, allowed in _ONLY_VALUES.items():
        if settings.get(key) is not None and settings[key] not in allowed:
            raise unsupported(f"config.json sets {key} to {settings[key]!r:.100}")


def _check_rope(rope: Rope) -> None:
    if rope.rope_type not in _ROPE_NEEDS:
        raise unsupported(f"its RoPE scaling is {rope.rope_type!r:.40}; only linear and llama3 are converted")
    for key, value in (rope.model_extra or {}).items():
        if (key, value) not in (("type", rope.rope_type), ("partial_rotary_factor", 1)):
            raise unsupported(f"its RoPE settings have {key:.40} = {value!r:.40}")
    for key in _ROPE_NEEDS[rope.rope_type]:
        if key not in rope.model_fields_set:
            raise invalid(f"config.json: {rope.rope_type} RoPE scaling has no {key}")
    if rope.high_freq_factor <= rope.low_freq_factor:
        raise invalid("config.json: high_freq_factor is not above low_freq_factor")
