"""The ops in plain torch. The fast kernels are checked against them, and other GPUs run on them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from layerline.models.features import Activation, ExpertRouting, ExpertScoring, Gating
from layerline.models.ggml_types import TensorType
from layerline.models.gguf_header import TensorInfo
from layerline.protocol.model_location import WireType
from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline.protocol.shard_state import BackendName
from layerline.protocol.wire_types import Q8_VALUES
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import (
    Attention,
    FeedForward,
    FileRows,
    LayerRequirements,
    Linear,
    Norm,
    PassOutput,
    RecordablePass,
    RecordedPass,
    Recurrence,
    Tokens,
)
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.quantization.dequantize import dequantize
from layerline_shard.backends.quantization.quantize import quantize
from layerline_shard.backends.reference.recurrence import recur
from layerline_shard.backends.reference.sparse import ReferenceSparseOps
from layerline_shard.backends.reference.streams import ReferenceStreamOps
from layerline_shard.backends.state_layout import StateCache
from layerline_shard.backends.weight_allocator import IN_MEMORY, WeightAllocator

# At most this many weights or attention scores exist as float32 at a time, which the planner allows for.
_CHUNK_VALUES = 1 << 23
_GATINGS: dict[Gating, Callable[[Tensor], Tensor]] = {
    Gating.IDENTITY: lambda x: x,
    Gating.SIGMOID: torch.sigmoid,
    Gating.SILU: functional.silu,
    Gating.GELU: lambda x: functional.gelu(x, approximate="tanh"),
}
_SCORINGS: dict[ExpertScoring, Callable[[Tensor], Tensor]] = {
    ExpertScoring.SOFTMAX: lambda x: x.softmax(-1),
    ExpertScoring.SIGMOID: torch.sigmoid,
    ExpertScoring.SQRT_SOFTPLUS: lambda x: functional.softplus(x).sqrt(),
}


@dataclass(frozen=True)
class QuantizedMatrix:
    """A matrix that stays as the file has it, and is dequantised at every use."""

    info: TensorInfo
    rows: Tensor  # the file's bytes


class ReferenceBackend(ReferenceSparseOps, ReferenceStreamOps):
    """Implements `Backend` in plain torch, slowly but on any device."""

    name: BackendName = "reference"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            self.instruction_set = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        else:
            self.instruction_set = torch.backends.cpu.get_cpu_capability().lower()

    def use_threads(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def drop_buffers(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def prepare(self, requirements: LayerRequirements) -> None:
        pass

    def record(self, forward_pass: RecordablePass) -> RecordedPass:
        def run(inputs: bytes, batch: Batch) -> PassOutput:
            started = time.perf_counter()
            x = forward_pass.body(
                np.frombuffer(bytearray(inputs), np.uint8).reshape(batch.rows, forward_pass.row_bytes), batch
            )
            non_finite_rows = (~x.isfinite().all(1)).nonzero().flatten().tolist()  # reading waits for a GPU
            seconds = time.perf_counter() - started
            return PassOutput(forward_pass.ending(x).cpu().numpy(), seconds, non_finite_rows)

        return run

    def on_host(self, work: Callable[[int], None], batch: Batch) -> None:
        work(batch.rows)

    def load_matrix(
        self, info: TensorInfo, rows: FileRows, allocator: WeightAllocator = IN_MEMORY
    ) -> QuantizedMatrix:
        if self.device.type == "cpu":
            held = torch.from_numpy(allocator.allocate(info.size))
        else:
            held = torch.empty(info.size, dtype=torch.uint8, device=self.device)
        held, loaded = held.view(info.rows, info.row_bytes), 0
        for some in rows:
            held[loaded : loaded + len(some)] = torch.from_numpy(some)
            loaded += len(some)
        return QuantizedMatrix(info, held)

    def embed(self, table: QuantizedMatrix, tokens: Tokens, scale: float = 1.0) -> Tensor:
        if tokens.max() >= table.info.rows:  # on a GPU, a bad index would poison the whole process
            raise ValueError("a token is outside the vocabulary")
        return dequantize(table.rows[torch.as_tensor(tokens, device=self.device)], table.info.type) * scale

    def embed_batch(self, table: QuantizedMatrix, batch: Batch, scale: float = 1.0) -> Tensor:
        if batch.tokens is None:
            raise ValueError("a step lacks the token ids that these layers need")
        return self.embed(table, batch.tokens, scale)

    def host_rows(self, batch: Batch, name: str, columns: int) -> Tensor:
        return torch.from_numpy(batch.host_rows[name]).to(self.device)

    def query_scales(self, batch: Batch, period: int, slope: float) -> Tensor:
        scales = 1 + slope * np.log1p(batch.positions // period)
        return torch.from_numpy(scales[:, None]).float().to(self.device)

    def rope_cos_sin(
        self, batch: Batch, frequencies: NDArray[np.float64], magnitude: float, ratio: int = 1
    ) -> Tensor:
        angles = torch.from_numpy(np.outer(batch.positions // ratio * ratio, frequencies))
        cos_sin = magnitude * torch.stack([angles.cos(), angles.sin()], dim=-1)
        return cos_sin.flatten(1).float().to(self.device)

    def project(self, x: Tensor, norm: Norm | None, linears: Sequence[Linear[QuantizedMatrix]]) -> Tensor:
        normed = _normalize(x, norm) if norm else x
        return torch.cat([_apply(linear, normed) for linear in linears], dim=1)

    def project_heads(self, x: Tensor, stack: QuantizedMatrix) -> Tensor:
        return torch.cat([_apply(Linear(stack), x[:, head], head) for head in range(x.shape[1])], dim=1)

    def project_onto(
        self, residual: Tensor, x: Tensor, linear: Linear[QuantizedMatrix], post_norm: Norm | None = None
    ) -> None:
        product = _apply(linear, x)
        residual += _normalize(product, post_norm) if post_norm else product

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        cache: LayerCache | None,
        batch: Batch,
        attention: Attention,
    ) -> None:
        _normalize_and_rotate(_queries(qkv, attention), attention.query_norm, cos_sin, attention)
        if cache is not None:
            keys, values = _keys_and_values(qkv, attention)
            _normalize_and_rotate(keys, attention.key_norm, cos_sin, attention)
            cache.store(batch, keys, values)

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
        queries = _queries(qkv, attention).unflatten(1, (attention.kv.heads, -1))
        batch, results = batch.for_group(cache.group), []
        for row, length, position, first_page in batch.chunks.tolist():
            end = position + length
            start = max(0, position + 1 - attention.window) if attention.window else 0
            table = batch.pages[first_page + start // PAGE_TOKENS : first_page + pages_for(end)]
            loaded = cache.load(torch.from_numpy(table).to(self.device))
            keys, values = (part[start % PAGE_TOKENS :][: end - start] for part in loaded)
            seen_at = torch.arange(start, end, device=self.device)
            chunk = max(1, _CHUNK_VALUES // (end * attention.heads))
            for some, at in zip(
                queries[row : row + length].split(chunk), seen_at[-length:].split(chunk), strict=True
            ):
                weights = _attention_weights(
                    torch.einsum("qhgd,khd->hgqk", some, keys), at[:, None] - seen_at, attention
                )
                results.append(torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1))
            del loaded, keys, values  # the workspace has room for one sequence's
        return torch.cat(results)

    def recur(
        self,
        channels: Tensor,
        decay: Tensor,
        beta: Tensor | None,
        cache: StateCache,
        batch: Batch,
        recurrence: Recurrence,
    ) -> Tensor:
        return recur(
            torch.cat([channels, decay, *([] if beta is None else [beta])], 1), cache, batch, recurrence
        )

    def gate(self, x: Tensor, norm: Norm | None, mlp: FeedForward[QuantizedMatrix]) -> Tensor:
        return _gate(mlp, _normalize(x, norm) if norm else x)

    def route(self, logits: Tensor, routing: ExpertRouting, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        scores = _SCORINGS[routing.scoring](logits)
        merits = scores if bias is None else scores + bias
        if routing.groups > 1:
            grouped = merits.unflatten(1, (routing.groups, -1))
            losers = _best_first(grouped.topk(routing.group_best).values.sum(-1))[:, routing.groups_used :]
            lost = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter_(1, losers, True)
            merits = grouped.masked_fill(lost[..., None], -torch.inf).flatten(1)
        chosen = _best_first(merits)[:, : routing.used]
        return chosen.int(), _expert_weights(scores.gather(1, chosen), routing)

    def route_by_token(
        self, logits: Tensor, routing: ExpertRouting, table: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        if batch.tokens is None:
            raise ValueError("a step lacks the token ids that these layers need")
        if batch.tokens.max() >= len(table):  # on a GPU, a bad index would poison the whole process
            raise ValueError("a token is outside the vocabulary")
        chosen, factors = table[torch.as_tensor(batch.tokens, device=self.device)].unbind(1)
        scores = _SCORINGS[routing.scoring](logits).gather(1, chosen.long())
        return chosen.int(), _expert_weights(scores * factors, routing)

    def add_experts(
        self,
        residual: Tensor,
        x: Tensor,
        norm: Norm | None,
        experts: FeedForward[QuantizedMatrix],
        chosen: Tensor,
        weights: Tensor,
    ) -> None:
        normed = _normalize(x, norm) if norm else x.clone()
        for expert in chosen.unique().tolist():
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            outputs = _apply(experts.down, _gate(experts, normed[tokens], expert), expert)
            residual[tokens] += weights[tokens, ranks, None] * outputs

    def soft_cap(self, x: Tensor, cap: float) -> None:
        x.div_(cap).tanh_().mul_(cap)

    def scratch_rows(self, name: str, rows: int, columns: int) -> Tensor:
        return torch.empty(rows, columns, device=self.device)

    def copy(self, source: Tensor, target: Tensor) -> None:
        target.copy_(source)

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        out.copy_(functional.rms_norm(x, x.shape[2:], None, norm.epsilon) * norm.weight.view(-1, x.shape[2]))

    def multiply(self, x: Tensor, factors: Tensor, gating: Gating = Gating.IDENTITY) -> None:
        x.mul_(_GATINGS[gating](factors))

    def add(self, x: Tensor, addend: Tensor) -> None:
        x.add_(addend)

    def zero(self, x: Tensor) -> None:
        x.zero_()

    def encode(self, x: Tensor, kind: WireType) -> Tensor:
        if kind == "f16":
            exponents = x.abs().amax(1, keepdim=True).view(torch.int32) >> 23
            scales = ((exponents - 14).clamp_(min=127) << 23).view(torch.float32)
            return torch.cat([scales.view(torch.uint8), (x / scales).half().view(torch.uint8)], dim=1)
        if kind == "q8_0":
            x = functional.pad(x, (0, -x.shape[1] % Q8_VALUES))
        return quantize(x, TensorType[kind.upper()])

    def decode(self, data: Tensor, kind: WireType, out: Tensor) -> None:
        if kind == "f16":
            scales, halves = (part.flatten().clone() for part in data.tensor_split([4], dim=1))
            out.copy_(halves.view(torch.float16).view_as(out)).mul_(scales.view(torch.float32)[:, None])
        else:
            out.copy_(dequantize(data, TensorType[kind.upper()])[:, : out.shape[1]])


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.epsilon)


def _apply(linear: Linear[QuantizedMatrix], x: Tensor, index: int = 0) -> Tensor:
    """Returns `x` times the matrix and its scale, plus the bias. `index` picks one matrix of a stack."""
    info = linear.matrix.info
    rows = slice(index * info.shape[-2], (index + 1) * info.shape[-2])
    chunks = linear.matrix.rows[rows].split(max(1, _CHUNK_VALUES // info.columns))
    product = torch.cat([x @ dequantize(chunk, info.type).T for chunk in chunks], dim=1)
    if linear.scale is not None:
        product *= linear.scale[index]
    return product if linear.bias is None else product.add_(linear.bias[rows])


def _gate(mlp: FeedForward[QuantizedMatrix], x: Tensor, index: int = 0) -> Tensor:
    up = _apply(mlp.up, x, index)
    gate = _apply(mlp.gate, x, index) if mlp.gate else up
    gate_limit, up_limit = mlp.limits
    match mlp.activation:
        case Activation.SILU:
            return functional.silu(gate).mul_(up)
        case Activation.GELU:
            return functional.gelu(gate, approximate="tanh").mul_(up)
        case Activation.CLAMPED:
            gate.clamp_(max=7)
            return (1.702 * gate).sigmoid_().mul_(gate).mul_(up.clamp_(-7, 7).add_(1))
        case Activation.RELU_SQUARED:
            return up.relu_().square_()
        case Activation.CLAMPED_SILU:
            return functional.silu(gate.clamp_(max=gate_limit)).mul_(up.clamp_(-up_limit, up_limit))
        case Activation.SITU:
            if up_limit:
                up.div_(up_limit).tanh_().mul_(up_limit)
            return gate.sigmoid().mul_(gate.div_(gate_limit).tanh_().mul_(gate_limit)).mul_(up)


def _expert_weights(scores: Tensor, routing: ExpertRouting) -> Tensor:
    """Turns the chosen experts' scores into their weights."""
    if routing.normalize:
        scores = scores / (scores.sum(-1, keepdim=True) + 1e-20)
    return scores * routing.scale


def _queries(qkv: Tensor, attention: Attention) -> Tensor:
    """Returns a view of the queries, as [token, head, dimension]."""
    return torch.unflatten(qkv[:, : attention.heads * attention.kv.key_size], 1, (attention.heads, -1))


def _keys_and_values(qkv: Tensor, attention: Attention) -> tuple[Tensor, Tensor | None]:
    """Returns views like that of the queries. A latent cache has no values."""
    kv = attention.kv
    first_key, first_value = attention.heads * kv.key_size, (attention.heads + kv.heads) * kv.key_size
    _, keys, values = qkv.tensor_split((first_key, first_value), dim=1)
    return keys.unflatten(1, (kv.heads, -1)), None if kv.latent else values.unflatten(1, (kv.heads, -1))


def _normalize_and_rotate(
    heads: Tensor, norm: Norm | None, cos_sin: Tensor | None, attention: Attention
) -> None:
    if norm:
        normed = heads[..., : len(norm.weight)]
        normed.copy_(_normalize(normed, norm))
    if cos_sin is not None:
        cos, sin = cos_sin[:, None, 0::2], cos_sin[:, None, 1::2]
        rotated = heads.narrow(-1, attention.rotate_from, cos_sin.shape[1])
        x, y = rotated.chunk(2, -1) if attention.rotate_halves else (rotated[..., 0::2], rotated[..., 1::2])
        x[:], y[:] = x * cos - y * sin, x * sin + y * cos


def _attention_weights(scores: Tensor, distances: Tensor, attention: Attention) -> Tensor:
    """Turns the products, which are [key head, query head, query, key], into softmax weights."""
    scores.mul_(attention.scale)
    if attention.cap:
        scores.div_(attention.cap).tanh_().mul_(attention.cap)
    unseen = distances < 0
    if attention.window:
        unseen |= distances >= attention.window
    scores.masked_fill_(unseen, -torch.inf)
    if attention.sinks is None:
        return scores.softmax(-1)
    sinks = attention.sinks.view(len(scores), -1, 1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]


def _best_first(values: Tensor) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)
