// What the low-bit types have in common: weights that unpack to small whole levels, and the form that
// activations take for a product with those.
#pragma once

#include "matmul/activation_quantization.h"

namespace ISA {

// A level is held with this added, so that the product of unsigned bytes can be used.
constexpr int kLevelOffset = 65;

// Sixteen columns of a panel. Each of the four groups has two columns of the first eight and two of the last.
struct Half {
  Quads levels[4];
};

// Returns which byte of which group a column of a Half is, as 4 * group + byte.
constexpr int place_in_half(int column) { return column % 8 / 2 * 4 + column / 8 * 2 + column % 2; }

// Puts 16 bytes, one for each column, in the order of a Half.
INLINE void interleave(void* bytes) {
  using EightPairs = uint16_t __attribute__((vector_size(16)));
  const EightPairs pairs = load<EightPairs>(bytes);
  store(bytes, __builtin_shufflevector(pairs, pairs, 0, 4, 1, 5, 2, 6, 3, 7));
}

// A block of activations as 8-bit codes. Each part's scale is the block's times a power of two, or one
// outlier would cost the whole block its precision. Applying that takes a shift, which leaves the multipliers
// free. A run is the groups that one Partial sums.
template <int Columns, int RunGroups>
struct LevelRow {
  static constexpr int kColumns = Columns, kRunGroups = RunGroups, kParts = Columns / kPartColumns;
  static constexpr int kLargestShift = 12;  // a part's sum has at most 19 bits with its sign
  int8_t codes[Columns];
  // A run's Partial starts from its seed, which cancels kLevelOffset. The sum may wrap around on the way.
  int32_t seeds[Columns / 4 / RunGroups];
  int32_t shifts[kParts];
  float scale;

  // Returns a sum of products with the part's codes in units of `scale`.
  INLINE Floats in_units(Ints sum, int part) const {
    return to_floats(Ints(Quads(sum) << Quads(spread(shifts + part))));
  }

  INLINE float value(int column) const {
    const int code = codes[column / 16 * 16 + place_in_half(column % 16)];
    return float(code * (1 << shifts[column / kPartColumns])) * scale;
  }

  INLINE void set(const Floats* x) {
    Ints lanes_of_peaks[kParts];
    int32_t peaks[kParts], most = 0;
    for (int part = 0; part < kParts; ++part) lanes_of_peaks[part] = peak_bits(x + part * kPartVectors);
    combine_each<kParts>(lanes_of_peaks, kLargerInts, peaks);
    for (int32_t peak : peaks) most = at_least(most, peak);
    const float coarsest = peak_from_bits(most) / 127.0f, inverse = inverse_or_zero(coarsest);
    scale = coarsest / (1 << kLargestShift);
#pragma GCC unroll 8
    for (int part = 0; part < kParts; ++part) {
      // Two floats' bits differ by 2^23 for each time that the smaller can be doubled.
      const int doublings = at_most((most - peaks[part]) >> 23, kLargestShift);
      shifts[part] = kLargestShift - doublings;
      quantize<kPartColumns>(x + part * kPartVectors, inverse * float(1 << doublings),
                             codes + part * kPartColumns);
    }
#pragma GCC unroll 16
    for (int column = 0; column < Columns; column += 16) interleave(codes + column);
    set_seeds();
  }

 private:
  INLINE void set_seeds() {
    const int8_t offsets[4] = {-kLevelOffset, -kLevelOffset, -kLevelOffset, -kLevelOffset};
    const Partial start = Partial(Ints{} + 4 * kSignedOffset * kLevelOffset);
    Ints of_groups[Columns / 4 / kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < Columns / 4 / kLanes; ++i)
      of_groups[i] = Ints(signed_dot(start, load<Quads>(codes + i * sizeof(Quads)), offsets));
    const auto added = [](Ints a, Ints b) {
      return kWidePartials ? kAddedInts(a, b) : Ints(Words(a) + Words(b));
    };
    combine_each<Columns / 4 / RunGroups, RunGroups>(of_groups, added, seeds);
  }
};

// Returns the longest run that has one scale, and whose true sum fits in a Partial.
constexpr int run_groups(int scale_columns, int largest_level) {
  int groups = scale_columns < kPartColumns ? 4 : 8;
  while (!kWidePartials && 2 * groups * 127 * largest_level > INT16_MAX) groups /= 2;
  return groups;
}

template <int Columns, int ScaleColumns, int LargestLevel>
using RowFor = LevelRow<Columns, run_groups(ScaleColumns, LargestLevel)>;

}  // namespace ISA
