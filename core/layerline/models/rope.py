"""Rotary position embedding: how fast each pair of dimensions rotates, under each kind of scaling."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerline.models.gguf_header import TensorInfo
from layerline.models.metadata_reader import MetadataReader, invalid


@dataclass(frozen=True)
class Yarn:
    """YaRN's settings.

    Pairs that rotate `fast` times in the original context are not scaled, and those that rotate `slow` times
    are scaled fully.
    """

    original_context: int
    fast: float
    slow: float
    truncate: bool  # the blend between them starts and ends at whole pairs


@dataclass(frozen=True, eq=False)
class Rope:
    """RoPE's settings for some layers. Instances are compared by identity."""

    width: int  # how many of a head's dimensions rotate
    base: float
    halves: bool  # dimension i is paired with i + width / 2, not with its neighbour
    scale: float = 1.0
    magnitude: float = 1.0  # multiplies the rotated dimensions
    yarn: Yarn | None = None
    divisors: TensorInfo | None = None  # one for each frequency: llama3's, or LongRoPE's long ones
    short_divisors: TensorInfo | None = None  # replaces `divisors` for a context of up to `short_context`
    short_context: int = 0

    def frequencies(self) -> NDArray[np.float64]:
        """Returns each pair's rotation in radians for one position, before the divisors."""
        plain: NDArray[np.float64] = self.base ** -(np.arange(0, self.width, 2) / self.width)
        if self.yarn is None:
            return plain / self.scale
        first, last = (
            self.width / 2 * math.log(self.yarn.original_context / (math.tau * rotations), self.base)
            for rotations in (self.yarn.fast, self.yarn.slow)
        )
        if self.yarn.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.width - 1)
        scaled = np.clip((np.arange(len(plain)) - first) / max(last - first, 0.001), 0, 1)
        blended: NDArray[np.float64] = plain * (1 - scaled + scaled / self.scale)
        return blended


class GroupRope(NamedTuple):
    """RoPE for rows that each stand for `ratio` tokens, and rotate as the first of those."""

    rope: Rope
    ratio: int


def yarn_magnitude(scale: float, slope: float = 0.1) -> float:
    """Returns the gain with which YaRN makes up for scaling the context."""
    return 1 + slope * math.log(max(scale, 1))


def read_base(file: MetadataReader, key: str, default: float) -> float:
    base = file.amount(key, default)
    if base <= 1:
        raise invalid(f"{file.name}.{key} must be above 1, not {base:g}")
    return base


def read_original_context(file: MetadataReader, context: int) -> int:
    """Returns the context that the model was first trained on, which may be all of `context`."""
    return file.count("rope.scaling.original_context_length", 0, least=0) or context


def read_rope(
    file: MetadataReader, head_size: int, context: int, *, halves: bool, truncate: bool = True
) -> Rope:
    """Reads RoPE's keys and tensors. `halves` and `truncate` are what the architecture assumes."""
    width = file.count("rope.dimension_count", head_size, most=head_size)
    if width % 2:
        raise invalid(f"{file.name}.rope.dimension_count must be even, not {width}")
    kind = file.one_of("rope.scaling.type", "linear", "none", "yarn", "longrope")
    scale = file.amount(
        "rope.scaling.factor" if file.has("rope.scaling.factor") else "rope.scale_linear", 1.0
    )
    magnitude = file.amount("rope.scaling.attn_factor", 1.0)
    original_context = read_original_context(file, context)
    yarn = None
    if kind == "yarn":
        magnitude *= yarn_magnitude(scale)
        yarn = Yarn(
            original_context,
            file.amount("rope.scaling.yarn_beta_fast", 32.0),
            file.amount("rope.scaling.yarn_beta_slow", 1.0),
            file.one_of("rope.scaling.yarn_truncate", truncate, not truncate),
        )
    # Phi-3's files have LongRoPE's tensors without naming it.
    if kind == "longrope" or "rope_factors_long.weight" in file.tensors:
        divisors: TensorInfo | None = file.tensor("rope_factors_long.weight", width // 2)
        short_divisors = file.tensor("rope_factors_short.weight", width // 2)
    else:
        divisors, short_divisors = file.optional("rope_freqs.weight", width // 2), None
    return Rope(
        width,
        read_base(file, "rope.freq_base", 10_000.0),
        halves,
        scale=1.0 if kind == "none" else scale,
        magnitude=magnitude,
        yarn=yarn,
        divisors=divisors,
        short_divisors=short_divisors,
        short_context=original_context if short_divisors else 0,
    )
