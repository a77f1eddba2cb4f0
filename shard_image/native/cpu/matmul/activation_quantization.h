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

  INLINE float value(int column) const {
    return float(codes[column] * steps[column / kPartColumns][0]) * scale;
  }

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

// Calls `use` with the number and the values of each block of a row of the input, after its norm.
template <int Columns, class Use>
INLINE void for_each_block(const Input& input, const float* x, Use use) {
  const Norm& norm = input.norm;
  const float factor = norm.weights ? inverse_rms(norm, x) : 1.0f;
  for (int column = 0, block = 0; column < input.columns; ++block) {
    Floats values[Columns / kLanes];
    for (Floats& some : values) {
      some =
          norm.weights ? normalised(norm, x, factor, column) : load_some(x + column, input.columns - column);
      column += kLanes;
    }
    use(block, values);
  }
}

// Converts a row of the input to blocks that lie `stride` apart.
template <class Row>
void convert_row(const Input& input, const float* x, uint8_t* first, int stride) {
  for_each_block<Row::kColumns>(input, x, [&](int block, const Floats* values) INLINE_LAMBDA {
    reinterpret_cast<Row*>(first)[block * stride].set(values);
  });
}

// A few tokens, such as a text's first, have values thousands of times the others in some layers. Eight bits
// then lose the neighbours of those, and later tokens attend to the damage.
constexpr float kOutlierRatio = 256;

inline bool has_outlier(const Input& input, const float* x) {
  Ints peaks = {};
  Floats sums = {};
  for_each_block<kPartColumns>(input, x, [&](int, const Floats* values) INLINE_LAMBDA {
    peaks = kLargerInts(peaks, peak_bits(values));
    Floats part = {};
    for (int i = 0; i < kPartVectors; ++i) part += Floats(Ints(values[i]) & 0x7FFFFFFF);
    sums += part;
  });
  return peak_from_bits(combine_lanes(peaks, kLargerInts)) > kOutlierRatio * sum_of(sums) / input.columns;
}

// Converts what `convert_row` rounds away, to blocks that follow each other.
template <class Row>
void convert_remainder(const Input& input, const float* x, uint8_t* first) {
  for_each_block<Row::kColumns>(input, x, [&](int block, Floats* values) INLINE_LAMBDA {
    Row& row = reinterpret_cast<Row*>(first)[block];
    row.set(values);
    for (int column = 0; column < Row::kColumns; ++column)
      values[column / kLanes][column % kLanes] -= row.value(column);
    row.set(values);
  });
}

// One form of activations. The sizes are those of a block.
struct RowForm {
  int columns;
  size_t bytes;
  void (*convert)(const Input&, const float* x, uint8_t* first, int stride);
  // If this is set, a row with an outlier is multiplied a second time, for its remainder.
  void (*convert_remainder)(const Input&, const float* x, uint8_t* first);
};

// Only in a block of several parts does an outlier limit the other parts' precision.
template <class Row>
inline constexpr RowForm kRowForm = [] {
  RowForm form = {Row::kColumns, sizeof(Row), convert_row<Row>, nullptr};
  if constexpr (Row::kColumns > kPartColumns) form.convert_remainder = convert_remainder<Row>;
  return form;
}();

}  // namespace ISA
