"""The ops in plain torch: what the fast kernels are judged against, and the way onto other devices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from layerline.gguf_header import TensorInfo
from layerline.plan import PAGE_TOKENS, pages_for
from layerline.states import BackendName
from layerline_shard.backends import FileRows
from layerline_shard.backends.dequantize import dequantize
from layerline_shard.batch import Batch

# Weights and attention scores exist in float32 only this many at a time. layerline.memory allows for it.
_CHUNK_VALUES = 1 << 23


@dataclass(frozen=True)
class QuantizedMatrix:
    info: TensorInfo
    rows: Tensor  # the file's bytes


class ReferenceBackend:
    name: BackendName = "reference"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            self.instruction_set = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        else:
            self.instruction_set = torch.backends.cpu.get_cpu_capability().lower()

    def use_threads(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def load_matrix(self, info: TensorInfo, rows: FileRows) -> QuantizedMatrix:
        held, loaded = torch.empty(info.rows, info.row_bytes, dtype=torch.uint8, device=self.device), 0
        for some in rows:
            held[loaded : loaded + len(some)] = torch.from_numpy(some)
            loaded += len(some)
        return QuantizedMatrix(info, held)

    def embed(self, table: QuantizedMatrix, tokens: NDArray[np.int64]) -> Tensor:
        if tokens.max() >= table.info.rows:  # on a GPU, a bad index would poison the whole process
            raise ValueError("a token is outside the vocabulary")
        return dequantize(table.rows[torch.from_numpy(tokens).to(self.device)], table.info.type)

    def turns(self, batch: Batch, frequencies: NDArray[np.float64]) -> Tensor:
        angles = torch.from_numpy(np.outer(batch.positions, frequencies))
        return torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1).float().to(self.device)

    def norm_project(
        self, x: Tensor, norm: Tensor, epsilon: float, matrices: Sequence[QuantizedMatrix]
    ) -> Tensor:
        return _multiply(functional.rms_norm(x, norm.shape, norm, epsilon), matrices)

    def rotate_and_store(self, qkv: Tensor, turns: Tensor, cache: Tensor, batch: Batch) -> None:
        kv_heads, head_size = cache.shape[1], turns.shape[1]
        heads = qkv.view(len(qkv), -1, head_size)
        pairs = torch.view_as_complex(heads[:, :-kv_heads].unflatten(-1, (-1, 2)))
        pairs *= torch.view_as_complex(turns.view(len(qkv), 1, -1, 2))

        entries = np.repeat(batch.spans[:, 3], batch.spans[:, 1]) + batch.positions // PAGE_TOKENS
        pages = torch.from_numpy(batch.pages[entries]).to(self.device)
        slots = torch.from_numpy(batch.positions % PAGE_TOKENS).to(self.device)
        keys, values = _by_slot(cache)
        keys[pages, slots] = heads[:, -2 * kv_heads : -kv_heads].half()
        values[pages, slots] = heads[:, -kv_heads:].half()

    def attend(self, qkv: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
        kv_heads, head_size = cache.shape[1], cache.shape[3] // PAGE_TOKENS
        queries = qkv.view(len(qkv), -1, head_size)[:, : -2 * kv_heads]
        results = []
        for row, length, position, first_page in batch.spans.tolist():
            end = position + length
            pages = torch.from_numpy(batch.pages[first_page : first_page + pages_for(end)]).to(self.device)
            keys, values = (part[pages].flatten(0, 1)[:end].float() for part in _by_slot(cache))
            seen_at = torch.arange(end, device=self.device)
            chunk = max(1, _CHUNK_VALUES // (end * queries.shape[1]))
            for some, at in zip(
                queries[row : row + length].split(chunk), seen_at[position:].split(chunk), strict=True
            ):
                scores = torch.einsum("qhgd,khd->hgqk", some.unflatten(1, (kv_heads, -1)), keys).mul_(scale)
                weights = scores.masked_fill_(seen_at > at[:, None], -torch.inf).softmax(-1)
                results.append(torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1))
        return torch.cat(results)

    def norm_gate(
        self, x: Tensor, norm: Tensor, epsilon: float, gate: QuantizedMatrix, up: QuantizedMatrix
    ) -> Tensor:
        gates, ups = self.norm_project(x, norm, epsilon, (gate, up)).chunk(2, dim=1)
        return functional.silu(gates).mul_(ups)

    def project_onto(self, residual: Tensor, x: Tensor, matrix: QuantizedMatrix) -> None:
        residual += _multiply(x, (matrix,))


def _multiply(x: Tensor, matrices: Sequence[QuantizedMatrix]) -> Tensor:
    products = [
        x @ dequantize(rows, matrix.info.type).T
        for matrix in matrices
        for rows in matrix.rows.split(max(1, _CHUNK_VALUES // matrix.info.columns))
    ]
    return torch.cat(products, dim=1)


def _by_slot(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the keys and of the values as [page, slot, head, dimension]."""
    keys = cache[:, :, 0].unflatten(-1, (-1, PAGE_TOKENS)).permute(0, 3, 1, 2)
    return keys, cache[:, :, 1].unflatten(-1, (PAGE_TOKENS, -1)).permute(0, 2, 1, 3)
