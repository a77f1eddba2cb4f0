"""The CPU kernels' work on rows of activations, operation for operation, so that the bits are the same.

These follow activation_quantization.h, level_row.h, elementwise.h and matmul.cpp in shard_image/native/cpu.
They rely on the launcher's ban on fusion, and avoid Triton's `/` and `exp`, which are approximate, and its
`-x`, which is `0 - x`.
"""

import triton
import triton.language as tl

from layerline.models.features import Activation
from layerline_shard.backends.cuda.launcher import kernel

_SILU, _GELU = tl.constexpr(int(Activation.SILU)), tl.constexpr(int(Activation.GELU))
_CLAMPED_SILU, _SITU = tl.constexpr(int(Activation.CLAMPED_SILU)), tl.constexpr(int(Activation.SITU))
_RELU_SQUARED = tl.constexpr(int(Activation.RELU_SQUARED))
_LARGEST_STEP, _LARGEST_SHIFT, _OUTLIER_RATIO = tl.constexpr(8), tl.constexpr(12), tl.constexpr(256.0)


@triton.jit
def multiply_add(a, b, c, FUSED: tl.constexpr):
    a, b = tl.broadcast(a, b)
    return tl.fma(a, b, c) if FUSED else a * b + c


@triton.jit
def _like(x, value):
    return tl.full(x.shape, value, tl.float32)


@triton.jit
def _rounded(x):
    """Adding 1.5 * 2^23 pushes the fraction out of the mantissa, rounding to the nearest even."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def _magnitude_bits(x):
    """In the order of these, a value that is not finite beats all others."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _peak_from_bits(bits):
    return tl.where(bits < 0x7F800000, bits, 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def _codes(x, FORM: tl.constexpr):
    """Quantises [block, part, column]. Returns the codes, each part's step, and each block's scale."""
    peaks = tl.max(_magnitude_bits(x), 2, keep_dims=True)
    most = tl.max(peaks, 1, keep_dims=True)
    largest_code = _like(most, 127.0 * _LARGEST_STEP if FORM == "wide" else 127.0)
    scale = tl.div_rn(_peak_from_bits(most), largest_code)
    inverse = tl.where(scale > 1e-32, tl.div_rn(_like(scale, 1.0), scale), 0.0)
    steps = tl.full(peaks.shape, 1, tl.int32)
    if FORM == "wide":
        needed = tl.where(inverse > 0, peaks.to(tl.float32, bitcast=True) * inverse * (1.0 / 127), 0.0)
        steps = tl.minimum(tl.maximum((needed + 0.999).to(tl.int32), 1), _LARGEST_STEP)
        inverse = tl.div_rn(tl.broadcast_to(inverse, steps.shape), steps.to(tl.float32))
    elif FORM == "level":
        # Two floats' bits differ by 2^23 for each time that the smaller can be doubled.
        doublings = tl.minimum((most - peaks) >> 23, _LARGEST_SHIFT)
        inverse *= (steps << doublings).to(tl.float32)
        steps = steps << _LARGEST_SHIFT >> doublings
        scale *= 0.5**_LARGEST_SHIFT.value
    return _rounded(x * inverse), steps, scale


@kernel("codes")
def quantize_as_cpu(
    x, stride, rows, row_blocks, codes, terms, scales, ARITHMETIC: tl.constexpr, BLOCKS: tl.constexpr
):
    """Writes some blocks' codes and scales, and a word for each group.

    The word's low half is the group's step, and its high half is the sum of its codes times that. If blocks
    have several parts, what the codes round away is quantised too, as `rows` further rows.
    """
    PARTS: tl.constexpr = ARITHMETIC.parts
    IN_PART: tl.constexpr = 32 // ARITHMETIC.group_columns
    block = (tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS))[:, None, None]
    part, column = tl.arange(0, PARTS)[None, :, None], tl.arange(0, 32)[None, None, :]
    inside, start = block < rows * row_blocks, (block // row_blocks).to(tl.int64) * stride
    values = tl.load(x + start + (block % row_blocks * PARTS + part) * 32 + column, inside, other=0.0)
    for remainder in tl.static_range(1 if PARTS == 1 else 2):
        code, step, scale = _codes(values, ARITHMETIC.form)
        sums = tl.sum(tl.reshape(code, (BLOCKS, PARTS, IN_PART, ARITHMETIC.group_columns)), 3)
        place = block.to(tl.int64) + remainder * rows * row_blocks
        group = (place * PARTS + part) * IN_PART + tl.arange(0, IN_PART)[None, None, :]
        tl.store(codes + (place * PARTS + part) * 32 + column, code.to(tl.int8), inside)
        tl.store(terms + group, step | sums * step << 16, inside)
        tl.store(scales + place, scale, inside)
        values -= (code * step).to(tl.float32) * scale


@kernel()
def find_outliers(x, stride, rows, parts, outliers, LANES: tl.constexpr, ROWS: tl.constexpr):
    """Marks the rows whose peak is far over their mean magnitude, which is summed in the CPU's lanes."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    lanes = x + tl.minimum(row, rows - 1)[:, None] * stride + tl.arange(0, LANES)[None, :]
    peaks, sums = tl.zeros((ROWS, LANES), tl.int32), tl.zeros((ROWS, LANES), tl.float32)
    for part in range(parts):
        own = tl.zeros((ROWS, LANES), tl.float32)
        for vector in tl.static_range(32 // LANES):
            bits = _magnitude_bits(tl.load(lanes + part * 32 + vector * LANES))
            peaks = tl.maximum(peaks, bits)
            own += bits.to(tl.float32, bitcast=True)
        sums += own
    # A sum of two has only one order.
    for halving in tl.static_range(1, 5):
        if LANES >> halving > 0:
            sums = tl.sum(tl.reshape(sums, (ROWS, 2, LANES >> halving)), 1)
    total = tl.reshape(sums, (ROWS,))
    limit = tl.div_rn(total * _OUTLIER_RATIO, (tl.zeros((ROWS,), tl.int32) + parts * 32).to(tl.float32))
    tl.store(outliers + row, (_peak_from_bits(tl.max(peaks, 1)) > limit).to(tl.int32), row < rows)


@triton.jit
def _at_most(x, limit):
    """Unlike `tl.minimum`, this keeps a NaN."""
    return tl.where(x > limit, limit, x)


@triton.jit
def _clamped(x, least, most):
    return _at_most(tl.where(x < least, least, x), most)


@triton.jit
def _exponential(x, FUSED: tl.constexpr):
    clamped = _clamped(x, -87.0, 88.0)
    power = _rounded(clamped * 1.44269504)
    rest = multiply_add(power.to(tl.float32), _like(x, -0.693145751953125), clamped, FUSED)
    rest = multiply_add(power.to(tl.float32), _like(x, -1.42860682e-6), rest, FUSED)
    series = multiply_add(_like(x, 1.0 / 5040), rest, _like(x, 1.0 / 720), FUSED)
    series = multiply_add(series, rest, _like(x, 1.0 / 120), FUSED)
    series = multiply_add(series, rest, _like(x, 1.0 / 24), FUSED)
    series = multiply_add(series, rest, _like(x, 1.0 / 6), FUSED)
    series = multiply_add(series, rest, _like(x, 0.5), FUSED)
    series = multiply_add(series, rest, _like(x, 1.0), FUSED)
    series = multiply_add(series, rest, _like(x, 1.0), FUSED)
    return tl.where(x < -60.0, 0.0, series * ((power + 127) << 23).to(tl.float32, bitcast=True))


@triton.jit
def _times_sigmoid(x, of, FUSED: tl.constexpr):
    return tl.div_rn(x, _exponential(of * -1.0, FUSED) + 1.0)


@triton.jit
def _soft_capped(x, cap, FUSED: tl.constexpr):
    grown = _exponential(x * tl.div_rn(_like(x, 2.0), _like(x, cap)), FUSED)
    return tl.div_rn(grown - 1.0, grown + 1.0) * cap


@kernel("gates", "ups")
def activate_as_cpu(
    gates, ups, parts, activation, gate_limit, up_limit, FUSED: tl.constexpr, PARTS: tl.constexpr
):
    """Replaces `ups` with the activation's result. Both have `parts` runs of 32 values in all."""
    part = tl.program_id(0).to(tl.int64) * PARTS + tl.arange(0, PARTS)[:, None]
    place, inside = part * 32 + tl.arange(0, 32)[None, :], part < parts
    gate, up = tl.load(gates + place, inside, other=0.0), tl.load(ups + place, inside, other=0.0)
    if activation == _SILU:
        up = _times_sigmoid(gate, gate, FUSED) * up
    elif activation == _GELU:
        up = _times_sigmoid(gate, 1.59576912 * (gate + 0.044715 * gate * gate * gate), FUSED) * up
    elif activation == _RELU_SQUARED:
        up = tl.where(up < 0, 0.0, up)
        up *= up
    elif activation == _CLAMPED_SILU:
        gate = _at_most(gate, gate_limit)
        up = _times_sigmoid(gate, gate, FUSED) * _clamped(up, up_limit * -1.0, up_limit)
    elif activation == _SITU:
        if up_limit != 0:
            up = _soft_capped(up, up_limit, FUSED)
        up = _times_sigmoid(_soft_capped(gate, gate_limit, FUSED), gate, FUSED) * up
    else:
        gate = _at_most(gate, 7.0)
        up = _times_sigmoid(gate, gate * 1.702, FUSED) * (_clamped(up, -7.0, 7.0) + 1.0)
    tl.store(ups + place, up, inside)


@kernel("outputs", "out")
def sum_experts_as_cpu(
    outputs, places, weights, rows, used, parts, out, FUSED: tl.constexpr, ROWS: tl.constexpr
):
    """Sums 256 columns of some tokens' weighted outputs, in the order in which the experts were chosen."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * 256 + tl.arange(0, 256)[None, :]
    inside, total = (row < rows) & (column < parts * 32), tl.zeros((ROWS, 256), tl.float32)
    for choice in range(used):
        place = tl.load(places + row * used + choice, row < rows, other=0).to(tl.int64)
        weight = tl.load(weights + row * used + choice, row < rows, other=0.0)
        output = tl.load(outputs + place * (parts * 32) + column, inside, other=0.0)
        total = multiply_add(output, weight, total, FUSED)
    # The CPU adds the sum to zeros, which makes a negative zero positive.
    tl.store(out + row * (parts * 32) + column, tl.where(total == 0, 0.0, total), inside)
