"""The ops as Triton kernels. Between a pass's input and its output, nothing else touches the device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.features import ExpertRouting, Gating
from layerline.models.gguf_header import TensorInfo
from layerline.protocol.model_location import WireType
from layerline.protocol.shard_state import BackendName
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.cuda import experts as expert_ops
from layerline_shard.backends.cuda import small_ops, weight_loading
from layerline_shard.backends.cuda.attention_ops import TritonAttentionOps
from layerline_shard.backends.cuda.device_batch import DeviceBatch, to_device_batch
from layerline_shard.backends.cuda.experts import ExpertChoice
from layerline_shard.backends.cuda.launcher import launcher_for
from layerline_shard.backends.cuda.matmul import ADD, Operand, compile_mixed_products, compile_product
from layerline_shard.backends.cuda.recording import TritonRecording
from layerline_shard.backends.cuda.sampling import compile_sampling
from layerline_shard.backends.cuda.sparse import TritonSparseOps, compile_convolution, compile_sparse_ops
from layerline_shard.backends.cuda.step_rows import compile_step_rows
from layerline_shard.backends.cuda.streams import TritonStreamOps, compile_stream_ops
from layerline_shard.backends.cuda.weight_layouts import Layout, Matrix
from layerline_shard.backends.device_copies import to_device
from layerline_shard.backends.interface import (
    FeedForward,
    FileRows,
    LayerRequirements,
    Linear,
    Norm,
    Tokens,
)
from layerline_shard.backends.weight_allocator import IN_MEMORY, WeightAllocator


class TritonBackend(TritonAttentionOps, TritonRecording, TritonSparseOps, TritonStreamOps):
    """Implements `Backend` on an NVIDIA GPU.

    On a CPU it runs under Triton's interpreter, which is useful only for checking the kernels.
    """

    name: BackendName = "triton"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.launch = launcher_for(device)
        self.instruction_set = self.launch.architecture.name if device.type == "cuda" else "interpreted"
        self._frequencies: dict[bytes, Tensor] = {}  # never freed, because graphs point at them
        self._mixable: set[tuple[Layout, Layout]] = set()  # the pairs that a compiled product serves

    def use_threads(self, threads: int) -> None:
        torch.set_num_threads(1)  # the host only queues work

    def drop_buffers(self) -> None:
        torch.cuda.empty_cache()

    def prepare(self, requirements: LayerRequirements) -> None:
        self._prepare_attention(requirements)
        if requirements.indexers is not None:
            compile_sparse_ops(self.launch, requirements)
        for cache in requirements.convolved:
            compile_convolution(self.launch, cache)
        small_ops.compile_small_ops(self.launch, requirements.wire_type)
        if requirements.routing:
            expert_ops.compile_experts(self.launch, requirements.routing)
        self._mixable |= compile_mixed_products(self.launch, requirements.inputs)
        if requirements.connected:
            compile_stream_ops(self.launch)
        compile_sampling(self.launch)
        compile_step_rows(self.launch)

    def load_matrix(self, info: TensorInfo, rows: FileRows, allocator: WeightAllocator = IN_MEMORY) -> Matrix:
        matrix = weight_loading.load_matrix(info, rows, self.device)
        compile_product(self.launch, [matrix])
        small_ops.compile_embedding(self.launch, matrix)
        return matrix

    def embed(self, table: Matrix, tokens: Tokens, scale: float = 1.0) -> Tensor:
        if not isinstance(tokens, Tensor):
            tokens = to_device(np.ascontiguousarray(tokens), self.device)
        return small_ops.embed(self.launch, table, tokens, scale)

    def embed_batch(self, table: Matrix, batch: Batch, scale: float = 1.0) -> Tensor:
        return self.embed(table, self._row_tokens(batch), scale)

    def host_rows(self, batch: Batch, name: str, columns: int) -> Tensor:
        if not (isinstance(batch, DeviceBatch) and name in batch.device_rows):
            return to_device(batch.host_rows[name], self.device)
        rows = self.launch.empty(batch.rows, columns)  # These are aligned, as a product's input must be.
        self.copy(batch.device_rows[name].view(batch.rows, 1, columns), rows[:, None])
        return rows

    def query_scales(self, batch: Batch, period: int, slope: float) -> Tensor:
        positions = to_device_batch(batch, self.device).row_positions
        return small_ops.query_scales(self.launch, positions, period, slope)

    def rope_cos_sin(
        self, batch: Batch, frequencies: NDArray[np.float64], magnitude: float, ratio: int = 1
    ) -> Tensor:
        if (key := frequencies.tobytes()) not in self._frequencies:
            self._frequencies[key] = to_device(np.array(frequencies, np.float64), self.device)
        positions = to_device_batch(batch, self.device).row_positions
        return small_ops.rope_cos_sin(self.launch, positions, self._frequencies[key], magnitude, ratio)

    def project(self, x: Tensor, norm: Norm | None, linears: Sequence[Linear[Matrix]]) -> Tensor:
        return Operand(self.launch, x, norm).project(linears, self._mixable)

    def project_heads(self, x: Tensor, stack: Matrix) -> Tensor:
        if x.shape[1] != stack.count:
            raise ValueError("the matrix does not match its input or its output")
        return Operand(self.launch, x.flatten(0, 1)).project([Linear(stack)]).view(len(x), -1)

    def project_onto(
        self, residual: Tensor, x: Tensor, linear: Linear[Matrix], post_norm: Norm | None = None
    ) -> None:
        if residual.shape != (len(x), linear.matrix.rows):
            raise ValueError("the matrix does not match its input or its output")
        operand = Operand(self.launch, x)
        if post_norm is None:
            operand.multiply([linear], [0], residual, ADD)
        else:
            small_ops.add_normalised(self.launch, residual, operand.project([linear]), post_norm)

    def gate(self, x: Tensor, norm: Norm | None, mlp: FeedForward[Matrix]) -> Tensor:
        return Operand(self.launch, x, norm).gate(mlp)

    def route(self, logits: Tensor, routing: ExpertRouting, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return expert_ops.route(self.launch, logits, routing, bias)

    def route_by_token(
        self, logits: Tensor, routing: ExpertRouting, table: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        return expert_ops.route_by_token(self.launch, logits, routing, table, self._row_tokens(batch))

    def add_experts(
        self,
        residual: Tensor,
        x: Tensor,
        norm: Norm | None,
        experts: FeedForward[Matrix],
        chosen: Tensor,
        weights: Tensor,
    ) -> None:
        choice = ExpertChoice(self.launch, chosen, experts.down.matrix.count)
        gated = Operand(self.launch, x, norm, choice).gate(experts)
        outputs = Operand(self.launch, gated, None, choice).project([experts.down])
        expert_ops.add_expert_outputs(self.launch, residual, outputs, weights)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        small_ops.soft_cap(self.launch, x, cap)

    def scratch_rows(self, name: str, rows: int, columns: int) -> Tensor:
        return self.launch.empty(rows, columns)

    def copy(self, source: Tensor, target: Tensor) -> None:
        small_ops.combine(self.launch, source, target, small_ops.COPY)

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        small_ops.normalize(self.launch, x, norm, out)

    def multiply(self, x: Tensor, factors: Tensor, gating: Gating = Gating.IDENTITY) -> None:
        small_ops.combine(self.launch, factors, x, gating)

    def add(self, x: Tensor, addend: Tensor) -> None:
        small_ops.combine(self.launch, addend, x, small_ops.ADD)

    def zero(self, x: Tensor) -> None:
        rows = x.view(len(x), 1, -1)
        small_ops.combine(self.launch, rows, rows, small_ops.ZERO)

    def encode(self, x: Tensor, kind: WireType) -> Tensor:
        return small_ops.encode(self.launch, x, kind)

    def decode(self, data: Tensor, kind: WireType, out: Tensor) -> None:
        small_ops.decode(self.launch, data, kind, out)

    def _row_tokens(self, batch: Batch) -> Tensor:
        if (tokens := to_device_batch(batch, self.device).row_tokens) is None:
            raise ValueError("a step lacks the token ids that these layers need")
        return tokens
