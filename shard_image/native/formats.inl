// One block of a panel for each GGUF type. Each takes exactly the bytes that its eight rows take in the
// file, and offers:
//   set_row     copy one row's block in from the file's layout, without loss
//   value       one weight
//   accumulate  add the block's product with each token's row to that token's totals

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
    // A fresh sum for each block, so that a lone token is not one long chain of dependent additions.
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

struct ByteBlock {  // Q8_0
  using Row = NarrowRow;
  static constexpr int kFileBytes = 34;
  uint16_t scales[kPanelRows];
  uint32_t groups[8][kPanelRows];

  void set_row(int row, const uint8_t* file) {
    scales[row] = load<uint16_t>(file);
    for (int i = 0; i < 8; ++i) groups[i][row] = load<uint32_t>(file + 2 + 4 * i);
  }

  float value(int row, int index) const {
    return half_to_float(scales[row]) * float(int8_t(groups[index / 4][row] >> index % 4 * 8));
  }

  template <int Tokens>
  INLINE void accumulate(const Row* x, Floats* totals) const {
    Ints sums[Tokens] = {};
#pragma GCC unroll 2
    for (int i = 0; i < 8; ++i) {
      const Quads weights = load<Quads>(groups[i]);
#pragma GCC unroll 8
      for (int token = 0; token < Tokens; ++token)
        sums[token] += widen(signed_dot(weights, x[token].codes + 4 * i), unit_pairs());
    }
    const Floats scale = load_halves(scales);
    for (int token = 0; token < Tokens; ++token) {
      totals[token] = multiply_add(to_floats(sums[token]), scale * x[token].scale, totals[token]);
    }
  }
};

// Q4_0, Q5_0 and Q5_1: scale * code + base, where the base is stored or centres the codes.
template <int Bits, bool StoredBase>
struct SmallBlock {
  using Row = NarrowRow;
  static constexpr int kHalves = 1 + StoredBase;
  static constexpr int kFileBytes = 2 * kHalves + 4 * Bits;
  uint16_t halves[kHalves][kPanelRows];
  Codes<Bits> codes;

  INLINE Floats base() const {
    return load_halves(halves[kHalves - 1]) * (StoredBase ? 1.0f : -float(1 << (Bits - 1)));
  }

  void set_row(int row, const uint8_t* file) {
    for (int i = 0; i < kHalves; ++i) halves[i][row] = load<uint16_t>(file + 2 * i);
    const uint32_t fifth_bits = Bits == 5 ? load<uint32_t>(file + 2 * kHalves) : 0;
    uint32_t quads[8];
    for (int i = 0; i < 8; ++i) {
      // The multiplication deals four bits out to four bytes.
      const uint32_t high = (fifth_bits >> 4 * i & 0xF) * 0x00204081 & kEachByte;
      quads[i] =
          (load<uint32_t>(file + kFileBytes - 16 + i % 4 * 4) >> i / 4 * 4 & 0x0F * kEachByte) | high << 4;
    }
    codes.set_row(row, quads);
  }

  float value(int row, int index) const {
    return half_to_float(halves[0][row]) * float(codes.code(row, index)) + base()[row];
  }

  template <int Tokens>
  INLINE void accumulate(const Row* x, Floats* totals) const {
    Ints sums[Tokens] = {};
    codes.template accumulate<Tokens>(0, 8, x, 0, unit_pairs(), sums);
    const Floats scale = load_halves(halves[0]), offset = base();
    for (int token = 0; token < Tokens; ++token) {
      totals[token] += multiply_add(to_floats(sums[token]), scale * x[token].scale, offset * x[token].total);
    }
  }
};

// Q4_K and Q5_K: eight parts of 32 weights, each scale * part's scale * code - min scale * part's min.
template <int Bits>
struct PartedBlock {
  using Row = WideRow;
  static constexpr int kFileBytes = 16 + 32 * Bits;
  uint16_t scales[kPanelRows];
  uint16_t min_scales[kPanelRows];
  // Unpacks to bytes [scales, mins][pair of parts][row][2].
  Codes<6, 4> factors;
  Codes<Bits> parts[8];

  struct Factors {
    int8_t of[2][4][kPanelRows][2];
  };

  INLINE Factors unpack() const {
    Factors bytes;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) store(bytes.of[i / 2][i % 2 * 2], factors.group(i));
    return bytes;
  }

  void set_row(int row, const uint8_t* file) {
    scales[row] = load<uint16_t>(file);
    min_scales[row] = load<uint16_t>(file + 2);
    set_factors(row, file + 4);
    const uint8_t* nibbles = file + kFileBytes - 128;
    for (int part = 0; part < 8; ++part) {
      Quads quads = load<Quads>(nibbles + part / 2 * 32) >> part % 2 * 4 & 0x0F * kEachByte;
      if constexpr (Bits == 5) quads |= (load<Quads>(file + 16) >> part & kEachByte) << 4;
      parts[part].set_row(row, reinterpret_cast<const uint32_t*>(&quads));
    }
  }

  // A row's factors are spread over several lanes, which it shares with its neighbour.
  void set_factors(int row, const uint8_t* packed) {
    for (int half = 0; half < 2; ++half) {
      const int lane = 4 * half + row / 2, shift = row % 2 * 16;
      uint32_t quads[4];
      for (int i = 0; i < 4; ++i) {
        const int mins = i / 2, part = i % 2 * 4 + 2 * half;
        const uint32_t early = load<uint16_t>(packed + 4 * mins + part % 4);
        const uint32_t late =
            (load<uint16_t>(packed + 8 + part % 4) >> 4 * mins & 0x0F0F) | (early >> 2 & 0x3030);
        quads[i] = (factors.group(i)[lane] & ~(0xFFFFu << shift)) | (part < 4 ? early & 0x3F3F : late)
                                                                        << shift;
      }
      factors.set_row(lane, quads);
    }
  }

  float value(int row, int index) const {
    const Factors bytes = unpack();
    const int part = index / 32;
    return half_to_float(scales[row]) * float(bytes.of[0][part / 2][row][part % 2]) *
               float(parts[part].code(row, index % 32)) -
           half_to_float(min_scales[row]) * float(bytes.of[1][part / 2][row][part % 2]);
  }

  template <int Tokens>
  INLINE void accumulate(const Row* x, Floats* totals) const {
    const Factors bytes = unpack();
    Ints sums[Tokens] = {};
#pragma GCC unroll 1
    for (int pair = 0; pair < 4; ++pair) {
      const Pairs both = load_pairs(bytes.of[0][pair][0]);
      parts[2 * pair].template accumulate<Tokens>(0, 8, x, 2 * pair, twice(both, 0), sums);
      parts[2 * pair + 1].template accumulate<Tokens>(0, 8, x, 2 * pair + 1, twice(both, 1), sums);
    }
    const Floats scale = load_halves(scales), min_scale = -load_halves(min_scales);
    for (int token = 0; token < Tokens; ++token) {
      Ints mins = {};
      for (int pair = 0; pair < 4; ++pair)
        mins += pair_dot(load_pairs(bytes.of[1][pair][0]), x[token].sums_of_32 + 2 * pair);
      const Floats block = multiply_add(to_floats(sums[token]), scale, to_floats(mins) * min_scale);
      totals[token] = multiply_add(block, splat(x[token].scale), totals[token]);
    }
  }
};

struct SixBitBlock {  // Q6_K: sixteen parts of 16 weights, each scale * part's scale * (code - 32)
  using Row = WideRow;
  static constexpr int kFileBytes = 210;
  uint16_t scales[kPanelRows];
  int8_t part_scales[8][kPanelRows][2];
  Codes<6> pairs[8];

  void set_row(int row, const uint8_t* file) {
    scales[row] = load<uint16_t>(file + 208);
    for (int pair = 0; pair < 8; ++pair) {
      store(part_scales[pair][row], load<uint16_t>(file + 192 + 2 * pair));
      const int half = pair / 4, quarter = pair % 4;
      const Quads low =
          load<Quads>(file + 64 * half + quarter % 2 * 32) >> quarter / 2 * 4 & 0x0F * kEachByte;
      const Quads quads = low | (load<Quads>(file + 128 + 32 * half) >> 2 * quarter & 0x03 * kEachByte) << 4;
      pairs[pair].set_row(row, reinterpret_cast<const uint32_t*>(&quads));
    }
  }

  float value(int row, int index) const {
    const int code = pairs[index / 32].code(row, index % 32) - 32;
    return half_to_float(scales[row]) * float(part_scales[index / 32][row][index / 16 % 2]) * float(code);
  }

  template <int Tokens>
  INLINE void accumulate(const Row* x, Floats* totals) const {
    Ints sums[Tokens] = {};
#pragma GCC unroll 1
    for (int pair = 0; pair < 8; ++pair) {
      const Pairs both = load_pairs(part_scales[pair][0]);
      pairs[pair].accumulate<Tokens>(0, 4, x, pair, twice(both, 0), sums);
      pairs[pair].accumulate<Tokens>(4, 4, x, pair, twice(both, 1), sums);
    }
    const Floats scale = load_halves(scales);
    for (int token = 0; token < Tokens; ++token) {
      Ints centre = {};
      for (int pair = 0; pair < 8; ++pair)
        centre += pair_dot(load_pairs(part_scales[pair][0]), x[token].sums_of_16 + 2 * pair);
      totals[token] = multiply_add(to_floats(Ints(Quads(sums[token]) - Quads(centre) * 32)),
                                   scale * x[token].scale, totals[token]);
    }
  }
};

// Calls visit with a null pointer to the type's block, or not at all if the type is unknown.
template <class Visit>
INLINE void with_block(Type type, Visit visit) {
  switch (type) {
    case Type::F32:
      return visit(static_cast<FloatBlock<Type::F32, float>*>(nullptr));
    case Type::F16:
      return visit(static_cast<FloatBlock<Type::F16, uint16_t>*>(nullptr));
    case Type::BF16:
      return visit(static_cast<FloatBlock<Type::BF16, uint16_t>*>(nullptr));
    case Type::Q8_0:
      return visit(static_cast<ByteBlock*>(nullptr));
    case Type::Q4_0:
      return visit(static_cast<SmallBlock<4, false>*>(nullptr));
    case Type::Q5_0:
      return visit(static_cast<SmallBlock<5, false>*>(nullptr));
    case Type::Q5_1:
      return visit(static_cast<SmallBlock<5, true>*>(nullptr));
    case Type::Q4_K:
      return visit(static_cast<PartedBlock<4>*>(nullptr));
    case Type::Q5_K:
      return visit(static_cast<PartedBlock<5>*>(nullptr));
    case Type::Q6_K:
      return visit(static_cast<SixBitBlock*>(nullptr));
  }
}
