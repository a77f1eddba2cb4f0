"""Prepares layers' experts for streaming, and checks that the GPU gives the CPU's bits."""

import logging
from collections.abc import Hashable
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from layerline.models.expert_streaming import LEAST_PIECE_BYTES, can_stream, piece_bytes_for
from layerline.models.ggml_types import TensorType
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.cpu.panel_matrix import PanelMatrix
from layerline_shard.backends.cuda.launcher import Launcher
from layerline_shard.backends.cuda.streaming.cpu_ops import CpuOps
from layerline_shard.backends.cuda.streaming.experts import StreamedExperts
from layerline_shard.backends.cuda.streaming.formats import FORMATS, INSTRUCTION_SETS, level_table
from layerline_shard.backends.cuda.streaming.host_stack import HostStack, host_stack, is_streamable
from layerline_shard.backends.device_copies import on_side_stream, to_device, to_host
from layerline_shard.backends.interface import FeedForward, Linear

log = logging.getLogger(__name__)
_MatrixT = TypeVar("_MatrixT")


class ExpertStreamer:
    """Prepares the experts that `host` has loaded for running on the device of `launch`."""

    def __init__(
        self, launch: Launcher, host: NativeBackend, least_piece_bytes: int = LEAST_PIECE_BYTES
    ) -> None:
        self._ops, self._host = CpuOps(launch, INSTRUCTION_SETS[host.instruction_set]), host
        self._device, self._least_piece_bytes = launch.device, least_piece_bytes
        self._level_tables: dict[TensorType, Tensor] = {}
        self._obstacles: dict[Hashable, str | None] = {}  # by kind of layer

    def load(self, mlps: FeedForward[PanelMatrix]) -> StreamedExperts | None:
        """Returns None if the experts must always run on the CPU, and logs why. Steps may run meanwhile."""
        matrices = [(one.matrix.type, one.matrix.rows, one.matrix.columns) for one in _linears(mlps)]
        extras = [(one.bias is None, one.scale is None) for one in _linears(mlps)]
        kind = *matrices, *extras, mlps.activation, mlps.limits
        with on_side_stream(self._device):
            if kind not in self._obstacles:
                self._obstacles[kind] = obstacle = self._obstacle(mlps)
                if obstacle:
                    types = "/".join(one.matrix.type.name for one in _linears(mlps))
                    log.warning("host experts of %s run on the CPU in long prefills too: %s", types, obstacle)
            return None if self._obstacles[kind] else self.unchecked(mlps)

    def unchecked(self, mlps: FeedForward[PanelMatrix]) -> StreamedExperts:
        """Prepares experts whose matrices are streamable, without comparing any result with the CPU's."""
        return self._prepared(mlps, self._least_piece_bytes)

    def _prepared(self, mlps: FeedForward[PanelMatrix], least_piece_bytes: int) -> StreamedExperts:
        count = _count(mlps)
        gate = self._linear(mlps.gate, count) if mlps.gate else None
        up, down = self._linear(mlps.up, count), self._linear(mlps.down, count)
        stacks = FeedForward(gate, up, down, mlps.activation, mlps.limits)
        sizes = [linear.matrix.expert_bytes for linear in _linears(stacks)]
        weights = up.matrix.rows * up.matrix.columns
        piece_bytes = piece_bytes_for(max(sizes), weights, least_piece_bytes)
        density = sum(sizes) / len(sizes) / weights
        return StreamedExperts(self._ops, self._host, piece_bytes, stacks, count, density)

    def _linear(self, linear: Linear[PanelMatrix], count: int) -> Linear[HostStack]:
        kind = linear.matrix.type
        if kind not in self._level_tables:
            self._level_tables[kind] = to_device(level_table(FORMATS[kind]), self._device)
        bias, scale = (
            None if vector is None else to_device(vector.numpy(), self._device)
            for vector in (linear.bias, linear.scale)
        )
        return Linear(host_stack(linear.matrix, count, self._level_tables[kind]), bias, scale)

    def _obstacle(self, mlps: FeedForward[PanelMatrix]) -> str | None:
        """Compiles the kernels, and runs a few rows on both devices. Returns None if all is well."""
        if not can_stream(self._ops.launch.architecture.name):
            return "Triton has no product of bytes for this GPU"
        if not all(is_streamable(one.matrix, _count(mlps), self._ops.cpu.lanes) for one in _linears(mlps)):
            return "no GPU kernel repeats the CPU's arithmetic for their type and shape"
        for linear in _linears(mlps):
            self._ops.compile(FORMATS[linear.matrix.type])
        # The shard's own engine allows one caller at a time, and a step may be using it.
        host = NativeBackend(self._host.instruction_set)
        x, chosen, weights = _probe_batch(mlps.up.matrix.columns, _count(mlps))
        expected = torch.zeros(len(x), mlps.down.matrix.rows // _count(mlps))
        host.add_experts(expected, x, None, mlps, chosen, weights)
        on_device = (to_device(tensor.numpy(), self._device) for tensor in (x, chosen, weights))
        # The pieces are the smallest, since the card may still hold the experts that are leaving it.
        actual = to_host(replace(self._prepared(mlps, 0), host=host).run(*on_device))
        if np.array_equal(actual, expected.numpy(), equal_nan=True):
            return None
        return "the GPU's results differ from the CPU's. Please report this, with the names of both"


def _linears(mlps: FeedForward[_MatrixT]) -> list[Linear[_MatrixT]]:
    return [linear for linear in (mlps.gate, mlps.up, mlps.down) if linear]


def _count(mlps: FeedForward[PanelMatrix]) -> int:
    return mlps.up.matrix.rows // mlps.down.matrix.columns


def _probe_batch(columns: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns rows of many magnitudes, one with an outlier, which choose the first and last expert."""
    random = np.random.default_rng(0)
    magnitudes = np.array([1, 0.01, 1, 30, 0.01, 1e-15, 1e-29, 0])[:, None]
    x = (random.standard_normal((len(magnitudes), columns)) * magnitudes).astype(np.float32)
    x[1, 0] = 300
    chosen = np.resize(np.array([0, count - 1, count - 1, 0], np.int32), (len(x), 2))
    weights = random.random(chosen.shape, np.float32)
    return torch.from_numpy(x), torch.from_numpy(chosen), torch.from_numpy(weights)
