"""Runs a layer's routed experts on the CPU, from host memory, while the rest of the layer is on a GPU.

The device's own kernels write the normalised rows, the choices and their weights to pinned memory, and read
the experts' sum from there. So a graph needs no copies of another kind, and is cut only where the CPU works.
A long step streams the experts to the device instead, which gives the same bits.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from layerline.models.expert_streaming import min_streamed_rows
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import MAX_STEP_ROWS
from layerline.protocol.shard_state import HostSpeeds
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.cpu.panel_matrix import PanelMatrix
from layerline_shard.backends.device_copies import wait_for
from layerline_shard.backends.interface import Backend, FeedForward, Norm
from layerline_shard.backends.numa import confine_to_one_node

if TYPE_CHECKING:
    from layerline_shard.backends.cuda.streaming.experts import StreamedExperts
    from layerline_shard.backends.cuda.streaming.streamer import ExpertStreamer

# The CPU takes at most so many rows at a time, which bounds its workspace whatever the size of a step.
_MAX_CPU_ROWS = 1024

AddOutputs = Callable[[Tensor], None]  # It adds the experts' weighted outputs to its argument.


class RoutedRows(NamedTuple):
    """The experts' input, with each row's experts and their weights."""

    x: Tensor
    norm: Norm | None  # It has yet to be applied.
    chosen: Tensor
    weights: Tensor
    batch: Batch


class _SharedRows(NamedTuple):
    """Host memory that the device reads and writes too. `chosen` holds the bits of int32."""

    inputs: Tensor
    chosen: Tensor
    weights: Tensor
    outputs: Tensor

    def rows(self, start: int, stop: int) -> "_SharedRows":
        return _SharedRows(*(part[start:stop] for part in self))


class HostSide:
    """The CPU's kernels and threads, and the pinned memory, which all of a model's host experts share."""

    def __init__(self, ops: Backend[Any], options: ModelOptions, speeds: HostSpeeds | None) -> None:
        self.ops, self.cpu, self.speeds = ops, NativeBackend(), speeds
        self.streamer = _streamer(ops, self.cpu) if speeds and ops.name == "triton" else None
        self.threads, self.may_stream = 1, True
        self._confinement = confine_to_one_node() if options.numa == "local" else None
        self._shared: dict[tuple[int, int], _SharedRows] = {}
        self._written = torch.cuda.Event() if ops.device.type == "cuda" else None

    def shared_rows(self, rows: int, width: int, used: int) -> _SharedRows:
        """Returns memory for `rows` rows. It grows only for a step that is too long for a graph.

        Layers may share it, since each waits for the device to get past the last one before it writes there.
        """
        held = self._shared.get((width, used))
        if held is None or len(held.inputs) < rows:
            if held:
                wait_for(self.ops.device)  # Torch does not know that a kernel may still read the old memory.
            capacity, pinned = max(MAX_STEP_ROWS, 1 << (rows - 1).bit_length()), self._written is not None
            parts = (torch.zeros(capacity, size, pin_memory=pinned) for size in (width, used, used, width))
            held = self._shared[width, used] = _SharedRows(*parts)
        return held.rows(0, rows)

    def mark_written(self, rows: int) -> None:
        """Notes that the work queued so far is all that `wait_until_written` has to wait for."""
        if self._written:
            self._written.record(torch.cuda.current_stream(self.ops.device))

    def wait_until_written(self) -> None:
        if self._written:
            self._written.synchronize()

    def start_threads(self) -> None:
        """Sizes the CPU's pool. A step must call it, or the threads would inherit a load's low priority."""
        cpus = len(self._confinement.cpus) if self._confinement else self.threads
        self.cpu.use_threads(min(self.threads, cpus))


class HostExperts:
    """One layer's routed experts in host memory."""

    def __init__(self, host: HostSide, mlps: FeedForward[PanelMatrix], used: int) -> None:
        self._host, self._mlps = host, mlps
        host.shared_rows(1, mlps.up.matrix.columns, used)  # Memory cannot be pinned during a capture.
        self._streamed = host.streamer.load(mlps) if host.streamer else None
        self._min_streamed_rows = MAX_STEP_ROWS + 1  # A graph cannot stream.
        if (streamed := self._streamed) and host.speeds:
            paying = min_streamed_rows(streamed.count, used, streamed.bytes_per_weight, host.speeds)
            self._min_streamed_rows = max(self._min_streamed_rows, paying)

    def start(self, routed: RoutedRows, *, overlap: bool) -> AddOutputs:
        """Sends the rows to the host. With `overlap`, the CPU does not wait for ops that are queued later."""
        host, ops, (x, norm, chosen, weights, batch) = self._host, self._host.ops, routed
        if self._streamed and host.may_stream and len(x) >= self._min_streamed_rows:
            return partial(self._stream, self._streamed, routed)
        shared = host.shared_rows(len(x), x.shape[1], chosen.shape[1])
        if norm:
            ops.normalize(x[:, None], norm, shared.inputs[:, None])
        else:
            ops.copy(x[:, None], shared.inputs[:, None])
        ops.copy(chosen.view(torch.float32)[:, None], shared.chosen[:, None])
        ops.copy(weights[:, None], shared.weights[:, None])
        if overlap:
            ops.on_host(host.mark_written, batch)

        def add_to(total: Tensor) -> None:
            ops.on_host(partial(self._compute, shared, overlap), batch)
            ops.add(total[:, None], shared.outputs[:, None])

        return add_to

    def _stream(self, streamed: "StreamedExperts", routed: RoutedRows, total: Tensor) -> None:
        """Normalises and adds with the same ops as for the CPU, so that no bit depends on the path."""
        ops, (x, norm, chosen, weights, _) = self._host.ops, routed
        inputs = ops.scratch_rows("streamed", *x.shape) if norm else x
        if norm:
            ops.normalize(x[:, None], norm, inputs[:, None])
        self._host.start_threads()
        ops.add(total[:, None], streamed.run(inputs, chosen, weights)[:, None])

    def _compute(self, shared: _SharedRows, is_marked: bool, rows: int) -> None:
        """Fills the first `rows` outputs. The others are padding, whose values nothing uses."""
        host = self._host
        if not is_marked:
            host.mark_written(rows)
        host.start_threads()
        # Views are made before the wait, while the device still works.
        starts = range(0, rows, _MAX_CPU_ROWS)
        pieces = [shared.rows(start, min(rows, start + _MAX_CPU_ROWS)) for start in starts]
        host.wait_until_written()
        for inputs, chosen, weights, outputs in pieces:
            outputs.numpy().fill(0)
            host.cpu.add_experts(outputs, inputs, None, self._mlps, chosen.view(torch.int32), weights)


def _streamer(ops: Backend[Any], cpu: NativeBackend) -> "ExpertStreamer":
    # These imports are deferred because they need Triton, which is optional and slow to import.
    from layerline_shard.backends.cuda.backend import TritonBackend
    from layerline_shard.backends.cuda.streaming.streamer import ExpertStreamer

    assert isinstance(ops, TritonBackend)
    return ExpertStreamer(ops.launch, cpu)
