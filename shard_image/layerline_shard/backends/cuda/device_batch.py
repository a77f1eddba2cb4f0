"""A batch as the kernels read it. Everything that changes between steps is in one table on the device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.plan import MAX_STEP_CHUNKS, PAGE_TOKENS, pages_for
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.device_copies import to_device

# A tile is a run of consecutive rows of one chunk, which attend together.
SHORT_STEP_ROWS = MAX_STEP_CHUNKS
SHORT_TILE_ROWS, LONG_TILE_ROWS = 4, 64
_TILE_FIELDS = 4
STATE_FIELDS = 6


class Paging(NamedTuple):
    """Where a step's rows are in one cache group's pages. Padding has slot -1 and no tile."""

    slots: Tensor  # each row's page times PAGE_TOKENS, plus its place in the page
    # Each tile has its first row, its length, its position, and its chunk's first entry in `page_table`.
    tiles: Tensor
    page_table: Tensor
    row_tables: Tensor  # each row's first entry in `page_table`, or -1 for padding


@dataclass(frozen=True)
class DeviceBatch(Batch):
    """A `Batch` with its table on the device. `rows` includes padding."""

    row_positions: Tensor
    row_tokens: Tensor | None
    # Each chunk has its first row, its length and its row of `Batch.states`. Padding has length 0.
    state_chunks: Tensor | None
    paging: dict[CacheGroup, Paging]
    device_rows: dict[str, Tensor]  # A short step has its `host_rows` here.


class BatchTable:
    """All that the kernels read of a batch, padded to `rows`, as the single array `values`.

    A short step has room for a tile and a chunk per row, and the pages come last. So short steps with the
    same `layout` have each part at the same offset, and can share a graph.
    """

    def __init__(self, batch: Batch, rows: int) -> None:
        self._batch, self._rows = batch, rows
        short, parts = rows <= SHORT_STEP_ROWS, {}
        if batch.tokens is not None:
            parts["tokens"] = _padded(batch.tokens, rows, np.int64).view(np.int32)  # first, to be aligned
        for name, own in batch.host_rows.items() if short else ():  # A graph must find these here.
            parts[name] = _padded(own.view(np.int32), rows * own.shape[1])
        parts["positions"] = _padded(batch.positions, rows)
        if batch.states is not None:
            chunks = np.hstack([batch.chunks[:, :2], batch.states])
            parts["states"] = _padded(chunks, STATE_FIELDS * (rows if short else len(chunks)))
        tiles = _tiles(batch, tile_rows(rows))
        room = _TILE_FIELDS * (rows if short else len(tiles))
        parts["slots"], parts["tiles"] = _slots(batch, rows), _padded(tiles, room)
        row_tables = np.repeat(batch.chunks[:, 3], batch.chunks[:, 1])
        parts["row_tables"] = _padded(row_tables, rows, padding=-1)
        if batch.window_pages is not None:
            parts["window_row_tables"] = _padded(row_tables + len(batch.pages), rows, padding=-1)
            tiles[:, -1] += len(batch.pages)  # the windows' page tables follow the others
            parts["window_slots"] = _slots(batch.for_group(CacheGroup.WINDOW), rows)
            parts["window_tiles"] = _padded(tiles, room)
        parts["pages"] = batch.pages if batch.window_pages is None else np.r_[batch.pages, batch.window_pages]
        self._sizes = {name: len(part) for name, part in parts.items()}
        self.layout = (rows, *parts)
        self.values = np.concatenate(list(parts.values()), dtype=np.int32)

    def view(self, held: Tensor) -> DeviceBatch:
        """Returns a batch of views into `held`, which is `values` on the device."""
        batch = self._batch
        parts = dict(zip(self._sizes, held.split(list(self._sizes.values())), strict=True))
        full = window = Paging(
            parts["slots"], parts["tiles"].view(-1, _TILE_FIELDS), parts["pages"], parts["row_tables"]
        )
        if batch.window_pages is not None:
            tiles = parts["window_tiles"].view_as(full.tiles)
            window = Paging(parts["window_slots"], tiles, parts["pages"], parts["window_row_tables"])
        return DeviceBatch(
            batch.chunks,
            batch.pages,
            self._rows,
            batch.context,
            host_rows=batch.host_rows,
            device_rows={name: parts[name].view(torch.float32) for name in batch.host_rows if name in parts},
            row_positions=parts["positions"],
            row_tokens=None if batch.tokens is None else parts["tokens"].view(torch.int64),
            state_chunks=None if batch.states is None else parts["states"].view(-1, STATE_FIELDS),
            paging={CacheGroup.FULL: full, CacheGroup.WINDOW: window},
        )


def tile_rows(rows: int) -> int:
    """Returns the most rows that a tile has in a step of `rows` rows."""
    return SHORT_TILE_ROWS if rows <= SHORT_STEP_ROWS else LONG_TILE_ROWS


def to_device_batch(batch: Batch, device: torch.device) -> DeviceBatch:
    if isinstance(batch, DeviceBatch):
        return batch
    table = BatchTable(batch, batch.rows)
    return table.view(to_device(table.values, device))


def blank_batch(rows: int, device: torch.device) -> DeviceBatch:
    """Returns a batch of one chunk, for launches that only compile their kernels."""
    chunks, pages = np.array([[0, rows, 0, 0]], np.int32), np.zeros(pages_for(rows), np.int32)
    return to_device_batch(Batch(chunks, pages, rows, 0), device)


def _tiles(batch: Batch, size: int) -> NDArray[np.int32]:
    tiles = [
        (row + done, min(size, length - done), position + done, first_page)
        for row, length, position, first_page in batch.chunks.tolist()
        for done in range(0, length, size)
    ]
    return np.array(tiles, np.int32)


def _slots(batch: Batch, rows: int) -> NDArray[np.int32]:
    return _padded(batch.row_pages * PAGE_TOKENS + batch.positions % PAGE_TOKENS, rows, padding=-1)


def _padded(values: NDArray[Any], size: int, dtype: type = np.int32, padding: int = 0) -> NDArray[Any]:
    """Returns `values` flattened, with `padding` after them up to `size`."""
    padded: NDArray[Any] = np.full(size, padding, dtype)
    padded[: values.size] = values.ravel()
    return padded
