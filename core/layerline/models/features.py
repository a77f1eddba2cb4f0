"""The plain settings that architectures differ in, as the planner and the fused ops both see them."""

from dataclasses import dataclass
from enum import IntEnum


class Activation(IntEnum):
    """How an MLP combines its gate and up projections."""

    SILU = 0  # gate * sigmoid(gate) * up
    GELU = 1  # the tanh approximation of gelu(gate), times up
    CLAMPED = 2  # with gate <= 7 and |up| <= 7: gate * sigmoid(1.702 * gate) * (up + 1)


@dataclass(frozen=True)
class KvShape:
    """What one layer caches for one token."""

    heads: int
    key_size: int
    value_size: int
    latent: bool = False  # only keys are stored, and a value is the start of its key


@dataclass(frozen=True)
class ExpertRouting:
    """How a token's `used` experts are chosen from all `experts`, and how they are weighted."""

    experts: int
    used: int
    sigmoid: bool = False  # scores are each logit's sigmoid, not the softmax of all
    normalize: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0
    # Experts are chosen only from the best `groups_used` of `groups` equal runs.
    groups: int = 1
    groups_used: int = 1
    group_best: int = 1  # a group is as good as the sum of so many of its best experts
