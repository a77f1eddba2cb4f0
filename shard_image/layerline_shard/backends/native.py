"""The C++ back end for CPUs. Its results do not depend on the batch or the thread count."""

import mmap
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.gguf_header import TensorInfo
from layerline.states import BackendName
from layerline_shard.backends import FileRows, _native
from layerline_shard.backends._native import Matrix
from layerline_shard.batch import Batch


class NativeBackend:
    name: BackendName = "native"
    device = torch.device("cpu")

    def __init__(self, instruction_set: str | None = None) -> None:
        self.instruction_set = instruction_set or _native.instruction_sets()[0]
        self._threads = 0
        self._outputs: dict[tuple[str, int], NDArray[np.float32]] = {}
        # What little is left to torch is not worth a second pool of spinning threads.
        torch.set_num_threads(1)
        _native.return_large_allocations()
        self.use_threads(1)

    def use_threads(self, threads: int) -> None:
        if threads != self._threads:
            self._engine, self._threads = _native.Engine(self.instruction_set, threads), threads

    def load_matrix(self, info: TensorInfo, rows: FileRows) -> Matrix:
        matrix, loaded = Matrix(info.type, info.rows, info.columns), 0
        for some in rows:
            matrix.fill(loaded, some)
            loaded += len(some)
        return matrix

    def embed(self, table: Matrix, tokens: NDArray[np.int64]) -> Tensor:
        out = self._output("embed", len(tokens), table.columns)
        table.read_rows(tokens, out)
        return torch.from_numpy(out)

    def turns(self, batch: Batch, frequencies: NDArray[np.float64]) -> Tensor:
        out = self._output("turns", len(batch.positions), 2 * len(frequencies))
        _native.fill_turns(batch.positions, frequencies, out)
        return torch.from_numpy(out)

    def norm_project(self, x: Tensor, norm: Tensor, epsilon: float, matrices: Sequence[Matrix]) -> Tensor:
        out = self._output("project", x.shape[0], sum(matrix.rows for matrix in matrices))
        self._engine.project(x.numpy(), norm.numpy(), epsilon, matrices, out, False)
        return torch.from_numpy(out)

    def rotate_and_store(self, qkv: Tensor, turns: Tensor, cache: Tensor, batch: Batch) -> None:
        halves = cache.numpy().view(np.uint16)
        self._engine.rotate_and_store(qkv.numpy(), halves, batch.spans, batch.pages, turns.numpy())

    def attend(self, qkv: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
        rows, halves = qkv.numpy(), cache.numpy().view(np.uint16)
        out = self._output("attend", len(rows), rows.shape[1] - halves[0].size // _native.PAGE_TOKENS)
        self._engine.attend(rows, halves, batch.spans, batch.pages, scale, out)
        return torch.from_numpy(out)

    def norm_gate(self, x: Tensor, norm: Tensor, epsilon: float, gate: Matrix, up: Matrix) -> Tensor:
        out = self._output("gate", x.shape[0], gate.rows)
        self._engine.gate(x.numpy(), norm.numpy(), epsilon, gate, up, out)
        return torch.from_numpy(out)

    def project_onto(self, residual: Tensor, x: Tensor, matrix: Matrix) -> None:
        self._engine.project(x.numpy(), None, 0.0, (matrix,), residual.numpy(), True)

    def _output(self, op: str, rows: int, columns: int) -> NDArray[np.float32]:
        """Reused, so that a step takes no page faults; mapped, so that an outgrown one leaves no hole."""
        out = self._outputs.get((op, columns))
        if out is None or len(out) < rows:
            memory = mmap.mmap(-1, 4 * rows * columns, flags=mmap.MAP_PRIVATE)
            out = self._outputs[op, columns] = np.frombuffer(memory, np.float32).reshape(rows, columns)
        return out[:rows]
