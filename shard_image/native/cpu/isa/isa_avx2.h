// The primitives in AVX2, with FMA and F16C. isa_portable.h says what each does.
#pragma once

#include <immintrin.h>

namespace ISA {
constexpr int kLanes = 8;
}

#include "isa/vectors.h"

namespace ISA {

constexpr int kTileTokens = 8;

INLINE Floats splat(float x) { return Floats{x, x, x, x, x, x, x, x}; }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load_halves(const uint16_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_halves(uint16_t* to, Floats x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Floats load_bfloats(const uint16_t* from) {
  return Floats(Ints(_mm256_cvtepu16_epi32(load<__m128i>(from))) << 16);
}

INLINE Ints load_bytes(const int8_t* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

INLINE Quads look_up(const int8_t* table, Quads indices) {
  return Quads(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
}

INLINE Quads look_up_low(const int8_t* table, Quads bytes) { return look_up(table, bytes); }

// It may read the word after the last that it picks.
INLINE Words gather_words(const uint16_t* table, const uint16_t* indices) {
  __v8hi halves[2];
#pragma GCC unroll 8
  for (int i = 0; i < 16; i += 2) {
    uint32_t two = load<uint32_t>(indices + i);
    asm("" : "+r"(two));  // or each index takes a load of its own
    if (i % 8)
      halves[i / 8][i % 8] = table[two & 0xFFFF];
    else
      halves[i / 8] = __v8hi(_mm_cvtsi32_si128(load<int32_t>(table + (two & 0xFFFF))));
    halves[i / 8][i % 8 + 1] = table[two >> 16];
  }
  return Words(_mm256_set_m128i(__m128i(halves[1]), __m128i(halves[0])));
}

INLINE void store_bytes(int8_t* to, Ints x) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(shorts, shorts));
}

using Partial = __m256i;
using Pairs = __m256i;
using Factor = __m256i;  // the same number twice
constexpr bool kWidePartials = false;
constexpr int kSignedOffset = 0;

// The bytes are broadcast as a float, because that needs only a load port.
INLINE __m256i spread(const void* four_bytes) {
  return __m256i(_mm256_broadcast_ss(static_cast<const float*>(four_bytes)));
}

INLINE Partial add_products(Partial sums, __m256i unsigned_bytes, __m256i signed_bytes) {
  sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(unsigned_bytes, signed_bytes));
  asm("" : "+x"(sums));  // or the compiler regroups the sums and runs out of registers
  return sums;
}

INLINE Partial dot(Partial sums, Quads codes, Quads x) {
  return add_products(sums, __m256i(codes), __m256i(x));
}
INLINE Partial dot(Partial sums, Quads codes, const int8_t* x) { return dot(sums, codes, Quads(spread(x))); }

INLINE Partial signed_dot(Partial sums, Quads codes, const int8_t* x) {
  return add_products(sums, _mm256_abs_epi8(__m256i(codes)), _mm256_sign_epi8(spread(x), __m256i(codes)));
}

INLINE Ints widen(Partial sums) { return Ints(_mm256_madd_epi16(sums, _mm256_set1_epi16(1))); }
INLINE Pairs load_pairs(const int8_t* from) { return _mm256_cvtepi8_epi16(load<__m128i>(from)); }

INLINE Ints pair_dot(Ints sums, Pairs pairs, Pairs others) {
  return sums + Ints(_mm256_madd_epi16(pairs, others));
}

INLINE Factor factor_of(Pairs pairs, int which) {
  const Quads first = {0x01000100, 0x05040504, 0x09080908, 0x0D0C0D0C,
                       0x01000100, 0x05040504, 0x09080908, 0x0D0C0D0C};
  return _mm256_shuffle_epi8(pairs, __m256i(first + 0x02020202u * which));
}

INLINE Ints add_scaled(Ints sums, Partial partial, Factor factor, const int16_t* step) {
  const Quads scaled = Quads(_mm256_madd_epi16(partial, _mm256_mullo_epi16(factor, spread(step))));
  return in_register(Ints(Quads(sums) + scaled));
}

}  // namespace ISA
