// A panel's block for each low-bit type that stores a code for every weight. low_bit_formats.cpp says what a
// block offers.
#pragma once

#include "matmul/low_bit/codebooks.h"
#include "matmul/low_bit/level_row.h"
#include "matmul/wide_blocks.h"

namespace ISA {

// Sets a row of a part from its 32 codes, one in each byte.
template <class Part>
INLINE void set_interleaved(Part& part, int row, FileQuads codes) {
  uint32_t quads[8];
  store(quads, codes);
  interleave(quads);
  interleave(quads + 4);
  part.set_row(row, quads);
}

template <class Part>
INLINE Half half_of(const Part& part, int which) {
  return {{part.group(4 * which), part.group(4 * which + 1), part.group(4 * which + 2),
           part.group(4 * which + 3)}};
}

struct WithoutCodebook {
  struct Prepared {};
  struct Found {};
  static INLINE void prepare(const auto&, unsigned, Prepared&) {}
  static INLINE Found find(const auto&, unsigned, Prepared, const Codebook*) { return {}; }
};

// The levels are -1, 0, 1 and 2, or with one bit -1 and 1.
template <int Bits>
struct FromMinusOneLevels {
  static constexpr int kLargest = kLevelOffset + 2;
  static constexpr bool kSigned = false;
  static INLINE Quads of(Quads codes) { return codes << (2 - Bits) | (kLevelOffset - 1) * kEachByte; }
};

// Q1_0, Q2_0 and TQ2_0: scale * level
template <Type Kind, int Bits, int Columns>
struct OneScaleBlock : WithoutCodebook {
  using Row = RowFor<Columns, Columns, 2>;
  using Part = Codes<Bits, 8, FromMinusOneLevels<Bits>>;
  static constexpr int kFileBytes = 2 + Columns * Bits / 8, kScaleColumns = Columns;
  uint16_t scales[kPanelRows];

  void set_scales(int row, const uint8_t* file) {
    scales[row] = load<uint16_t>(file + (Kind == Type::TQ2_0 ? kFileBytes - 2 : 0));
  }

  void set_part(Part& codes, unsigned part, int row, const uint8_t* file, const Codebook*) {
    if constexpr (Kind == Type::TQ2_0) return set_interleaved(codes, row, two_bits(file, part));
    // The shifts spread four codes over four bytes.
    FileQuads quads;
    for (int i = 0; i < 8; ++i) {
      const int bit = (8 * part + i) * 4 * Bits;
      quads[i] = file[2 + bit / 8] >> bit % 8 & ((1 << 4 * Bits) - 1);
    }
    quads |= quads << (8 - Bits);
    quads |= quads << 2 * (8 - Bits);
    set_interleaved(codes, row, quads & ((1 << Bits) - 1) * kEachByte);
  }

  INLINE Half half(const Part& codes, Found, unsigned, int which) const { return half_of(codes, which); }
  INLINE Floats scale(int) const { return load_halves(scales); }
};

// Each level is twice its E2M1 float.
struct FourBitFloatLevels {
  static constexpr int kLargest = kLevelOffset + MicroFloatLevels::kCentre;
  static constexpr bool kSigned = false;
  static INLINE Quads of(Quads codes) {
    return MicroFloatLevels::of(codes) + (kLevelOffset - MicroFloatLevels::kCentre) * kEachByte;
  }
};

struct FloatScaledBlock
    : WithoutCodebook {  // NVFP4: four runs of 16 weights, each an E4M3 float * a four-bit float
  static constexpr int kFileBytes = 36, kScaleColumns = 16;
  using Row = RowFor<64, kScaleColumns, MicroFloatLevels::kCentre>;
  using Part = Codes<4, 8, FourBitFloatLevels>;
  int8_t scales[4][kPanelRows];

  // As in llama.cpp, a scale's sign is ignored, and the NaN that has none is 0.
  void set_scales(int row, const uint8_t* file) {
    for (int i = 0; i < 4; ++i) scales[i][row] = file[i] == 0x7F ? 0 : file[i] & 0x7F;
  }

  void set_part(Part& codes, unsigned part, int row, const uint8_t* file, const Codebook*) {
    const uint8_t* nibbles = file + 4 + 16 * part;
    const uint64_t first = load<uint64_t>(nibbles), second = load<uint64_t>(nibbles + 8);
    const uint64_t runs[] = {first, first >> 4, second, second >> 4};
    set_interleaved(codes, row, load<FileQuads>(runs) & 0x0F * kEachByte);
  }

  INLINE Half half(const Part& codes, Found, unsigned, int which) const { return half_of(codes, which); }

  // The scale is halved, since the levels are doubled.
  INLINE Floats scale(int i) const {
    const Ints bits = load_bytes(scales[i]);
    return bits < 8 ? to_floats(bits) * 0x1p-10f : Floats(Quads(bits + (119 << 3)) << 20);
  }
};

}  // namespace ISA
