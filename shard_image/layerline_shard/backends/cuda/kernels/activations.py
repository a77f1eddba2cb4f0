"""Quantises a product's input, inside the product's own launch.

Each group of 32 columns becomes int8 codes with a float32 scale, or for float weights float16 codes. A row is
padded to whole blocks of eight groups. After its blocks come two more groups for each block, which hold the
sums of its eight groups to 16 bits: Q4_K and Q5_K multiply their offsets by those. Codes and scales are held
as [group, row], so that a tile of neighbouring rows is contiguous.

Many compiled variants contain this code, so each of its reductions is of integers.
"""

import triton
import triton.language as tl

from layerline_shard.backends.cuda.kernels.dequantize import GROUP, group_columns

BLOCK_GROUPS, SUM_GROUPS = tl.constexpr(8), tl.constexpr(2)
TASK_BLOCKS = tl.constexpr(8)
_BLOCK = tl.constexpr(256)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding this leaves the nearest integer in a float's low bits.
_PARITY = tl.constexpr(30)  # the bit of the first ticket that says which of the other two counts


@triton.jit
def quantize_together(tickets, tasks, x, x_stride, rows, columns, norm, normed, epsilon, codes, scales, sums):
    """Does some of the `tasks`, and returns once all are done. Every program of the grid must call this.

    A program waits only for tasks that running programs have claimed, so the wait ends however few programs
    the card holds at a time. Launches take turns with two counters of finished tasks, since no program knows
    when the others have stopped reading the one in use.
    """
    ticket = tl.atomic_add(tickets, 1, sem="relaxed")
    parity = ticket >> _PARITY
    first, finished = parity << _PARITY, 0
    while ticket - first < tasks:
        _quantize(ticket - first, x, x_stride, rows, columns, norm, normed, epsilon, codes, scales, sums)
        finished += 1
        ticket = tl.atomic_add(tickets, 1, sem="relaxed")
    if finished > 0:
        tl.debug_barrier()  # One thread makes the release, which must cover the others' stores.
        tl.atomic_add(tickets + 1 + parity, finished, sem="release")
    if ticket - first == tasks + tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2) - 1:
        tl.store(tickets, (1 - parity) << _PARITY)
        tl.store(tickets + 2 - parity, 0)
    while tl.atomic_add(tickets + 1 + parity, 0, sem="acquire") < tasks:
        pass
    tl.debug_barrier()


@triton.jit
def _quantize(task, x, x_stride, rows, columns, norm, normed, epsilon, codes, scales, sums):
    """Quantises `TASK_BLOCKS` blocks, which are of one row if there is a norm."""
    blocks = tl.cdiv(columns, _BLOCK)
    row_tasks = tl.cdiv(blocks, TASK_BLOCKS)
    index = task * TASK_BLOCKS + tl.arange(0, TASK_BLOCKS)[:, None, None]
    period = tl.where(normed != 0, row_tasks * TASK_BLOCKS, blocks)
    row, block = index // period, index % period
    own = (row < rows) & (block < blocks)
    group = block * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[None, :, None]
    within = tl.arange(0, GROUP)[None, None, :]
    column = group * GROUP + group_columns(codes.dtype.element_ty == tl.int8)
    if codes.dtype.element_ty == tl.int8:  # This changes neither, but shows that loads can be wide.
        columns, x_stride = columns // GROUP * GROUP, x_stride // 4 * 4
    values = tl.load(x + row.to(tl.int64) * x_stride + column, own & (column < columns), other=0.0)
    factor = tl.full((1,), 1.0, tl.float32)
    if normed != 0:
        values *= tl.load(norm + column, column < columns, other=0.0)
        factor = _inverse_rms(x + (task // row_tasks).to(tl.int64) * x_stride, columns, epsilon)

    place = group.to(tl.int64) * rows + row
    step, inverse = _step(_peak(values, 2), 127.0)
    step *= factor
    tl.store(scales + place, step, own)
    if codes.dtype.element_ty == tl.float16:
        tl.store(codes + place * GROUP + within, (values * inverse).to(tl.float16), own)
    else:
        levels = _rounded(values, inverse)
        tl.store(codes + place * GROUP + within, levels.to(tl.int8), own)
        if sums != 0:
            totals = tl.sum(levels, 2, keep_dims=True).to(tl.float32) * step
            sum_group = blocks * BLOCK_GROUPS + block * SUM_GROUPS
            _store_sums(totals, codes, scales, sum_group.to(tl.int64) * rows + row, rows, own)


@triton.jit
def _store_sums(totals, codes, scales, place, rows, own):
    """Stores the [block, 8, 1] sums as a coarse group and a fine one, each with a copy for four threads."""
    step, inverse = _step(_peak(totals, 1), 127.0 * 256)
    fine = _rounded(totals, inverse)
    coarse = (fine + 128) >> 8
    index = tl.arange(0, BLOCK_GROUPS)[None, :, None]
    places = codes + place * GROUP + index + BLOCK_GROUPS * tl.arange(0, 4)[None, None, :]
    tl.store(places, coarse.to(tl.int8), own)
    tl.store(places + rows * GROUP, (fine - (coarse << 8)).to(tl.int8), own)
    tl.store(scales + place, step * 64, own)
    tl.store(scales + place + rows, step * 0.25, own)


@triton.jit
def _inverse_rms(x, columns, epsilon):
    place = tl.arange(0, TASK_BLOCKS * _BLOCK)
    squares = tl.zeros(place.shape, tl.float32)
    for start in range(0, columns, TASK_BLOCKS * _BLOCK):
        values = tl.load(x + start + place, start + place < columns, other=0.0)
        squares = tl.fma(values, values, squares)
    step, inverse = _step(_peak(squares, 0), 2.0**30)
    total = tl.sum((squares * inverse).to(tl.int32).to(tl.int64)).to(tl.float32) * step
    return tl.rsqrt(total / columns + epsilon)


@triton.jit
def _peak(values, AXIS: tl.constexpr):
    """Returns the largest magnitude, or NaN if any is not finite."""
    bits = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS, keep_dims=True)
    return tl.where(bits < 0x7F800000, bits.to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def _step(peak, LEVELS: tl.constexpr):
    """Returns the step that divides `peak` into `LEVELS`, and its inverse, or 0 if that would overflow."""
    step = peak * (1 / LEVELS)
    return step, tl.where(step > 1e-37, 1 / step, 0.0)


@triton.jit
def _rounded(values, inverse):
    return tl.fma(values, inverse, _ROUNDER).to(tl.int32, bitcast=True) - 0x4B400000
