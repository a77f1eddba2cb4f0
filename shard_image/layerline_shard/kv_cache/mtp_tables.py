"""Keeps the page tables of an MTP head's proposals from step to step, and looks only at new pages."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from layerline.models.draft_model import MAX_SEQUENCES
from layerline.models.mtp_head import SCRATCH_PAGES_EACH
from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.slot_tables import SlotTables
from layerline_shard.kv_cache.mtp_pool import MtpPool


@dataclass(eq=False)
class ProposalTable:
    """A sequence's pages that have the head's KV, then its last page, and then scratch pages."""

    number: int
    slot: int = 0  # the sequence slot whose pages it has, or 0 for none
    num_seen: int = 0  # how many of the sequence's first pages have been looked at
    num_whole: int = 0  # how many of those it has

    @property
    def num_skipped_tokens(self) -> int:
        """The positions in the pages that the head has no KV for."""
        return PAGE_TOKENS * (self.num_seen - self.num_whole)


class MtpTables:
    """Has a table for each proposal that a step may make. With `in_place`, a batch points into them."""

    def __init__(self, pool: MtpPool, device: torch.device, *, in_place: bool) -> None:
        self._pool, self._device, self._in_place = pool, device, in_place
        self._memory = SlotTables(1, MAX_SEQUENCES, 1, device)
        self._tables = list(map(ProposalTable, range(MAX_SEQUENCES)))  # The least recently used is first.
        self._num_losses = 0

    def follow(self, batch: Batch, wanted: Sequence[tuple[int, int]]) -> list[ProposalTable]:
        """Takes note of a step, and returns a table for each pair of a chunk's number and its verified end.

        It must see every step that has slots, after the pool has.
        """
        counts = [pages_for(end) for _, end in wanted]
        self._forget_changed(batch, max(counts, default=0) + SCRATCH_PAGES_EACH)
        slots = [0 if batch.sequence_slots is None else batch.sequence_slots.item(i) for i, _ in wanted]
        held = {table.slot: table for table in self._tables if table.slot and table.slot in slots}
        spare = [table for table in self._tables if table.slot not in held]
        taken = []
        for slot, (number, end), count in zip(slots, wanted, counts, strict=True):
            taken.append(table := held.get(slot) or ProposalTable(spare.pop(0).number, slot))
            first = batch.chunks.item(number, 3)
            self._extend(table, batch.pages[first : first + count], fills_page=not end % PAGE_TOKENS)
        self._tables = spare + taken
        return taken

    def batch_of(
        self, tables: Sequence[ProposalTable], positions: Sequence[int], tokens: NDArray[np.int64]
    ) -> Batch:
        """Returns a batch of one token for each table. Its positions are lowered by the pages left out."""
        memory, chunks, used, first = self._memory, [], [], 0
        for row, (table, position) in enumerate(zip(tables, positions, strict=True)):
            lowered = position - table.num_skipped_tokens
            chunks.append(
                (row, 1, lowered, table.number * memory.pages.shape[2] if self._in_place else first)
            )
            used.append(memory.pages[0, table.number, : pages_for(lowered + 1)])
            first += len(used[-1])
        pages, in_place = (memory.flat[0], memory) if self._in_place else (np.concatenate(used), None)
        return Batch(np.array(chunks, np.int32), pages, len(chunks), 0, tokens=tokens, slot_tables=in_place)

    def _forget_changed(self, batch: Batch, width: int) -> None:
        """Disowns the tables whose pages may have changed, and makes room for `width` entries in each."""
        num_losses, unchanged = self._pool.num_losses(self._pool.layers), {}
        all_lost, self._num_losses = num_losses != self._num_losses, num_losses
        if width > self._memory.pages.shape[2]:
            self._memory, all_lost = SlotTables(1, MAX_SEQUENCES, 2 * width, self._device), True
        if batch.sequence_slots is not None:
            kept = batch.chunks[:, 2] // PAGE_TOKENS if batch.checked_pages is None else batch.checked_pages
            unchanged = dict(zip(batch.sequence_slots.tolist(), kept.tolist(), strict=True))
        for table in self._tables:
            if all_lost or unchanged.get(table.slot, table.num_seen) < table.num_seen:
                table.slot = 0

    def _extend(self, table: ProposalTable, pages: NDArray[np.int32], *, fills_page: bool) -> None:
        """Brings a table up to the sequence's `pages`. A device itself enters those that it writes."""
        entries, start = self._memory.pages[0, table.number], table.num_whole
        if len(new := pages[table.num_seen : -1]):
            whole = self._pool.whole(new)
            entries[start : start + len(whole)] = whole
            table.num_seen, table.num_whole = len(pages) - 1, start + len(whole)
        stop = table.num_whole + 1
        entries[stop - 1 : stop + SCRATCH_PAGES_EACH] = pages[-1], *self._pool.scratch_pages(table.number)
        if len(new) or fills_page:
            self._memory.mark(table.number, range(start, stop))
