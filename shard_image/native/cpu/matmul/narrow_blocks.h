// A panel's block for each type whose blocks have 32 columns. weight_formats.cpp says what a block offers.
#pragma once

#include "isa/elementwise.h"
#include "matmul/activation_quantization.h"
#include "matmul/packed_codes.h"

namespace ISA {

// F32, F16 and BF16.
template <Type Kind, class Stored>
struct FloatBlock {
  using Row = FloatRow;
  static constexpr int kFileBytes = Row::kColumns * sizeof(Stored);
  Stored values[Row::kColumns][kPanelRows];

  INLINE Floats column(int index) const {
    if constexpr (Kind == Type::F16)
      return load_halves(values[index]);
    else if constexpr (Kind == Type::BF16)
      return load_bfloats(values[index]);
    else
      return load<Floats>(values[index]);
  }

  void set_row(int row, const uint8_t* file) {
    for (int i = 0; i < Row::kColumns; ++i) values[i][row] = load<Stored>(file + i * sizeof(Stored));
  }

  float value(int row, int index) const { return column(index)[row]; }

  template <int Tokens>
  INLINE void accumulate(const Row* x, Floats* totals) const {
    // Each block gets a fresh sum, so that a lone token is not one long chain of dependent additions.
    Floats sums[Tokens] = {};
#pragma GCC unroll 4
    for (int i = 0; i < Row::kColumns; ++i) {
      const Floats weights = column(i);
#pragma GCC unroll 8
      for (int token = 0; token < Tokens; ++token)
        sums[token] = multiply_add(weights, splat(x[token].values[i]), sums[token]);
    }
    for (int token = 0; token < Tokens; ++token) totals[token] += sums[token];
  }
};

struct ByteFloatBlock {  // F8_E4M3
  using Row = FloatRow;
  static constexpr int kFileBytes = Row::kColumns;
  // As a float16 with the same bits of exponent and mantissa, a value is smaller by this factor.
  static constexpr float kFactor = 256;
  int8_t values[Row::kColumns][kPanelRows];

  // Writes two columns as such float16s.
  INLINE void halves(int first, uint16_t (&out)[2][kPanelRows]) const {
    const Words bits = Words(load_pairs(values[first])) << 7 & 0xBF80;
    store(out, bits | ((bits + 0x80) & 0x4000));  // only a NaN carries into the exponent's fifth bit
  }

  void set_row(int row, const uint8_t* file) {
    for (int i = 0; i < Row::kColumns; ++i) values[i][row] = int8_t(file[i]);
  }

  float value(int row, int index) const {
    uint16_t two[2][kPanelRows];
    halves(index / 2 * 2, two);
    return half_to_float(two[index % 2][row]) * kFactor;
  }

  template <int Tokens>
  INLINE void accumulate(const Row* x, Floats* totals) const {
    Floats sums[Tokens] = {};
#pragma GCC unroll 2
    for (int i = 0; i < Row::kColumns; i += 2) {
      uint16_t two[2][kPanelRows];
      halves(i, two);
      const Floats even = load_halves(two[0]), odd = load_halves(two[1]);
#pragma GCC unroll 8
      for (int token = 0; token < Tokens; ++token) {
        sums[token] = multiply_add(even, splat(x[token].values[i]), sums[token]);
        sums[token] = multiply_add(odd, splat(x[token].values[i + 1]), sums[token]);
      }
    }
    for (int token = 0; token < Tokens; ++token)
      totals[token] = multiply_add(sums[token], splat(kFactor), totals[token]);
  }
};

struct ByteBlock {  // Q8_0
  using Row = NarrowRow;
  static constexpr int kFileBytes = 34;
  uint16_t scales[kPanelRows];
  Codes<8, 8, SignedLevels> codes;

  void set_row(int row, const uint8_t* file) {
    scales[row] = load<uint16_t>(file);
    for (int i = 0; i < 8; ++i) codes.planes[i][row] = load<uint32_t>(file + 2 + 4 * i);
  }

  float value(int row, int index) const {
    return half_to_float(scales[row]) * float(codes.level(row, index));
  }

  template <int Tokens>
  INLINE void accumulate(const Row* x, Floats* totals) const {
    codes.accumulate<Tokens>(x, load_halves(scales), totals);
  }
};

// Q4_0, Q4_1, Q5_0 and Q5_1: scale * code + base, where the base is stored or centres the codes.
template <int Bits, bool StoredBase>
struct SmallBlock {
  using Row = NarrowRow;
  static constexpr int kHalves = 1 + StoredBase, kCentre = StoredBase ? 0 : 1 << (Bits - 1);
  static constexpr int kFileBytes = 2 * kHalves + 4 * Bits;
  uint16_t halves[kHalves][kPanelRows];
  Codes<Bits> codes;

  INLINE Floats base() const {
    return load_halves(halves[kHalves - 1]) * (StoredBase ? 1.0f : -float(kCentre));
  }

  void set_row(int row, const uint8_t* file) {
    for (int i = 0; i < kHalves; ++i) halves[i][row] = load<uint16_t>(file + 2 * i);
    codes.set_nibbles(row, file + kFileBytes - 16, Bits == 5 ? load<uint32_t>(file + 2 * kHalves) : 0);
  }

  float value(int row, int index) const {
    return half_to_float(halves[0][row]) * float(codes.level(row, index)) + base()[row];
  }

  template <int Tokens>
  INLINE void accumulate(const Row* x, Floats* totals) const {
    codes.template accumulate<Tokens, kCentre>(x, load_halves(halves[0]), totals);
    if constexpr (StoredBase) {
      const Floats negated_base = -base();
      for (int token = 0; token < Tokens; ++token) {
        const Floats sum = to_floats(x[token].negated_sums());
        totals[token] = multiply_add(sum * x[token].scale, negated_base, totals[token]);
      }
    }
  }
};

struct NonLinearBlock {  // IQ4_NL: scale * level
  using Row = NarrowRow;
  static constexpr int kFileBytes = 18;
  uint16_t scales[kPanelRows];
  Codes<4, 8, NonLinearLevels> codes;

  void set_row(int row, const uint8_t* file) {
    scales[row] = load<uint16_t>(file);
    codes.set_nibbles(row, file + 2);
  }

  float value(int row, int index) const {
    return half_to_float(scales[row]) * float(codes.level(row, index));
  }

  template <int Tokens>
  INLINE void accumulate(const Row* x, Floats* totals) const {
    codes.accumulate<Tokens>(x, load_halves(scales), totals);
  }
};

struct MicroFloatBlock {  // MXFP4: a power of two * a four-bit float
  using Row = NarrowRow;
  static constexpr int kFileBytes = 17;
  int8_t exponents[kPanelRows];
  Codes<4, 8, MicroFloatLevels> codes;

  // Returns 2^(exponent - 128). The first term is the larger for the two scales that are subnormal.
  INLINE Floats scales() const {
    const Ints exponent = load_bytes(exponents) & 0xFF;
    return larger(Floats((exponent + 1) << 21), Floats(Quads(exponent - 1) << 23));
  }

  void set_row(int row, const uint8_t* file) {
    exponents[row] = int8_t(file[0]);
    codes.set_nibbles(row, file + 1);
  }

  float value(int row, int index) const {
    return scales()[row] * float(codes.level(row, index) - MicroFloatLevels::kCentre);
  }

  template <int Tokens>
  INLINE void accumulate(const Row* x, Floats* totals) const {
    codes.accumulate<Tokens, MicroFloatLevels::kCentre>(x, scales(), totals);
  }
};

}  // namespace ISA
