// The primitives in Arm's NEON, with the dot product of Armv8.2. isa_portable.h says what each does.
#pragma once

#include <arm_neon.h>

namespace ISA {
constexpr int kLanes = 4;
}

#include "isa/vectors.h"

namespace ISA {

constexpr int kTileTokens = 8;

INLINE Floats splat(float x) { return Floats(vdupq_n_f32(x)); }

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

INLINE Floats load_halves(const uint16_t* from) { return Floats(vcvt_f32_f16(load<float16x4_t>(from))); }
INLINE void store_halves(uint16_t* to, Floats x) { store(to, vcvt_f16_f32(float32x4_t(x))); }
INLINE Floats load_bfloats(const uint16_t* from) { return Floats(vshll_n_u16(load<uint16x4_t>(from), 16)); }

INLINE Ints load_bytes(const int8_t* from) {
  return Ints(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))))));
}

INLINE void store_bytes(int8_t* to, Ints x) {
  const int16x4_t shorts = vmovn_s32(int32x4_t(x));
  store(to, vget_lane_u32(uint32x2_t(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

INLINE Quads look_up(const int8_t* table, Quads indices) {
  return Quads(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(indices)));
}

INLINE Quads look_up_low(const int8_t* table, Quads bytes) { return look_up(table, bytes & 0x0F0F0F0F); }

INLINE Words gather_words(const uint16_t* table, const uint16_t* indices) {
  Words picked = {};
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) picked[i] = table[indices[i]];
  return picked;
}

using Partial = Ints;
using Pairs = int16x8_t;
using Factor = Ints;
constexpr bool kWidePartials = true;
constexpr int kSignedOffset = 0;

INLINE Quads spread(const void* four_bytes) { return Quads(vdupq_n_u32(load<uint32_t>(four_bytes))); }

INLINE Partial signed_dot(Partial sums, Quads codes, const int8_t* x) {
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(codes), int8x16_t(spread(x))));
}

INLINE Partial dot(Partial sums, Quads codes, const int8_t* x) { return signed_dot(sums, codes, x); }
INLINE Partial dot(Partial sums, Quads codes, Quads x) {
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(codes), int8x16_t(x)));
}

INLINE Ints widen(Partial sums) { return sums; }
INLINE Pairs load_pairs(const int8_t* from) { return vmovl_s8(vld1_s8(from)); }

INLINE Ints pair_dot(Ints sums, Pairs pairs, Pairs others) {
  return sums + Ints(vpaddq_s32(vmull_s16(vget_low_s16(pairs), vget_low_s16(others)),
                                vmull_high_s16(pairs, others)));
}

INLINE Factor factor_of(Pairs pairs, int which) { return Ints(Quads(pairs) << 16 * (1 - which)) >> 16; }

INLINE Ints add_scaled(Ints sums, Partial partial, Factor factor, const int16_t* step) {
  return Ints(Quads(sums) + Quads(partial) * Quads(factor * int32_t(*step)));
}

}  // namespace ISA
