// The three forms in which a token's row meets the weights. Each row is converted on its own.

// Tokens that share one pass over a panel. Their blocks lie side by side: [tile][block][token].
constexpr int kTileTokens = 8;

constexpr int kPartColumns = 32;

// NaN if any value is not finite, so that the row's scale is NaN and its meaningless codes do no harm.
INLINE float peak_of_part(const Floats* x) {
  Floats peak = {}, poison = {};
  for (int i = 0; i < kPartColumns / 8; ++i) {
    peak = larger(peak, Floats(Quads(x[i]) & 0x7FFFFFFF));
    poison += x[i] * 0.0f;
  }
  return max_of(peak) + sum_of(poison);
}

INLINE void quantize_part(const Floats* x, float scale, int8_t* codes) {
  const float inverse = scale > 1e-32f ? 1.0f / scale : 0.0f;
  for (int i = 0; i < kPartColumns / 8; ++i) store_bytes(codes + 8 * i, rounded(x[i] * inverse));
}

template <int Count>
INLINE int sum_codes(const int8_t* codes) {
  int sum = 0;
  for (int i = 0; i < Count; ++i) sum += codes[i];
  return sum;
}

struct FloatRow {
  static constexpr int kKind = 0, kColumns = 32;
  float values[kColumns];

  INLINE void set(const Floats* x) { __builtin_memcpy(values, x, sizeof values); }
};

struct NarrowRow {
  static constexpr int kKind = 1, kColumns = kPartColumns;
  int8_t codes[kColumns];
  float scale;
  float total;  // of the values that the codes stand for

  INLINE void set(const Floats* x) {
    scale = peak_of_part(x) / 127.0f;
    quantize_part(x, scale, codes);
    total = scale * float(sum_codes<kColumns>(codes));
  }

  INLINE Pairs weigh(Pairs factor, int) const { return factor; }
};

// One float scale for a whole block of a K type, so that the block is summed in integers. Each part has
// a small whole multiple of it, or one outlier would cost all 256 values their precision.
struct WideRow {
  static constexpr int kKind = 2, kColumns = 8 * kPartColumns;
  static constexpr int kLargestStep = 8;  // the most for which `sums_of_32` fit
  int8_t codes[kColumns];
  int16_t steps[8][2];  // each twice
  int16_t sums_of_16[16];
  int16_t sums_of_32[8];
  float scale;

  INLINE void set(const Floats* x) {
    Floats peaks;
    for (int part = 0; part < 8; ++part) peaks[part] = peak_of_part(x + 4 * part);
    scale = max_of(peaks) / (127.0f * kLargestStep) + sum_of(peaks * 0.0f);
    const Ints needed = rounded(peaks * (scale > 1e-32f ? 1.0f / (127.0f * scale) : 0.0f) + 0.499f);
    for (int part = 0; part < 8; ++part) {
      const int step = at_most(at_least(needed[part], 1), kLargestStep);
      int8_t* own = codes + part * kPartColumns;
      quantize_part(x + 4 * part, scale * float(step), own);
      for (int half = 0; half < 2; ++half) {
        steps[part][half] = int16_t(step);
        sums_of_16[2 * part + half] = int16_t(step * sum_codes<16>(own + 16 * half));
      }
      sums_of_32[part] = int16_t(sums_of_16[2 * part] + sums_of_16[2 * part + 1]);
    }
  }

  INLINE Pairs weigh(Pairs factor, int part) const { return times(factor, steps[part]); }
};

constexpr int kRowKinds = 3;

template <class Row>
size_t converted_bytes(const Input& input) {
  const size_t rows = size_t(blocks_for(input.tokens, kTileTokens)) * kTileTokens;
  return (rows * blocks_for(input.columns, Row::kColumns) * sizeof(Row) + 63) / 64 * 64;
}

float inverse_rms(const Input& input, const float* x) {
  Floats squares = {};
  for (int i = 0; i < input.columns; i += 8) {
    const Floats some = load_some(x + i, input.columns - i);
    squares = multiply_add(some, some, squares);
  }
  return 1.0f / __builtin_sqrtf(sum_of(squares) / float(input.columns) + input.epsilon);
}

template <class Row>
void convert_tile(const Input& input, int tile, Row* converted) {
  const int blocks = blocks_for(input.columns, Row::kColumns);
  for (int token = tile * kTileTokens; token < at_most((tile + 1) * kTileTokens, input.tokens); ++token) {
    const float* x = input.values + size_t(token) * input.columns;
    const float factor = input.norm ? inverse_rms(input, x) : 1.0f;
    for (int block = 0; block < blocks; ++block) {
      Floats values[Row::kColumns / 8];
      for (int i = 0, column = block * Row::kColumns; i < Row::kColumns / 8; ++i, column += 8) {
        values[i] = load_some(x + column, input.columns - column);
        if (input.norm)
          values[i] = values[i] * factor * load_some(input.norm + column, input.columns - column);
      }
      converted[(size_t(tile) * blocks + block) * kTileTokens + token % kTileTokens].set(values);
    }
  }
}
