"""The fused ops that an architecture is written in, and the back ends that provide them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.features import Activation, ExpertRouting, KvShape
from layerline.models.gguf_header import TensorInfo
from layerline.protocol.model_location import WireType
from layerline.protocol.proto.layerline_pb2 import Sampling
from layerline.protocol.shard_state import BackendName
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.weight_allocator import IN_MEMORY, WeightAllocator

MatrixT = TypeVar("MatrixT")
FileRows = Iterable[NDArray[np.uint8]]  # a tensor's rows as the file has them, some at a time
Rows = NDArray[Any] | Tensor  # on the host, or on a back end's device
Tokens = NDArray[np.int64] | Tensor


class RecordablePass(Protocol):
    """It must touch tensors through a back end's ops alone, and choose them regardless of the batch and of
    the number of rows: it may be called only once, with other rows.
    """

    @property
    def row_bytes(self) -> int:
        """Of what it is given."""

    @property
    def in_tp_group(self) -> bool: ...

    def body(self, given: Rows, batch: Batch) -> Tensor: ...

    def ending(self, x: Tensor) -> Tensor: ...


class PassOutput(NamedTuple):
    rows: Rows  # that the ending gave; they last until the next op
    seconds: float  # that the body took
    broken: list[int]  # the rows that the body left not finite


RecordedPass = Callable[[bytes, Batch], PassOutput]


@dataclass(frozen=True, eq=False)
class Norm:
    """x / sqrt(mean(x * x) + epsilon) * weight."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class Linear(Generic[MatrixT]):
    matrix: MatrixT
    bias: Tensor | None = None  # a value for each row of the matrix


@dataclass(frozen=True, eq=False)
class Attention:
    """A row of `qkv` is the query heads, the key heads and, unless the cache is latent, the value heads."""

    heads: int
    kv: KvShape
    scale: float
    rotate_halves: bool = False  # dimension i turns with i + half the rotated width, not with its neighbour
    rotate_from: int = 0  # the first rotated dimension of a head; `turns` says how many there are
    # Before the rotation, over as many leading dimensions of each head as the norm has weights.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    window: int = 0  # if set, a query sees only so many positions, its own included
    cap: float = 0.0  # if set, a scaled score becomes cap * tanh(score / cap)
    sinks: Tensor | None = None  # for each query head, a final score that joins the softmax and has no value


@dataclass(frozen=True, eq=False)
class FeedForward(Generic[MatrixT]):
    """down(activation(gate(x), up(x))). For experts, each matrix and bias is theirs one after another."""

    gate: Linear[MatrixT]
    up: Linear[MatrixT]
    down: Linear[MatrixT]
    activation: Activation


class LayerRequirements(NamedTuple):
    """What a layer will ask of the ops, beyond its matrices."""

    cache: LayerCache
    attention: Attention
    routing: ExpertRouting | None
    wire_type: WireType


class SampleRequest(NamedTuple):
    sampling: Sampling
    position: int


class Backend(Protocol[MatrixT]):
    """Activations are contiguous float32, a row for each token. A result lasts until that op's next call."""

    name: BackendName
    instruction_set: str
    device: torch.device

    def use_threads(self, threads: int) -> None: ...

    def drop_buffers(self) -> None:
        """Frees the scratch and results kept for reuse, which a released model would leave behind."""

    def prepare(self, needs: LayerRequirements) -> None:
        """Does at load what would otherwise hold up a first step."""

    def record(self, work: RecordablePass) -> RecordedPass:
        """The body and then the ending, perhaps faster when called again and again."""

    def load_matrix(
        self, info: TensorInfo, rows: FileRows, allocator: WeightAllocator = IN_MEMORY
    ) -> MatrixT:
        """A tensor of three dimensions becomes its matrices, one below another."""

    def embed(self, table: MatrixT, tokens: Tokens, scale: float = 1.0) -> Tensor: ...

    def rope_cos_sin(self, batch: Batch, frequencies: NDArray[np.float64], magnitude: float) -> Tensor:
        """RoPE's cosine and sine for each token and frequency, interleaved, times `magnitude`.

        The result outlasts calls with other frequencies.
        """

    def project(self, x: Tensor, norm: Norm, linears: Sequence[Linear[MatrixT]]) -> Tensor:
        """The norm, then each product, side by side."""

    def project_heads(self, x: Tensor, stack: MatrixT) -> Tensor:
        """`x` is [token, head, dimension], and each head has a matrix of its own. Returns [token, all]."""

    def project_onto(
        self, residual: Tensor, x: Tensor, linear: Linear[MatrixT], post_norm: Norm | None = None
    ) -> None:
        """Adds the product, normalised if there is a `post_norm`, to `residual`."""

    def rotate_and_store(
        self, qkv: Tensor, turns: Tensor, cache: LayerCache, batch: Batch, attention: Attention
    ) -> None:
        """Normalises and rotates queries and keys in place, and writes keys and values to their pages."""

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
        """Causal attention of the queries in `qkv` over the cache."""

    def gate(self, x: Tensor, norm: Norm, mlp: FeedForward[MatrixT]) -> Tensor:
        """The norm, then the network up to the input of its `down`."""

    def route(self, logits: Tensor, routing: ExpertRouting, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each token's experts, as int32 and best first, and their weights. `bias` sways only the choice."""

    def add_experts(
        self,
        residual: Tensor,
        x: Tensor,
        norm: Norm,
        experts: FeedForward[MatrixT],
        chosen: Tensor,
        weights: Tensor,
    ) -> None:
        """Adds to `residual`, which may be `x`, the weighted sum of what the experts make of `x`'s norm."""

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """x becomes cap * tanh(x / cap)."""

    def scratch_rows(self, name: str, rows: int, columns: int) -> Tensor:
        """Room to copy into, which lasts until the next call with this name."""

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Both are views as [token, head, dimension], contiguous only along the last."""

    def encode(self, x: Tensor, kind: WireType) -> Tensor:
        """A row of bytes for each row, as `layerline.protocol.wire_types` has them. Not for f32."""

    def decode(self, data: Tensor, kind: WireType, out: Tensor) -> None: ...

    def sample(self, logits: Rows, draws: Sequence[SampleRequest]) -> Callable[[int], int]:
        """From a row's number to its token, or to -1 if one of its logits is not finite."""
