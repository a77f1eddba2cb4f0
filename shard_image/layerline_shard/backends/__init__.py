"""The fused ops that an architecture is written in, and the back ends that provide them."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.gguf_header import TensorInfo
from layerline.states import BackendName
from layerline_shard.batch import Batch

MatrixT = TypeVar("MatrixT")
FileRows = Iterable[NDArray[np.uint8]]  # a tensor's rows as the file has them, some at a time


class Backend(Protocol[MatrixT]):
    """Activations are float32, a row for each token. A result is valid until that op is called again."""

    name: BackendName
    instruction_set: str
    device: torch.device

    def use_threads(self, threads: int) -> None: ...

    def load_matrix(self, info: TensorInfo, rows: FileRows) -> MatrixT: ...

    def embed(self, table: MatrixT, tokens: NDArray[np.int64]) -> Tensor: ...

    def turns(self, batch: Batch, frequencies: NDArray[np.float64]) -> Tensor:
        """RoPE's cosine and sine for each token and each pair of dimensions, interleaved."""

    def norm_project(self, x: Tensor, norm: Tensor, epsilon: float, matrices: Sequence[MatrixT]) -> Tensor:
        """RMS norm, then each matrix's product, side by side."""

    def rotate_and_store(self, qkv: Tensor, turns: Tensor, cache: Tensor, batch: Batch) -> None:
        """Rotates queries and keys in place, and writes keys and values to their pages."""

    def attend(self, qkv: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
        """Causal attention of the queries in `qkv` over the cache."""

    def norm_gate(self, x: Tensor, norm: Tensor, epsilon: float, gate: MatrixT, up: MatrixT) -> Tensor:
        """RMS norm, then silu(gate) * up."""

    def project_onto(self, residual: Tensor, x: Tensor, matrix: MatrixT) -> None:
        """Adds the product to `residual`."""
