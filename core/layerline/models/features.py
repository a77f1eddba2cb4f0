"""The plain settings that architectures differ in, as the planner and the fused ops both see them."""

from dataclasses import dataclass
from enum import IntEnum

from layerline.protocol.model_location import KvType, ModelOptions
from layerline.protocol.plan import MAX_PENDING_TOKENS, PAGE_TOKENS


class Activation(IntEnum):
    """How an MLP combines its gate and up projections."""

    SILU = 0  # gate * sigmoid(gate) * up
    GELU = 1  # the tanh approximation of gelu(gate), times up
    CLAMPED = 2  # with gate <= 7 and |up| <= 7: gate * sigmoid(1.702 * gate) * (up + 1)
    RELU_SQUARED = 3  # max(up, 0) squared, for an MLP that has no gate
    # These two take an MLP's limits, g for the gate and u for up.
    CLAMPED_SILU = 4  # SILU, with gate <= g and |up| <= u
    SITU = 5  # g * tanh(gate / g) * sigmoid(gate) * u * tanh(up / u), or with plain up if u is 0


class Gating(IntEnum):
    """The function that factors go through before they multiply activations."""

    IDENTITY = 0
    SIGMOID = 1
    SILU = 2
    GELU = 3  # the tanh approximation


@dataclass(frozen=True)
class KvShape:
    """What a paged cache keeps in each row, and how many tokens a row stands for.

    Row `e` sums up the tokens before `(e + 1) * ratio`. It lies in the page of the last of them, so that a
    page depends on no later token. With a ratio above a page's tokens, most pages leave their row unused.
    """

    heads: int
    key_size: int
    value_size: int
    latent: bool = False  # only keys are stored, and a value is the start of its key
    ratio: int = 1  # it divides a page's tokens or is a multiple of them, and is 1 unless `latent`
    exact: bool = False  # rows are float32, whatever the KV type

    @classmethod
    def of_rows(cls, size: int, *, ratio: int = 1, exact: bool = False) -> "KvShape":
        """Returns the shape of a cache of plain rows, such as an indexer's keys."""
        return cls(1, size, size, latent=True, ratio=ratio, exact=exact)

    @property
    def page_rows(self) -> int:
        return max(1, PAGE_TOKENS // self.ratio)

    @property
    def page_stride(self) -> int:
        """One of so many pages holds rows, and it is the last of them."""
        return max(1, self.ratio // PAGE_TOKENS)

    def types_under(self, options: ModelOptions) -> tuple[KvType, KvType]:
        """Returns the types in which keys and values are stored."""
        return ("f32", "f32") if self.exact else (options.key_type, options.value_type)

    def rows_of(self, positions: range) -> int:
        """Returns how many rows end at these positions."""
        return positions.stop // self.ratio - positions.start // self.ratio


class StateRule(IntEnum):
    """How a token changes a recurrent state."""

    DELTA = 0  # Gated DeltaNet: the delta rule, with one decay for each head
    CHANNEL_DELTA = 1  # Kimi Delta Attention: the same, with a decay for each of a key's channels
    MAMBA2 = 2  # adds the value, weighted by its time step; the query is Mamba's C, and the key its B


@dataclass(frozen=True)
class StateShape:
    """What one recurrent layer keeps for one sequence, in a slot of float32 values.

    A slot starts with the state, as [head, key, value]. `history_rows` rows of `row_width` values follow,
    each with one token's inputs to the `recur` op: the convolution's, the decay's and beta's, in that order.
    If the state covers `p` tokens, row `i` is for position `p - (conv_width - 1) + i`. So the first rows are
    the convolution's history, with zeros before position 0, and the rest are the pending draft tokens.
    """

    rule: StateRule
    heads: int
    key_heads: int  # several heads may share a query and a key
    key_size: int
    value_size: int
    conv_width: int  # how many tokens the convolution spans

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def decay_width(self) -> int:
        return self.heads * (self.key_size if self.rule is StateRule.CHANNEL_DELTA else 1)

    @property
    def beta_width(self) -> int:
        return 0 if self.rule is StateRule.MAMBA2 else self.heads

    @property
    def row_width(self) -> int:
        return self.conv_channels + self.decay_width + self.beta_width

    @property
    def history_rows(self) -> int:
        return self.conv_width - 1 + MAX_PENDING_TOKENS

    @property
    def state_values(self) -> int:
        return self.heads * self.key_size * self.value_size

    @property
    def slot_bytes(self) -> int:
        return 4 * (self.state_values + self.history_rows * self.row_width)


class ExpertScoring(IntEnum):
    """How a router's logits become its experts' scores."""

    SOFTMAX = 0
    SIGMOID = 1
    SQRT_SOFTPLUS = 2


@dataclass(frozen=True)
class ExpertRouting:
    """How a token's `used` experts are chosen from all `experts`, and how they are weighted."""

    experts: int
    used: int
    scoring: ExpertScoring = ExpertScoring.SOFTMAX
    normalize: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0
    # Experts are chosen only from the best `groups_used` of `groups` equal runs.
    groups: int = 1
    groups_used: int = 1
    group_best: int = 1  # a group is as good as the sum of so many of its best experts
