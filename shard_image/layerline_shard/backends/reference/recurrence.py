"""The `recur` op in plain torch, a token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from layerline.models.features import StateRule
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import Recurrence
from layerline_shard.backends.state_layout import StateCache


def recur(inputs: Tensor, cache: StateCache, batch: Batch, recurrence: Recurrence) -> Tensor:
    """Runs `Backend.recur` on rows that have its three inputs side by side."""
    if batch.states is None:
        raise ValueError("a step lacks the slots of the recurrent state")
    behind, results = recurrence.shape.conv_width - 1, []
    for (row, length, _, _), slots in zip(batch.chunks.tolist(), batch.states.tolist(), strict=True):
        source, target, applied, pending = slots
        state, history = cache.state[source], cache.history[source, : behind + applied]
        if source < 0:
            state, history = torch.zeros_like(state), torch.zeros_like(history)
        rows = torch.cat([history, inputs[row : row + length]])
        committed = applied + length - pending
        for token in range(applied + length):
            state, result = _advance(state, rows[token : token + behind + 1], recurrence)
            if token >= applied:
                results.append(result.flatten())
            if token + 1 == committed:
                cache.state[target] = state
        cache.history[target, : behind + pending] = rows[committed:]
    return torch.stack(results)


def _advance(state: Tensor, rows: Tensor, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
    """Returns the state after the last of `rows`, which the convolution spans, and that token's result."""
    shape = recurrence.shape
    channels, decay, beta = rows.split([shape.conv_channels, shape.decay_width, shape.beta_width], dim=1)
    query, key, value = _convolve(channels, recurrence)
    decay, rate = (decay[-1] + recurrence.decay_bias).view(shape.heads, -1), recurrence.decay_rate[:, None]
    step, floor = functional.softplus(decay), recurrence.decay_floor
    state = state * (floor * (-rate * decay).sigmoid() if floor else step * rate).exp()[..., None]
    if shape.rule is StateRule.MAMBA2:
        assert recurrence.skip is not None
        state += key[..., None] * (step * value)[:, None]
        return state, _read(state, query) + recurrence.skip[:, None] * value
    query, key = (x * (x.square().sum(1, keepdim=True) + recurrence.epsilon).rsqrt() for x in (query, key))
    state += key[..., None] * (beta[-1].sigmoid()[:, None] * (value - _read(state, key)))[:, None]
    return state, _read(state, query) * shape.key_size**-0.5


def _convolve(channels: Tensor, recurrence: Recurrence) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the last token's query, key and value, each with a row for every head."""
    shape, mixed = recurrence.shape, (channels * recurrence.conv).sum(0)
    mixed = functional.silu(mixed if recurrence.conv_bias is None else mixed + recurrence.conv_bias)
    keys, values = shape.key_heads * shape.key_size, shape.heads * shape.value_size
    if shape.rule is StateRule.MAMBA2:
        value, key, query = mixed.split([values, keys, keys])
    else:
        query, key, value = mixed.split([keys, keys, values])
    heads = torch.arange(shape.heads, device=mixed.device)
    own = heads % shape.key_heads if recurrence.tiled else heads // (shape.heads // shape.key_heads)
    return query.view(-1, shape.key_size)[own], key.view(-1, shape.key_size)[own], value.view(shape.heads, -1)


def _read(state: Tensor, key: Tensor) -> Tensor:
    return torch.einsum("hk,hkv->hv", key, state)
