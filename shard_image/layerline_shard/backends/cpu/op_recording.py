"""Runs C++ ops at once, or records them so that a whole pass later takes one call without the GIL.

The weights push the interpreter out of the processor's caches, which makes each return to Python slow.
"""

from collections.abc import Hashable
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from layerline_shard.backends import _native
from layerline_shard.backends._native import Engine, Mapping, Op, Program
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import PassOutput, RecordablePass


class OpRunner:
    """Owns the thread pool and the ops' output buffers, and either runs or records each op."""

    def __init__(self) -> None:
        self.engine, self._max_threads, self._threads = Engine(1), 1, 1
        self._buffers: dict[tuple[Hashable, int], NDArray[np.uint8]] = {}
        self._recordings = WeakSet["RecordedProgram"]()
        # These two apply only while a pass is being recorded.
        self._recorded_ops: list[Op] | None = None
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

    def record(self, recording: "RecordedProgram", batch: Batch) -> tuple[Program, NDArray[Any]]:
        """Records a pass with room for `batch`, and returns the program and its output buffer."""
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
            self._recorded_ops = None
        self._recordings.add(recording)
        return Program(inputs, body, x.numpy(), ending), out.numpy()

    def _invalidate_recordings(self) -> None:
        for recording in self._recordings:
            recording.recorded = None


class RecordedProgram:
    """A `RecordedPass` that replays a C++ program, and records it again when a batch outgrows it."""

    def __init__(self, runner: OpRunner, forward_pass: RecordablePass) -> None:
        self.forward_pass = forward_pass
        self.recorded: tuple[Program, NDArray[Any]] | None = None
        self._runner = runner

    def __call__(self, inputs: bytes, batch: Batch) -> PassOutput:
        if not self.recorded or len(self.recorded[1]) < batch.rows:
            self.recorded = self._runner.record(self, batch)
        program, out = self.recorded
        self._runner.copy_host_rows(batch)
        seconds, non_finite_rows = self._runner.engine.replay(program, inputs, _batch_argument(batch))
        return PassOutput(out[: batch.rows], seconds, non_finite_rows)


def _batch_argument(batch: Batch) -> "_native.Batch":
    return batch.chunks, batch.pages, batch.window_pages, batch.states, batch.tokens


def _capacity_for(rows: int) -> int:
    return 1 << (rows - 1).bit_length()
