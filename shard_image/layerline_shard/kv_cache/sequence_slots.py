"""Keeps each running sequence's page tables from step to step, so that a step brings only their changes."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.protocol.plan import MAX_DRAFT_TOKENS, PAGE_TOKENS, pages_for, sequence_slots_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk, Step
from layerline.protocol.sequence_slots import LAST_SAMPLED, stamp_of
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.device_copies import to_host
from layerline_shard.backends.slot_tables import SlotTables
from layerline_shard.kv_cache.kv_pool import KvPool
from layerline_shard.kv_cache.slot_changes import (
    FOLLOWS_NOTHING,
    Column,
    SlotChanges,
    read_changes,
    read_few_decodes,
)

# A slot's record has the stamp of its last step, the position of its last chunk, the length of its tables,
# the first entry that its windows hold, and how many of its first pages are known to be written to their end.
_STAMP, _POSITION, _NUM_PAGES, _WINDOW_START, _NUM_CHECKED = range(5)
_EMPTY = -2  # No chunk follows this stamp.
_MAX_ENTRIES = 1 << 31  # Kernels index the tables with 32 bits.


class SequenceSlots:
    """The slots of one stage, which runs `layers` under one epoch.

    The pools check each page once, when a slot takes it, and again after any page has lost positions. With
    `in_place`, a batch points into the slots' tables. Otherwise it gets copies of those that it uses.
    """

    def __init__(self, kv: KvPool, layers: range, device: torch.device, *, in_place: bool) -> None:
        self._kv, self._layers, self._device, self._in_place = kv, layers, device, in_place
        self._tables = SlotTables(1, 1, 1, device)
        self._records = np.full((5, 1), _EMPTY, np.int64)
        self._num_losses = 0

    @property
    def last_tokens(self) -> Tensor:
        """The token that each slot sampled last, which the sampler writes."""
        return self._tables.last_tokens

    def batch_for(self, step: Step, chunks: Sequence[SequenceChunk], context: int, step_rows: int) -> Batch:
        """Applies a step's changes and returns its batch. If that then fails to run, call `forget`.

        Raises ValueError if the step is malformed, or does not fit what the slots hold.
        """
        size = sequence_slots_for(step_rows), pages_for(context + MAX_DRAFT_TOKENS)
        if not (chunks or self._in_place) and (batch := self._batch_for_few_decodes(step, size, step_rows)):
            return batch
        changes = read_changes(step.decodes, chunks)
        slots, _, positions, lengths, tables, window_starts, states = changes
        self._fit((len(tables), *size))
        ends = positions + lengths
        counts = (ends + (PAGE_TOKENS - 1)) // PAGE_TOKENS
        named, tokens, row_ends = set(slots.tolist()), step.tokens[:], lengths.cumsum()
        if tokens and len(tokens) != row_ends[-1]:
            raise ValueError(f"a step's {len(tokens)} tokens do not match its {row_ends[-1]} rows")
        held = self._held_for(changes, named, counts)

        # A chunk that goes back may reach pages that an earlier one's window did not.
        checked = np.minimum(held[_NUM_CHECKED] * (positions >= held[_POSITION]), tables[0].kept)
        if window_starts is not None:
            checked = np.minimum(checked, tables[1].kept)
            held[_WINDOW_START] = window_starts
        if chunks:
            checked = np.minimum(checked, positions // PAGE_TOKENS)
        held[_STAMP], held[_POSITION], held[_NUM_PAGES] = stamp_of(step.id), positions, counts
        held[_NUM_CHECKED] = ends // PAGE_TOKENS
        self._records[:, slots] = held
        self._records[_STAMP, 0] = _EMPTY

        in_place = self._in_place and 0 not in named
        self._write(changes, counts, mark_all=not in_place)
        table = np.empty((len(slots), 4), np.int32)
        table[:, 0], table[:, 1], table[:, 2] = row_ends - lengths, lengths, positions
        if in_place:
            table[:, 3], pages = slots * self._tables.pages.shape[2], self._tables.flat
        else:
            table[:, 3], pages = counts.cumsum() - counts, self._gathered(changes, counts)
        preceding = [chunk.preceding_tokens for chunk in chunks]
        return Batch(
            table,
            pages[0],
            int(row_ends[-1]),
            step.context,
            window_pages=None if window_starts is None else pages[1],
            max_window=None if window_starts is None else _max_window(positions, window_starts),
            states=states,
            tokens=np.array(tokens, np.int64) if tokens else None,
            preceding_tokens=[*[()] * (len(slots) - len(chunks)), *preceding] if any(preceding) else (),
            step_rows=step_rows,
            sequence_slots=slots,
            checked_pages=checked,
            slot_tables=self._tables if in_place else None,
        )

    def feed_tokens(self, batch: Batch, chunks: Sequence[SequenceChunk], *, on_host: bool) -> None:
        """Replaces each LAST_SAMPLED in the batch's tokens, or has the device do so if it can.

        One that no slot's last sample can stand for stays, and is outside every vocabulary.
        """
        tokens, slots = batch.tokens, batch.sequence_slots
        if tokens is None or slots is None or LAST_SAMPLED not in tokens.tolist():
            return
        fed = tokens == LAST_SAMPLED
        if chunks:
            again = [chunk.samples_again and chunk.length == 1 for chunk in chunks]
            slots = np.repeat(slots * ([True] * (len(slots) - len(chunks)) + again), batch.chunks[:, 1])
            fed &= slots > 0
        if on_host or not batch.slot_tables:
            np.copyto(tokens, np.maximum(to_host(self.last_tokens)[slots], 0), where=fed)
        else:
            np.negative(slots, out=tokens, where=fed)

    def forget(self, batch: Batch) -> None:
        """Empties the slots of a batch that did not run."""
        if batch.sequence_slots is not None:
            self._records[_STAMP, batch.sequence_slots] = _EMPTY

    def _batch_for_few_decodes(self, step: Step, size: tuple[int, int], step_rows: int) -> Batch | None:
        """Does what `batch_for` does in plain numbers, or changes nothing and leaves the step to it.

        The weights leave a CPU's caches cold, and an array operation then takes several microseconds. The
        pools check every page, which is quicker than working out which need it.
        """
        if not (few := read_few_decodes(step.decodes)):
            return None
        (rows, states), tables, tokens = few, self._tables.pages, step.tokens[:]
        windowed, slots, held = len(rows[0]) > 4, [row[0] for row in rows], self._records.item
        if tables.shape != (1 + windowed, *size) or max(slots) >= size[0]:
            return None
        if len(set(slots)) < len(slots) or len(tokens) not in (0, len(slots)):
            return None
        for slot, follows, position, _, *window in rows:
            last, start = position // PAGE_TOKENS, window[1] if windowed else 0
            if follows != held(_STAMP, slot) or not start <= last <= min(held(_NUM_PAGES, slot), size[1] - 1):
                return None
            if start < min(last, held(_WINDOW_START, slot)):
                return None

        stamp, first, chunks, pages, widths = stamp_of(step.id), 0, [], [], []
        windows: list[bytes] = []
        for row, (slot, _, position, page, *window) in enumerate(rows):
            last, start = position // PAGE_TOKENS, window[1] if windowed else 0
            self._records[:, slot] = stamp, position, last + 1, start, (position + 1) // PAGE_TOKENS
            tables[0, slot, last] = page
            pages.append(tables[0, slot, : last + 1].tobytes())
            chunks.append((row, 1, position, first))
            first += last + 1
            if windowed:
                tables[1, slot, last] = window[0]
                live = tables[1, slot, start : last + 1].tobytes()
                windows += live[:4] * start, live
                if start:
                    widths.append(position + 1 - PAGE_TOKENS * start)
        return Batch(
            np.array(chunks, np.int32),
            np.frombuffer(bytearray().join(pages), np.int32),
            len(rows),
            step.context,
            window_pages=np.frombuffer(bytearray().join(windows), np.int32) if windowed else None,
            max_window=min(widths, default=None),
            states=states,
            tokens=np.array(tokens, np.int64) if tokens else None,
            step_rows=step_rows,
            sequence_slots=np.array(slots, np.int64),
        )

    def _held_for(self, changes: SlotChanges, named: set[int], counts: Column) -> Column:
        """Returns a copy of the slots' records. Raises ValueError unless the changes fit them."""
        slots, follows = changes.slots, changes.follows
        _, num_slots, width = self._tables.pages.shape
        if max(named) >= num_slots:
            raise ValueError(f"a step names slot {max(named)} of {num_slots}")
        if len(named) < len(slots) and len(named - {0}) < np.count_nonzero(slots):
            raise ValueError("a step names a slot twice")
        if counts.max() > width:
            raise ValueError("a chunk ends past the planned context")
        if (num_losses := self._kv.num_losses(self._layers)) != self._num_losses:
            self._records[_NUM_CHECKED], self._num_losses = 0, num_losses
        held = self._records.take(slots, axis=1)
        unfit = (held[_STAMP] != follows) | (changes.tables[0].kept > held[_NUM_PAGES])
        if (starts := changes.window_starts) is not None:
            kept = changes.tables[1].kept
            unfit |= (starts < kept) & ((starts < held[_WINDOW_START]) | (kept > held[_NUM_PAGES]))
            unfit |= starts >= counts
        if np.count_nonzero(unfit) and (unfit := unfit & (follows != FOLLOWS_NOTHING)).any():
            raise ValueError(f"a chunk does not follow what slot {slots[unfit][0]} holds")
        return held

    def _write(self, changes: SlotChanges, counts: Column, *, mark_all: bool) -> None:
        """Enters the step's pages in the slots' tables, and marks those that a device will not enter."""
        slots, tables = changes.slots, self._tables
        for pages, (kept, decoded, brought) in zip(tables.pages, changes.tables, strict=True):
            pages[slots[: len(decoded)], kept[: len(decoded)]] = decoded
            if not (brought or mark_all):
                continue
            named, starts = slots.tolist(), kept.tolist()
            for index, own in brought.items():
                pages[named[index], starts[index] : starts[index] + len(own)] = own
            if self._in_place:
                unentered = (kept < changes.positions // PAGE_TOKENS) | mark_all
                for index in np.flatnonzero(unentered & (slots > 0)).tolist():
                    tables.mark(named[index], range(starts[index], counts.item(index)))

    def _gathered(self, changes: SlotChanges, counts: Column) -> list[NDArray[np.int32]]:
        """Returns each group's tables one after another, as `batch_of` would."""
        gathered, sizes = [], list(enumerate(zip(changes.slots.tolist(), counts.tolist(), strict=True)))
        for pages, table in zip(self._tables.pages, changes.tables, strict=True):
            own = [
                pages[slot, :count] if slot else _at_end(table.brought[index], count)
                for index, (slot, count) in sizes
            ]
            gathered.append(np.concatenate(own))
        if changes.window_starts is not None:
            first = 0
            for start, count in zip(changes.window_starts.tolist(), counts.tolist(), strict=True):
                gathered[1][first : first + start] = gathered[1][first + start]
                first += count
        return gathered

    def _fit(self, shape: tuple[int, int, int]) -> None:
        """Gives the tables so many groups, slots and entries, and keeps the slots that still fit."""
        old, (groups, count, width) = self._tables, shape
        if shape == old.pages.shape:
            return
        if groups * count * width >= _MAX_ENTRIES:
            raise ValueError("the planned context is too long for the slots' page tables")
        new, records = SlotTables(*shape, self._device), np.zeros((5, count), np.int64)
        records[_STAMP], common = _EMPTY, min(count, len(old.last_tokens))
        new.last_tokens[:common] = old.last_tokens[:common]
        for slot, (stamp, _, num_pages, *_) in enumerate(self._records.T[:common].tolist()):
            if stamp != _EMPTY and num_pages <= width and groups == len(old.pages):
                records[:, slot] = self._records[:, slot]
                new.pages[:, slot, :num_pages] = old.pages[:, slot, :num_pages]
                new.mark(slot, range(num_pages))
        self._tables, self._records = new, records


def _at_end(pages: list[int], count: int) -> NDArray[np.int32]:
    return np.array([0] * (count - len(pages)) + pages, np.int32)


def _max_window(positions: Column, window_starts: Column) -> int | None:
    widths = (positions + 1 - PAGE_TOKENS * window_starts)[window_starts > 0]
    return int(widths.min()) if len(widths) else None
