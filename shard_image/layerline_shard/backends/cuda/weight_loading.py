"""Loads a matrix onto the GPU a few rows at a time, so that the host never holds all of it."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from layerline.models.gguf_header import TensorInfo
from layerline_shard.backends.cuda.launcher import ceil_div
from layerline_shard.backends.cuda.weight_layouts import (
    ELEMENTS,
    GROUP_COLUMNS,
    LAYOUTS,
    PANEL_ROWS,
    Matrix,
)
from layerline_shard.backends.cuda.weight_repacking import repacked
from layerline_shard.backends.device_copies import on_side_stream, to_device, wait_for
from layerline_shard.backends.interface import FileRows

# Repacking needs several temporary bytes for each value, which layerline.planner.memory_model allows for.
_VALUES_AT_ONCE = 1 << 23


def load_matrix(info: TensorInfo, rows: FileRows, device: torch.device) -> Matrix:
    layout, groups = LAYOUTS[info.type.name], ceil_div(info.columns, GROUP_COLUMNS)
    block = layout.block_size * (PANEL_ROWS if layout.element else 1)
    shape = ceil_div(info.rows, PANEL_ROWS), groups // layout.block_groups * block
    words = torch.empty(shape, dtype=ELEMENTS.get(info.type.name, torch.int32), device=device)
    held, loaded = words.view(torch.uint8), 0
    with on_side_stream(device):
        for some in _whole_panels(info, rows):
            # Wait for the previous rows, which were being copied and repacked while these were fetched.
            wait_for(device)
            count = len(some) // PANEL_ROWS
            held[loaded : loaded + count] = repacked(to_device(some, device), info.type)
            loaded += count
    each = info.shape[-2]
    return Matrix(layout, words, info.rows // each, each, info.columns)


def _whole_panels(info: TensorInfo, rows: FileRows) -> Iterator[NDArray[np.uint8]]:
    """Regroups `rows` into whole panels, through one reused buffer. The last is padded with zeros."""
    panels = min(ceil_div(info.rows, PANEL_ROWS), ceil_div(_VALUES_AT_ONCE, PANEL_ROWS * info.columns))
    buffer, filled = np.empty((panels * PANEL_ROWS, info.row_bytes), np.uint8), 0
    for some in rows:
        while count := min(len(some), len(buffer) - filled):
            buffer[filled : filled + count] = some[:count]
            some, filled = some[count:], (filled + count) % len(buffer)
            if not filled:
                yield buffer
    if filled:
        buffer[filled:] = 0
        yield buffer[: ceil_div(filled, PANEL_ROWS) * PANEL_ROWS]
