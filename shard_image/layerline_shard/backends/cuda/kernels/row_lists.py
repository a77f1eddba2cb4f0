"""Finds the rows of a cache that a token sees: those of its selected blocks, and then a run of neighbours."""

import triton
import triton.language as tl

from layerline_shard.backends.cuda.kernels.kv_pages import PAGE

_SCANNED = tl.constexpr(512)


@triton.jit
def rows_seen(blocks, budget, block, tail, visible):
    """Returns how many rows the blocks give, and where the run starts. A `budget` of 0 selects every row."""
    end = tl.where(budget == 0, 0, tl.where(tail != 0, visible // block * block, visible))
    limit, used = (end + block - 1) // block, 0
    for start in range(0, budget, _SCANNED):
        index = start + tl.arange(0, _SCANNED)
        number = tl.load(blocks + index, index < budget, other=-1.0)
        used += tl.sum(((number >= 0) & (number < limit)).to(tl.int32))
    return used * block, end


@triton.jit
def listed_rows(entry, blocks, block, selected, run_start, visible):
    """Returns each entry's row, and whether it has one. That holds for any selection, even a damaged one."""
    in_blocks = (entry >= 0) & (entry < selected)
    number = tl.load(blocks + entry // block, in_blocks, other=-1.0)
    known = (number >= 0) & (number < (run_start + block - 1) // block)
    row = tl.where(known, number, 0.0).to(tl.int32) * block + entry % block
    in_run = (entry >= selected) & (entry - selected < visible - run_start)
    return tl.where(in_run, run_start + entry - selected, row), in_run | (known & (row < run_start))


@triton.jit
def page_rows(ratio):
    return (ratio + PAGE - 1) // ratio


@triton.jit
def row_places(cache, table, row, wanted, ratio, slots, head, heads, ROW_BYTES: tl.constexpr):
    """Returns the `head` and `slot` that `load_rows` takes. A row is in the page of its last token.

    `slots` is the number of rows in a page, which is a power of two.
    """
    page = tl.load(table + ((row + 1) * ratio - 1) // PAGE, wanted, other=0)
    return cache + (page.to(tl.int64) * heads + head) * slots * ROW_BYTES, row & slots - 1
