"""The ops on a residual of several streams, as C++ kernels."""

import torch
from torch import Tensor

from layerline_shard.backends import _native
from layerline_shard.backends.cpu.arguments import norm_argument, optional_array
from layerline_shard.backends.cpu.op_recording import OpRunner
from layerline_shard.backends.interface import Norm, StreamMixing


class NativeStreamOps:
    """The part of `NativeBackend` that connections use."""

    ops: _native.Ops
    runner: OpRunner

    def mixing_weights(self, logits: Tensor, mixing: StreamMixing) -> Tensor:
        out = self.runner.floats("mixing weights", *logits.shape)
        settings = (
            mixing.streams,
            mixing.scales.numpy(),
            mixing.bias.numpy(),
            mixing.iterations,
            mixing.epsilon,
        )
        self.runner.do(self.ops.mixing_weights(logits.numpy(), *settings, out))
        return torch.from_numpy(out)

    def score_streams(self, streams: Tensor, query: Norm) -> Tensor:
        out = self.runner.floats("stream scores", *streams.shape[:2])
        self.runner.do(self.ops.score_streams(streams.numpy(), norm_argument(query), out))
        return torch.from_numpy(out)

    def gate_streams(self, streams: Tensor, keys: Tensor, norm: Norm) -> Tensor:
        out = self.runner.floats("stream gates", *streams.shape[:2])
        self.runner.do(self.ops.gate_streams(streams.numpy(), keys.numpy(), norm_argument(norm), out))
        return torch.from_numpy(out)

    def sum_streams(self, streams: Tensor, weights: Tensor) -> Tensor:
        out = self.runner.floats("stream sum", len(streams), streams.shape[2])
        self.runner.do(self.ops.sum_streams(streams.numpy(), weights.numpy(), out))
        return torch.from_numpy(out)

    def update_streams(self, streams: Tensor, output: Tensor, shares: Tensor, mixing: Tensor | None) -> None:
        matrices = optional_array(mixing)
        self.runner.do(self.ops.update_streams(streams.numpy(), output.numpy(), shares.numpy(), matrices))
