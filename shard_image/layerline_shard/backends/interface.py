"""The interface of a backend: the fused ops that layers are written in, and their arguments."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.features import Activation, ExpertRouting, Gating, KvShape, StateShape
from layerline.models.gguf_header import TensorInfo
from layerline.protocol.model_location import WireType
from layerline.protocol.shard_state import BackendName
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.sparse import IndexerShape, Pooling, Ranking, Selection
from layerline_shard.backends.state_layout import StateCache
from layerline_shard.backends.weight_allocator import IN_MEMORY, WeightAllocator

MatrixT = TypeVar("MatrixT")
MatrixT_co = TypeVar("MatrixT_co", covariant=True)
FileRows = Iterable[NDArray[np.uint8]]  # a tensor's rows as the file stores them, a few at a time
Rows = NDArray[Any] | Tensor  # rows on the host, or on a backend's device
Tokens = NDArray[np.int64] | Tensor


class RecordablePass(Protocol):
    """A forward pass that a backend may record once and then replay.

    It must touch tensors only through the backend's ops. Its choice of ops must not depend on the batch or on
    the number of rows, because it may be called only once, and with other rows than it later runs on.
    """

    @property
    def row_bytes(self) -> int:
        """The size of one row of the input."""

    @property
    def in_tp_group(self) -> bool:
        """Whether the pass includes collectives with other ranks."""

    def body(self, inputs: Rows, batch: Batch) -> Tensor:
        """Runs the layers on the input bytes, and returns the residual stream."""

    def ending(self, x: Tensor) -> Tensor:
        """Turns the residual stream into the pass's output, which is logits or rows of the wire type."""


class PassOutput(NamedTuple):
    """The result of running a recorded pass on one batch."""

    rows: Rows  # what the ending returned, which is valid until the next op
    seconds: float  # how long the body took
    non_finite_rows: list[int]  # the rows of the body's result that hold NaN or an infinity


RecordedPass = Callable[[bytes, Batch], PassOutput]


@dataclass(frozen=True, eq=False)
class Norm:
    """An RMS norm, which computes x / sqrt(mean(x * x) + epsilon) * weight."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class Linear(Generic[MatrixT_co]):
    """A loaded matrix, with its bias and its scale."""

    matrix: MatrixT_co
    bias: Tensor | None = None  # a value for each row of the matrix
    scale: Tensor | None = None  # a factor for each matrix of the stack, which applies before the bias


@dataclass(frozen=True, eq=False)
class Attention:
    """The settings of one layer's attention.

    A row of the ops' `qkv` holds the query heads, the key heads and, unless the cache is latent, the value
    heads. A layer that reads another's cache has only the queries. `qkv` may be some of wider rows' columns.
    """

    heads: int
    kv: KvShape
    scale: float
    # If this is set, RoPE pairs dimension i with i + half the rotated width, and not with its neighbour.
    rotate_halves: bool = False
    rotate_from: int = 0  # a head's first rotated dimension; the width of `cos_sin` gives their number
    # These norms apply before the rotation, to as many leading dimensions of each head as they have weights.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    window: int = 0  # if set, a query sees only this many positions, its own included
    cap: float = 0.0  # if set, a scaled score becomes cap * tanh(score / cap)
    sinks: Tensor | None = None  # for each query head, a final score that joins the softmax and has no value


@dataclass(frozen=True, eq=False)
class Recurrence:
    """The settings and small weights of one layer's recurrence.

    For each token, a causal convolution and SiLU turn its channels into queries, keys and values, which
    Mamba-2 has in the reverse order. With step = softplus(decay + decay_bias), each head's state S, which is
    [key, value], is first multiplied by exp(step * decay_rate). Then:

    - The delta rules make query and key unit vectors, as x / sqrt(sum(x * x) + epsilon), and add
      outer(key, sigmoid(beta) * (value - key @ S)) to S. The result is query @ S / sqrt(key_size).
    - Mamba-2 adds outer(key, step * value) to S. The result is query @ S + skip * value.
    """

    shape: StateShape
    conv: Tensor  # [tap, channel], with the oldest token's tap first
    conv_bias: Tensor | None
    decay_bias: Tensor  # `decay_width` values
    decay_rate: Tensor  # a negative value for each head
    skip: Tensor | None = None  # Mamba-2's D, a value for each head
    epsilon: float = 1e-6
    # If this is set, head h has key head h % key_heads. Otherwise neighbouring heads share a key head.
    tiled: bool = False
    # If this is set, it is negative, and KDA's factor is exp(decay_floor * sigmoid(-decay_rate * x)), where
    # x is decay + decay_bias.
    decay_floor: float = 0.0


@dataclass(frozen=True, eq=False)
class FeedForward(Generic[MatrixT_co]):
    """An MLP, which computes down(activation(gate(x), up(x))). Only `RELU_SQUARED` has no gate.

    For a mixture of experts, each matrix and bias holds those of all the experts, one after another.
    """

    gate: Linear[MatrixT_co] | None
    up: Linear[MatrixT_co]
    down: Linear[MatrixT_co]
    activation: Activation
    limits: tuple[float, float] = (0.0, 0.0)  # of the gate and of up, for an activation that takes them


@dataclass(frozen=True, eq=False)
class StreamMixing:
    """How a hyper-connection's logits become its weights.

    For n streams there are three kinds: n to read, n for the output's shares, and n by n for the mixing. Each
    logit is first multiplied by its kind's scale and added to its bias. The kinds then become, in that order:

    - sigmoid(x) + epsilon
    - 2 * sigmoid(x)
    - each row's softmax + epsilon, whose columns are divided by their sums + epsilon, and for each further
      iteration its rows and then its columns
    """

    streams: int
    scales: Tensor  # one for each kind, of which the head's connection has only the first
    bias: Tensor
    iterations: int
    epsilon: float


class LayerRequirements(NamedTuple):
    """What a layer will ask of the ops, beyond its matrices."""

    caches: tuple[LayerCache | StateCache, ...]  # those that it owns, starting with its attention's
    attention: Attention | Recurrence | None
    routing: ExpertRouting | None
    wire_type: WireType
    connected: bool = False  # it has connections to several residual streams
    # This is None unless the layer uses the ops of sparse attention, and empty if it selects nothing itself.
    indexers: tuple[IndexerShape, ...] | None = None
    convolved: tuple[LayerCache, ...] = ()  # the cache of any convolution, which `caches` lacks
    inputs: Sequence[Linear[Any]] = ()  # those that its mixer passes to `project` together


class Backend(Protocol[MatrixT]):
    """The fused ops for one kind of device. `MatrixT` is the backend's type for a loaded matrix.

    Activations are contiguous float32, with a row for each token. An op's result is valid only until the next
    call of that op. An op that takes a cache finds its pages or slots in the batch by the cache's group.
    """

    name: BackendName
    instruction_set: str
    device: torch.device

    def use_threads(self, threads: int) -> None:
        """Sets how many CPU threads the following ops use."""

    def drop_buffers(self) -> None:
        """Frees the scratch memory and results kept for reuse, which a released model would leave behind."""

    def prepare(self, requirements: LayerRequirements) -> None:
        """Does at load time whatever would otherwise delay the first step, such as compiling kernels."""

    def record(self, forward_pass: RecordablePass) -> RecordedPass:
        """Returns a function that runs the body and then the ending, and may be faster on repeated calls."""

    def on_host(self, work: Callable[[int], None], batch: Batch) -> None:
        """Calls `work` with the batch's number of rows, less any padding. A recording does at each replay.

        The earlier ops have been queued by then, but a GPU may not have run them.
        """

    def load_matrix(
        self, info: TensorInfo, rows: FileRows, allocator: WeightAllocator = IN_MEMORY
    ) -> MatrixT:
        """Loads a matrix from the file's rows. A tensor of three dimensions becomes a stack of matrices."""

    def embed(self, table: MatrixT, tokens: Tokens, scale: float = 1.0) -> Tensor:
        """Returns each token's row of `table`, times `scale`."""

    def embed_batch(self, table: MatrixT, batch: Batch, scale: float = 1.0) -> Tensor:
        """Returns what `embed` would for `batch.tokens`. A recording reads those at each replay."""

    def host_rows(self, batch: Batch, name: str, columns: int) -> Tensor:
        """Returns the rows of that name in `batch.host_rows`. A recording reads those at each replay."""

    def query_scales(self, batch: Batch, period: int, slope: float) -> Tensor:
        """Returns 1 + slope * log(1 + position // period) for each token, as one column."""

    def rope_cos_sin(
        self, batch: Batch, frequencies: NDArray[np.float64], magnitude: float, ratio: int = 1
    ) -> Tensor:
        """Returns RoPE's cosine and sine for each token and frequency, interleaved and times `magnitude`.

        Each token takes the first position of its group of `ratio`. The result stays valid across calls with
        other settings.
        """

    def project(self, x: Tensor, norm: Norm | None, linears: Sequence[Linear[MatrixT]]) -> Tensor:
        """Normalises `x` if there is a `norm`, and returns its products with all of `linears` side by side.

        `x` may be some of wider rows' columns, even of this op's last result if that had another width.
        """

    def project_heads(self, x: Tensor, stack: MatrixT) -> Tensor:
        """Multiplies each head of `x`, which is [token, head, dimension], by its own matrix of `stack`.

        It returns a row for each token, with the heads' results side by side.
        """

    def project_onto(
        self, residual: Tensor, x: Tensor, linear: Linear[MatrixT], post_norm: Norm | None = None
    ) -> None:
        """Adds the product, normalised if there is a `post_norm`, to `residual`."""

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        cache: LayerCache | None,
        batch: Batch,
        attention: Attention,
    ) -> None:
        """Normalises and rotates queries and keys in place, and writes keys and values to their pages.

        Without `cos_sin` nothing rotates. Without `cache` there are only queries, and nothing is written.
        """

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
        """Returns the causal attention of the queries in `qkv` over the cache."""

    def rotate(self, x: Tensor, cos_sin: Tensor, *, halves: bool = False, inverse: bool = False) -> None:
        """Applies RoPE in place, or undoes it. `x` is a view as for `copy`, of the rotated dimensions."""

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> None:
        """Centres each head of `x`, a view as for `copy`, and then normalises it and adds `bias` in place."""

    def store_rows(self, rows: Tensor, cache: LayerCache, batch: Batch) -> None:
        """Writes `rows`, which may be some of wider rows' columns, to a latent cache of one head.

        With a ratio, only the tokens that end a group write.
        """

    def pool(self, recent: LayerCache, batch: Batch, pooling: Pooling) -> Tensor:
        """Returns the pooled row of each token that ends a group, and zeros for the other tokens.

        `recent` is an exact cache that already has the batch's rows. The result stays valid across calls
        whose results have another width.
        """

    def add_convolution(
        self, x: Tensor, recent: LayerCache, batch: Batch, taps: Tensor, dilation: int
    ) -> None:
        """Adds to `x` the SiLU of each channel's causal convolution over every `dilation`th row of `recent`.

        That is an exact cache that already has the batch's rows. `taps` is [tap, channel], with the oldest
        row's first. Rows before a sequence's start count as zeros.
        """

    def select(
        self,
        queries: Tensor,
        weights: Tensor | None,
        keys: LayerCache,
        batch: Batch,
        ranking: Ranking,
        out: Tensor,
        within: Selection | None = None,
    ) -> None:
        """Writes each token's best blocks of `keys` to `out`, which has the form of `Selection.blocks`.

        `queries` is a view as for `copy`. `weights` is [token, head], may be some of wider rows' columns,
        and is all ones if absent. With `within`, which has one list, only its rows compete, and
        `ranking.block` must be 1. Nothing is scored for a token whose blocks all fit the budget.
        """

    def attend_sparse(
        self,
        qkv: Tensor,
        cache: LayerCache,
        batch: Batch,
        attention: Attention,
        selection: Selection | None,
        recent: LayerCache | None = None,
    ) -> Tensor:
        """Returns the attention of the queries over the selected rows of `cache`, or all its visible rows.

        The selection has one list, or one for each KV head. The same softmax takes in the last
        `attention.window` rows of `recent`, whose rows are like those of `cache`. A query that sees no row
        gets zeros. The result shares its memory with that of `attend`.
        """

    def recur(
        self,
        channels: Tensor,
        decay: Tensor,
        beta: Tensor | None,
        cache: StateCache,
        batch: Batch,
        recurrence: Recurrence,
    ) -> Tensor:
        """Runs each chunk's tokens through its recurrent state, and returns the heads' results side by side.

        The three inputs may be some of wider rows' columns. `Batch.states` says which slots are read and
        written, and `StateShape` what they hold. No chunk writes a slot that another of the batch uses.
        """

    def gate(self, x: Tensor, norm: Norm | None, mlp: FeedForward[MatrixT]) -> Tensor:
        """Normalises `x`, and runs `mlp` as far as the input of its `down` projection."""

    def route(self, logits: Tensor, routing: ExpertRouting, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns each token's experts, as int32 and best first, and their weights.

        `bias` affects which experts are chosen, but not their weights.
        """

    def route_by_token(
        self, logits: Tensor, routing: ExpertRouting, table: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Returns what `route` does, but for the experts that `table` has for each of `batch.tokens`.

        The table is int16 and [token, 2, used]: experts that all differ, and a factor for each one's score.
        """

    def add_experts(
        self,
        residual: Tensor,
        x: Tensor,
        norm: Norm | None,
        experts: FeedForward[MatrixT],
        chosen: Tensor,
        weights: Tensor,
    ) -> None:
        """Adds the chosen experts' weighted outputs for the normalised `x` to `residual`.

        `residual` may be `x` itself.
        """

    def mixing_weights(self, logits: Tensor, mixing: StreamMixing) -> Tensor:
        """Returns a hyper-connection's weights, in the order of their logits."""

    def score_streams(self, streams: Tensor, query: Norm) -> Tensor:
        """Returns the softmax over the streams of the sum of each one's values after the norm `query`.

        Here and in the next three ops, `streams` is a view as for `copy`, with the streams for heads.
        """

    def gate_streams(self, streams: Tensor, keys: Tensor, norm: Norm) -> Tensor:
        """Returns sigmoid(sign(s) * sqrt(max(|s|, 1e-6))) for each stream. `keys` is a view like `streams`.

        s is the product of the stream, after `norm` with its weights for all streams, and its normalised key.
        """

    def sum_streams(self, streams: Tensor, weights: Tensor) -> Tensor:
        """Returns the streams' weighted sum. Weights, here and below, may be some of wider rows' columns."""

    def update_streams(self, streams: Tensor, output: Tensor, shares: Tensor, mixing: Tensor | None) -> None:
        """Adds each stream's share of a block's `output` to it, in place.

        With `mixing`, which is n by n, stream j first becomes the sum over i of mixing[i, j] * stream i.
        """

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """Replaces `x` with cap * tanh(x / cap)."""

    def scratch_rows(self, name: str, rows: int, columns: int) -> Tensor:
        """Returns uninitialised rows, which are valid until the next call with this name."""

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Copies between two [token, head, dimension] views, whose last axis must be contiguous."""

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        """Normalises each head of `x` into `out`, which may be `x`. Both are views as for `copy`.

        The norm has weights for one head, which all share, or for all heads.
        """

    def multiply(self, x: Tensor, factors: Tensor, gating: Gating = Gating.IDENTITY) -> None:
        """Multiplies `x` in place by gating(factors). Both are views as for `copy`.

        Along any axis on which `factors` has size 1 or stride 0, the same factor serves all of `x`.
        """

    def add(self, x: Tensor, addend: Tensor) -> None:
        """Adds `addend` to `x` in place. Both are views as for `copy`."""

    def zero(self, x: Tensor) -> None:
        """Fills contiguous rows with zeros."""

    def encode(self, x: Tensor, kind: WireType) -> Tensor:
        """Encodes each row as `layerline.protocol.wire_types` describes. `kind` must not be f32."""

    def decode(self, data: Tensor, kind: WireType, out: Tensor) -> None:
        """Decodes what `encode` returned into `out`."""
