"""Launches the kernels of a recurrent layer, whose tiles depend on nothing but its shape."""

from typing import NamedTuple

import torch
from torch import Tensor

from layerline.models.features import StateRule, StateShape
from layerline.protocol.plan import MAX_PENDING_TOKENS
from layerline_shard.backends.cuda.device_batch import STATE_FIELDS
from layerline_shard.backends.cuda.kernels import recurrence as kernels
from layerline_shard.backends.cuda.launcher import Launcher, ceil_div, next_power_of_two
from layerline_shard.backends.interface import Recurrence
from layerline_shard.backends.state_layout import StateCache

_CONVOLVED_TOKENS, _CONVOLVED_COLUMNS = 8, 128
_STATE_TILE_VALUES = 1024  # how much of a state one warp keeps in its registers


class StateFormat(NamedTuple):
    """A `StateShape` as the kernels read it, with the first column of each part of a token's row."""

    rule: int
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    conv_width: int
    first_query: int
    first_key: int
    first_value: int
    first_decay: int
    first_beta: int
    row_width: int
    slot_values: int


def recur(
    launch: Launcher,
    channels: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    cache: StateCache,
    chunks: Tensor,
    recurrence: Recurrence,
) -> Tensor:
    """Runs `Backend.recur`, where `chunks` is `DeviceBatch.state_chunks`."""
    shape, rows = recurrence.shape, len(channels)
    beta = decay[:, :0] if beta is None else beta
    # On a GPU a wrong shape would go unnoticed, or end the process.
    widths = shape.conv_channels, shape.decay_width, shape.beta_width
    if cache.shape != shape or [x.shape for x in (channels, decay, beta)] != [(rows, n) for n in widths]:
        raise ValueError("the inputs or the cache do not match the recurrence")
    activated = launch.empty(rows + MAX_PENDING_TOKENS * len(chunks), shape.row_width)
    launch(
        kernels.convolve,
        (len(chunks), ceil_div(shape.row_width, _CONVOLVED_COLUMNS)),
        *(argument for x in (channels, decay, beta) for argument in (x, x.stride(0))),
        chunks,
        cache.history,
        recurrence.conv.contiguous(),
        *launch.optional(recurrence.conv_bias),
        recurrence.decay_bias,
        int(bool(recurrence.decay_floor)),
        activated,
        TOKENS=_CONVOLVED_TOKENS,
        COLUMNS=_CONVOLVED_COLUMNS,
        HISTORY=next_power_of_two(shape.history_rows),
        SHAPE=_state_format(shape),
    )
    keys = next_power_of_two(shape.key_size)
    values = min(next_power_of_two(shape.value_size), ceil_div(_STATE_TILE_VALUES, keys))
    out = launch.empty(rows, shape.heads * shape.value_size)
    launch(
        kernels.advance_state,
        (len(chunks), shape.heads, ceil_div(shape.value_size, values)),
        activated,
        chunks,
        cache.state,
        recurrence.decay_rate,
        float(recurrence.decay_floor),
        launch.optional(recurrence.skip)[0],
        float(recurrence.epsilon),
        int(recurrence.tiled),
        out,
        KEYS=keys,
        VALUES=values,
        num_warps=1,  # so that no token's sums wait at a barrier
        SHAPE=_state_format(shape),
    )
    return out


def compile_recurrence(launch: Launcher, cache: StateCache, recurrence: Recurrence) -> None:
    shape, chunks = recurrence.shape, launch.empty(1, STATE_FIELDS, dtype=torch.int32)
    channels, decay, beta = (
        launch.empty(1, width) for width in (shape.conv_channels, shape.decay_width, shape.beta_width)
    )
    recur(launch.compiling(), channels, decay, beta, cache, chunks, recurrence)


def _state_format(shape: StateShape) -> StateFormat:
    keys, values = shape.key_heads * shape.key_size, shape.heads * shape.value_size
    query, key, value = (values + keys, values, 0) if shape.rule is StateRule.MAMBA2 else (0, keys, 2 * keys)
    return StateFormat(
        int(shape.rule),
        shape.heads,
        shape.key_heads,
        shape.key_size,
        shape.value_size,
        shape.conv_width,
        first_query=query,
        first_key=key,
        first_value=value,
        first_decay=shape.conv_channels,
        first_beta=shape.conv_channels + shape.decay_width,
        row_width=shape.row_width,
        slot_values=shape.slot_bytes // torch.float32.itemsize,
    )
