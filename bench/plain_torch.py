"""Llama in bf16 as one would write it in torch, with random weights, under CUDA graphs."""

import torch
from torch.nn import functional


class PlainLlama:
    """The baseline that the GPU kernels are compared with."""

    def __init__(self, sizes, device):
        layers, _, hidden, inner, self.heads, self.kv_heads, vocabulary = sizes
        self.device, self.size = device, hidden // self.heads
        qkv = (self.heads + 2 * self.kv_heads) * self.size
        shapes = [(qkv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)]
        self.layers = [[self._random(*shape) for shape in shapes] for _ in range(layers)]
        self.embedding, self.output = self._random(vocabulary, hidden), self._random(vocabulary, hidden)
        self.norm = self._random(hidden) + 1

    def _random(self, *shape):
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)

    def captured(self, clients, position, length):
        """A call that runs `length` tokens for each client, from `position` on."""
        tokens = torch.zeros(clients, length, dtype=torch.int64, device=self.device)
        caches = [self._random(2, clients, self.kv_heads, position + length, self.size) for _ in self.layers]
        angles = self._random(length, self.size)
        turns = angles.cos(), angles.sin()

        def step():
            return self._next_tokens(tokens, caches, turns, position)

        step()
        if self.device.type != "cuda":
            return step
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        return lambda inputs=step: graph.replay()  # the graph does not keep its inputs alive

    def _next_tokens(self, tokens, caches, turns, position):
        def normed(x):
            return functional.rms_norm(x, self.norm.shape, self.norm)

        def rotated(heads):
            first, second = heads.chunk(2, -1)
            return heads * turns[0] + torch.cat([-second, first], -1) * turns[1]

        x = self.embedding[tokens]
        for (qkv, output, gate_and_up, down), (keys, values) in zip(self.layers, caches, strict=True):
            heads = functional.linear(normed(x), qkv).unflatten(2, (-1, self.size)).transpose(1, 2)
            q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], 1)
            keys[:, :, position:], values[:, :, position:] = rotated(k), v
            mixed = functional.scaled_dot_product_attention(
                rotated(q), keys, values, is_causal=not position, enable_gqa=True
            )
            x = x + functional.linear(mixed.transpose(1, 2).flatten(2), output)
            gate, up = functional.linear(normed(x), gate_and_up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        return functional.linear(normed(x[:, -1]), self.output).argmax(-1)
