"""Reads what a step's decodes and chunks say of their slots, as columns with an entry for each of them."""

from collections.abc import Sequence
from struct import Struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerline.protocol.plan import MAX_PENDING_TOKENS, PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import Decodes, SequenceChunk
from layerline_shard.backends.batch import state_row

Column = NDArray[np.int64]
FOLLOWS_NOTHING = -1
_MAX_PAGE = np.iinfo(np.int32).max
# This has the joined columns of up to eight decodes, by the columns' sizes.
_FEW_DECODES = {
    (*[size] * 4, windows, windows, states): Struct(f"<{size + (2 * windows + states) // 4}I")
    for size in range(4, 36, 4)
    for windows in (0, size)
    for states in (0, 3 * size)
}


class TableChanges(NamedTuple):
    """How a step changes the page tables of one cache group."""

    kept: Column  # the index of the first entry that the step brings
    decoded: Column  # the page of each decode
    brought: dict[int, list[int]]  # the last entries of those chunks that have any, by index in the columns


class SlotChanges(NamedTuple):
    """A step's decodes and then its chunks. One that has no slot has slot 0."""

    slots: Column
    follows: Column
    positions: Column
    lengths: Column
    tables: list[TableChanges]  # of the full group, and of the windows if they have their own pool
    window_starts: Column | None
    states: NDArray[np.int32] | None  # as in `Batch`


def read_few_decodes(decodes: Decodes) -> tuple[list[tuple[int, ...]], NDArray[np.int32] | None] | None:
    """Returns each decode's numbers and `Batch.states`, or None if the decodes are many or malformed.

    The numbers are its slot, stamp, position and page, and with windows its page and their start.
    """
    fields = decodes.slots, decodes.follows, decodes.positions, decodes.pages
    fields_of_groups = decodes.window_pages, decodes.window_starts, decodes.states
    if not (layout := _FEW_DECODES.get(tuple(map(len, fields + fields_of_groups)))):
        return None
    values, count = layout.unpack(b"".join(fields + fields_of_groups)), len(fields[0]) // 4
    if max(values[3 * count :]) > _MAX_PAGE:
        return None
    end = len(values) - len(fields_of_groups[-1]) // 4
    rows, states = [values[index:end:count] for index in range(count)], []
    for row, at in zip(rows, range(end, len(values), 3), strict=False):
        source, target, covered = values[at : at + 3]
        if not (row[2] and 0 <= row[2] - covered <= MAX_PENDING_TOKENS):
            return None
        states.append((source, target, row[2] - covered, 0))
    return rows, np.array(states, np.int32) if states else None


def read_changes(decodes: Decodes, chunks: Sequence[SequenceChunk]) -> SlotChanges:
    """Raises ValueError for whatever is malformed regardless of what the slots hold."""
    if not chunks:
        return _of_decodes(decodes)
    if not decodes.slots:
        return _of_chunks(chunks, 0)
    first = _of_decodes(decodes)
    second = _of_chunks(chunks, len(first.slots))
    if len(first.tables) != len(second.tables) or (first.states is None) != (second.states is None):
        raise ValueError("a step's decodes and chunks disagree on the cache groups")
    slots, follows, positions, lengths = np.hstack([first[:4], second[:4]])
    tables = [
        TableChanges(np.concatenate([one.kept, other.kept]), one.decoded, other.brought)
        for one, other in zip(first.tables, second.tables, strict=True)
    ]
    starts = None if first.window_starts is None else np.r_[first.window_starts, second.window_starts]
    states = None if first.states is None else np.r_[first.states, second.states]
    return SlotChanges(slots, follows, positions, lengths, tables, starts, states)


def _of_decodes(decodes: Decodes) -> SlotChanges:
    fields = [decodes.slots, decodes.follows, decodes.positions, decodes.pages]
    if windowed := decodes.window_pages:
        fields += [windowed, decodes.window_starts]
    size, states = len(fields[0]), decodes.states
    if size % 4 or set(map(len, fields)) != {size} or len(states) not in (0, 3 * size):
        raise ValueError("the columns of a step's decodes differ in length")
    columns = np.frombuffer(b"".join(fields), "<u4").reshape(len(fields), -1).astype(np.int64)
    if columns[3:].max() > _MAX_PAGE:
        raise ValueError("a page is outside the pool")
    positions = columns[2]
    kept = positions // PAGE_TOKENS
    return SlotChanges(
        columns[0],
        columns[1],
        positions,
        np.ones(len(kept), np.int64),
        [TableChanges(kept, pages, {}) for pages in columns[3:5]],
        columns[5] if windowed else None,
        _decode_states(states, positions) if states else None,
    )


def _decode_states(packed: bytes, positions: Column) -> NDArray[np.int32]:
    given = np.frombuffer(packed, "<u4").reshape(-1, 3)
    applied = positions - given[:, 2]
    if applied.min() < 0 or applied.max() > MAX_PENDING_TOKENS or not positions.all():
        raise ValueError("a decode has no recurrent state to go on from")
    if given.max() > _MAX_PAGE:
        raise ValueError("a slot is outside the pool")
    states = np.zeros((len(given), 4), np.int32)
    states[:, :2], states[:, 2] = given[:, :2], applied
    return states


def _of_chunks(chunks: Sequence[SequenceChunk], first: int) -> SlotChanges:
    """Reads the chunks, of which the first has that index in the step's columns."""
    values: list[int] = []
    brought: dict[int, list[int]] = {}
    for index, chunk in enumerate(chunks, first):
        slot, follows, position, length = chunk.slot, chunk.follows, chunk.position, chunk.length
        kept = pages_for(position + length)
        if pages := chunk.pages:
            brought[index] = pages[:]
            kept -= len(pages)
        if not length or kept < 0 or (kept and not follows) or (follows and not slot):
            raise ValueError(f"a chunk that ends at position {position + length} has {len(pages)} pages")
        values += slot, follows or FOLLOWS_NOTHING, position, length, kept
    slots, follows_each, positions, lengths, kept_each = np.array(values, np.int64).reshape(-1, 5).T
    tables, starts = [TableChanges(kept_each, slots[:0], brought)], None
    # A step's chunks all have the same cache groups, which the pools go on to check against the model's.
    if chunks[0].window_pages or chunks[0].HasField("window_start"):
        windows, starts = _windows(chunks, first)
        tables.append(windows)
    if any(max(pages) > _MAX_PAGE for table in tables for pages in table.brought.values()):
        raise ValueError("a page is outside the pool")
    states = np.array(list(map(state_row, chunks)), np.int32) if chunks[0].HasField("state") else None
    return SlotChanges(slots, follows_each, positions, lengths, tables, starts, states)


def _windows(chunks: Sequence[SequenceChunk], first: int) -> tuple[TableChanges, Column]:
    """Returns the changes to the windows' tables, and the index of the first page that each still holds."""
    values: list[int] = []
    brought: dict[int, list[int]] = {}
    for index, chunk in enumerate(chunks, first):
        count, live = pages_for(chunk.position + chunk.length), chunk.window_pages[:]
        kept = count - len(live)
        start = chunk.window_start if chunk.follows else kept
        if kept < 0 or start >= count:
            raise ValueError(f"a chunk has {len(live)} window pages beside {count} pages")
        if live:
            brought[index] = live
        values += kept, start
    kept_each, starts = np.array(values, np.int64).reshape(-1, 2).T
    return TableChanges(kept_each, starts[:0], brought), starts
