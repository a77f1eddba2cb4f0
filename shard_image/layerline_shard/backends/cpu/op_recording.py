"""Runs the C++ ops at once, or records them, so that a whole pass later takes one call without the GIL.

The weights push the interpreter out of the processor's caches, so each return to Python is slow at first.
"""

from collections.abc import Hashable
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from layerline_shard.backends.batch import Batch
from layerline_shard.backends.cpu._native import Engine, Mapping, Op, Program
from layerline_shard.backends.interface import PassOutput, RecordablePass


class OpRunner:
    def __init__(self) -> None:
        self.engine, self._most_threads, self._threads = Engine(1), 1, 1
        self._buffers: dict[tuple[Hashable, int], NDArray[np.uint8]] = {}
        self._recordings = WeakSet["RecordedProgram"]()
        # While recording.
        self._taken: list[Op] | None = None
        self._rows = 0

    def use_threads(self, threads: int) -> None:
        if threads > self._most_threads:
            self.engine, self._most_threads = Engine(threads), threads
        self.engine.use_threads(threads)
        self._threads = threads

    def drop_buffers(self) -> None:
        self._buffers.clear()
        self._forget()
        self.engine, self._most_threads = Engine(self._threads), self._threads

    def buffer(self, name: Hashable, rows: int, row_bytes: int) -> NDArray[np.uint8]:
        """Reused, so that a step takes no page faults; mapped, so that rows never written take no memory."""
        held = self._buffers.get((name, row_bytes))
        if held is None or len(held) < rows:
            if held is not None:
                self._forget()  # or they would keep the outgrown one
            held = Mapping(_room_for(rows) * row_bytes).array().reshape(-1, row_bytes)
            self._buffers[name, row_bytes] = held
        return held[:rows]

    def rows_for(self, batch: Batch) -> int:
        return batch.rows if self._taken is None else self._rows

    def do(self, op: Op, batch: Batch | None = None) -> None:
        if self._taken is None:
            self.engine.run(op, (batch.chunks, batch.pages) if batch else None)
        else:
            self._taken.append(op)

    def record(self, recording: "RecordedProgram", batch: Batch) -> tuple[Program, NDArray[Any]]:
        """Also returns the rows that the program ends with."""
        work, self._rows = recording.work, _room_for(batch.rows)
        given = self.buffer("given", self._rows, work.row_bytes)
        body: list[Op] = []
        ending: list[Op] = []
        try:
            self._taken = body
            x = work.body(given, batch)
            self._taken = ending
            out = work.ending(x)
        finally:
            self._taken = None
        self._recordings.add(recording)
        return Program(given, body, x.numpy(), ending), out.numpy()

    def _forget(self) -> None:
        for recording in self._recordings:
            recording.made = None


class RecordedProgram:
    """A pass as a program over rows of its own. It serves any batch that fits them, and grows to fit."""

    def __init__(self, runner: OpRunner, work: RecordablePass) -> None:
        self.work = work
        self.made: tuple[Program, NDArray[Any]] | None = None
        self._runner = runner

    def __call__(self, given: bytes, batch: Batch) -> PassOutput:
        if not self.made or len(self.made[1]) < batch.rows:
            self.made = self._runner.record(self, batch)
        program, out = self.made
        seconds, broken = self._runner.engine.replay(program, given, (batch.chunks, batch.pages))
        return PassOutput(out[: batch.rows], seconds, broken)


def _room_for(rows: int) -> int:
    return 1 << (rows - 1).bit_length()
