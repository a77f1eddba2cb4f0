// One token's two passes over a strip, which is a few neighbouring columns of a head's state.
#pragma once

#include "isa/elementwise.h"

namespace ISA {

constexpr int kStripColumns = 32, kLineValues = 16;

// One token's update of one head. With S as the state before the token, it is:
//   change = gain * (value - decayed_key @ S), or gain * value for Mamba-2
//   result = decayed_query @ S + overlap * change, plus skip * value for Mamba-2
//   S      = decays * S + outer(key, change)
// The result thus needs no pass over the new state.
struct Update {
  float *query, *key, *decays, *decayed_query, *decayed_key, *value;
  float overlap;  // query . key
  float gain;
};

// A strip's rows, in a slot or in scratch memory.
template <class Value>
struct Strip {
  Value* values;
  ptrdiff_t stride;
};

// A value for each of a strip's columns. Only if it is `Partial` may their count be less than the lanes'.
template <int Vectors, bool Partial = false>
struct Columns {
  int count;
  Floats of[Vectors];

  template <class Visit>
  INLINE void each(Visit visit) {
#pragma GCC unroll 8
    for (int i = 0; i < Vectors; ++i) visit(of[i], i);
  }

  INLINE Floats read(const float* row, int i) const {
    return load_some(row + i * kLanes, Partial ? count : kLanes);
  }

  INLINE void write(float* row, int i, Floats x) const {
    store_some(row + i * kLanes, x, Partial ? count : kLanes);
  }
};

// Both passes prefetch a cache line from `later` on for each row. They are not inlined, because their
// pointers would then not stay in registers.

// Returns decayed_query @ strip in `results` and, if `WithKey`, decayed_key @ strip in `recalled`.
template <bool WithKey, class Some>
__attribute__((noinline)) void read_strip(Strip<const float> strip, ptrdiff_t rows, const Update& update,
                                          const float* later, Some& results, Some& recalled) {
  const float *queries = update.decayed_query, *keys = update.decayed_key, *row = strip.values;
  Some by_query = {results.count, {}}, by_key = by_query;
#pragma GCC unroll 2
  for (ptrdiff_t d = 0; d < rows; ++d, row += strip.stride) {
    __builtin_prefetch(later + d * kLineValues, 0, 2);
    const Floats query = splat(queries[d]), key = splat(keys[d]);
    by_query.each([&](Floats& sum, int i) {
      const Floats state = in_register(by_query.read(row, i));
      sum = multiply_add(state, query, sum);
      if (WithKey) by_key.of[i] = multiply_add(state, key, by_key.of[i]);
    });
  }
  by_query.each([&](Floats& sum, int i) { results.of[i] = sum, recalled.of[i] = by_key.of[i]; });
}

// Writes decays * from + outer(key, changes) to `to`, which may be `from`.
template <class Some>
__attribute__((noinline)) void write_strip(Strip<const float> from, Strip<float> to, ptrdiff_t rows,
                                           const Update& update, const float* later, const Some& changes) {
  const float *decays = update.decays, *keys = update.key;
  Some held = {changes.count, {}};
  held.each([&](Floats& change, int i) { change = changes.of[i]; });
#pragma GCC unroll 2
  for (ptrdiff_t d = 0; d < rows; ++d, from.values += from.stride, to.values += to.stride) {
    __builtin_prefetch(later + d * kLineValues, 0, 2);
    const Floats decay = splat(decays[d]), key = splat(keys[d]);
    held.each([&](Floats& change, int i) {
      held.write(to.values, i, multiply_add(change, key, held.read(from.values, i) * decay));
    });
  }
}

}  // namespace ISA
