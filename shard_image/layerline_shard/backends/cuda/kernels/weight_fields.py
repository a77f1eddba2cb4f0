"""Loads the fields of the layouts in weight_layouts.py, in shapes that suit tensor cores."""

# A tuple's length depends on constants, and Triton allows no annotation for that.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from layerline_shard.backends.cuda import weight_layouts

PANEL = tl.constexpr(weight_layouts.PANEL_ROWS)


@triton.jit
def first_blocks(weights, row, blocks, LAYOUT: tl.constexpr):
    """Returns pointers to the first block of each row, of which a row has `blocks`."""
    first = row if LAYOUT.element != "" else row // PANEL
    return weights + first.to(tl.int64) * blocks * LAYOUT.block_size


@triton.jit
def load_fields(block, spare, lane, BLOCKS: tl.constexpr, LAYOUT: tl.constexpr):
    """Loads `BLOCKS` blocks as tuples of their low slabs, high slabs, words of factors and words of scales.

    `block` and `lane`, which is a row's place in its panel, have two dimensions. Only `spare` blocks follow
    the first, and the last of those is repeated. Loads are few, since compile time grows fast with them.
    """
    GROUPS: tl.constexpr = LAYOUT.block_groups
    LOW: tl.constexpr = 0 if LAYOUT.stored_words else GROUPS * LAYOUT.low_bits
    HIGH: tl.constexpr = GROUPS * LAYOUT.high_bits
    FACTORS: tl.constexpr = LAYOUT.stored_words if LAYOUT.stored_words else GROUPS * LAYOUT.factor_bits // 32
    SIZE: tl.constexpr = LAYOUT.block_size
    threads = block + lane * 4
    low = _load_slabs(threads, LOW // 4, 4 * PANEL, spare, BLOCKS, SIZE)
    if HIGH == 1:  # A thread's high bits fill only a byte.
        high = (block + LOW * PANEL + lane).to(tl.pointer_type(tl.uint8))
        high = _load_slabs(high, 1, 0, spare, BLOCKS, 4 * SIZE)
    else:
        high = _load_slabs(threads + LOW * PANEL, HIGH // 4, 4 * PANEL, spare, BLOCKS, SIZE)
    block += (LOW + HIGH) * PANEL
    factors = _load_words(block + lane, FACTORS, PANEL, spare, BLOCKS, SIZE)
    if LAYOUT.stored_words:  # The codes come from one load of all the words, and only the scales from those.
        word = tl.arange(0, 16 if FACTORS <= 16 else 32)[:, None, None]
        places = (block + lane)[None, :, :] + tl.minimum(word, FACTORS - 1) * PANEL
        low = unstacked(tl.reshape(tl.load(tl.reshape(places, places.numel)), *places.shape, 1))
    if LAYOUT.scale_bits:  # They are loaded through whole words, because nothing smaller can be prefetched.
        scales = _load_words(
            block + FACTORS * PANEL + lane // (32 // LAYOUT.scale_bits), 1, 0, spare, BLOCKS, SIZE
        )
    else:
        scales = factors  # which are not used
    return low, high, factors, scales


@triton.jit
def load_runs(starts, LENGTH: tl.constexpr):
    """Loads a run from each of the aligned `starts`, and returns a tuple along their first dimension.

    The load has two dimensions, which makes Triton keep this order in shared memory. No banks then conflict.
    """
    ALIGNMENT: tl.constexpr = min(16, LENGTH * starts.dtype.element_ty.primitive_bitwidth // 8)
    runs = tl.load(
        tl.multiple_of(tl.reshape(starts, starts.numel), ALIGNMENT)[:, None] + tl.arange(0, LENGTH)
    )
    return unstacked(tl.reshape(runs, *starts.shape, LENGTH))


@triton.jit
def unstacked(items):
    """Returns a tuple of a tensor's slices along its first dimension, which every thread must hold all of."""
    RANK: tl.constexpr = len(items.shape)
    if RANK == 2:
        items = tl.permute(items, 1, 0)
    elif RANK == 3:
        items = tl.permute(items, 1, 2, 0)
    else:
        items = tl.permute(items, 1, 2, 3, 0)
    return _slices(items)


@triton.jit
def _slices(items):
    COUNT: tl.constexpr = items.shape[-1]
    if COUNT == 1:
        slices = (tl.reshape(items, items.shape[:-1]),)
    elif COUNT == 2:
        slices = tl.split(items)
    else:
        even, odd = tl.split(tl.reshape(items, *items.shape[:-1], COUNT // 2, 2))
        even, odd = _slices(even), _slices(odd)
        slices = ()
        for index in tl.static_range(COUNT // 2):
            slices += even[index], odd[index]
    return slices


@triton.jit
def _load_slabs(
    first, COUNT: tl.constexpr, STRIDE: tl.constexpr, spare, BLOCKS: tl.constexpr, BLOCK_SIZE: tl.constexpr
):
    """Loads `COUNT` slabs of each block as a tuple."""
    if COUNT == 0:
        items = (first,)  # which is not used
    else:
        item = tl.arange(0, BLOCKS * COUNT)[:, None, None]
        offset = item % COUNT * STRIDE
        if BLOCKS > 1:
            offset += tl.minimum(item // COUNT, spare) * BLOCK_SIZE
        items = load_runs(first[None, :, :] + offset, 4)
    return items


@triton.jit
def _load_words(
    first, COUNT: tl.constexpr, STRIDE: tl.constexpr, spare, BLOCKS: tl.constexpr, BLOCK_SIZE: tl.constexpr
):
    """Does the same a word at a time. Triton gives loads this small to whichever threads need them."""
    words = () if COUNT else (first,)
    for block in tl.static_range(BLOCKS):
        own = first + tl.minimum(block, spare) * BLOCK_SIZE if block else first
        for word in tl.static_range(COUNT):
            words += (tl.load(own + word * STRIDE),)
    return words
