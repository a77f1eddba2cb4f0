"""Decides which layers' experts can be streamed, by checking that the GPU gives the CPU's bits."""

import logging
from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.cpu.panel_matrix import PanelMatrix
from layerline_shard.backends.cuda.launcher import Launcher, next_power_of_two
from layerline_shard.backends.cuda.streaming.experts import StreamedExperts, compile_streaming
from layerline_shard.backends.cuda.streaming.panels import INSTRUCTION_SETS, host_stack
from layerline_shard.backends.device_copies import on_side_stream, to_device, to_host
from layerline_shard.backends.interface import FeedForward, Linear

log = logging.getLogger(__name__)

# Torch rounds pinned memory up to a power of two, so a piece has such a size. The planner allows for two.
PIECE_BYTES = 64 << 20


class ExpertStreamer:
    """Prepares the experts that `host` has loaded for running on the device of `launch`."""

    def __init__(self, launch: Launcher, host: NativeBackend, piece_bytes: int = PIECE_BYTES) -> None:
        self._launch, self._host, self._piece_bytes = launch, host, piece_bytes
        self._cpu = INSTRUCTION_SETS.get(host.instruction_set)
        # Torch lends streams from a pool for each priority, and this one must not be a capture's too.
        self._copy_stream = (
            torch.cuda.Stream(launch.device, priority=-1)
            if launch.device.type == "cuda"
            else torch.cpu.Stream()
        )
        self._obstacles: dict[Hashable, str | None] = {}  # by kind of layer

    def load(self, mlps: FeedForward[PanelMatrix]) -> StreamedExperts | None:
        """Returns None if the experts must always run on the CPU, and logs why. Steps may run meanwhile."""
        linears = [linear for linear in (mlps.gate, mlps.up, mlps.down) if linear]
        matrices = [(one.matrix.type, one.matrix.rows, one.matrix.columns) for one in linears]
        extras = [(one.bias is None, one.scale is None) for one in linears]
        kind = *matrices, *extras, mlps.activation, mlps.limits
        if self._obstacles.get(kind):
            return None
        with on_side_stream(self._launch.device):
            streamed = self._describe(mlps)
            if kind not in self._obstacles:
                self._obstacles[kind] = self._obstacle(mlps, streamed)
        if obstacle := self._obstacles[kind]:
            types = "/".join(one.matrix.type.name for one in linears)
            log.warning(
                "experts of %s in host memory will run on the CPU in long prefills too: %s", types, obstacle
            )
            return None
        return streamed

    def _describe(self, mlps: FeedForward[PanelMatrix]) -> StreamedExperts | None:
        if not self._cpu:
            return None
        count, loaded = mlps.down.matrix.rows // mlps.up.matrix.columns, []
        for linear in filter(None, (mlps.up, mlps.down, mlps.gate)):
            if not (stack := host_stack(linear.matrix, count, self._cpu.lanes)):
                return None
            loaded.append(Linear(stack, self._upload(linear.bias), self._upload(linear.scale)))
        up, down, *gate = loaded
        stacks = FeedForward(gate[0] if gate else None, up, down, mlps.activation, mlps.limits)
        sizes = [linear.matrix.expert_bytes for linear in loaded]
        piece_bytes = max(self._piece_bytes, next_power_of_two(max(sizes)))
        density = sum(sizes) / (len(sizes) * up.matrix.rows * up.matrix.columns)
        return StreamedExperts(
            self._launch, self._host, self._cpu, self._copy_stream, piece_bytes, stacks, count, density
        )

    def _upload(self, vector: Tensor | None) -> Tensor | None:
        return None if vector is None else to_device(vector.numpy(), self._launch.device)

    def _obstacle(self, mlps: FeedForward[PanelMatrix], streamed: StreamedExperts | None) -> str | None:
        """Compiles the kernels, and runs a few rows on both devices. Returns None if all is well."""
        if not streamed:
            return "no GPU kernel repeats the CPU's arithmetic for their type and shape"
        if not self._launch.architecture.has_tensor_cores:
            return "Triton has no product of bytes for this GPU"
        for linear in filter(None, (streamed.mlps.gate, streamed.mlps.up, streamed.mlps.down)):
            compile_streaming(self._launch, streamed.cpu, linear.matrix.format)
        # The shard's own engine allows one caller at a time, and a step may be using it.
        host = NativeBackend(self._host.instruction_set)
        x, chosen, weights = _probe_batch(mlps.up.matrix.columns, streamed.count)
        expected = torch.zeros_like(x)
        host.add_experts(expected, x, None, mlps, chosen, weights)
        on_device = (to_device(tensor.numpy(), self._launch.device) for tensor in (x, chosen, weights))
        actual = to_host(replace(streamed, host=host).run(*on_device))
        if np.array_equal(actual, expected.numpy(), equal_nan=True):
            return None
        return "the GPU's results differ from the CPU's, which is a bug that we ask you to report"


def _probe_batch(columns: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns rows of many magnitudes, one with an outlier, which choose the first and last expert."""
    random = np.random.default_rng(0)
    magnitudes = np.array([1, 1, 1, 30, 0.01, 1e-15, 1e-29, 0])[:, None]
    x = (random.standard_normal((len(magnitudes), columns)) * magnitudes).astype(np.float32)
    x[1] /= 100
    x[1, 0] = 300
    chosen = np.resize(np.array([0, count - 1, count - 1, 0], np.int32), (len(x), 2))
    weights = random.random(chosen.shape, np.float32)
    return torch.from_numpy(x), torch.from_numpy(chosen), torch.from_numpy(weights)
