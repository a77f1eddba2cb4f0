"""Unpacks the CPU kernels' panels into bytes and scales, so that a few product kernels serve every type.

It reads the layouts of stripes.h, packed_codes.h and the blocks' headers in shard_image/native/cpu/matmul. A
quad is four neighbouring columns. A plane has a word for each of a panel's rows.
"""

import triton
import triton.language as tl

from layerline_shard.backends.cuda.launcher import kernel

_EACH_BYTE = tl.constexpr(0x01010101)


@triton.jit
def _load_as(address, dtype: tl.constexpr):
    return tl.load(address.to(tl.pointer_type(dtype)))


@triton.jit
def _half(address):
    return _load_as(address, tl.float16).to(tl.float32)


@triton.jit
def _locate(panels, row, part, rows, parts, FORMAT: tl.constexpr, LANES: tl.constexpr):
    """Returns the addresses of the header and the codes of the block that holds a row's part."""
    PARTS: tl.constexpr = FORMAT.arithmetic.parts
    PART: tl.constexpr = FORMAT.part_bytes * LANES
    HEADER: tl.constexpr = FORMAT.header_bytes * LANES
    block, blocks = row // LANES * (parts // PARTS) + part // PARTS, rows // LANES * (parts // PARTS)
    if PARTS == 8:
        header = blocks * (8 * PART) + block * HEADER
        codes = (part % 4 * 2 * blocks + 2 * block + part % 8 // 4) * PART
    else:
        start = (block % 4 * (blocks // 4) + block // 4) * (HEADER + PARTS * PART)
        header = start if PARTS == 1 else start + PARTS * PART
        codes = start + HEADER if PARTS == 1 else start + part % PARTS * PART
    return panels + header, panels + codes


@triton.jit
def _packed_quad(planes, quad, BITS: tl.constexpr, LANES: tl.constexpr):
    """Returns a word with a code in each byte. `planes` points at the row's word in the first plane."""
    if BITS == 6:
        planes += quad // 4 * (12 * LANES)
        first, second = _load_as(planes, tl.uint32), _load_as(planes + 4 * LANES, tl.uint32)
        third = _load_as(planes + 8 * LANES, tl.uint32)
        # Every fourth quad is a mix of the three planes.
        late = tl.where(quad % 4 == 2, third, first >> 2 ^ second >> 4 ^ third >> 6)
        codes = tl.where(quad % 4 < 2, tl.where(quad % 4 == 0, first, second), late) & 0x3F * _EACH_BYTE
    elif BITS == 8:
        codes = _load_as(planes + quad * (4 * LANES), tl.int32)
    else:
        LOW: tl.constexpr = 1 if BITS == 1 else BITS // 2 * 2
        low = _load_as(planes + quad * LOW // 8 * (4 * LANES), tl.int32)
        codes = low >> quad * LOW % 8 & ((1 << LOW) - 1) * _EACH_BYTE
        if BITS > LOW:
            codes |= (_load_as(planes + LOW * 4 * LANES, tl.int32) >> quad & _EACH_BYTE) << LOW
    return codes.to(tl.int32, bitcast=True)


@triton.jit
def _plain_quad(codes, table, lane, quad, FORMAT: tl.constexpr, LANES: tl.constexpr):
    """Returns a word with a level in each byte, for a type that has a code for each weight."""
    planes = codes + 4 * lane
    if FORMAT.arithmetic.form == "level":
        # Here a word has two of the first eight columns, and two of the next eight.
        first, shift = quad // 4 * 4 + quad % 2 * 2, quad // 2 % 2 * 16
        packed = _packed_quad(planes, first, FORMAT.code_bits, LANES) >> shift & 0xFFFF
        packed |= _packed_quad(planes, first + 1, FORMAT.code_bits, LANES) >> shift << 16
    else:
        packed = _packed_quad(planes, quad, FORMAT.code_bits, LANES)
    levels = tl.zeros_like(packed)
    for byte in tl.static_range(4):
        levels |= (tl.load(table + (packed >> 8 * byte & 0xFF)).to(tl.int32) & 0xFF) << 8 * byte
    return levels


@triton.jit
def _field(planes, index, BITS: tl.constexpr, dtype: tl.constexpr, LANES: tl.constexpr):
    """Returns one of the numbers that are packed in a lane of 16 or 32 bits."""
    IN_PLANE: tl.constexpr = dtype.primitive_bitwidth // BITS
    word = _load_as(planes + index // IN_PLANE * (4 * LANES), dtype).to(tl.int32)
    return word >> index % IN_PLANE * BITS & (1 << BITS) - 1


@triton.jit
def _grid_scale_bits(header, lane, group, FORMAT: tl.constexpr, LANES: tl.constexpr):
    """A grid's header ends with its groups' scales, any third bits of those, and the block's factor."""
    GROUPS: tl.constexpr = 256 // FORMAT.arithmetic.group_columns
    scales = header + (FORMAT.header_bytes - 2 - FORMAT.grid.scale_bits * GROUPS // 8) * LANES
    if FORMAT.grid.scale_bits == 3:
        third = _field(scales + 4 * LANES + 2 * lane, group, 1, tl.int16, LANES)
        bits = _field(scales + 4 * lane, group, 2, tl.int32, LANES) | third << 2
    elif FORMAT.grid.scale_bits == 4:
        bits = _field(scales + 4 * lane, group, 4, tl.int32, LANES)
    else:
        bits = tl.zeros_like(lane + group)
    return bits


@triton.jit
def _grid_quad(header, codes, table, lane, part, quad, FORMAT: tl.constexpr, LANES: tl.constexpr):
    """Returns a word with a level in each byte, for a type with a grid.

    A row has two lanes of 16 bits, for the first and the last eight of every 16 columns.
    """
    WIDTH: tl.constexpr = FORMAT.grid.entry_columns
    LOOK_UPS: tl.constexpr = 16 // WIDTH
    side = 4 * lane + quad // 2 % 2 * 2
    look_up = quad // 4 if WIDTH == 8 else quad // 4 * 2 + quad % 2
    code = _field(codes + side, look_up, 8, tl.int16, LANES)
    if FORMAT.code_bits > 8:
        code |= _field(header + side, part * LOOK_UPS + look_up, FORMAT.code_bits - 8, tl.int16, LANES) << 8
    levels = _load_as(table + code * WIDTH + quad * 4 % WIDTH, tl.int32)
    if FORMAT.grid.signed == "weights":
        signs = _load_as(codes + 2 * LOOK_UPS * LANES + side, tl.int16).to(tl.int32) >> look_up
        # The signs of a quad's even columns are in the low byte, and those of its odd ones in the high byte.
        if WIDTH == 8:
            signs >>= quad % 2 * 4
            negative = signs >> 2 & 0x0101 | (signs & 0x0101) << 16
        else:
            negative = signs & 0x0101 | (signs >> 4 & 0x0101) << 16
        levels = (levels ^ (negative << 8) - negative) + negative  # No level is 0, so no byte carries.
    elif FORMAT.grid.signed != "":
        if FORMAT.grid.signed == "entries":
            negative = _field(header + 16 * LANES + side, part * LOOK_UPS + look_up, 1, tl.int16, LANES)
        else:
            negative = _grid_scale_bits(header, lane, part, FORMAT, LANES) >> 3
        # One is added or subtracted. A byte's top bit is turned meanwhile, so that none carries.
        levels = (levels ^ -0x7F7F7F80) + (1 - 2 * negative) * _EACH_BYTE ^ -0x7F7F7F80
    return levels


@triton.jit
def _whole_factor(header, lane, group, FORMAT: tl.constexpr, LANES: tl.constexpr):
    """Returns a group's factor in the low 16 bits, and its min in the high 16."""
    if FORMAT.name == "Q4_K" or FORMAT.name == "Q5_K":
        planes, shift = header + 4 * LANES + 4 * lane, (group % 2 * 2 + group // 2 % 2) * 8
        factor = _packed_quad(planes, group // 4, 6, LANES) >> shift & 63
        both = factor | (_packed_quad(planes, 2 + group // 4, 6, LANES) >> shift & 63) << 16
    else:
        pair = header + 2 * ((1 + FORMAT.arithmetic.has_mins + group // 2) * LANES + lane)
        byte = _load_as(pair + group % 2, tl.int8).to(tl.int32)
        both = byte & 15 | (byte >> 4 & 15) << 16 if FORMAT.arithmetic.has_mins else byte
    return both


@triton.jit
def _float_factor(header, lane, group, FORMAT: tl.constexpr, LANES: tl.constexpr):
    if FORMAT.grid is not None:
        unit = _half(header + (FORMAT.header_bytes - 2) * LANES + 2 * lane) * FORMAT.grid.unit
        bits = _grid_scale_bits(header, lane, group, FORMAT, LANES)
        bits = bits & 7 if FORMAT.grid.signed == "scales" else bits
        factor = (2 * bits + 1).to(tl.float32) * unit  # This is exact.
    elif FORMAT.name == "NVFP4":
        bits = tl.load(header + group * LANES + lane).to(tl.int32)  # an E4M3, which is halved
        normal = ((bits + (119 << 3)) << 20).to(tl.float32, bitcast=True)
        factor = tl.where(bits < 8, bits.to(tl.float32) * 2.0**-10, normal)
    else:
        factor = _half(header + 2 * lane)
    return factor


@kernel("levels", "factors", "scales")
def unpack_panels(
    panels, table, tiles, parts, levels, factors, scales, FORMAT: tl.constexpr, LANES: tl.constexpr
):
    """Unpacks 256 columns of 32 rows, of a stack that has `tiles` times as many rows.

    `levels` is [row, column], as bytes. `factors` is [group, row], as words. `scales` is [block, row] or,
    with mins, [block, 2, row]. Programs at the right edge repeat the last part.
    """
    ARITHMETIC: tl.constexpr = FORMAT.arithmetic
    rows, row = tiles * 32, tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
    lane, quad = row % LANES, tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    part = tl.minimum(quad // 8, parts - 1)
    header, codes = _locate(panels, row, part, rows, parts, FORMAT, LANES)
    if FORMAT.grid is None:
        words = _plain_quad(codes, table, lane, quad % 8, FORMAT, LANES)
    else:
        words = _grid_quad(header, codes, table, lane, part % 8, quad % 8, FORMAT, LANES)
    tl.store(levels.to(tl.pointer_type(tl.int32)) + row * (parts * 8) + quad, words, quad < parts * 8)

    if ARITHMETIC.form != "narrow":
        IN_PART: tl.constexpr = 32 // ARITHMETIC.group_columns
        group = tl.program_id(1) * (8 * IN_PART) + tl.arange(0, 8 * IN_PART)[None, :]
        header, _ = _locate(panels, row, tl.minimum(group // IN_PART, parts - 1), rows, parts, FORMAT, LANES)
        in_block = group % (ARITHMETIC.parts * IN_PART)
        if ARITHMETIC.form == "wide":
            factor = _whole_factor(header, lane, in_block, FORMAT, LANES)
        else:
            factor = _float_factor(header, lane, in_block, FORMAT, LANES).to(tl.int32, bitcast=True)
        tl.store(factors + group * rows + row, factor, group < parts * IN_PART)

    if ARITHMETIC.form != "level":
        block = tl.program_id(1) * (8 // ARITHMETIC.parts) + tl.arange(0, 8 // ARITHMETIC.parts)[None, :]
        first_part = block * ARITHMETIC.parts
        header, _ = _locate(panels, row, tl.minimum(first_part, parts - 1), rows, parts, FORMAT, LANES)
        if FORMAT.name == "MXFP4":
            exponent = tl.load(header + lane).to(tl.int32)
            bits = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)  # 2^(exponent - 128)
            scale = bits.to(tl.float32, bitcast=True)
        else:
            scale = _half(header + 2 * lane)
        scales += block * (1 + ARITHMETIC.has_mins) * rows + row
        tl.store(scales, scale, first_part < parts)
        if ARITHMETIC.has_mins:
            tl.store(scales + rows, _half(header + 2 * (LANES + lane)) * -1.0, first_part < parts)
