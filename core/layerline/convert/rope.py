"""RoPE's settings in config.json, and the keys and tensors that stand for them in a GGUF."""

import math
from typing import Annotated, Literal

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from layerline.convert.json_files import invalid, unsupported
from layerline.convert.safetensors_reader import Floats
from layerline.models.rope import yarn_magnitude

Count = Annotated[int, Field(gt=0, lt=1 << 31)]
Positive = Annotated[float, Field(gt=1e-15, lt=1e15)]

_NEEDS = {
    "default": (),
    "proportional": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "longrope": ("short_factor", "long_factor"),
}


class RopeConfig(BaseModel):
    """The `rope_scaling` or `rope_parameters` of config.json.

    `FamilyConfig.rope` fills in the base and the original context where they stand elsewhere in the file.
    """

    model_config = ConfigDict(frozen=True, extra="allow")

    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Positive = 10_000
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1
    factor: Positive = 1
    original_max_position_embeddings: Annotated[Count, Field(gt=1)] = 2
    attention_factor: Positive | None = None
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True
    # As in transformers, a 0 in either means that it is not set.
    mscale: Positive | Literal[0] | None = None
    mscale_all_dim: Positive | Literal[0] | None = None
    short_factor: list[Positive] = []
    long_factor: list[Positive] = []

    def check(self, kinds: tuple[str, ...], width: int, extras: tuple[str, ...] = ()) -> None:
        """Raises unless the scaling is one of `kinds`, and its settings are whole and fit `width`.

        It may have no keys that lack a field, but for `extras`.
        """
        if self.rope_type not in kinds:
            raise unsupported(f"its RoPE scaling is {self.rope_type!r:.40}, not one of {', '.join(kinds)}")
        for key, value in (self.model_extra or {}).items():
            if key not in ("type", "finetuned", *extras):
                raise unsupported(f"its RoPE settings have {key:.40} = {value!r:.40}")
        for key in _NEEDS[self.rope_type]:
            if key not in self.model_fields_set:
                raise invalid(f"config.json: {self.rope_type} RoPE scaling has no {key}")
        if width == 0 or width % 2 or self.rope_theta <= 1:
            raise invalid(
                f"config.json: RoPE cannot rotate {width} dimensions with a base of {self.rope_theta:g}"
            )
        if self.high_freq_factor <= self.low_freq_factor:
            raise invalid("config.json: high_freq_factor is not above low_freq_factor")
        if self.rope_type == "longrope" and {len(self.short_factor), len(self.long_factor)} != {width // 2}:
            raise invalid(f"config.json: short_factor and long_factor must each have {width // 2} values")

    def add_settings(self, writer: GGUFWriter, width: int, context: int) -> None:
        writer.add_rope_dimension_count(width)
        writer.add_rope_freq_base(self.rope_theta)
        if self.rope_type in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(self.rope_type))
            writer.add_rope_scaling_factor(self.factor)
        if self.rope_type in ("yarn", "longrope"):
            writer.add_rope_scaling_orig_ctx_len(self.original_max_position_embeddings)
            if (gain := self._gain(context)) != 1:
                writer.add_rope_scaling_attn_factors(gain)
        if self.rope_type == "yarn":
            writer.add_rope_scaling_yarn_beta_fast(self.beta_fast)
            writer.add_rope_scaling_yarn_beta_slow(self.beta_slow)
            writer.add_bool(f"{writer.arch}.rope.scaling.yarn_truncate", self.truncate)

    def tensors(self, width: int) -> dict[str, Floats]:
        """Returns the tensors in which a GGUF holds LongRoPE's or llama3's scaling."""
        if self.rope_type == "longrope":
            return {
                "rope_factors_long.weight": np.array(self.long_factor, np.float32),
                "rope_factors_short.weight": np.array(self.short_factor, np.float32),
            }
        if self.rope_type != "llama3":
            return {}
        # Slow frequencies are divided by the factor, fast ones are kept, and those between are blended.
        frequencies = self.rope_theta ** -(np.arange(0, width, 2) / width)
        rotations = self.original_max_position_embeddings * frequencies / (2 * np.pi)
        kept = np.interp(rotations, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return {"rope_freqs.weight": (1 / (kept + (1 - kept) / self.factor)).astype(np.float32)}

    def _gain(self, context: int) -> float:
        """Returns the gain on the rotated dimensions, beyond what a GGUF's kind of scaling implies."""
        if self.rope_type == "longrope":
            original = self.original_max_position_embeddings
            factor = self.factor if "factor" in self.model_fields_set else context / original
            return self.attention_factor or math.sqrt(1 + math.log(max(factor, 1), original))
        if self.attention_factor:
            return self.attention_factor / yarn_magnitude(self.factor)
        if self.mscale and self.mscale_all_dim:
            rotated, whole = (yarn_magnitude(self.factor, m / 10) for m in (self.mscale, self.mscale_all_dim))
            return rotated / whole / yarn_magnitude(self.factor)
        return 1
