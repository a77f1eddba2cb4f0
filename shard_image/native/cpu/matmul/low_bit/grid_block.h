// A panel's block for the types of grid_types.h. low_bit_formats.cpp says what a block offers.
//
// A row's lane is two 16-bit words, one for each side of a Half: its first eight columns, and its last. So a
// vector of codes names two entries in each row, and one look-up gives them all.
#pragma once

#include "matmul/low_bit/codebooks.h"
#include "matmul/low_bit/grid_types.h"
#include "matmul/low_bit/level_row.h"
#include "matmul/packed_codes.h"

namespace ISA {

// Returns the bits of each byte of `set` where the mask has ones, and those of `clear` elsewhere.
INLINE Quads select_bits(uint8_t mask, Quads set, Quads clear) {
  return ((set ^ clear) & mask * kEachByte) ^ clear;
}

// `Count` numbers of `Bits` bits in each lane of a vector.
template <class Lane, int Bits, int Count>
struct Fields {
  static constexpr unsigned kInPlane = Bits ? 8 * sizeof(Lane) / Bits : Count;
  Lane planes[Bits ? (Count + kInPlane - 1) / kInPlane : 0][sizeof(Quads) / sizeof(Lane)];

  // Returns field `i` of a part that has `InPart` of them. It is in the lanes' low bits, with others above.
  template <unsigned InPart>
  INLINE Quads get(unsigned part, unsigned i) const {
    if constexpr (!Bits) return Quads{};
    // Only the first shift varies, and the part's fields share it.
    const unsigned first = part * InPart + (kInPlane % InPart ? i : 0);
    return load<Quads>(planes[first / kInPlane]) >> first % kInPlane * Bits >>
           (part * InPart + i - first) * Bits;
  }

  // A lane's fields must be set in order.
  INLINE void set(int lane, unsigned i, unsigned value) {
    if constexpr (Bits > 0) {
      Lane& bits = planes[i / kInPlane][lane];
      bits = (i % kInPlane ? bits : 0) | (value & ((1 << Bits) - 1)) << i % kInPlane * Bits;
    }
  }
};

template <class Grid>
struct GridBlock {
  using Row = RowFor<256, Grid::kScaleColumns, Grid::kLargestLevel>;
  static constexpr int kFileBytes = Grid::kFileBytes, kScaleColumns = Grid::kScaleColumns;
  static constexpr CodeShape kShape = code_shape(Grid::kType);
  static constexpr int kEntryColumns = kShape.entry_columns,
                       kCodeBits = kShape.base_bits + kShape.offset_bits;
  // A part takes this many look-ups, and has this many scales.
  static constexpr int kLookUps = kPartColumns / 2 / kEntryColumns, kScales = kScaleColumns == 16 ? 2 : 1;
  // Three bits would leave some of a plane unused, so the third is kept apart.
  static constexpr bool kThirdBitApart = Grid::kScaleBits == 3;

  struct Part {
    Fields<uint16_t, 8, kLookUps> low_codes;
    uint16_t signs[Grid::kSigned == Signed::kWeights][2 * kPanelRows];
  };

  Fields<uint16_t, kCodeBits - 8, 8 * kLookUps> high_codes;
  Fields<uint16_t, Grid::kSigned == Signed::kEntries, 8 * kLookUps> entry_signs;
  Fields<uint32_t, Grid::kScaleBits - kThirdBitApart, 8 * kScales> scales;
  uint16_t third_scale_bits[kThirdBitApart][kPanelRows];
  uint16_t factors[kPanelRows];

  void set_scales(int row, const uint8_t* file) {
    factors[row] = Grid::factor(file);
    unsigned third_bits = 0;
#pragma GCC unroll 16
    for (int i = 0; i < 8 * kScales; ++i) {
      scales.set(row, i, Grid::scale(file, i));
      third_bits |= (Grid::scale(file, i) >> 2 & 1) << i;
    }
    if constexpr (kThirdBitApart) third_scale_bits[0][row] = third_bits;
  }

  void set_part(Part& codes, unsigned part, int row, const uint8_t* file, const Codebook* book) {
    for (int side = 0; side < 2; ++side) {
      const int lane = 2 * row + side;
      unsigned signs = 0;
#pragma GCC unroll 4
      for (int i = 0; i < kLookUps; ++i) {
        const int in_part = kEntryColumns == 8 ? 2 * i + side : i / 2 * 4 + 2 * side + i % 2;
        const FileEntry entry = Grid::entry(file, 2 * kLookUps * part + in_part);
        const unsigned code = book->codes[entry.index];
        codes.low_codes.set(lane, i, code);
        high_codes.set(lane, part * kLookUps + i, code >> 8);
        entry_signs.set(lane, part * kLookUps + i, entry.signs);
        signs |= kSignPlaces.of[entry.signs] << i;
      }
      if constexpr (Grid::kSigned == Signed::kWeights) codes.signs[0][lane] = signs;
    }
  }

  // A part's entries, after the look-ups.
  struct Found {
    Quads entries[kLookUps];
  };

#ifdef PERMUTES_WORDS
  struct Prepared {};
  INLINE void prepare(const Part&, unsigned, Prepared&) const {}

  INLINE Found find(const Part& codes, unsigned part, const Prepared&, const Codebook* book) const {
    Found found;
#pragma GCC unroll 4
    for (int i = 0; i < kLookUps; ++i) {
      const Words low = Words(codes.low_codes.template get<kLookUps>(0, i));
      const Words high = Words(high_codes.template get<kLookUps>(part, i));
      const Words bases = permute_words<kShape.base_bits>(book->bases, low, high);
      found.entries[i] = Quads(kShape.offset_bits ? bases + permute_words<5>(book->offsets, high) : bases);
    }
    return found;
  }
#else
  // A part's whole codes. They are written well before they are read, because a processor is slow to read
  // many pieces of a vector that it has just stored.
  struct Prepared {
    alignas(Words) uint16_t codes[kLookUps][2 * kPanelRows];
  };

  INLINE void prepare(const Part& codes, unsigned part, Prepared& prepared) const {
#pragma GCC unroll 4
    for (int i = 0; i < kLookUps; ++i) {
      const Words low = Words(codes.low_codes.template get<kLookUps>(0, i));
      const Words high = Words(high_codes.template get<kLookUps>(part, i));
      store(prepared.codes[i], ((low & 0xFF) | high << 8) & uint16_t((1 << kCodeBits) - 1));
    }
  }

  INLINE Found find(const Part&, unsigned, const Prepared& prepared, const Codebook* book) const {
    Found found;
#pragma GCC unroll 4
    for (int i = 0; i < kLookUps; ++i) found.entries[i] = Quads(gather_words(book->words, prepared.codes[i]));
    return found;
  }
#endif

  // A weight's level number and its sign are brought into one nibble, which picks its level from a table.
  INLINE Half half(const Part& codes, const Found& found, unsigned part, int which) const {
    if constexpr (kEntryColumns == 4) {
      Half half;
#pragma GCC unroll 2
      for (int i = 0; i < 2; ++i) {
        const Quads nibbles =
            select_bits(0x11, signs(codes, part, 2 * which + i), found.entries[2 * which + i]);
        half.levels[2 * i] = look_up(kLevels.of[1], nibbles & 0x0F * kEachByte);
        half.levels[2 * i + 1] = look_up(kLevels.of[1], nibbles >> 4 & 0x0F * kEachByte);
      }
      return half;
    } else {
      // Every nibble's fourth bit comes out clear, which spares masking the other nibble off.
      const Quads numbers = found.entries[which],
                  negative = in_register(signs(codes, part, which) & 0x55 * kEachByte);
      const Quads even = select_bits(0x33, numbers, negative),
                  odd = select_bits(0x66, numbers >> 1, negative);
      return {{look_up_low(kLevels.of[0], even), look_up_low(kLevels.of[1], odd),
               look_up_low(kLevels.of[0], even >> 4), look_up_low(kLevels.of[1], odd >> 4)}};
    }
  }

  INLINE Floats scale(int i) const {
    const Floats unit = load_halves(factors) * Grid::kUnit;
    Quads bits = scales.template get<1>(i, 0) & (Grid::kSigned == Signed::kScales ? 7
                                                 : kThirdBitApart                 ? 3
                                                                                  : 15);
    if constexpr (kThirdBitApart) bits |= Quads(load_bfloats(third_scale_bits[0])) >> (14 + i) & 4;
    return Grid::kScaleBits ? multiply_add(to_floats(Ints(bits)), unit + unit, unit) : unit;
  }

 private:
  // Moves each of an entry's signs to where `half` takes it from. The bits above those hold the signs of the
  // part's later look-ups.
  static constexpr auto kSignPlaces = [] {
    struct {
      uint16_t of[1 << kEntryColumns];
    } places = {};
    for (int signs = 0; signs < 1 << kEntryColumns; ++signs) {
      for (int column = 0; column < kEntryColumns; ++column)
        places.of[signs] |= (signs >> column & 1) << (bit_in_word(kEntryColumns, column) ^ kEntryColumns / 4);
    }
    return places;
  }();

  // The first table is for a nibble whose sign is above a number of two bits, and the second for one whose
  // sign is its lowest bit.
  static constexpr auto kLevels = [] {
    const auto level = [](int number, bool negative) {
      return kLevelOffset +
             Grid::level(kEntryColumns == 8 && number >= 3 ? kRepeatedLevel : number, negative);
    };
    struct {
      int8_t of[2][16];
    } levels = {};
    for (int nibble = 0; nibble < 16; ++nibble) {
      levels.of[0][nibble] = level(nibble & 3, nibble >> 2);
      levels.of[1][nibble] = level(nibble >> 1, nibble & 1);
    }
    return levels;
  }();

  INLINE Quads signs(const Part& codes, unsigned part, int i) const {
    if constexpr (Grid::kSigned == Signed::kWeights) return load<Quads>(codes.signs[0]) >> i;
    if constexpr (Grid::kSigned == Signed::kEntries)
      return Quads(-(Words(entry_signs.template get<kLookUps>(part, i)) & 1));
    if constexpr (Grid::kSigned == Signed::kScales) return -(scales.template get<1>(part, 0) >> 3 & 1);
    return Quads{};
  }
};

}  // namespace ISA
