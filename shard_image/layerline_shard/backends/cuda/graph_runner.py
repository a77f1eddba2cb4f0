"""Runs a pass on a GPU. A short step is padded to one of a few sizes, and replays that size's graph."""

import time
from collections.abc import Hashable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.planner.memory_model import GRAPH_ROWS
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.cuda.device_batch import SHORT_STEP_ROWS, BatchTable, to_device_batch
from layerline_shard.backends.cuda.graph_capture import Capture, Graph
from layerline_shard.backends.cuda.launcher import next_power_of_two
from layerline_shard.backends.device_copies import as_rows, make_current, to_device, to_host
from layerline_shard.backends.interface import PassOutput, RecordablePass

_MIN_TABLE_ENTRIES = 1 << 16


class GraphRunner:
    """A `RecordedPass` with a graph for each size. Without `capture`, it launches kernels one by one."""

    def __init__(self, forward_pass: RecordablePass, device: torch.device, capture: Capture | None) -> None:
        self._forward_pass, self._device, self._capture = forward_pass, device, capture
        self._graphs: dict[Hashable, Graph] = {}  # by the layout of their table
        # The graphs read their inputs from these two buffers.
        self._inputs = torch.zeros(SHORT_STEP_ROWS, forward_pass.row_bytes, dtype=torch.uint8, device=device)
        self._table = torch.empty(_MIN_TABLE_ENTRIES, dtype=torch.int32, device=device)

    def __call__(self, inputs: bytes, batch: Batch) -> PassOutput:
        rows = np.frombuffer(bytearray(inputs), np.uint8).reshape(batch.rows, self._forward_pass.row_bytes)
        make_current(self._device)
        start = _now(self._device)
        if self._capture and batch.rows <= SHORT_STEP_ROWS:
            x = self._run_graph(rows, batch, self._capture)[: batch.rows]
        else:
            x = self._forward_pass.body(to_device(rows, self._device), to_device_batch(batch, self._device))
        end = _now(self._device)
        # These are queued while the body still runs.
        finite, ended = x.isfinite().all(1), self._forward_pass.ending(x)
        non_finite_rows = np.flatnonzero(~to_host(finite)).tolist()
        return PassOutput(as_rows(ended), _seconds(start, end), non_finite_rows)

    def _run_graph(self, rows: NDArray[np.uint8], batch: Batch, capture: Capture) -> Tensor:
        """Runs the body through the graph that fits `batch`, capturing that graph on its first use."""
        size = next(size for size in GRAPH_ROWS if size >= batch.rows)
        table = BatchTable(batch, size)
        if (entries := len(table.values)) > len(self._table):
            self._graphs.clear()
            self._table = self._table.new_empty(next_power_of_two(entries))
        held = to_device(table.values, self._device, into=self._table[:entries])
        to_device(rows, self._device, into=self._inputs[: batch.rows])
        if graph := self._graphs.get(table.layout):
            graph.replay(batch.rows)
            return graph.result

        def body() -> Tensor:
            return self._forward_pass.body(self._inputs[:size], table.view(held))

        # Run the body once first. A capture computes nothing, and may not do what a first call does, such as
        # copying constants. The step thus runs exactly once, as recurrent state needs.
        x = body()
        self._graphs[table.layout] = capture(body)
        return x


def _now(device: torch.device) -> torch.cuda.Event | float:
    """Returns the time, or on a GPU an event for the moment when all the queued work is done."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _seconds(start: torch.cuda.Event | float, end: torch.cuda.Event | float) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return end - start
    assert not isinstance(start, float)
    assert not isinstance(end, float)
    return float(start.elapsed_time(end)) / 1000
