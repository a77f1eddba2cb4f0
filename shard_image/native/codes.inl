// Unsigned codes of 4 to 6 bits for a panel's rows, in bit planes that unpack with a shift and a mask.
// A group is four neighbouring columns.

constexpr uint32_t kEachByte = 0x01010101;

template <int Bits, int Groups = 8>
struct Codes {
  static constexpr int kHighBits = Bits - 4;
  static constexpr int kGroupsPerHighPlane = kHighBits ? 8 / kHighBits : 1;
  static constexpr int kLowPlanes = Groups / 2;
  static constexpr uint32_t kHighMask = ((1u << kHighBits) - 1) * kEachByte;
  // How many groups' products with 8-bit activations fit a 16-bit sum.
  static constexpr int kGroupsPerPartial = 8 >> kHighBits;

  uint32_t planes[kLowPlanes + Groups * kHighBits / 8][kPanelRows];

  INLINE Quads group(int index) const {
    Quads codes = load<Quads>(planes[index / 2]) >> index % 2 * 4 & 0x0F * kEachByte;
    if constexpr (kHighBits > 0) {
      const Quads high = load<Quads>(planes[kLowPlanes + index / kGroupsPerHighPlane]);
      const int shift = index % kGroupsPerHighPlane * kHighBits - 4;
      codes |= (shift < 0 ? high << -shift : high >> shift) & kHighMask << 4;
    }
    return codes;
  }

  INLINE int code(int row, int column) const { return group(column / 4)[row] >> column % 4 * 8 & 0xFF; }

  // quads[i] holds the four codes of group i, one in each byte.
  INLINE void set_row(int row, const uint32_t* quads) {
    uint32_t words[sizeof planes / sizeof planes[0]] = {};
#pragma GCC unroll 8
    for (int i = 0; i < Groups; ++i) {
      words[i / 2] |= (quads[i] & 0x0F * kEachByte) << i % 2 * 4;
      if constexpr (kHighBits > 0) {
        words[kLowPlanes + i / kGroupsPerHighPlane] |= (quads[i] >> 4 & kHighMask)
                                                       << i % kGroupsPerHighPlane * kHighBits;
      }
    }
    for (size_t plane = 0; plane < sizeof words / sizeof words[0]; ++plane) planes[plane][row] = words[plane];
  }

  // sums[token] += factor * (groups [first, first + count) . that token's codes of `part`)
  template <int Tokens, class Row>
  INLINE void accumulate(int first, int count, const Row* x, int part, Pairs factor, Ints* sums) const {
    Partial partial[Tokens];
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) {
      const Quads weights = group(first + i);
#pragma GCC unroll 8
      for (int token = 0; token < Tokens; ++token) {
        const Partial products = dot(weights, x[token].codes + part * kPartColumns + 4 * (first + i));
        partial[token] = i % kGroupsPerPartial ? add(partial[token], products) : products;
        if ((i + 1) % kGroupsPerPartial == 0) {
          // Unsigned: Q6_K's sums may wrap round until their centre is taken off.
          sums[token] = Ints(Quads(sums[token]) + Quads(widen(partial[token], x[token].weigh(factor, part))));
        }
      }
    }
  }
};
