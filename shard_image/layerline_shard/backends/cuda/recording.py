"""Records a forward pass as graphs."""

from collections.abc import Callable

import torch
from torch import Tensor

from layerline_shard.backends.batch import Batch
from layerline_shard.backends.cuda.device_batch import BatchTable, DeviceBatch
from layerline_shard.backends.cuda.graph_capture import CudaGraphs, RecordedLaunches, run_on_host
from layerline_shard.backends.cuda.graph_runner import GraphRunner
from layerline_shard.backends.cuda.launcher import Launcher
from layerline_shard.backends.cuda.step_rows import apply_slots
from layerline_shard.backends.device_copies import to_device
from layerline_shard.backends.interface import RecordablePass


class TritonRecording:
    """The part of `TritonBackend` that records and queues passes."""

    device: torch.device
    launch: Launcher

    def record(self, forward_pass: RecordablePass) -> GraphRunner:
        capture = CudaGraphs(self.device) if self.device.type == "cuda" else RecordedLaunches(self)
        # A tensor-parallel rank uses no graphs, because a graph cannot notice that another rank has gone.
        return GraphRunner(forward_pass, self, None if forward_pass.in_tp_group else capture)

    def upload(self, batch: Batch) -> DeviceBatch:
        table = BatchTable(batch, batch.rows)
        uploaded = table.view(to_device(table.values, self.device))
        apply_slots(self.launch, uploaded)
        return uploaded

    def token_rows(self, uploaded: Batch) -> Tensor:
        assert isinstance(uploaded, DeviceBatch)
        if uploaded.row_tokens is None:
            raise ValueError("a step lacks its tokens")
        return uploaded.row_tokens[:, None].view(torch.uint8)

    def on_host(self, work: Callable[[int], None], batch: Batch) -> None:
        run_on_host(work, int(batch.chunks[:, 1].sum()))
