"""The llama architecture, over the fused ops."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from layerline.architecture import OUTPUT_NORM, ROPE_FACTORS, Architecture
from layerline_shard.backends import Backend
from layerline_shard.batch import Batch
from layerline_shard.weights import Weights


class Layer(nn.Module):
    def __init__(self, model: Architecture, index: int, weights: Weights, ops: Backend[Any]) -> None:
        super().__init__()
        tensors = model.layer_tensors(index)
        self.ops = ops
        self.epsilon = model.norm_epsilon
        self.scale = model.head_size**-0.5
        self.attention_norm = weights.vector(tensors["attn_norm"])
        self.qkv = [weights.matrix(tensors[role]) for role in ("attn_q", "attn_k", "attn_v")]
        self.attention_output = weights.matrix(tensors["attn_output"])
        self.ffn_norm = weights.vector(tensors["ffn_norm"])
        self.gate = weights.matrix(tensors["ffn_gate"])
        self.up = weights.matrix(tensors["ffn_up"])
        self.down = weights.matrix(tensors["ffn_down"])

    def forward(self, x: Tensor, turns: Tensor, cache: Tensor, batch: Batch) -> None:
        """Updates the residual stream `x` in place."""
        ops = self.ops
        qkv = ops.norm_project(x, self.attention_norm, self.epsilon, self.qkv)
        ops.rotate_and_store(qkv, turns, cache, batch)
        ops.project_onto(x, ops.attend(qkv, cache, batch, self.scale), self.attention_output)
        ops.project_onto(x, ops.norm_gate(x, self.ffn_norm, self.epsilon, self.gate, self.up), self.down)


class Head(nn.Module):
    def __init__(self, model: Architecture, output: Any, weights: Weights, ops: Backend[Any]) -> None:
        super().__init__()
        self.ops = ops
        self.epsilon = model.norm_epsilon
        self.norm = weights.vector(model.tensors[OUTPUT_NORM])
        self.output = output

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.norm_project(x, self.norm, self.epsilon, [self.output])


def rope_frequencies(model: Architecture, weights: Weights) -> NDArray[np.float64]:
    exponents = np.arange(0, model.head_size, 2) / model.head_size
    frequencies: NDArray[np.float64] = model.rope_base**-exponents / model.rope_scale
    if ROPE_FACTORS in model.tensors:
        frequencies /= weights.vector(model.tensors[ROPE_FACTORS]).cpu().numpy()
    return frequencies
