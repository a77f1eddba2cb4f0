"""Launches the kernels for a residual of several streams."""

from torch import Tensor

from layerline.models.connections import MAX_MIXED_STREAMS, MAX_STREAMS
from layerline_shard.backends.cuda.kernels import streams as kernels
from layerline_shard.backends.cuda.launcher import Launcher, ceil_div
from layerline_shard.backends.interface import Norm, StreamMixing

_COLUMNS = 512  # how many dimensions of each stream one program handles
_SCORED_COLUMNS = 4096


class TritonStreamOps:
    """The part of `TritonBackend` that connections use."""

    def __init__(self, launch: Launcher) -> None:
        self.launch = launch

    def mixing_weights(self, logits: Tensor, mixing: StreamMixing) -> Tensor:
        out = self.launch.empty(*logits.shape)
        self.launch(
            kernels.mixing_weights,
            (len(logits),),
            logits,
            logits.stride(0),
            logits.shape[1],
            mixing.streams,
            mixing.scales,
            mixing.bias,
            mixing.iterations,
            float(mixing.epsilon),
            out,
            STREAMS=MAX_MIXED_STREAMS,
            num_warps=1,
        )
        return out

    def score_streams(self, streams: Tensor, query: Norm) -> Tensor:
        out = self.launch.empty(*streams.shape[:2])
        arguments = *_view(streams), query.weight, float(query.epsilon), out
        constants = {"STREAMS": MAX_STREAMS, "COLUMNS": _SCORED_COLUMNS, "num_warps": 8}
        self.launch(kernels.score_streams, (len(streams),), *arguments, **constants)
        return out

    def gate_streams(self, streams: Tensor, keys: Tensor, norm: Norm) -> Tensor:
        out = self.launch.empty(*streams.shape[:2])
        arguments = *_view(streams), keys, *keys.stride()[:2], norm.weight, float(norm.epsilon), out
        self.launch(kernels.gate_streams, tuple(out.shape), *arguments, COLUMNS=_COLUMNS)
        return out

    def sum_streams(self, streams: Tensor, weights: Tensor) -> Tensor:
        out = self.launch.empty(len(streams), streams.shape[2])
        arguments = *_view(streams), weights, weights.stride(0), out
        self.launch(kernels.sum_streams, _grid_for(streams), *arguments, COLUMNS=_COLUMNS)
        return out

    def update_streams(self, streams: Tensor, output: Tensor, shares: Tensor, mixing: Tensor | None) -> None:
        matrices, mixed = self.launch.optional(mixing)
        rows = (argument for x in (output, shares, matrices) for argument in (x, x.stride(0)))
        constants = {"STREAMS": MAX_MIXED_STREAMS, "COLUMNS": _COLUMNS}
        self.launch(kernels.update_streams, _grid_for(streams), *_view(streams), *rows, mixed, **constants)


def compile_stream_ops(launch: Launcher) -> None:
    ops, x = TritonStreamOps(launch.compiling()), launch.empty(1, 1)
    ops.mixing_weights(x, StreamMixing(1, x, x, 1, 1))
    ops.sum_streams(x[None], ops.score_streams(x[None], Norm(x, 1)))
    ops.update_streams(x[None], x, ops.gate_streams(x[None], x[None], Norm(x, 1)), None)


def _view(streams: Tensor) -> tuple[Tensor | int, ...]:
    return streams, *streams.stride()[:2], *streams.shape[1:]


def _grid_for(streams: Tensor) -> tuple[int, int]:
    return len(streams), ceil_div(streams.shape[2], _COLUMNS)
