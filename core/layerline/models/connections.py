"""How a block reads and updates a residual of several streams, as plain data.

A connection makes a block's input from the streams, and takes the block's output back into them. The head's
connection only makes an input. Every tensor-parallel rank holds and computes all of a connection.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from layerline.models.gguf_header import TensorInfo
from layerline.models.projection import Projection

MAX_MIXED_STREAMS = 8  # that a hyper-connection mixes with each other
MAX_STREAMS = 32


@dataclass(frozen=True)
class Carried:
    """Some of the carried columns, in which a layer leaves exact float32 values for later ones.

    Each token has its own, and they are zeros before the first layer.
    """

    start: int
    width: int

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.width)


@dataclass(frozen=True)
class HyperConnection:
    """DeepSeek's hyper-connection, whose weights each token computes from all its streams, normalised as one.

    The weights say how much of each stream the block reads, how much of its output each stream gets, and how
    the streams mix meanwhile. The head's connection has only the first kind.
    """

    streams: int
    projection: Projection
    scales: TensorInfo  # one for each kind of weight
    bias: TensorInfo
    iterations: int  # of Sinkhorn's algorithm, which makes the mixing matrix doubly stochastic
    epsilon: float
    # If this is set, the block reads with the weights that the previous connection left here.
    lagging: Carried | None = None
    first: bool = False  # no connection comes before it, so if it lags, the block reads the first stream

    @property
    def projections(self) -> tuple[Projection, ...]:
        return (self.projection,)

    @property
    def tensors(self) -> tuple[TensorInfo, ...]:
        return *_tensors_of(self.projections), self.scales, self.bias


@dataclass(frozen=True)
class GatedConnection:
    """Qwen's hyper-connection, which takes the place of the block's norm.

    With n streams, each normalised by itself, the block reads the mean of their products with
    sigmoid(up(silu(down(streams) / n))). Each stream gains 2 * sigmoid(inject(streams) / n) of the output.
    """

    streams: int
    norm: TensorInfo  # for all the streams, one after another
    down: tuple[Projection, ...]  # side by side, they are `down` and then, unless it is the head's, `inject`
    up: Projection

    @property
    def projections(self) -> tuple[Projection, ...]:
        return *self.down, self.up

    @property
    def tensors(self) -> tuple[TensorInfo, ...]:
        return self.norm, *_tensors_of(self.projections)


@dataclass(frozen=True)
class ResidualAttention:
    """Kimi K3's attention over residuals. Blocks add to the first stream, and the others are earlier sums.

    The block reads the streams weighted by a softmax, in which each scores `query` times its normalised self.
    """

    streams: int  # those in use so far
    query: TensorInfo
    banks: bool = (
        False  # once read, the first stream moves to the next unused one, and starts again from zero
    )

    projections = ()

    @property
    def tensors(self) -> tuple[TensorInfo, ...]:
        return (self.query,)


@dataclass(frozen=True)
class StreamSum:
    """A head's input that needs no tensors: the streams' mean, or their sum with carried weights."""

    streams: int
    weights: Carried | None = None

    projections = tensors = ()


def _tensors_of(projections: tuple[Projection, ...]) -> Iterator[TensorInfo]:
    return (tensor for one in projections for tensor in (one.matrix, one.scale) if tensor)


Connection = HyperConnection | GatedConnection | ResidualAttention
HeadConnection = Connection | StreamSum
