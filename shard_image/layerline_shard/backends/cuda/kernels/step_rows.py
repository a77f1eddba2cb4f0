"""Kernels for the two ends of a pass, which do on the device what would otherwise make the host wait."""

import triton.language as tl

from layerline.protocol.plan import PAGE_TOKENS
from layerline_shard.backends.cuda.launcher import kernel

_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)


@kernel()
def enter_pages(positions, slots, row_tables, rows, page_table, ROWS: tl.constexpr):
    """Enters each row's page in its page table. The rows of one page all store the same number."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first = tl.load(row_tables + row, row < rows, other=-1)
    entry = first + tl.load(positions + row, first >= 0, other=0) // _PAGE_TOKENS
    tl.store(page_table + entry, tl.load(slots + row, first >= 0, other=0) // _PAGE_TOKENS, first >= 0)


@kernel()
def feed_tokens(tokens, rows, last_tokens, ROWS: tl.constexpr):
    """Replaces each token -n with the one that slot n sampled last, or with 0 if that sample failed."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = tl.load(tokens + row, row < rows, other=0)
    last = tl.load(last_tokens - token, token < 0, other=0)
    tl.store(tokens + row, tl.maximum(last, 0).to(tl.int64), token < 0)


@kernel()
def check_rows(x, stride, columns, faults, kept, keeps, COLUMNS: tl.constexpr):
    """Sets `faults` to 1 for a row with NaN or an infinity, or else to 0. With `keeps` it copies the rows."""
    row = tl.program_id(0).to(tl.int64)
    peaks = tl.zeros((COLUMNS,), tl.int32)
    for start in range(0, columns, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        values = tl.load(x + row * stride + column, column < columns, other=0.0)
        tl.store(kept + row * columns + column, values, (column < columns) & (keeps != 0))
        # As integers, magnitudes keep their order, and the infinity and NaN are the largest.
        peaks = tl.maximum(peaks, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    tl.store(faults + row, (tl.max(peaks) >= 0x7F800000).to(tl.uint8))


@kernel()
def copy_values(source, count, target, VALUES: tl.constexpr):
    place = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    tl.store(target + place, tl.load(source + place, place < count), place < count)
