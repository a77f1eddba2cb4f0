// The primitives in the compiler's generic vectors, for any little-endian processor.
#pragma once

namespace ISA {
constexpr int kLanes = 8;
}

#include "isa/vectors.h"

namespace ISA {

// This many tokens share one pass over a panel. It is low because a vector takes two registers here.
constexpr int kTileTokens = 4;

using Halves = uint16_t __attribute__((vector_size(16)));
using Shorts = int16_t __attribute__((vector_size(32)));
using EightBytes = int8_t __attribute__((vector_size(8)));
using SixteenBytes = int8_t __attribute__((vector_size(16)));

// The vector is built from two halves, or the compiler would write its lanes to memory one by one.
template <class Vector>
INLINE Vector repeated(const void* four_bytes) {
  using Half = uint32_t __attribute__((vector_size(16)));
  const Half half = Half{} + load<uint32_t>(four_bytes), both[] = {half, half};
  return load<Vector>(both);
}

INLINE Floats splat(float x) { return repeated<Floats>(&x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Quads load_widened(const uint16_t* from) { return __builtin_convertvector(load<Halves>(from), Quads); }
INLINE Floats load_bfloats(const uint16_t* from) { return Floats(load_widened(from) << 16); }

INLINE Floats load_halves(const uint16_t* from) {
  const Quads bits = load_widened(from);
  // Multiplying by 2^112 moves the exponent's bias from 15 to 127, for subnormals too.
  const Quads magnitude = Quads(Floats((bits & 0x7FFF) << 13) * 0x1p112f);
  const Quads not_finite = Quads(Ints((bits & 0x7C00) + 0x400) << 16 >> 31) & 0x7F800000;
  return Floats(magnitude | not_finite | (bits & 0x8000) << 16);
}

INLINE void store_halves(uint16_t* to, Floats x) {
  const Quads magnitude = Quads(x) & 0x7FFFFFFF;
  const Quads normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const Quads subnormal = Quads(rounded(Floats(magnitude) * 0x1p24f));
  Quads bits = magnitude < (113 << 23) ? subnormal : normal;
  bits = magnitude >= (143 << 23) ? Quads{} + 0x7C00 : bits;
  bits = magnitude > 0x7F800000 ? Quads{} + 0x7E00 : bits;
  store(to, __builtin_convertvector(bits | (Quads(x) >> 16 & 0x8000), Halves));
}

INLINE Ints load_bytes(const int8_t* from) { return __builtin_convertvector(load<EightBytes>(from), Ints); }

// Each byte of `indices` picks one of the table's sixteen. Inlining is not forced, because without a shuffle
// instruction the code is long.
inline SixteenBytes pick(const int8_t* table, SixteenBytes indices) {
#if __has_builtin(__builtin_shuffle) && defined(__ARM_NEON)
  return __builtin_shuffle(load<SixteenBytes>(table), indices);
#else
  SixteenBytes picked;
#pragma GCC unroll 1
  for (int i = 0; i < 16; ++i) picked[i] = table[indices[i]];
  return picked;
#endif
}

INLINE Quads look_up(const int8_t* table, Quads indices) {
  SixteenBytes halves[2];
  store(halves, indices);
  for (SixteenBytes& half : halves) half = pick(table, half);
  return load<Quads>(halves);
}

// Does the same with the low nibble of each byte, whose top bit must be clear.
INLINE Quads look_up_low(const int8_t* table, Quads bytes) { return look_up(table, bytes & 0x0F0F0F0F); }

// Each of a vector's worth of indices picks one of the table's words.
INLINE Words gather_words(const uint16_t* table, const uint16_t* indices) {
  uint16_t words[2 * kLanes];
#pragma GCC unroll 1
  for (int i = 0; i < 2 * kLanes; ++i) words[i] = table[indices[i]];
  return load<Words>(words);
}

INLINE void store_bytes(int8_t* to, Ints x) { store(to, __builtin_convertvector(x, EightBytes)); }

// Each row's running sum of products of bytes. Partial{} is zero.
using Partial = Shorts;
// Two 16-bit numbers for each row.
using Pairs = Shorts;
// One number of each pair, in the form that add_scaled takes.
using Factor = Shorts;
// This is true if a Partial is Ints. Otherwise it is two 16-bit sums, to be widened before they overflow.
constexpr bool kWidePartials = false;
// signed_dot adds this to every code, on a processor that multiplies only unsigned ones.
constexpr int kSignedOffset = 0;

INLINE Shorts spread(const void* four_bytes) { return repeated<Shorts>(four_bytes); }
INLINE Shorts even_bytes(Shorts x) { return Shorts(Words(x) << 8) >> 8; }
INLINE Ints even_shorts(Shorts x) { return Ints(Quads(x) << 16) >> 16; }

INLINE Ints products_of_pairs(Shorts a, Shorts b) {
  return even_shorts(a) * even_shorts(b) + (Ints(a) >> 16) * (Ints(b) >> 16);
}

// Adds the products of each row's four codes, from 0 to 127, with its four signed bytes. The sums may wrap.
INLINE Partial dot(Partial sums, Quads codes, Quads x) {
  return Partial(Words(sums) + Words(even_bytes(Shorts(codes)) * even_bytes(Shorts(x))) +
                 Words((Shorts(codes) >> 8) * (Shorts(x) >> 8)));
}

// Does the same with the four bytes at `x` for every row.
INLINE Partial dot(Partial sums, Quads codes, const int8_t* x) { return dot(sums, codes, Quads(spread(x))); }
// Does that for codes that are signed.
INLINE Partial signed_dot(Partial sums, Quads codes, const int8_t* x) { return dot(sums, codes, x); }
INLINE Ints widen(Partial sums) { return even_shorts(sums) + (Ints(sums) >> 16); }

INLINE Pairs load_pairs(const int8_t* from) {
  return __builtin_convertvector(load<SixteenBytes>(from), Pairs);
}

INLINE Ints pair_dot(Ints sums, Pairs pairs, Pairs others) { return sums + products_of_pairs(pairs, others); }

INLINE Factor factor_of(Pairs pairs, int which) {
  return Factor((Quads(pairs) >> 16 * which & 0xFFFF) * 0x10001);
}

// Returns sums + partial * factor * step, which may wrap around. `step` points at two copies of the step.
INLINE Ints add_scaled(Ints sums, Partial partial, Factor factor, const int16_t* step) {
  return Ints(Quads(sums) + Quads(products_of_pairs(partial, factor * spread(step))));
}

}  // namespace ISA
