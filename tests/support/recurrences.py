"""Random recurrent layers, and their results in float64 arithmetic."""

from dataclasses import replace

import numpy as np
import torch

from layerline.models.features import StateRule
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk, StateSlots
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.interface import Recurrence
from layerline_shard.backends.state_layout import StateCache
from support.ops import on, sigmoid

EPSILON = 1e-3  # large enough to show in the results


def random_recurrence(ops, shape, tiled=False):
    """Returns the same weights for every backend. Only Mamba-2 has a convolution's bias and a skip."""
    rng, mamba = np.random.default_rng(0), shape.rule is StateRule.MAMBA2
    return Recurrence(
        shape,
        conv=on(ops, rng.normal(size=(shape.conv_width, shape.conv_channels))),
        conv_bias=on(ops, rng.normal(size=shape.conv_channels)) if mamba else None,
        decay_bias=on(ops, rng.normal(size=shape.decay_width)),
        decay_rate=on(ops, -np.geomspace(0.02, 3, shape.heads)),  # some heads remember for long
        skip=on(ops, rng.normal(size=shape.heads)) if mamba else None,
        tiled=tiled,
    )


def state_chunk(position, length, source=0, target=0, *, applied=0, pending=0):
    return SequenceChunk(
        position=position,
        length=length,
        pages=[0] * pages_for(position + length),
        draft_tokens=[0] * pending,
        state=StateSlots(source=source, target=target, position=position - applied),
    )


class RecurrentLayer:
    """A recurrence's weights, its slots and one sequence's inputs on the backend `ops`."""

    def __init__(self, ops, shape, tokens, *, tiled=False, slots=6):
        self.ops, self.shape = ops, shape
        self.recurrence = replace(random_recurrence(ops, shape, tiled), epsilon=EPSILON)
        self.cache = StateCache(shape, ModelOptions(), slots, ops.device)
        self.cache.tensor.fill_(0xFF)  # NaN, so that reading what was never written shows
        self.rows = np.random.default_rng(8).normal(0, 1.5, (tokens, shape.row_width)).astype(np.float32)

    def step(self, chunks, rows=None):
        """Runs a batch on `rows`, or on the sequence's rows at the chunks' positions."""
        batch, shape = batch_of(chunks), self.shape
        rows = self.rows[batch.positions] if rows is None else rows
        wide = on(self.ops, np.pad(rows, [(0, 0), (3, 2)], constant_values=np.nan))
        _, channels, decay, beta, _ = wide.split(
            [3, shape.conv_channels, shape.decay_width, shape.beta_width, 2], dim=1
        )
        beta = beta if shape.beta_width else None
        return self.ops.recur(channels, decay, beta, self.cache, batch, self.recurrence).cpu().clone()

    def held(self, slot):
        """Returns the slot's state and its convolution's history, as one vector."""
        history = self.cache.history[slot, : self.shape.conv_width - 1]
        return torch.cat([self.cache.state[slot].flatten(), history.flatten()]).cpu()

    def expected(self):
        """Returns the results for the whole sequence and its last state, by the papers' matrix forms."""
        shape, (decay_bias, rate, skip) = self.shape, self._weights("decay_bias", "decay_rate", "skip")
        rows = self.rows.astype(np.float64)
        channels, decay, beta = np.split(rows, np.cumsum([shape.conv_channels, shape.decay_width]), axis=1)
        queries, keys, values = self._convolved(channels)
        decay = (decay + decay_bias).reshape(len(rows), shape.heads, -1)
        steps, floor = np.logaddexp(0, decay), self.recurrence.decay_floor
        kept = np.exp(floor * sigmoid(-rate[:, None] * decay) if floor else steps * rate[:, None])
        states = np.zeros((shape.heads, shape.key_size, shape.value_size))
        results = np.empty_like(values)
        for token, head in np.ndindex(len(rows), shape.heads):
            q, k, v, step = (part[token, head] for part in (queries, keys, values, steps))
            decayed = kept[token, head, :, None] * states[head]
            if shape.rule is StateRule.MAMBA2:
                states[head] = decayed + step * np.outer(k, v)
                results[token, head] = q @ states[head] + skip[head] * v
            else:
                q, k = (x / np.sqrt(x @ x + EPSILON) for x in (q, k))
                gain = sigmoid(beta[token, head])
                states[head] = (np.eye(len(k)) - gain * np.outer(k, k)) @ decayed + gain * np.outer(k, v)
                results[token, head] = q @ states[head] / np.sqrt(len(q))
        return results.reshape(len(rows), -1), states

    def _weights(self, *names):
        tensors = (getattr(self.recurrence, name) for name in names)
        return [None if one is None else one.cpu().double().numpy() for one in tensors]

    def _convolved(self, channels):
        """Returns the queries, keys and values, as [token, head, dimension]."""
        shape, (conv, bias), tokens = self.shape, self._weights("conv", "conv_bias"), len(channels)
        mixed = np.stack(
            [np.convolve(x, taps[::-1])[:tokens] for x, taps in zip(channels.T, conv.T, strict=True)], 1
        )
        mixed += 0 if bias is None else bias
        mixed *= sigmoid(mixed)
        size = shape.key_heads * shape.key_size
        if shape.rule is StateRule.MAMBA2:
            v, k, q = np.split(mixed, [-2 * size, -size], axis=1)
        else:
            q, k, v = np.split(mixed, [size, 2 * size], axis=1)
        q, k = (x.reshape(tokens, shape.key_heads, -1) for x in (q, k))
        group = shape.heads // shape.key_heads
        q, k = (
            np.tile(x, (1, group, 1)) if self.recurrence.tiled else x.repeat(group, axis=1) for x in (q, k)
        )
        return q, k, v.reshape(tokens, shape.heads, -1)
