"""A batch as the kernels read it. Everything that changes between steps is in one table on the device."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.device_copies import to_device

_CHUNK_FIELDS = 4
STATE_FIELDS = 6


class Paging(NamedTuple):
    """Where a step's rows are in one cache group's pages. Padding has slot -1 and no chunk."""

    slots: Tensor  # each row's page times PAGE_TOKENS, plus its place in the page
    # Each chunk has its first row, its length, its position, and its first entry in `page_table`.
    chunks: Tensor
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
    device_rows: dict[str, Tensor]  # A graph's step has its `host_rows` here.


class TableLayout(NamedTuple):
    """All that decides where each part of a `BatchTable` is. Steps with the same layout can share a graph."""

    rows: int
    chunks: int
    state_chunks: int
    has_tokens: bool
    has_windows: bool
    in_slots: bool  # Otherwise the page tables follow the last part.
    host_rows: tuple[tuple[str, int], ...]  # their names and widths


class BatchTable:
    """All that the kernels read of a batch, padded to `rows`, as the single array `values`.

    A table for a graph has room for a chunk per row, and has the batch's host rows too.
    """

    def __init__(self, batch: Batch, rows: int, *, for_graph: bool = False) -> None:
        self._batch, chunks = batch, batch.chunks
        host_rows = batch.host_rows if for_graph else {}
        self.layout = TableLayout(
            rows,
            rows if for_graph else len(chunks),
            0 if batch.states is None else rows if for_graph else len(batch.chunks),
            batch.tokens is not None,
            batch.window_pages is not None,
            batch.slot_tables is not None,
            tuple((name, own.shape[1]) for name, own in host_rows.items()),
        )
        self._places, blank = _places_in(self.layout)
        pages = [own for own in (batch.pages, batch.window_pages) if own is not None]
        self.values = blank.copy() if batch.slot_tables else np.concatenate([blank, *pages])
        if batch.tokens is not None:
            self._put("tokens", batch.tokens.view(np.int32))
        for name, own in host_rows.items():
            self._put(name, own.view(np.int32).ravel())
        self._put("positions", batch.positions)
        if batch.states is not None:
            self._put("states", np.hstack([batch.chunks[:, :2], batch.states]).ravel())
        offsets, row_tables = batch.positions % PAGE_TOKENS, batch.for_each_row(batch.chunks[:, 3])
        self._put("slots", batch.row_pages * PAGE_TOKENS + offsets)
        self._put("chunks", chunks.ravel())
        self._put("row_tables", row_tables)
        if batch.window_pages is not None:
            first = len(batch.pages)  # The windows' page tables follow the others.
            self._put("window_slots", batch.for_group(CacheGroup.WINDOW).row_pages * PAGE_TOKENS + offsets)
            self._put("window_chunks", (chunks + np.array([0, 0, 0, first])).ravel())
            self._put("window_row_tables", row_tables + first)

    def view(self, held: Tensor) -> DeviceBatch:
        """Returns a batch of views into `held`, which is `values` on the device."""
        batch, layout = self._batch, self.layout
        parts = {name: held[place] for name, place in self._places.items()}
        pages = batch.slot_tables.on_device() if batch.slot_tables else parts["pages"]
        full = window = Paging(
            parts["slots"], parts["chunks"].view(-1, _CHUNK_FIELDS), pages, parts["row_tables"]
        )
        if layout.has_windows:
            chunks = parts["window_chunks"].view_as(full.chunks)
            window = Paging(parts["window_slots"], chunks, pages, parts["window_row_tables"])
        return DeviceBatch(
            batch.chunks,
            batch.pages,
            layout.rows,
            batch.context,
            host_rows=batch.host_rows,
            slot_tables=batch.slot_tables,
            device_rows={name: parts[name].view(torch.float32) for name, _ in layout.host_rows},
            row_positions=parts["positions"],
            row_tokens=parts["tokens"].view(torch.int64) if layout.has_tokens else None,
            state_chunks=parts["states"].view(-1, STATE_FIELDS) if layout.state_chunks else None,
            paging={CacheGroup.FULL: full, CacheGroup.WINDOW: window},
        )

    def _put(self, name: str, values: NDArray[np.integer]) -> None:
        start = self._places[name].start
        self.values[start : start + len(values)] = values


@lru_cache(maxsize=64)
def _places_in(layout: TableLayout) -> tuple[dict[str, slice], NDArray[np.int32]]:
    """Returns where each part is, and a table that has only padding."""
    rows = layout.rows
    # These are each part's size and padding. The tokens come first, to be aligned.
    parts = {"tokens": (2 * rows * layout.has_tokens, 0)}
    parts |= {name: (rows * width, 0) for name, width in layout.host_rows}
    parts |= {"positions": (rows, 0), "states": (STATE_FIELDS * layout.state_chunks, 0)}
    for group in ("", "window_")[: 1 + layout.has_windows]:
        parts[f"{group}slots"] = parts[f"{group}row_tables"] = rows, -1
        parts[f"{group}chunks"] = _CHUNK_FIELDS * layout.chunks, 0
    places, end = {}, 0
    for name, (size, _) in parts.items():
        places[name], end = slice(end, end + size), end + size
    sizes, paddings = zip(*parts.values(), strict=True)
    return places | {"pages": slice(end, None)}, np.repeat(np.array(paddings, np.int32), sizes)


def to_device_batch(batch: Batch, device: torch.device) -> DeviceBatch:
    if isinstance(batch, DeviceBatch):
        return batch
    assert not batch.slot_tables, "only the backend's `upload` keeps the device's tables right"
    table = BatchTable(batch, batch.rows)
    return table.view(to_device(table.values, device))


def blank_batch(rows: int, device: torch.device) -> DeviceBatch:
    """Returns a batch of one chunk, for launches that only compile their kernels."""
    chunks, pages = np.array([[0, rows, 0, 0]], np.int32), np.zeros(pages_for(rows), np.int32)
    return to_device_batch(Batch(chunks, pages, rows, 0), device)
