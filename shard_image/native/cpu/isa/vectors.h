// Vectors in the compiler's own extension. An instruction set says how many lanes they have, as kLanes,
// before it includes this.
#pragma once

#include <cstdint>
#include <utility>

namespace ISA {

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
// Four bytes for each row of a panel: four neighbouring columns.
using Quads = uint32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint16_t __attribute__((vector_size(4 * kLanes)));

// A matrix's rows are interleaved in panels, so that each row owns one lane.
constexpr int kPanelRows = kLanes;

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))

template <class Value>
INLINE Value load(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
INLINE void store(void* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Pins a value to a register. GCC would otherwise load it again for each use, and regroup sums until they
// spill.
template <class Vector>
INLINE Vector in_register(Vector x) {
#if defined(__AVX512F__)
  asm("" : "+v"(x));
#elif defined(__AVX2__)
  if constexpr (sizeof x == 32) asm("" : "+x"(x));
#endif
  return x;
}

INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

using EachLane = std::make_integer_sequence<int, kLanes>;

// Each lane takes the value of the one whose number differs from its own in the bit `Distance`.
template <int Distance, class Vector, int... Lane>
INLINE Vector exchanged(Vector x, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
}

template <int Distance = kLanes / 2, class Vector, class Combine>
INLINE auto combine_lanes(Vector x, Combine combine) {
  if constexpr (Distance == 0)
    return x[0];
  else
    return combine_lanes<Distance / 2>(combine(x, exchanged<Distance>(x, EachLane())), combine);
}

INLINE float sum_of(Floats x) {
  return combine_lanes(x, [](Floats a, Floats b) { return a + b; });
}

INLINE float max_of(Floats x) {
  return combine_lanes(x, [](Floats a, Floats b) { return larger(b, a); });
}

// Returns the even or the odd lanes of `a`, followed by those of `b`.
template <int Odd, int... Lane>
INLINE Ints alternate_lanes(Ints a, Ints b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, b, (2 * Lane + Odd)...);
}

// out[i] = combine_lanes(x[i]), in far fewer steps than one vector at a time.
template <int Count, int Width = kLanes, int Vectors, class Combine>
INLINE void combine_each(const Ints (&x)[Vectors], Combine combine, int32_t* out) {
  if constexpr (Width == 1) {
    __builtin_memcpy(out, x, Count * sizeof *out);
  } else {
    Ints halved[(Vectors + 1) / 2];
#pragma GCC unroll 8
    for (int i = 0; i < Vectors; i += 2) {
      const Ints a = x[i], b = x[(i + 1) % Vectors];
      halved[i / 2] = combine(alternate_lanes<0>(a, b, EachLane()), alternate_lanes<1>(a, b, EachLane()));
    }
    combine_each<Count, Width / 2>(halved, combine, out);
  }
}

// Adding 1.5 * 2^23 pushes the fraction out of the mantissa, rounding to the nearest even.
INLINE Ints rounded(Floats x) { return Ints(Quads(x + 12582912.0f) - 0x4B400000); }

// These replace std::min and the like, of which the linker would keep a single copy, perhaps one compiled for
// another instruction set.
INLINE int at_most(int value, int limit) { return value < limit ? value : limit; }
INLINE int at_least(int value, int limit) { return value > limit ? value : limit; }
INLINE int blocks_for(int count, int size) { return (count + size - 1) / size; }

}  // namespace ISA
