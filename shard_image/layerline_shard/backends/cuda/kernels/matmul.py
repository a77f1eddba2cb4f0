"""The kernel of the matrix products: up to three matrices, or stacks of them, by the same activations.

A slot is a row of the result, and `fan` consecutive slots read the same activations. Tiles start at whole
panels, so in a stack they may begin in the matrix above.
"""

import triton
import triton.language as tl

from layerline_shard.backends.cuda.kernels.accumulate import accumulate, prefetch
from layerline_shard.backends.cuda.kernels.activations import quantize_together
from layerline_shard.backends.cuda.kernels.row_ops import RELU_SQUARED, activated
from layerline_shard.backends.cuda.kernels.weight_fields import PANEL, unstacked
from layerline_shard.backends.cuda.launcher import kernel

# An epilogue is one of these, or an `Activation`. For one with a gate, the matrices are the gate and up.
STORE, ADD = tl.constexpr(-1), tl.constexpr(-2)
# Which matrix of a stack a slot uses: each in turn, `matrices[slot]`, or what `moe.list_tiles` has listed.
IN_TURN, BY_SLOT, LISTED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
MAX_PARTS = tl.constexpr(8)
PAIR = tl.constexpr(2 * PANEL.value)  # A tile's rows are pairs of panels.


@kernel("x", "norm", "codes", "weights0", "weights1", "weights2", "partial")
def multiply(
    tickets,
    tasks,
    x,
    x_stride,
    x_rows,
    columns,
    norm,
    normed,
    epsilon,
    codes,
    scales,
    with_sums,
    weights0,
    rows0,
    scale0,
    bias0,
    column0,
    weights1,
    rows1,
    scale1,
    bias1,
    column1,
    weights2,
    rows2,
    scale2,
    bias2,
    column2,
    present,
    tiles0,
    tiles1,
    first_of_other,
    codebook,
    other_codebook,
    choosing,
    count,
    slots,
    fan,
    matrices,
    members,
    part_blocks,
    partial,
    counters,
    out,
    out_stride,
    epilogue,
    gate_limit,
    up_limit,
    LAYOUT: tl.constexpr,
    OTHER: tl.constexpr,
    PAIRS: tl.constexpr,
    WARPS: tl.constexpr,
    SLOTS: tl.constexpr,
    STAGES: tl.constexpr,
    FOR_PREFILL: tl.constexpr,
    DIALECT: tl.constexpr,
):
    """Quantises `x` if there are `tasks`, and multiplies. The grid is slot tiles, row tiles and parts.

    Row tiles go through the matrices in turn, and each matrix's results start at its `column` of `out`. Those
    from `first_of_other` on have the layout `OTHER`. `present` has two bits for each, which say whether it
    has a scale and a bias. With a single part in the grid, a program takes all the parts, as
    it always does `FOR_PREFILL`.
    """
    tile = tl.program_id(1)
    which = (tile >= tiles0).to(tl.int32) + (tile >= tiles0 + tiles1).to(tl.int32)
    tile -= _pick(which, 0, tiles0, tiles0 + tiles1)
    rows = _pick(which, rows0, rows1, rows2)
    each = tl.maximum(tl.num_programs(0) // count, 1)
    index = tl.load(matrices + tl.program_id(0), choosing != IN_TURN, tl.program_id(0) // each)
    listing = choosing, count, each, slots, members
    first = tl.maximum(index, 0) * rows

    # With a gate, a pair is a panel of the gate and the same panel of up.
    gated = (epilogue >= 0) & (epilogue != RELU_SQUARED)
    pair, place = tile * PAIRS + tl.arange(0, PAIRS)[:, None], tl.arange(0, PAIR)[None, :]
    panel = first // PANEL + tl.where(gated, pair, 2 * pair + place // PANEL)
    row = tl.minimum(panel, (first + rows - 1) // PANEL) * PANEL + place % PANEL
    weights = tl.where(gated & (place >= PANEL), weights1, _pick(which, weights0, weights1, weights2))
    BY_WARP: tl.constexpr = (WARPS, PAIRS * PAIR // WARPS)
    row, weights = tl.reshape(row, BY_WARP), tl.reshape(tl.broadcast_to(weights, PAIRS, PAIR), BY_WARP)
    part, parts = tl.program_id(2), tl.where(tl.num_programs(2) > 1, 1, MAX_PARTS)

    if tasks > 0:
        if DIALECT == "ptx" and SLOTS <= 16:  # The weights travel while the program waits for its input.
            if (index >= 0) & (which < first_of_other):
                prefetch(weights, row, columns, part * part_blocks, LAYOUT)
            elif index >= 0:
                prefetch(weights, row, columns, part * part_blocks, OTHER)
        quantize_together(
            tickets, tasks, x, x_stride, x_rows, columns, norm, normed, epsilon, codes, scales, with_sums
        )
    if index < 0:
        return

    token = tl.maximum(_slots(*listing, tl.arange(0, SLOTS), SLOTS), 0) // fan
    shared = codes, scales, token, x_rows, columns, part, parts, part_blocks
    if LAYOUT == OTHER or which < first_of_other:
        sums = accumulate(weights, row, codebook, *shared, LAYOUT, STAGES, DIALECT)
    else:
        sums = accumulate(weights, row, other_codebook, *shared, OTHER, STAGES, DIALECT)
    sums = tl.reshape(sums, PAIRS, PAIR, SLOTS)

    if not FOR_PREFILL and tl.num_programs(2) > 1:
        own = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        partial += own * tl.num_programs(2) * sums.numel
        if not _arrives_last(
            sums, partial, counters + own, _slots(*listing, tl.arange(0, SLOTS), SLOTS) >= 0
        ):
            return
        sums = _sum_of_parts(partial, _slots(*listing, tl.arange(0, SLOTS), SLOTS) >= 0, PAIRS, SLOTS)

    # A wide tile ends in two turns, and finds its slots again, because registers are scarce.
    TURNS: tl.constexpr = 2 if SLOTS > 32 else 1
    OWN: tl.constexpr = SLOTS // TURNS
    turns = unstacked(tl.permute(tl.reshape(sums, PAIRS, PAIR, TURNS, OWN), 2, 0, 1, 3))
    span = first, first + rows
    for turn in tl.static_range(TURNS):
        slot = _slots(*listing, turn * OWN + tl.arange(0, OWN), SLOTS)
        targets = out + slot.to(tl.int64) * out_stride + _pick(which, column0, column1, column2)
        if gated:
            own_rows = (first // PANEL + pair) * PANEL + tl.arange(0, PANEL)[None, :]
            gate, up = tl.split(tl.permute(tl.reshape(turns[turn], PAIRS, 2, PANEL, OWN), 0, 2, 3, 1))
            gate = _scaled_and_biased(gate, own_rows, span, scale0 + index, bias0, present)
            up = _scaled_and_biased(up, own_rows, span, scale1 + index, bias1, present >> 2)
            _store(activated(gate, up, epilogue, gate_limit, up_limit), own_rows, span, targets, slot, STORE)
        else:
            both = (first // PANEL + 2 * pair) * PANEL + place
            scale, bias = _pick(which, scale0, scale1, scale2), _pick(which, bias0, bias1, bias2)
            results = _scaled_and_biased(turns[turn], both, span, scale + index, bias, present >> 2 * which)
            _store(results, both, span, targets, slot, epilogue)


@triton.jit
def _pick(which, first, second, third):
    return tl.where(which == 0, first, tl.where(which == 1, second, third))


@triton.jit
def _slots(choosing, count, each, slots, members, place, SLOTS: tl.constexpr):
    """Returns the slots at these places of this program's tile, which are negative where it has none."""
    tile = tl.program_id(0)
    first = tl.where(choosing == IN_TURN, tile % each * SLOTS * count + tile // each, tile)
    slot = first + place * tl.where(choosing == IN_TURN, count, slots)
    return tl.load(members + tile * SLOTS + place, choosing == LISTED, tl.where(slot < slots, slot, -1))


@triton.jit
def _places(PAIRS: tl.constexpr, SLOTS: tl.constexpr):
    """Returns where each of a tile's sums lies among the partial ones."""
    row = tl.arange(0, PAIRS)[:, None, None] * PAIR + tl.arange(0, PAIR)[None, :, None]
    return tl.arange(0, SLOTS) * (PAIRS * PAIR) + row


@triton.jit
def _arrives_last(sums, partial, counter, live):
    """Stores a part's sums, and returns whether the other parts' are stored already."""
    tl.store(partial + tl.program_id(2) * sums.numel + _places(sums.shape[0], sums.shape[2]), sums, live)
    tl.debug_barrier()  # One thread makes the release, which must cover the others' stores.
    last = tl.atomic_add(counter, 1, sem="acq_rel") == tl.num_programs(2) - 1
    tl.store(counter, 0, last)
    tl.debug_barrier()
    return last


@triton.jit
def _sum_of_parts(partial, live, PAIRS: tl.constexpr, SLOTS: tl.constexpr):
    # A small tile loads all its parts at once, because a step of one token waits for this.
    AT_ONCE: tl.constexpr = MAX_PARTS if SLOTS <= 8 else 1
    sums = tl.zeros((PAIRS, PAIR, SLOTS), tl.float32)
    for first in range(0, tl.num_programs(2), AT_ONCE):
        for part in tl.static_range(AT_ONCE):
            places = partial + (first + part) * sums.numel + _places(PAIRS, SLOTS)
            sums += tl.load(places, live & (first + part < tl.num_programs(2)), 0.0, cache_modifier=".cg")
    return sums


@triton.jit
def _scaled_and_biased(sums, row, span, scale, bias, present):
    bias = tl.load(bias + row, (row >= span[0]) & (row < span[1]) & ((present & 2) != 0), other=0.0)
    return tl.fma(sums, tl.load(scale, (present & 1) != 0, other=1.0), bias[:, :, None])


@triton.jit
def _store(results, row, span, targets, slot, epilogue):
    """Stores the rows within `span`, which are those of this program's matrix."""
    row = row[:, :, None]
    targets, wanted = targets + (row - span[0]), (row >= span[0]) & (row < span[1]) & (slot >= 0)
    if epilogue == ADD:
        results += tl.load(targets, wanted, other=0.0)
    elif epilogue == RELU_SQUARED:
        results = tl.where(results < 0, 0.0, results * results)
    tl.store(targets, results, wanted)
