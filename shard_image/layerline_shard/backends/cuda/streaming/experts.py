"""Runs one layer's experts on the GPU, while their weights pass through it."""

from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.cuda.streaming.cpu_ops import CpuOps, Quantized
from layerline_shard.backends.cuda.streaming.host_stack import HostStack
from layerline_shard.backends.cuda.streaming.places import Places, places_for
from layerline_shard.backends.cuda.streaming.uploads import Uploader
from layerline_shard.backends.device_copies import make_current, to_host
from layerline_shard.backends.interface import FeedForward, Linear


@dataclass(frozen=True, eq=False)
class StreamedExperts:
    """One layer's experts. Their matrices stay in host memory, and their biases and scales are on the GPU."""

    ops: CpuOps
    host: NativeBackend  # whose threads fill the pinned buffers
    piece_bytes: int
    mlps: FeedForward[HostStack]
    count: int
    bytes_per_weight: float

    def run(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Returns what the host's `add_experts` adds to zeros for `x`, which is already normalised.

        It waits for `chosen`, so it cannot be part of a graph, and it uses the host's threads.
        """
        ops, down, device = self.ops, self.mlps.down, self.ops.launch.device
        make_current(device)
        places = places_for(to_host(chosen), self.count, device)
        uploader = Uploader(ops.launch, self.host, self.piece_bytes)
        inner = ops.quantize(self._gated(x, places, uploader), down.matrix.format.arithmetic)
        each_place = torch.arange(len(places.tokens), dtype=torch.int32, device=device)
        outputs = self._multiply(inner, each_place, down, places, uploader)
        return ops.sum_experts(outputs, places.of_choices, weights.contiguous())

    def _gated(self, x: Tensor, places: Places, uploader: Uploader) -> Tensor:
        mlps, quantized = self.mlps, cache(partial(self.ops.quantize, x))

        def product(linear: Linear[HostStack]) -> Tensor:
            codes = quantized(linear.matrix.format.arithmetic)
            return self._multiply(codes, places.tokens, linear, places, uploader)

        ups = product(mlps.up)
        self.ops.activate(product(mlps.gate) if mlps.gate else ups, ups, mlps.activation, mlps.limits)
        return ups

    def _multiply(
        self, x: Quantized, sources: Tensor, linear: Linear[HostStack], places: Places, uploader: Uploader
    ) -> Tensor:
        ops, stack = self.ops, linear.matrix
        out = ops.launch.empty(len(sources), stack.rows)
        for slots, panels in uploader.pieces(stack, places.experts):
            ops.multiply(x, sources, linear, ops.unpack(stack, len(slots), panels), places, slots, out)
        return out
