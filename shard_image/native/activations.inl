// The three forms in which a token's row meets the weights. Each row is converted on its own.

// Tokens that share one pass over a panel. Their blocks lie side by side: [tile][block][token].
constexpr int kTileTokens = 8;

// Returns the scale. A row with NaN or infinity gets a NaN scale instead of meaningless codes.
template <int Columns>
INLINE float quantize(const Floats* x, int8_t* codes) {
  Floats peak = {}, poison = {};
  for (int i = 0; i < Columns / 8; ++i) {
    peak = larger(peak, Floats(Quads(x[i]) & 0x7FFFFFFF));
    poison += x[i] * 0.0f;
  }
  const float largest = max_of(peak);
  const float inverse = largest > 1e-30f ? 127.0f / largest : 0.0f;
  for (int i = 0; i < Columns / 8; ++i) store_bytes(codes + 8 * i, rounded(x[i] * inverse));
  return largest / 127.0f + sum_of(poison);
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
  static constexpr int kKind = 1, kColumns = 32;
  int8_t codes[kColumns];
  float scale;
  float total;  // of the values that the codes stand for

  INLINE void set(const Floats* x) {
    scale = quantize<kColumns>(x, codes);
    total = scale * float(sum_codes<kColumns>(codes));
  }
};

// One scale for a whole block of a K type, so that the block is summed in integers.
struct WideRow {
  static constexpr int kKind = 2, kColumns = 256;
  int8_t codes[kColumns];
  int16_t sums_of_16[16];
  int16_t sums_of_32[8];
  float scale;

  INLINE void set(const Floats* x) {
    scale = quantize<kColumns>(x, codes);
    for (int i = 0; i < 16; ++i) sums_of_16[i] = int16_t(sum_codes<16>(codes + 16 * i));
    for (int i = 0; i < 8; ++i) sums_of_32[i] = int16_t(sums_of_16[2 * i] + sums_of_16[2 * i + 1]);
  }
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
        if (input.norm) values[i] = values[i] * factor * load_some(input.norm + column, input.columns - column);
      }
      converted[(size_t(tile) * blocks + block) * kTileTokens + token % kTileTokens].set(values);
    }
  }
}
