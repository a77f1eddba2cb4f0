// The primitives in AVX-512, with VNNI. isa_portable.h says what each does.
#pragma once

// GCC 12 takes the intrinsics' own undefined vectors for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace ISA {
constexpr int kLanes = 16;
}

#include "isa/vectors.h"

namespace ISA {

constexpr int kTileTokens = 8;

INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats load_halves(const uint16_t* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_halves(uint16_t* to, Floats x) { store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Floats load_bfloats(const uint16_t* from) {
  return Floats(Quads(_mm512_cvtepu16_epi32(load<__m256i>(from))) << 16);
}

INLINE Ints load_bytes(const int8_t* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
INLINE void store_bytes(int8_t* to, Ints x) { store(to, _mm512_cvtepi32_epi8(__m512i(x))); }

INLINE Quads look_up(const int8_t* table, Quads indices) {
  return Quads(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indices)));
}

INLINE Quads look_up_low(const int8_t* table, Quads bytes) { return look_up(table, bytes); }

// Tables of words are looked up in registers, in place of gather_words.
#define PERMUTES_WORDS

// Each lane picks one of the table's words. With 5 bits, those of `low` pick. With 8 or 9, its low byte does,
// and the ninth bit is the lowest of `high`. Other bits are ignored.
template <int Bits>
INLINE Words permute_words(const uint16_t* table, Words low, Words high = Words{}) {
  const auto some = [&](int i) { return load<__m512i>(table + 32 * i); };
  if constexpr (Bits == 5) {
    return Words(_mm512_permutexvar_epi16(__m512i(low), some(0)));
  } else if constexpr (Bits == 7) {
    // The first permutation leaves the indices in the lanes that are the second's.
    const __mmask32 late = _mm512_test_epi16_mask(__m512i(low), _mm512_set1_epi16(64));
    const __m512i mixed = _mm512_mask2_permutex2var_epi16(some(2), __m512i(low), late, some(3));
    return Words(_mm512_mask2_permutex2var_epi16(some(0), mixed, _knot_mask32(late), some(1)));
  } else {
    const __mmask32 late =
        _mm512_test_epi16_mask(__m512i(Bits == 8 ? low : high), _mm512_set1_epi16(Bits == 8 ? 128 : 1));
    return Words(_mm512_mask_blend_epi16(late, __m512i(permute_words<Bits - 1>(table, low)),
                                         __m512i(permute_words<Bits - 1>(table + (1 << (Bits - 1)), low))));
  }
}

using Partial = Ints;
using Pairs = __m512i;
using Factor = __m512i;  // a pair of numbers, one of which is zero
constexpr bool kWidePartials = true;
constexpr int kSignedOffset = 128;

INLINE __m512i spread(const void* four_bytes) { return _mm512_set1_epi32(load<int32_t>(four_bytes)); }

INLINE Partial dot(Partial sums, Quads codes, const int8_t* x) {
#ifdef __AVX512VNNI__
  // The intrinsic makes GCC copy the sums from one register to another.
  asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(codes), "m"(*reinterpret_cast<const int32_t*>(x)));
  return sums;
#else  // emulated
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), spread(x)));
#endif
}

INLINE Partial dot(Partial sums, Quads codes, Quads x) {
#ifdef __AVX512VNNI__
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(x));
  return sums;
#else
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(x)));
#endif
}

INLINE Partial signed_dot(Partial sums, Quads codes, const int8_t* x) {
  return dot(sums, codes ^ 0x80808080, x);
}

INLINE Ints widen(Partial sums) { return sums; }
INLINE Pairs load_pairs(const int8_t* from) { return _mm512_cvtepi8_epi16(load<__m256i>(from)); }

INLINE Ints pair_dot(Ints sums, Pairs pairs, Pairs others) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), pairs, others));
}

INLINE Factor factor_of(Pairs pairs, int which) { return Factor(Quads(pairs) & 0xFFFFu << 16 * which); }

INLINE Ints add_scaled(Ints sums, Partial partial, Factor factor, const int16_t* step) {
  return in_register(Ints(Quads(sums) + Quads(partial) * Quads(_mm512_madd_epi16(factor, spread(step)))));
}

}  // namespace ISA
