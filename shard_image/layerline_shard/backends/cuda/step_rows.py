"""Launches the kernels that start and end a pass."""

import torch
from torch import Tensor

from layerline.models.cache_spec import CacheGroup
from layerline_shard.backends.cuda.device_batch import DeviceBatch
from layerline_shard.backends.cuda.kernels import step_rows as kernels
from layerline_shard.backends.cuda.launcher import Launcher, ceil_div

_ROWS, _VALUES = 256, 2048  # for one program


def apply_slots(launch: Launcher, batch: DeviceBatch) -> None:
    """Enters the batch's pages in the device's slot tables, and fills in the tokens that it lacks."""
    if not (tables := batch.slot_tables):
        return
    grid = (ceil_div(batch.rows, _ROWS),)
    for group in (CacheGroup.FULL, CacheGroup.WINDOW)[: len(tables.pages)]:
        slots, _, page_table, row_tables = batch.paging[group]
        rows = batch.row_positions, slots, row_tables, batch.rows
        launch(kernels.enter_pages, grid, *rows, page_table, ROWS=_ROWS)
    if batch.row_tokens is not None:
        launch(kernels.feed_tokens, grid, batch.row_tokens, batch.rows, tables.last_tokens, ROWS=_ROWS)


def check_rows(launch: Launcher, x: Tensor, faults: Tensor, kept: Tensor | None = None) -> None:
    """Flags each row of `x` that is not finite in `faults`, and copies the rows to `kept`."""
    arguments = x, x.stride(0), x.shape[1], faults, *launch.optional(kept)
    launch(kernels.check_rows, (len(x),), *arguments, COLUMNS=_VALUES, num_warps=8)


def copy_rows(launch: Launcher, source: Tensor, target: Tensor) -> None:
    """Copies contiguous rows of floats or of bytes."""
    count = len(source.view(-1))
    launch(kernels.copy_values, (ceil_div(count, _VALUES),), source, count, target, VALUES=_VALUES)


def compile_step_rows(launch: Launcher) -> None:
    launch = launch.compiling()
    integers, floats, data = launch.no_integers, launch.empty(1, 1), launch.empty(1, 1, dtype=torch.uint8)
    launch(kernels.enter_pages, (1,), integers, integers, integers, 0, integers, ROWS=_ROWS)
    launch(kernels.feed_tokens, (1,), launch.empty(1, dtype=torch.int64), 0, integers, ROWS=_ROWS)
    check_rows(launch, floats, data)
    copy_rows(launch, floats, floats)
    copy_rows(launch, data, data)
