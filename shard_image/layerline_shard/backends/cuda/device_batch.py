"""A batch as the kernels read it. Everything that changes between steps is in one table on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.protocol.plan import MAX_STEP_CHUNKS, PAGE_TOKENS
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.device_copies import to_device

# A tile is a run of consecutive rows of one chunk, which attend together.
SHORT_STEP_ROWS = MAX_STEP_CHUNKS
SHORT_TILE_ROWS, LONG_TILE_ROWS = 4, 64
_TILE_FIELDS = 4


@dataclass(frozen=True)
class DeviceBatch(Batch):
    """A `Batch` with its table on the device. `rows` includes padding, which has no tile and slot -1."""

    row_positions: Tensor
    slots: Tensor  # each row's page times PAGE_TOKENS, plus its place in the page
    # Each tile has its first row, its length, its position, and its chunk's first entry in `page_table`.
    tiles: Tensor
    page_table: Tensor


def tile_rows(rows: int) -> int:
    """Returns the most rows that a tile has in a step of `rows` rows."""
    return SHORT_TILE_ROWS if rows <= SHORT_STEP_ROWS else LONG_TILE_ROWS


def table_of(batch: Batch, rows: int) -> NDArray[np.int32]:
    """Returns the batch's positions, slots, tiles and pages as one array, padded to `rows`.

    A short step has room for a tile per row, so that the offsets in its table depend only on `rows`.
    """
    size, positions = tile_rows(rows), batch.positions
    tiles = [
        (row + done, min(size, length - done), position + done, first_page)
        for row, length, position, first_page in batch.chunks.tolist()
        for done in range(0, length, size)
    ]
    room = rows if rows <= SHORT_STEP_ROWS else len(tiles)
    table = np.zeros(2 * rows + _TILE_FIELDS * room + len(batch.pages), np.int32)
    table[: batch.rows] = positions
    table[rows : 2 * rows] = -1
    table[rows : rows + batch.rows] = batch.row_pages * PAGE_TOKENS + positions % PAGE_TOKENS
    table[2 * rows : 2 * rows + _TILE_FIELDS * len(tiles)] = np.ravel(tiles)
    table[-len(batch.pages) :] = batch.pages
    return table


def view_table(batch: Batch, rows: int, table: Tensor) -> DeviceBatch:
    """Returns a batch of views into `table`, which is the result of `table_of` on the device."""
    positions, slots, tiles, pages = table.tensor_split((rows, 2 * rows, len(table) - len(batch.pages)))
    tiles = tiles.view(-1, _TILE_FIELDS)
    return DeviceBatch(batch.chunks, batch.pages, rows, batch.context, positions, slots, tiles, pages)


def to_device_batch(batch: Batch, device: torch.device) -> DeviceBatch:
    if isinstance(batch, DeviceBatch):
        return batch
    return view_table(batch, batch.rows, to_device(table_of(batch, batch.rows), device))
