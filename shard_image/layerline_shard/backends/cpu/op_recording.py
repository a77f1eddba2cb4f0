"""Runs C++ ops at once, or records them so that a whole pass later takes one call without the GIL.

The weights push the interpreter out of the processor's caches, which makes each return to Python slow.
"""

import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from layerline_shard.backends import _native
from layerline_shard.backends._native import Engine, Mapping, Op, Program
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import PassOutput, RecordablePass


class _Recording(NamedTuple):
    """A recorded pass. It is one program, unless the pass calls back to Python."""

    leading: list[tuple[Program, Callable[[int], None]]]  # Each program is followed by a call.
    last: Program
    out: NDArray[Any]


class OpRunner:
    """Owns the thread pool and the ops' output buffers, and either runs or records each op."""

    def __init__(self) -> None:
        self.engine, self._max_threads, self._threads = Engine(1), 1, 1
        self._buffers: dict[tuple[Hashable, int], NDArray[np.uint8]] = {}
        self._recordings = WeakSet["RecordedProgram"]()
        # These three apply only while a pass is being recorded.
        self._recorded_ops: list[Op] | None = None
        self._recorded_calls: list[tuple[int, Callable[[int], None]]] = []  # each after so many ops
        self._recorded_rows = 0

    def use_threads(self, threads: int) -> None:
        if threads > self._max_threads:
            self.engine, self._max_threads = Engine(threads), threads
        self.engine.use_threads(threads)
        self._threads = threads

    def drop_buffers(self) -> None:
        self._buffers.clear()
        self._invalidate_recordings()
        self.engine, self._max_threads = Engine(self._threads), self._threads

    def buffer(self, name: Hashable, rows: int, row_bytes: int) -> NDArray[np.uint8]:
        """Returns the reusable buffer called `name`, with `rows` rows.

        Reuse spares a step its page faults. The memory is mapped, so rows that are never written take none.
        """
        held = self._buffers.get((name, row_bytes))
        if held is None or len(held) < rows:
            if held is not None:
                self._invalidate_recordings()  # they would keep the outgrown buffer alive
            held = Mapping(_capacity_for(rows) * row_bytes).array().reshape(-1, row_bytes)
            self._buffers[name, row_bytes] = held
        return held[:rows]

    def floats(self, name: Hashable, rows: int, columns: int) -> NDArray[np.float32]:
        return self.buffer(name, rows, 4 * columns).view(np.float32)

    def copy_host_rows(self, batch: Batch) -> None:
        """Copies each of the batch's host rows to the buffer of its name."""
        for name, rows in batch.host_rows.items():
            self.floats(name, *rows.shape)[:] = rows

    def rows_for(self, batch: Batch) -> int:
        """Returns how many rows an op's output needs, which for a recording is its whole capacity."""
        return batch.rows if self._recorded_ops is None else self._recorded_rows

    def do(self, op: Op, batch: Batch | None = None) -> None:
        """Runs `op`, or appends it to the recording in progress."""
        if self._recorded_ops is None:
            self.engine.run(op, _batch_argument(batch) if batch else None)
        else:
            self._recorded_ops.append(op)

    def call(self, work: Callable[[int], None], batch: Batch) -> None:
        """Calls `work` with the number of rows, or has the body that is being recorded do so here."""
        if self._recorded_ops is None:
            work(batch.rows)
        else:
            self._recorded_calls.append((len(self._recorded_ops), work))

    def record(self, recording: "RecordedProgram", batch: Batch) -> _Recording:
        """Records a pass with room for `batch`."""
        forward_pass, self._recorded_rows = recording.forward_pass, _capacity_for(batch.rows)
        inputs = self.buffer("inputs", self._recorded_rows, forward_pass.row_bytes)
        body: list[Op] = []
        ending: list[Op] = []
        try:
            self._recorded_ops = body
            x = forward_pass.body(inputs, batch)
            self._recorded_ops = ending
            out = forward_pass.ending(x)
        finally:
            calls, self._recorded_ops, self._recorded_calls = self._recorded_calls, None, []
        self._recordings.add(recording)
        leading, start, no_columns = [], 0, np.empty((len(inputs), 0), np.float32)
        for stop, work in calls:
            leading.append((Program(inputs, body[start:stop], no_columns, []), work))
            start, inputs = stop, no_columns.view(np.uint8)  # Only the first program takes the input.
        return _Recording(leading, Program(inputs, body[start:], x.numpy(), ending), out.numpy())

    def _invalidate_recordings(self) -> None:
        for recording in self._recordings:
            recording.recorded = None


class RecordedProgram:
    """A `RecordedPass` that replays a C++ program, and records it again when a batch outgrows it."""

    def __init__(self, runner: OpRunner, forward_pass: RecordablePass) -> None:
        self.forward_pass = forward_pass
        self.recorded: _Recording | None = None
        self._runner = runner

    def __call__(self, inputs: bytes, batch: Batch) -> PassOutput:
        if not self.recorded or len(self.recorded.out) < batch.rows:
            self.recorded = self._runner.record(self, batch)
        leading, last, out = self.recorded
        self._runner.copy_host_rows(batch)
        engine, argument, earlier = self._runner.engine, _batch_argument(batch), 0.0
        for program, work in leading:
            started = time.perf_counter()
            engine.replay(program, inputs, argument)
            work(batch.rows)
            inputs, earlier = b"", earlier + time.perf_counter() - started
        seconds, non_finite_rows = engine.replay(last, inputs, argument)
        return PassOutput(out[: batch.rows], earlier + seconds, non_finite_rows)


def _batch_argument(batch: Batch) -> "_native.Batch":
    return batch.chunks, batch.pages, batch.window_pages, batch.states, batch.tokens


def _capacity_for(rows: int) -> int:
    return 1 << (rows - 1).bit_length()
