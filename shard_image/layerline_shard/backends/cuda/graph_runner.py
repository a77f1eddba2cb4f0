"""Runs a pass on a GPU. A short step is padded to one of a few sizes, and replays that size's graphs."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline_shard.backends.batch import Batch
from layerline_shard.backends.cuda.device_batch import BatchTable, DeviceBatch, TableLayout
from layerline_shard.backends.cuda.graph_capture import Capture, Graph
from layerline_shard.backends.cuda.launcher import Launcher, ceil_div, next_power_of_two
from layerline_shard.backends.cuda.step_rows import apply_slots, check_rows, copy_rows
from layerline_shard.backends.device_copies import Moment, as_rows, make_current, start_download, to_device
from layerline_shard.backends.interface import PassOutput, RecordablePass
from layerline_shard.backends.queued_pass import PassInputs, QueuedPass, as_byte_rows
from layerline_shard.backends.slot_tables import SlotTables

_MIN_TABLE_ENTRIES = 1 << 16


def graph_rows(rows: int) -> int:
    """Returns the size of the graph for so many rows. Each size costs a capture, and each row its work."""
    if rows <= 8:
        return next_power_of_two(rows)
    multiple = 8 if rows <= 64 else 16
    return ceil_div(rows, multiple) * multiple


class _Ops(Protocol):
    device: torch.device
    launch: Launcher  # A capture under the interpreter replaces it meanwhile.

    def upload(self, batch: Batch) -> DeviceBatch: ...

    def token_rows(self, uploaded: Batch) -> Tensor: ...


class GraphRunner:
    """A `RecordedPass` and a `QueueingPass`. Without `capture`, it launches all kernels one by one."""

    def __init__(self, forward_pass: RecordablePass, ops: _Ops, capture: Capture | None) -> None:
        self._forward_pass, self._ops, self._capture = forward_pass, ops, capture
        self._graphs: _Graphs | None = None

    def __call__(self, inputs: PassInputs, batch: Batch) -> PassOutput:
        queued = self.queue(inputs, batch)
        Moment(self._ops.device).wait()
        return PassOutput(queued.rows, *queued.report())

    def queue(self, inputs: PassInputs, batch: Batch) -> QueuedPass:
        ops, forward_pass = self._ops, self._forward_pass
        make_current(ops.device)
        rows = None if inputs is None else as_byte_rows(inputs, batch.rows, forward_pass.row_bytes)
        if self._capture and batch.rows <= batch.step_rows:
            if not (self._graphs and self._graphs.step_rows == batch.step_rows):
                self._graphs = None  # There may be no room for both sets of buffers.
                self._graphs = _Graphs(forward_pass, ops, self._capture, batch.step_rows)
            return self._graphs.queue(rows, batch)
        start, uploaded = Moment(ops.device), ops.upload(batch)
        if rows is None:
            rows = ops.token_rows(uploaded)
        x = forward_pass.body(rows if isinstance(rows, Tensor) else to_device(rows, ops.device), uploaded)
        check_rows(ops.launch, x, faults := ops.launch.empty(len(x), dtype=torch.uint8))
        end = Moment(ops.device)
        return _queued(forward_pass.ending(x), start, end, faults)


class _Graphs:
    """A pass's graphs for up to `step_rows` rows, and the buffers that they read and write.

    The body and the ending have a graph each, so that the body alone can be timed. They copy their results to
    buffers that all sizes share. A graph that kept its own would hold that memory for good.
    """

    def __init__(self, forward_pass: RecordablePass, ops: _Ops, capture: Capture, step_rows: int) -> None:
        self.step_rows, self._most_rows = step_rows, graph_rows(step_rows)
        self._forward_pass, self._ops, self._capture = forward_pass, ops, capture
        # The key is the layout, and whether the tokens are the input.
        self._bodies: dict[tuple[TableLayout, bool], Graph] = {}
        self._endings: dict[int, Graph] = {}  # by size
        self._slot_tables: SlotTables | None = None  # which the bodies point at
        self._table = ops.launch.empty(_MIN_TABLE_ENTRIES, dtype=torch.int32)
        self._inputs = torch.zeros(
            self._most_rows, forward_pass.row_bytes, dtype=torch.uint8, device=ops.device
        )
        self._faults = ops.launch.empty(self._most_rows, dtype=torch.uint8)
        # The first run shows the widths of these two. They are the same if the ending does nothing.
        self._stream: Tensor | None = None
        self._output: Tensor | None = None

    def queue(self, rows: NDArray[np.uint8] | Tensor | None, batch: Batch) -> QueuedPass:
        device, size = self._ops.device, graph_rows(batch.rows)
        table = BatchTable(batch, size, for_graph=True)
        start = Moment(device)
        held = self._upload(table, rows, batch)
        key = table.layout, rows is None
        # A graph's first step runs its kernels one by one. A capture computes nothing, and may not do what a
        # first call does, such as copying constants. The step thus runs only once, as recurrent state needs.
        body: Callable[[], Tensor] | None = None
        if graph := self._bodies.get(key):
            graph.replay(batch.rows)
        else:
            body = partial(self._run_body, table.view(held), of_tokens=rows is None)
            body()
        end = Moment(device)
        if ending := self._endings.get(size):
            ending.replay(batch.rows)
        elif self._output is not self._stream and self._run_ending(size) is not self._stream:
            self._endings[size] = self._captured(partial(self._run_ending, size))
        if body:
            self._bodies[key] = self._captured(body)
        assert self._output is not None
        return _queued(self._output[: batch.rows], start, end, self._faults[: batch.rows])

    def _captured(self, body: Callable[[], Tensor]) -> Graph:
        """Turns the garbage collector off, since freeing a graph on this thread would break the capture."""
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return self._capture(body)
        finally:
            if was_enabled:
                gc.enable()

    def _upload(self, table: BatchTable, rows: NDArray[np.uint8] | Tensor | None, batch: Batch) -> Tensor:
        """Queues the copies to the buffers, after any step that still reads them, and returns the table."""
        device, entries = self._ops.device, len(table.values)
        if entries > len(self._table):
            self._bodies.clear()
            self._table = self._table.new_empty(next_power_of_two(entries))
        if tables := batch.slot_tables:
            if tables is not self._slot_tables:
                self._bodies = {key: graph for key, graph in self._bodies.items() if not key[0].in_slots}
                self._slot_tables = tables
            tables.on_device()
        if isinstance(rows, Tensor):
            self._inputs[: batch.rows].copy_(rows)
        elif rows is not None:
            to_device(rows, device, into=self._inputs[: batch.rows])
        return to_device(table.values, device, into=self._table[:entries])

    def _run_body(self, batch: DeviceBatch, *, of_tokens: bool) -> Tensor:
        ops = self._ops
        apply_slots(ops.launch, batch)
        x = self._forward_pass.body(ops.token_rows(batch) if of_tokens else self._inputs[: batch.rows], batch)
        if self._stream is None:
            self._stream = ops.launch.empty(self._most_rows, x.shape[1])
        check_rows(ops.launch, x, self._faults, self._stream)
        return self._stream

    def _run_ending(self, size: int) -> Tensor:
        assert self._stream is not None
        launch, x = self._ops.launch, self._stream[:size]
        if (out := self._forward_pass.ending(x)) is x:
            self._output = self._stream
            return self._output
        if self._output is None:
            self._output = launch.empty(self._most_rows, out.shape[1], dtype=out.dtype)
        copy_rows(launch, out, self._output)
        return self._output


def _queued(rows: Tensor, start: Moment, end: Moment, faults: Tensor) -> QueuedPass:
    flags = start_download(faults)
    return QueuedPass(as_rows(rows), lambda: (end.seconds_since(start), flags.nonzero()[0].tolist()))
