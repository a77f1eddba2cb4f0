"""Records a forward pass as graphs."""

from collections.abc import Callable

import torch

from layerline_shard.backends.batch import Batch
from layerline_shard.backends.cuda.graph_capture import CudaGraphs, RecordedLaunches, run_on_host
from layerline_shard.backends.cuda.graph_runner import GraphRunner
from layerline_shard.backends.cuda.launcher import Launcher
from layerline_shard.backends.interface import (
    RecordablePass,
    RecordedPass,
)


class TritonRecording:
    """The part of `TritonBackend` that records passes."""

    device: torch.device
    launch: Launcher

    def record(self, forward_pass: RecordablePass) -> RecordedPass:
        capture = CudaGraphs(self.device) if self.device.type == "cuda" else RecordedLaunches(self)
        # A tensor-parallel rank uses no graphs, because a graph cannot notice that another rank has gone.
        return GraphRunner(forward_pass, self.device, None if forward_pass.in_tp_group else capture)

    def on_host(self, work: Callable[[int], None], batch: Batch) -> None:
        run_on_host(work, int(batch.chunks[:, 1].sum()))
