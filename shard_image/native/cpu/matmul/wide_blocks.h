// A panel's block for each type whose blocks have 256 columns. It holds the scales, and is given its
// codes as `Parts`. weight_formats.cpp says what a block offers.
#pragma once

#include "isa/elementwise.h"
#include "matmul/activation_quantization.h"
#include "matmul/packed_codes.h"
#include "matmul/stripes.h"

namespace ISA {

// A part's 32 bytes as the file has them.
using FileQuads = uint32_t __attribute__((vector_size(32)));

// Returns the sum, over the parts, of each part's factor times the sum of its activations.
template <int Count>
INLINE Ints dot_with_sums(const Pairs (&factors)[Count], const int16_t* sums) {
  Ints total = {};
#pragma GCC unroll 8
  for (int pair = 0; pair < Count; ++pair)
    total = pair_dot(total, factors[pair], Pairs(spread(sums + 2 * pair)));
  return total;
}

// Subtracts the codes' centre from the sums. The arithmetic is unsigned, because the sums may have wrapped.
INLINE Floats centred(Ints sums, Ints excess, int centre) {
  return to_floats(Ints(Quads(sums) - Quads(excess) * centre));
}

// Q4_K and Q5_K: eight parts of 32 weights, each scale * part's scale * code - min scale * part's min.
template <int Bits>
struct PartedBlock {
  using Row = WideRow;
  static constexpr int kFileBytes = 16 + 32 * Bits;
  uint16_t scales[kPanelRows];
  uint16_t min_scales[kPanelRows];
  // This holds two groups of the parts' scales and two of their mins. A group's parts are ordered 0, 2, 1, 3.
  Codes<6, 4> factors;
  using Part = Codes<Bits>;

  INLINE void unpack(bool mins, Pairs* pairs) const {
#pragma GCC unroll 4
    for (int pair = 0; pair < 4; ++pair)
      pairs[pair] = Pairs(factors.group(2 * mins + pair / 2) >> pair % 2 * 8 & 0x00FF00FF);
  }

  INLINE float factor(bool min, int row, int part) const {
    return float(factors.level(row, 8 * min + part / 4 * 4 + part % 2 * 2 + part / 2 % 2));
  }

  void set_row(Parts<Part> parts, int row, const uint8_t* file) {
    scales[row] = load<uint16_t>(file);
    min_scales[row] = load<uint16_t>(file + 2);
    set_factors(row, file + 4);
    const uint8_t* nibbles = file + kFileBytes - 128;
    for (int part = 0; part < 8; ++part) {
      FileQuads quads = load<FileQuads>(nibbles + part / 2 * 32) >> part % 2 * 4 & 0x0F * kEachByte;
      if constexpr (Bits == 5) quads |= (load<FileQuads>(file + 16) >> part & kEachByte) << 4;
      parts[part].set_row(row, reinterpret_cast<const uint32_t*>(&quads));
    }
  }

  void set_factors(int row, const uint8_t* packed) {
    uint32_t quads[4];
    for (int mins = 0; mins < 2; ++mins) {
      const uint32_t early = load<uint32_t>(packed + 4 * mins);
      quads[2 * mins] = early & 0x3F * kEachByte;
      quads[2 * mins + 1] =
          (load<uint32_t>(packed + 8) >> 4 * mins & 0x0F * kEachByte) | (early >> 2 & 0x30 * kEachByte);
    }
    for (uint32_t& quad : quads) quad = (quad & 0xFF0000FF) | (quad >> 8 & 0xFF00) | (quad << 8 & 0xFF0000);
    factors.set_row(row, quads);
  }

  float value(Parts<Part> parts, int row, int index) const {
    const int part = index / 32;
    return half_to_float(scales[row]) * factor(false, row, part) * float(parts[part].level(row, index % 32)) -
           half_to_float(min_scales[row]) * factor(true, row, part);
  }

  template <int Tokens>
  INLINE void accumulate(Parts<Part> parts, const Row* x, Floats* totals) const {
    Pairs part_scales[4], part_mins[4];
    unpack(false, part_scales);
    Ints sums[Tokens] = {};
#pragma GCC unroll 1
    for (int pair = 0; pair < 4; ++pair) {
      const Pairs both = part_scales[pair];
      parts.fetch(2 * pair).template accumulate<Tokens>(0, 8, x, 2 * pair, factor_of(both, 0), sums);
      parts.fetch(2 * pair + 1).template accumulate<Tokens>(0, 8, x, 2 * pair + 1, factor_of(both, 1), sums);
    }
    unpack(true, part_mins);
    const Floats scale = load_halves(scales), min_scale = -load_halves(min_scales);
#pragma GCC unroll 8
    for (int token = 0; token < Tokens; ++token) {
      const Ints mins = dot_with_sums(part_mins, x[token].sums_of_32);
      const Floats block = multiply_add(to_floats(sums[token]), scale, to_floats(mins) * min_scale);
      totals[token] = multiply_add(block, splat(x[token].scale), totals[token]);
    }
  }
};

// Returns the codes of 32 columns, from 64 bytes in which each run of 32 holds four such parts.
INLINE FileQuads two_bits(const uint8_t* packed, int part) {
  return load<FileQuads>(packed + part / 4 * 32) >> part % 4 * 2 & 0x03 * kEachByte;
}

// Q3_K and Q6_K: sixteen parts of 16 weights, each scale * part's scale * (code - centre).
template <int Bits>
struct CentredBlock {
  using Row = WideRow;
  static constexpr int kFileBytes = Bits == 3 ? 110 : 210;
  static constexpr int kCentre = 1 << (Bits - 1);
  uint16_t scales[kPanelRows];
  int8_t part_scales[8][kPanelRows][2];
  using Part = Codes<Bits>;

  static INLINE int part_scale_in(const uint8_t* file, int part) {
    if constexpr (Bits == 6) return int8_t(file[192 + part]);
    return ((file[96 + part % 8] >> part / 8 * 4 & 15) | (file[104 + part % 4] >> part / 4 * 2 & 3) << 4) -
           32;
  }

  static INLINE FileQuads codes_in(const uint8_t* file, int pair) {
    if constexpr (Bits == 3)
      return two_bits(file + 32, pair) | (load<FileQuads>(file) >> pair & kEachByte) << 2;
    const FileQuads low = load<FileQuads>(file + pair / 4 * 64 + pair % 2 * 32) >> pair / 2 % 2 * 4;
    return (low & 0x0F * kEachByte) | two_bits(file + 128, pair) << 4;
  }

  void set_row(Parts<Part> parts, int row, const uint8_t* file) {
    scales[row] = load<uint16_t>(file + kFileBytes - 2);
    for (int pair = 0; pair < 8; ++pair) {
      for (int i = 0; i < 2; ++i) part_scales[pair][row][i] = int8_t(part_scale_in(file, 2 * pair + i));
      const FileQuads quads = codes_in(file, pair);
      parts[pair].set_row(row, reinterpret_cast<const uint32_t*>(&quads));
    }
  }

  float value(Parts<Part> parts, int row, int index) const {
    const int code = parts[index / 32].level(row, index % 32) - kCentre;
    return half_to_float(scales[row]) * float(part_scales[index / 32][row][index / 16 % 2]) * float(code);
  }

  template <int Tokens>
  INLINE void accumulate(Parts<Part> parts, const Row* x, Floats* totals) const {
    Ints sums[Tokens] = {};
#pragma GCC unroll 1
    for (int pair = 0; pair < 8; ++pair) {
      parts.fetch(pair).template accumulate_halves<Tokens>(x, pair, load_pairs(part_scales[pair][0]), sums);
    }
    Pairs factors[8];
    for (int pair = 0; pair < 8; ++pair) factors[pair] = load_pairs(part_scales[pair][0]);
    const Floats scale = load_halves(scales);
#pragma GCC unroll 8
    for (int token = 0; token < Tokens; ++token) {
      const Floats block = centred(sums[token], dot_with_sums(factors, x[token].sums_of_16), kCentre);
      totals[token] = multiply_add(block, scale * x[token].scale, totals[token]);
    }
  }
};

// Q2_K: sixteen parts of 16 weights, each scale * part's scale * code - min scale * part's min.
struct TwoBitBlock {
  using Row = WideRow;
  static constexpr int kFileBytes = 84;
  uint16_t scales[kPanelRows];
  uint16_t min_scales[kPanelRows];
  int8_t factors[8][kPanelRows][2];  // a scale in the low nibble, a min in the high one
  using Part = Codes<2>;

  INLINE Pairs nibbles(int pair, int shift) const {
    return Pairs(Quads(load_pairs(factors[pair][0])) >> shift & 0x000F000F);
  }

  void set_row(Parts<Part> parts, int row, const uint8_t* file) {
    scales[row] = load<uint16_t>(file + 80);
    min_scales[row] = load<uint16_t>(file + 82);
    for (int pair = 0; pair < 8; ++pair) {
      store(factors[pair][row], load<uint16_t>(file + 2 * pair));
      const FileQuads quads = two_bits(file + 16, pair);
      parts[pair].set_row(row, reinterpret_cast<const uint32_t*>(&quads));
    }
  }

  float value(Parts<Part> parts, int row, int index) const {
    const uint8_t both = factors[index / 32][row][index / 16 % 2];
    return half_to_float(scales[row]) * float(both & 15) * float(parts[index / 32].level(row, index % 32)) -
           half_to_float(min_scales[row]) * float(both >> 4);
  }

  template <int Tokens>
  INLINE void accumulate(Parts<Part> parts, const Row* x, Floats* totals) const {
    Ints sums[Tokens] = {};
    Pairs part_mins[8];
#pragma GCC unroll 1
    for (int pair = 0; pair < 8; ++pair) {
      part_mins[pair] = nibbles(pair, 4);
      parts.fetch(pair).accumulate_halves<Tokens>(x, pair, nibbles(pair, 0), sums);
    }
    const Floats scale = load_halves(scales), min_scale = -load_halves(min_scales);
#pragma GCC unroll 8
    for (int token = 0; token < Tokens; ++token) {
      const Ints mins = dot_with_sums(part_mins, x[token].sums_of_16);
      const Floats block = multiply_add(to_floats(sums[token]), scale, to_floats(mins) * min_scale);
      totals[token] = multiply_add(block, splat(x[token].scale), totals[token]);
    }
  }
};

struct PartedNonLinearBlock {  // IQ4_XS: eight parts of 32 weights, each scale * part's scale * level
  using Row = WideRow;
  static constexpr int kFileBytes = 136;
  uint16_t scales[kPanelRows];
  int8_t part_scales[4][kPanelRows][2];
  using Part = Codes<4, 8, NonLinearLevels>;

  void set_row(Parts<Part> parts, int row, const uint8_t* file) {
    scales[row] = load<uint16_t>(file);
    for (int part = 0; part < 8; ++part) {
      const int low = file[4 + part / 2] >> part % 2 * 4 & 15,
                high = load<uint16_t>(file + 2) >> 2 * part & 3;
      part_scales[part / 2][row][part % 2] = int8_t((low | high << 4) - 32);
      parts[part].set_nibbles(row, file + 8 + 16 * part);
    }
  }

  float value(Parts<Part> parts, int row, int index) const {
    const int part = index / 32;
    return half_to_float(scales[row]) * float(part_scales[part / 2][row][part % 2]) *
           float(parts[part].level(row, index % 32));
  }

  template <int Tokens>
  INLINE void accumulate(Parts<Part> parts, const Row* x, Floats* totals) const {
    Ints sums[Tokens] = {};
#pragma GCC unroll 1
    for (int part = 0; part < 8; ++part) {
      const Factor factor = factor_of(load_pairs(part_scales[part / 2][0]), part % 2);
      parts.fetch(part).accumulate<Tokens>(0, 8, x, part, factor, sums);
    }
    Pairs factors[4];
    for (int pair = 0; pair < 4; ++pair) factors[pair] = load_pairs(part_scales[pair][0]);
    const Floats scale = load_halves(scales);
    for (int token = 0; token < Tokens; ++token) {
      const Floats block = centred(sums[token], dot_with_sums(factors, x[token].sums_of_32), kSignedOffset);
      totals[token] = multiply_add(block, scale * x[token].scale, totals[token]);
    }
  }
};

}  // namespace ISA
