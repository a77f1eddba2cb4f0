"""Records a forward pass as graphs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from layerline_shard.backends.cuda.graph_capture import CudaGraphs, Graph
from layerline_shard.backends.cuda.graph_runner import GraphRunner
from layerline_shard.backends.cuda.launcher import KernelLaunch, Launcher
from layerline_shard.backends.interface import (
    RecordablePass,
    RecordedPass,
)


class TritonRecording:
    """The part of `TritonBackend` that records passes."""

    device: torch.device
    launch: Launcher

    def record(self, forward_pass: RecordablePass) -> RecordedPass:
        capture = CudaGraphs(self.device) if self.device.type == "cuda" else self._capture_launches
        # A tensor-parallel rank uses no graphs, because a graph cannot notice that another rank has gone.
        return GraphRunner(forward_pass, self.device, None if forward_pass.in_tp_group else capture)

    def _capture_launches(self, body: Callable[[], Tensor]) -> Graph:
        """Stands in for a CUDA graph under the interpreter, by replaying the same launches and arguments."""
        launches: list[KernelLaunch] = []
        direct, self.launch = self.launch, replace(self.launch, start=launches.append)
        try:
            return Graph(partial(_start_all, direct, launches), body())
        finally:
            self.launch = direct


def _start_all(launcher: Launcher, launches: list[KernelLaunch]) -> None:
    for launch in launches:
        launcher.start(launch)
