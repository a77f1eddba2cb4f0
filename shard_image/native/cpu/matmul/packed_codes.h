// Codes of 1 to 8 bits for a panel's rows, in bit planes that unpack with a shift and a mask.
// A group is four neighbouring columns.
#pragma once

#include "matmul/activation_quantization.h"

namespace ISA {

constexpr uint32_t kEachByte = 0x01010101;

// Levels are the bytes that codes stand for.
template <int Bits>
struct EvenLevels {
  static constexpr int kLargest = (1 << Bits) - 1;
  static constexpr bool kSigned = false;
  static INLINE Quads of(Quads codes) { return codes; }
};

struct SignedLevels {
  static constexpr int kLargest = 128;
  static constexpr bool kSigned = true;
  static INLINE Quads of(Quads codes) { return codes; }
};

struct NonLinearLevels {
  static constexpr int kLargest = 127;
  static constexpr bool kSigned = true;
  static constexpr int8_t kTable[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                        1,    13,   25,  38,  53,  69,  89,  113};
  static INLINE Quads of(Quads codes) { return look_up(kTable, codes); }
};

// Each level is twice its E2M1 float, plus an offset that lets the cheaper unsigned product be used.
struct MicroFloatLevels {
  static constexpr int kCentre = 12, kLargest = 2 * kCentre;
  static constexpr bool kSigned = false;
  static constexpr int8_t kTable[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  static INLINE Quads of(Quads codes) { return look_up(kTable, codes); }
};

// `Groups` groups of codes for each row of a panel, and their products with activations.
template <int Bits, int Groups = 8, class Levels = EvenLevels<Bits>>
struct Codes {
  static constexpr int kLowBits = Bits < 2 ? 1 : Bits < 4 ? 2 : Bits < 8 ? 4 : 8, kHighBits = Bits - kLowBits;
  static constexpr int kGroupsPerLowPlane = 8 / kLowBits, kGroupsPerHighPlane = kHighBits ? 8 / kHighBits : 1;
  static constexpr int kLowPlanes = Groups / kGroupsPerLowPlane, kPlanes = Groups * Bits / 8;
  static constexpr uint32_t kLowMask = ((1u << kLowBits) - 1) * kEachByte;
  static constexpr uint32_t kHighMask = ((1u << kHighBits) - 1) * kEachByte;
  // The products of this many groups with 8-bit activations fit in a Partial.
  static constexpr int kGroupsPerPartial = kWidePartials ? Groups : INT16_MAX / (2 * 127 * Levels::kLargest);
  // The products treat each level as larger than it is by this much.
  static constexpr int kOffset = Levels::kSigned ? kSignedOffset : 0;

  uint32_t planes[kPlanes][kPanelRows];

  INLINE Quads plane(int index) const {
    return Bits < 8 && kWidePartials ? in_register(load<Quads>(planes[index])) : load<Quads>(planes[index]);
  }

  // With six bits, three of every four groups have a plane's low bits, and so need only a mask. The fourth is
  // this mix of those planes, whose high bits are chosen to make it come out right.
  template <class Words>
  static INLINE Words mixed(Words first, Words second, Words third) {
    return (first >> 2 ^ second >> 4 ^ third >> 6) & 0x3F * kEachByte;
  }

  INLINE Quads group(int index) const {
    if constexpr (Bits == 6) {
      const int first = index / 4 * 3;
      if (index % 4 < 3) return plane(first + index % 4) & 0x3F * kEachByte;
      return mixed(plane(first), plane(first + 1), plane(first + 2));
    }
    Quads codes = plane(index / kGroupsPerLowPlane) >> index % kGroupsPerLowPlane * kLowBits & kLowMask;
    if constexpr (kHighBits > 0) {
      const Quads high = plane(kLowPlanes + index / kGroupsPerHighPlane);
      const int shift = index % kGroupsPerHighPlane * kHighBits - kLowBits;
      codes |= (shift < 0 ? high << -shift : high >> shift) & kHighMask << kLowBits;
    }
    return Levels::of(codes);
  }

  INLINE int level(int row, int column) const { return int8_t(group(column / 4)[row] >> column % 4 * 8); }

  // quads[i] holds the four codes of group i, one in each byte.
  INLINE void set_row(int row, const uint32_t* quads) {
    if constexpr (Bits == 6) {
      for (int plane = 0; plane < kPlanes; plane += 3, quads += 4) {
        const uint32_t lacking = quads[3] ^ mixed(quads[0], quads[1], quads[2]);
        for (int i = 0; i < 3; ++i)
          planes[plane + i][row] = quads[i] | (lacking << 2 * (i + 1) & 0xC0 * kEachByte);
      }
      return;
    }
    uint32_t words[kPlanes] = {};
#pragma GCC unroll 8
    for (int i = 0; i < Groups; ++i) {
      words[i / kGroupsPerLowPlane] |= (quads[i] & kLowMask) << i % kGroupsPerLowPlane * kLowBits;
      if constexpr (kHighBits > 0) {
        words[kLowPlanes + i / kGroupsPerHighPlane] |= (quads[i] >> kLowBits & kHighMask)
                                                       << i % kGroupsPerHighPlane * kHighBits;
      }
    }
    for (int plane = 0; plane < kPlanes; ++plane) planes[plane][row] = words[plane];
  }

  // Sets a row from 16 bytes, whose low nibbles are the first 16 codes and whose high nibbles are the rest.
  INLINE void set_nibbles(int row, const uint8_t* nibbles, uint32_t fifth_bits = 0) {
    uint32_t quads[8];
    for (int i = 0; i < 8; ++i) {
      // The multiplication spreads four bits over four bytes.
      const uint32_t high = (fifth_bits >> 4 * i & 0xF) * 0x00204081 & kEachByte;
      quads[i] = (load<uint32_t>(nibbles + i % 4 * 4) >> i / 4 * 4 & 0x0F * kEachByte) | high << 4;
    }
    set_row(row, quads);
  }

  static INLINE Partial add_group(Partial sums, Quads levels, const int8_t* x) {
    return Levels::kSigned ? signed_dot(sums, levels, x) : dot(sums, levels, x);
  }

  // totals[token] += scale * ((levels - centre) . that token's row)
  template <int Tokens, int Centre = 0>
  INLINE void accumulate(const NarrowRow* x, Floats scale, Floats* totals) const {
    Ints sums[Tokens];
    Partial partial[Tokens];
#pragma GCC unroll 8
    for (int token = 0; token < Tokens; ++token) {
      sums[token] = x[token].negated_sums() * (Centre + kOffset);
    }
#pragma GCC unroll 8
    for (int i = 0; i < Groups; ++i) {
      const Quads levels = group(i);
#pragma GCC unroll 8
      for (int token = 0; token < Tokens; ++token) {
        const int8_t* codes = x[token].codes + 4 * i;
        if constexpr (kWidePartials) {
          sums[token] = Ints(add_group(Partial(sums[token]), levels, codes));
        } else {
          partial[token] = add_group(i % kGroupsPerPartial ? partial[token] : Partial{}, levels, codes);
          if ((i + 1) % kGroupsPerPartial == 0 || i + 1 == Groups)
            sums[token] = in_register(sums[token] + widen(partial[token]));
        }
      }
    }
#pragma GCC unroll 8
    for (int token = 0; token < Tokens; ++token) {
      totals[token] = multiply_add(to_floats(sums[token]), scale * x[token].scale, totals[token]);
    }
  }

  // sums[token] += factor * (groups [first, first + count) . that token's `part`, in units of its scale)
  template <int Tokens>
  INLINE void accumulate(int first, int count, const WideRow* x, int part, Factor factor, Ints* sums) const {
    Partial partial[Tokens];
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) {
      const Quads levels = group(first + i);
#pragma GCC unroll 8
      for (int token = 0; token < Tokens; ++token) {
        const int8_t* codes = x[token].codes + part * kPartColumns + 4 * (first + i);
        partial[token] = add_group(i % kGroupsPerPartial ? partial[token] : Partial{}, levels, codes);
        if ((i + 1) % kGroupsPerPartial == 0 || i + 1 == count) {
          sums[token] = add_scaled(sums[token], partial[token], factor, x[token].steps[part]);
        }
      }
    }
  }

  // Does the same for all the groups, with one of the `factors` for each half of them.
  template <int Tokens>
  INLINE void accumulate_halves(const WideRow* x, int part, Pairs factors, Ints* sums) const {
    if constexpr (kWidePartials) {
      Partial partial[2][Tokens];
#pragma GCC unroll 8
      for (int i = 0; i < Groups; ++i) {
        const Quads levels = group(i);
#pragma GCC unroll 8
        for (int token = 0; token < Tokens; ++token) {
          Partial& sum = partial[i / 4][token];
          sum = add_group(i % 4 ? sum : Partial{}, levels, x[token].codes + part * kPartColumns + 4 * i);
        }
      }
      if constexpr (16 * 127 * Levels::kLargest <= INT16_MAX) {
        // Each half's sum fits in 16 bits, so one product of pairs scales both.
#pragma GCC unroll 8
        for (int token = 0; token < Tokens; ++token) {
          const Quads both = (Quads(partial[0][token]) & 0xFFFF) | Quads(partial[1][token]) << 16;
          const Words stepped = Words(factors) * Words(spread(x[token].steps[part]));
          sums[token] = in_register(pair_dot(sums[token], Pairs(both), Pairs(stepped)));
        }
        return;
      }
      // The halves share a step, which saves a multiplication.
      const Ints first = Ints(Quads(factors) << 16) >> 16, second = Ints(factors) >> 16;
#pragma GCC unroll 8
      for (int token = 0; token < Tokens; ++token) {
        const Ints both = widen(partial[0][token]) * first + widen(partial[1][token]) * second;
        const Quads step = Quads(splat(load<float>(x[token].steps[part]))) >> 16;
        sums[token] = in_register(Ints(Quads(sums[token]) + Quads(both) * step));
      }
    } else {
      // This takes one token at a time, so that the registers need to hold only one partial sum.
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const Quads levels[] = {group(4 * half), group(4 * half + 1), group(4 * half + 2),
                                group(4 * half + 3)};
        const Factor factor = factor_of(factors, half);
        asm("" : "+r"(x));  // or the first half's steps are kept for the second, on the stack
#pragma GCC unroll 8
        for (int token = 0; token < Tokens; ++token) {
          const int8_t* codes = x[token].codes + part * kPartColumns + 16 * half;
          Partial partial;
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i) {
            partial = add_group(i % kGroupsPerPartial ? partial : Partial{}, levels[i], codes + 4 * i);
            if ((i + 1) % kGroupsPerPartial == 0 || i == 3)
              sums[token] = add_scaled(sums[token], partial, factor, x[token].steps[part]);
          }
        }
      }
    }
  }
};

}  // namespace ISA
