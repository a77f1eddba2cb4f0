"""Describes where a step's tokens are: in the batch, in their sequences and in the KV pool."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.plan import DEFAULT_STEP_ROWS, MAX_PENDING_TOKENS, PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline_shard.backends.slot_tables import SlotTables


@dataclass(frozen=True)
class Batch:
    """The sequence chunks of one step, as arrays that kernels can read. Each token is one row."""

    # Each chunk has four columns: its first row, length, position, and first entry in `pages`.
    chunks: NDArray[np.int32]
    pages: NDArray[np.int32]  # every chunk's page table, one after another unless there are `slot_tables`
    rows: int
    context: int  # the planned context length, which picks LongRoPE's factors
    # Sliding-window layers use these in place of `pages`, entry for entry, unless it is None. Entries for
    # pages that a window has left behind repeat the chunk's first live page, and no op may depend on them.
    # In `slot_tables` they are stale, and no op may follow them.
    window_pages: NDArray[np.int32] | None = field(default=None, kw_only=True)
    # The widest window that every chunk's live window pages cover, or None if no page was left behind.
    max_window: int | None = field(default=None, kw_only=True)
    # For recurrent layers, each chunk has four columns: the slot to read, or -1 to start from zeros; the slot
    # to write; how many pending tokens to apply first; and how many of its own last tokens stay pending.
    states: NDArray[np.int32] | None = field(default=None, kw_only=True)
    # These are the rows' token ids, if the step has them. With `slot_tables`, -n stands for slot n's last.
    tokens: NDArray[np.int64] | None = field(default=None, kw_only=True)
    # If the step has them, these are the last few token ids before each chunk.
    preceding_tokens: Sequence[Sequence[int]] = field(default=(), kw_only=True)
    # The host has looked these up for the layers, with a row for each token.
    host_rows: Mapping[str, NDArray[np.float32]] = field(default_factory=dict, kw_only=True)
    step_rows: int = field(default=DEFAULT_STEP_ROWS, kw_only=True)  # as planned; it bounds a graph's rows
    # If any chunk has a sequence slot, this has each one's, or 0 for none.
    sequence_slots: NDArray[np.int64] | None = field(default=None, kw_only=True)
    # So many of each chunk's first pages are known to be written, and need no check.
    checked_pages: NDArray[np.int64] | None = field(default=None, kw_only=True)
    # If this is set, `pages` and `window_pages` are its tables, and are valid until the next step.
    slot_tables: SlotTables | None = field(default=None, kw_only=True)

    def for_group(self, group: CacheGroup) -> "Batch":
        """Returns the batch with that cache group's page tables as its `pages`."""
        return self._windowed if group is CacheGroup.WINDOW and self.window_pages is not None else self

    @cached_property
    def _windowed(self) -> "Batch":
        assert self.window_pages is not None
        return Batch(
            self.chunks, self.window_pages, self.rows, self.context, checked_pages=self.checked_pages
        )

    @cached_property
    def positions(self) -> NDArray[np.int64]:
        """Each row's position in its sequence."""
        if self.rows == len(self.chunks):
            return self.chunks[:, 2].astype(np.int64)
        return np.arange(self.rows) + self.for_each_row(self.chunks[:, 2] - self.chunks[:, 0])

    @cached_property
    def row_pages(self) -> NDArray[np.int32]:
        """The page that takes each row's keys and values."""
        return self.pages.take(self.for_each_row(self.chunks[:, 3]) + self.positions // PAGE_TOKENS)

    def for_each_row(self, values: NDArray[np.int32]) -> NDArray[np.int32]:
        """Repeats each chunk's value for each of its rows."""
        return values if self.rows == len(self.chunks) else np.repeat(values, self.chunks[:, 1])

    def tails(self, counts: Sequence[int]) -> tuple[list[int], "Batch"]:
        """Returns the numbers of the last `counts[i]` rows of each chunk, and a batch of only those rows."""
        rows: list[int] = []
        table = []
        for (row, length, position, first_page), count in zip(self.chunks.tolist(), counts, strict=True):
            if count:
                table.append((len(rows), count, position + length - count, first_page))
                rows += range(row + length - count, row + length)
        tokens = None if self.tokens is None else self.tokens[rows]
        return rows, replace(
            self,
            chunks=np.array(table, np.int32),
            rows=len(rows),
            states=None,
            tokens=tokens,
            preceding_tokens=(),
            sequence_slots=None,
            checked_pages=None,
            host_rows={name: own[rows] for name, own in self.host_rows.items()},
        )


def batch_of(
    chunks: Sequence[SequenceChunk],
    context: int = 0,
    tokens: Sequence[int] = (),
    step_rows: int = DEFAULT_STEP_ROWS,
) -> Batch:
    """Builds the batch for chunks that bring all their pages. Raises ValueError if one is malformed."""
    table: list[tuple[int, int, int, int]] = []
    pages: list[int] = []
    rows = 0
    for chunk in chunks:
        position, length, own = chunk.position, chunk.length, chunk.pages[:]
        if not length or len(own) != pages_for(position + length):
            raise ValueError(f"a chunk that ends at position {position + length} has {len(own)} pages")
        table.append((rows, length, position, len(pages)))
        rows += length
        pages += own
    if tokens and len(tokens) != rows:
        raise ValueError(f"a step's {len(tokens)} tokens do not match its {rows} rows")
    windowed = any(chunk.window_pages for chunk in chunks)
    recurrent = any(chunk.HasField("state") for chunk in chunks)
    has_history = any(chunk.preceding_tokens for chunk in chunks)
    return Batch(
        np.array(table, np.int32),
        np.array(pages, np.int32),
        rows,
        context,
        window_pages=_window_pages(chunks) if windowed else None,
        max_window=_max_window(chunks) if windowed else None,
        states=np.array(list(map(state_row, chunks)), np.int32) if recurrent else None,
        tokens=np.array(tokens, np.int64) if tokens else None,
        preceding_tokens=[chunk.preceding_tokens for chunk in chunks] if has_history else (),
        step_rows=step_rows,
    )


def _window_pages(chunks: Sequence[SequenceChunk]) -> NDArray[np.int32]:
    pages: list[int] = []
    for chunk in chunks:
        live = chunk.window_pages[:]
        if not 0 < len(live) <= len(chunk.pages):
            raise ValueError(f"a chunk has {len(live)} window pages beside {len(chunk.pages)} pages")
        pages += live[:1] * (len(chunk.pages) - len(live)) + live
    return np.array(pages, np.int32)


def _max_window(chunks: Sequence[SequenceChunk]) -> int | None:
    starts = (
        (chunk.position, PAGE_TOKENS * (len(chunk.pages) - len(chunk.window_pages))) for chunk in chunks
    )
    return min((position + 1 - start for position, start in starts if start), default=None)


def state_row(chunk: SequenceChunk) -> tuple[int, int, int, int]:
    """Returns a chunk's row of `Batch.states`."""
    slots, pending = chunk.state, len(chunk.draft_tokens)
    applied = chunk.position - slots.position
    if not (chunk.HasField("state") and 0 <= applied <= MAX_PENDING_TOKENS):
        raise ValueError(f"a chunk at position {chunk.position} has no recurrent state to go on from")
    if pending > min(MAX_PENDING_TOKENS, chunk.length - 1):
        raise ValueError(f"a chunk of {chunk.length} tokens would leave {pending} pending")
    return slots.source if chunk.position else -1, slots.target, applied, pending
