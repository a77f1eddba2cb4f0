"""The C++ backend for CPUs. Its results do not depend on the batch or the thread count."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.features import ExpertRouting, Gating
from layerline.models.ggml_types import TensorType
from layerline.models.gguf_header import TensorInfo
from layerline.protocol.model_location import WireType
from layerline.protocol.shard_state import BackendName
from layerline.protocol.wire_types import wire_row_bytes
from layerline_shard.backends import _native
from layerline_shard.backends._native import Matrix
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.cpu.arguments import cache_argument, norm_argument, optional_array
from layerline_shard.backends.cpu.op_recording import OpRunner, RecordedProgram
from layerline_shard.backends.cpu.panel_matrix import PanelMatrix
from layerline_shard.backends.cpu.sparse import NativeSparseOps
from layerline_shard.backends.cpu.streams import NativeStreamOps
from layerline_shard.backends.interface import (
    Attention,
    FeedForward,
    FileRows,
    LayerRequirements,
    Linear,
    Norm,
    RecordablePass,
    RecordedPass,
    Recurrence,
    Tokens,
)
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.state_layout import StateCache
from layerline_shard.backends.weight_allocator import IN_MEMORY, WeightAllocator


class NativeBackend(NativeSparseOps, NativeStreamOps):
    """Implements `Backend` with the C++ kernels, by default for the best instruction set available."""

    name: BackendName = "native"
    device = torch.device("cpu")

    def __init__(self, instruction_set: str | None = None) -> None:
        self.instruction_set = instruction_set or _native.instruction_sets()[0]
        self.ops = _native.Ops(self.instruction_set)
        self.runner = OpRunner()
        # Torch has too little left to do to justify a second pool of spinning threads.
        torch.set_num_threads(1)
        _native.return_large_allocations()

    def use_threads(self, threads: int) -> None:
        self.runner.use_threads(threads)

    def drop_buffers(self) -> None:
        self.runner.drop_buffers()

    def prepare(self, requirements: LayerRequirements) -> None:
        pass

    def record(self, forward_pass: RecordablePass) -> RecordedPass:
        return RecordedProgram(self.runner, forward_pass)

    def on_host(self, work: Callable[[int], None], batch: Batch) -> None:
        self.runner.call(work, batch)

    def load_matrix(self, info: TensorInfo, rows: FileRows, allocator: WeightAllocator = IN_MEMORY) -> Matrix:
        memory = allocator.allocate(_native.matrix_bytes(info.type, info.rows, info.columns))
        matrix, loaded = PanelMatrix(self.instruction_set, info, memory), 0
        for some in rows:
            matrix.fill(loaded, some)
            loaded += len(some)
        return matrix

    def embed(self, table: Matrix, tokens: Tokens, scale: float = 1.0) -> Tensor:
        tokens = np.asarray(tokens)
        out = self._output("embed", len(tokens), table.columns)
        self.runner.do(self.ops.embed(table, np.ascontiguousarray(tokens), scale, out))
        return torch.from_numpy(out)

    def embed_batch(self, table: Matrix, batch: Batch, scale: float = 1.0) -> Tensor:
        out = self._output("embed_batch", self.runner.rows_for(batch), table.columns)
        self.runner.do(self.ops.embed(table, None, scale, out), batch)
        return torch.from_numpy(out)

    def host_rows(self, batch: Batch, name: str, columns: int) -> Tensor:
        self.runner.copy_host_rows(batch)
        return torch.from_numpy(self._output(name, self.runner.rows_for(batch), columns))

    def query_scales(self, batch: Batch, period: int, slope: float) -> Tensor:
        out = self._output("query_scales", self.runner.rows_for(batch), 1)
        self.runner.do(self.ops.query_scales(period, slope, out), batch)
        return torch.from_numpy(out)

    def rope_cos_sin(
        self, batch: Batch, frequencies: NDArray[np.float64], magnitude: float, ratio: int = 1
    ) -> Tensor:
        name = ("rope", frequencies.tobytes(), magnitude, ratio)
        out = self._output(name, self.runner.rows_for(batch), 2 * len(frequencies))
        self.runner.do(self.ops.rope_cos_sin(frequencies, magnitude, out, ratio), batch)
        return torch.from_numpy(out)

    def project(self, x: Tensor, norm: Norm | None, linears: Sequence[Linear[Matrix]]) -> Tensor:
        out = self._output("project", x.shape[0], sum(linear.matrix.rows for linear in linears))
        self.runner.do(
            self.ops.project(x.numpy(), norm_argument(norm), list(map(_linear, linears)), out, False)
        )
        return torch.from_numpy(out)

    def project_heads(self, x: Tensor, stack: Matrix) -> Tensor:
        tokens, heads, size = x.shape
        out = self._output("heads", tokens, stack.rows)
        self.runner.do(self.ops.project_heads(x.view(-1, size).numpy(), stack, heads, out))
        return torch.from_numpy(out)

    def project_onto(
        self, residual: Tensor, x: Tensor, linear: Linear[Matrix], post_norm: Norm | None = None
    ) -> None:
        if post_norm is None:
            self.runner.do(self.ops.project(x.numpy(), None, [_linear(linear)], residual.numpy(), True))
            return
        product = self._output("onto", x.shape[0], linear.matrix.rows)
        self.runner.do(self.ops.project(x.numpy(), None, [_linear(linear)], product, False))
        self.runner.do(self.ops.add_normalised(product, norm_argument(post_norm), residual.numpy()))

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        cache: LayerCache | None,
        batch: Batch,
        attention: Attention,
    ) -> None:
        op = self.ops.rotate_and_store(
            qkv.numpy(),
            attention.heads,
            attention.kv.key_size,
            None if cache is None else cache_argument(cache),
            optional_array(cos_sin),
            attention.rotate_from,
            attention.rotate_halves,
            norm_argument(attention.query_norm),
            norm_argument(attention.key_norm),
        )
        self.runner.do(op, batch)

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
        out = self._output("attend", qkv.shape[0], attention.heads * attention.kv.value_size)
        scoring = attention.scale, attention.window, attention.cap, optional_array(attention.sinks)
        self.runner.do(
            self.ops.attend(qkv.numpy(), attention.heads, cache_argument(cache), *scoring, out), batch
        )
        return torch.from_numpy(out)

    def recur(
        self,
        channels: Tensor,
        decay: Tensor,
        beta: Tensor | None,
        cache: StateCache,
        batch: Batch,
        recurrence: Recurrence,
    ) -> Tensor:
        shape = cache.shape
        sizes = shape.heads, shape.key_heads, shape.key_size, shape.value_size, shape.conv_width
        out = self._output("recur", channels.shape[0], shape.heads * shape.value_size)
        op = self.ops.recur(
            channels.numpy(),
            decay.numpy(),
            optional_array(beta),
            (cache.tensor.numpy(), int(shape.rule), *sizes),
            recurrence.conv.numpy(),
            optional_array(recurrence.conv_bias),
            recurrence.decay_bias.numpy(),
            recurrence.decay_rate.numpy(),
            optional_array(recurrence.skip),
            recurrence.epsilon,
            recurrence.tiled,
            recurrence.decay_floor,
            out,
        )
        self.runner.do(op, batch)
        return torch.from_numpy(out)

    def gate(self, x: Tensor, norm: Norm | None, mlp: FeedForward[Matrix]) -> Tensor:
        out = self._output("gate", x.shape[0], mlp.up.matrix.rows)
        gate, up = _linear(mlp.gate) if mlp.gate else None, _linear(mlp.up)
        self.runner.do(self.ops.gate(x.numpy(), norm_argument(norm), gate, up, _activation(mlp), out))
        return torch.from_numpy(out)

    def route(self, logits: Tensor, routing: ExpertRouting, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        chosen = self._output("chosen", logits.shape[0], routing.used).view(np.int32)
        weights = self._output("weights", logits.shape[0], routing.used)
        op = self.ops.route(
            logits.numpy(),
            optional_array(bias),
            routing.scoring,
            routing.normalize,
            routing.scale,
            routing.groups,
            routing.groups_used,
            routing.group_best,
            chosen,
            weights,
        )
        self.runner.do(op)
        return torch.from_numpy(chosen), torch.from_numpy(weights)

    def route_by_token(
        self, logits: Tensor, routing: ExpertRouting, table: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        chosen = self._output("chosen", logits.shape[0], routing.used).view(np.int32)
        weights = self._output("weights", logits.shape[0], routing.used)
        settings = routing.scoring, routing.normalize, routing.scale
        self.runner.do(
            self.ops.route_by_token(logits.numpy(), table.numpy(), *settings, chosen, weights), batch
        )
        return torch.from_numpy(chosen), torch.from_numpy(weights)

    def add_experts(
        self,
        residual: Tensor,
        x: Tensor,
        norm: Norm | None,
        experts: FeedForward[Matrix],
        chosen: Tensor,
        weights: Tensor,
    ) -> None:
        gate, up, down = (
            _linear(experts.gate) if experts.gate else None,
            _linear(experts.up),
            _linear(experts.down),
        )
        mlp, choices = (gate, up, down, _activation(experts)), (chosen.numpy(), weights.numpy())
        self.runner.do(self.ops.add_experts(x.numpy(), norm_argument(norm), *mlp, *choices, residual.numpy()))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self.runner.do(self.ops.soft_cap(x.numpy(), cap))

    def scratch_rows(self, name: str, rows: int, columns: int) -> Tensor:
        return torch.from_numpy(self._output(("scratch", name), rows, columns))

    def copy(self, source: Tensor, target: Tensor) -> None:
        self.runner.do(self.ops.copy(source.numpy(), target.numpy()))

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        self.runner.do(self.ops.normalize(x.numpy(), norm_argument(norm), out.numpy()))

    def multiply(self, x: Tensor, factors: Tensor, gating: Gating = Gating.IDENTITY) -> None:
        self.runner.do(self.ops.multiply(x.numpy(), factors.numpy(), gating))

    def add(self, x: Tensor, addend: Tensor) -> None:
        self.runner.do(self.ops.add(x.numpy(), addend.numpy()))

    def zero(self, x: Tensor) -> None:
        self.runner.do(self.ops.clear(x.numpy()))

    def encode(self, x: Tensor, kind: WireType) -> Tensor:
        out = self.runner.buffer("encode", x.shape[0], wire_row_bytes(kind, x.shape[1]))
        self.runner.do(self.ops.encode(x.numpy(), TensorType[kind.upper()], out))
        return torch.from_numpy(out)

    def decode(self, data: Tensor, kind: WireType, out: Tensor) -> None:
        self.runner.do(self.ops.decode(data.numpy(), TensorType[kind.upper()], out.numpy()))

    def _output(self, name: Hashable, rows: int, columns: int) -> NDArray[np.float32]:
        return self.runner.floats(name, rows, columns)


def _activation(mlp: FeedForward[Matrix]) -> "_native.Activation":
    return mlp.activation, *mlp.limits


def _linear(linear: Linear[Matrix]) -> "_native.Linear":
    return linear.matrix, optional_array(linear.bias), optional_array(linear.scale)
