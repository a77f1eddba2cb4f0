// The forms that a token's activations take for a product with the weights. Each row is converted on
// its own, so that it does not depend on the rest of the batch.
#pragma once

#include "isa/elementwise.h"

namespace ISA {

constexpr int kPartColumns = 32, kPartVectors = kPartColumns / kLanes;

constexpr auto kLargerInts = [](Ints a, Ints b) { return a > b ? a : b; };
constexpr auto kAddedInts = [](Ints a, Ints b) { return Ints(Quads(a) + Quads(b)); };

// Returns each lane's largest magnitude as bits, an order in which a value that is not finite beats all
// others.
INLINE Ints peak_bits(const Floats* x) {
  Ints peaks = Ints(x[0]) & 0x7FFFFFFF;
  for (int i = 1; i < kPartVectors; ++i) peaks = kLargerInts(peaks, Ints(x[i]) & 0x7FFFFFFF);
  return peaks;
}

// Returns NaN for a peak that is not finite, so that the row's scale is NaN and its codes do not matter.
INLINE float peak_from_bits(int32_t bits) {
  return bits < 0x7F800000 ? load<float>(&bits) : __builtin_nanf("");
}

INLINE float peak_of_part(const Floats* x) {
  return peak_from_bits(combine_lanes(peak_bits(x), kLargerInts));
}

INLINE float inverse_or_zero(float scale) { return __builtin_fabsf(scale) > 1e-32f ? 1.0f / scale : 0.0f; }

// Returns lanes that add up to the sum of the codes.
template <int Columns>
INLINE Ints quantize(const Floats* x, float inverse_scale, int8_t* codes) {
  Quads sums = {};
#pragma GCC unroll 8
  for (int i = 0; i < Columns / kLanes; ++i) {
    const Ints some = rounded(x[i] * inverse_scale);
    store_bytes(codes + kLanes * i, some);
    sums += Quads(some);
  }
  return Ints(sums);
}

// A block of activations for weights that are floats.
struct FloatRow {
  static constexpr int kColumns = 32;
  float values[kColumns];

  INLINE void set(const Floats* x) { __builtin_memcpy(values, x, sizeof values); }
};

// A block of 32 activations as 8-bit codes with one scale, for the types of narrow_blocks.h.
struct NarrowRow {
  static constexpr int kColumns = kPartColumns;
  int8_t codes[kColumns];
  float scale;
  int32_t negated_sum;  // minus the sum of the codes

  INLINE void set(const Floats* x) {
    scale = peak_of_part(x) / 127.0f;
    const Ints sums = quantize<kColumns>(x, inverse_or_zero(scale), codes);
    negated_sum = -int16_t(combine_lanes(sums, kAddedInts));
  }

  // The sum goes through a float, because that broadcast needs only a load port.
  INLINE Ints negated_sums() const { return Ints(splat(load<float>(&negated_sum))); }
};

// A block of 256 activations for the types of wide_blocks.h. It has one float scale, so that the block is
// summed in integers. Each part has a small whole multiple of that scale, or one outlier would cost all 256
// values their precision.
struct WideRow {
  static constexpr int kColumns = 8 * kPartColumns;
  static constexpr int kLargestStep = 8;  // the largest for which `sums_of_32` cannot overflow
  int8_t codes[kColumns];
  int16_t steps[8][2];  // each is stored twice
  int16_t sums_of_16[16];
  int16_t sums_of_32[8];
  float scale;

  INLINE void set(const Floats* x) {
    Ints lanes_of_peaks[8], lanes_of_sums[16];
    int32_t peaks[8], sums[16], most = 0;
    for (int part = 0; part < 8; ++part) lanes_of_peaks[part] = peak_bits(x + part * kPartVectors);
    combine_each<8>(lanes_of_peaks, kLargerInts, peaks);
    for (int32_t peak : peaks) most = at_least(most, peak);
    scale = peak_from_bits(most) / (127.0f * kLargestStep);
    const float inverse = inverse_or_zero(scale);
    float inverses[8];
    for (int part = 0; part < 8; ++part) {
      const float needed = inverse > 0 ? load<float>(peaks + part) * inverse * (1.0f / 127) : 0.0f;
      const int step = at_most(at_least(int(needed + 0.999f), 1), kLargestStep);
      steps[part][0] = steps[part][1] = int16_t(step);
      inverses[part] = inverse / float(step);
    }
    for (int half = 0; half < 16; ++half) {
      lanes_of_sums[half] = quantize<16>(x + half * 16 / kLanes, inverses[half / 2], codes + 16 * half);
    }
    combine_each<16>(lanes_of_sums, kAddedInts, sums);
    for (int half = 0; half < 16; ++half)
      sums_of_16[half] = int16_t(steps[half / 2][half % 2] * int16_t(sums[half]));
    for (int part = 0; part < 8; ++part)
      sums_of_32[part] = int16_t(sums_of_16[2 * part] + sums_of_16[2 * part + 1]);
  }
};

// Converts a row of the input, after its norm, to blocks that lie `stride` apart.
template <class Row>
void convert_row(const Input& input, const float* x, uint8_t* first, int stride) {
  const Norm& norm = input.norm;
  const float factor = norm.weights ? inverse_rms(norm, x) : 1.0f;
  for (int column = 0, index = 0; column < input.columns; index += stride) {
    Floats values[Row::kColumns / kLanes];
    for (Floats& some : values) {
      some =
          norm.weights ? normalised(norm, x, factor, column) : load_some(x + column, input.columns - column);
      column += kLanes;
    }
    reinterpret_cast<Row*>(first)[index].set(values);
  }
}

// One form of activations. The sizes are those of a block.
struct RowForm {
  int columns;
  size_t bytes;
  void (*convert)(const Input&, const float* x, uint8_t* first, int stride);
};

template <class Row>
inline constexpr RowForm kRowForm = {Row::kColumns, sizeof(Row), convert_row<Row>};

}  // namespace ISA
