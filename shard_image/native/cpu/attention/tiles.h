// Attention's two products, for a tile of queries against a few pages. Each sum is one chain of
// multiply-adds in order of dimension or position, so the shape of the tile changes no bit.
#pragma once

#include "isa/elementwise.h"

namespace ISA {

constexpr int kTileRows = 6;
constexpr int kStretchPages = 4, kStretchTokens = kStretchPages * kPageTokens;
// Softmax is taken over each segment of positions, and the segments are then merged in order.
constexpr int kSegmentTokens = 4 * kStretchTokens;

// One head's keys or values in neighbouring pages, as float16 or float32.
struct Stretch {
  const void* pages[kStretchPages];
  const void* later[kStretchPages];  // the pages to prefetch, for as many bytes as are read
  ptrdiff_t stride;                  // the values from one slot to the next, in a page stored by row
  ptrdiff_t size;                    // how many dimensions to read
};

// `vectors` are the queries or the sums of values, `size` apart. Rows of `scores` are a segment apart, and
// start with the stretch, as do the positions [from, to).
using TileKernel = void(const Stretch&, float* vectors, float* scores, int from, int to);

INLINE Floats load_stored(const uint16_t* from) { return load_halves(from); }
INLINE Floats load_stored(const float* from) { return load<Floats>(from); }

// A strip is 16 values: a dimension of a page's keys, or a part of one position's value.
constexpr int kStrip = 16, kStripVectors = kStrip / kLanes;
static_assert(kStrip == kPageTokens);

// Returns the most strips for which the sums stay in registers.
constexpr int strips_for(int rows) { return kLanes == 16 ? 4 : rows == 1 ? kLanes / 2 : 1; }

// A tile's accumulators, which are meant to live in registers.
template <int Rows, int Strips>
struct Sums {
  static constexpr int kVectors = Strips * kStripVectors;
  Floats of[Rows][kVectors];

  template <class Visit>
  INLINE void each(Visit visit) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) visit(of[row][i], row, i);
    }
  }

  // Adds the strips, times one factor for each row.
  template <class StripAt>
  INLINE void add(StripAt strip_at, const float* factors, ptrdiff_t stride) {
    Floats x[kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i)
      x[i] = load_stored(strip_at(i / kStripVectors) + i % kStripVectors * kLanes);
    each([&](Floats& sum, int row, int i) { sum = multiply_add(x[i], splat(factors[row * stride]), sum); });
  }
};

// Scores whole pages, each slot in a lane. Those that a query does not see are masked later.
struct ScoreColumns {
  template <class Stored, int Rows>
  static void run(const Stretch& keys, float* queries, float* scores, int from, int to) {
    constexpr int kPages = strips_for(Rows);
    for (int first = from / (kPages * kPageTokens) * kPages; first * kPageTokens < to; first += kPages) {
      Sums<Rows, kPages> sums;
      sums.each([](Floats& sum, int, int) { sum = Floats{}; });
      ptrdiff_t d = 0;
      do {
        const auto dimension = [&](int page) {
          __builtin_prefetch(static_cast<const Stored*>(keys.later[first + page]) + d * kStrip);
          return static_cast<const Stored*>(keys.pages[first + page]) + d * kStrip;
        };
        sums.add(dimension, queries + d, keys.size);
      } while (++d < keys.size);
      float* own = scores + first * kPageTokens;
      sums.each([&](Floats& sum, int row, int i) { store(own + row * kSegmentTokens + i * kLanes, sum); });
    }
  }
};

// Scores latent keys, which are long enough to pay for a sum across lanes. It takes two slots at a time.
struct ScoreRows {
  template <class Stored, int Rows>
  static void run(const Stretch& keys, float* queries, float* scores, int from, int to) {
    for (int position = from; position < to; position += 2) {
      const auto slot_in = [&](const void* const* pages, int at) {
        return static_cast<const Stored*>(pages[at / kPageTokens]) + at % kPageTokens * keys.stride;
      };
      const int second_position = at_most(position + 1, to - 1);
      const Stored *one = slot_in(keys.pages, position), *other = slot_in(keys.pages, second_position),
                   *later = slot_in(keys.later, position);
      Floats early[Rows] = {}, late[Rows] = {};
      for (ptrdiff_t d = 0; d < keys.size; d += kLanes) {
        __builtin_prefetch(later + 2 * d);
        const Floats first = load_stored(one + d), second = load_stored(other + d);
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
          const Floats query = load<Floats>(queries + row * keys.size + d);
          early[row] = multiply_add(first, query, early[row]);
          late[row] = multiply_add(second, query, late[row]);
        }
      }
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        scores[row * kSegmentTokens + position] = sum_of(early[row]);
        scores[row * kSegmentTokens + second_position] = sum_of(late[row]);
      }
    }
  }
};

// Adds the weighted values to each query's sums. It reads no other slot, since zero times NaN is NaN.
struct Mix {
  template <class Stored, int Rows>
  static void run(const Stretch& values, float* out, float* weights, int from, int to) {
    constexpr int kMost = strips_for(Rows);
    ptrdiff_t d = 0;
    for (; d + kMost * kStrip <= values.size; d += kMost * kStrip)
      add_strips<Stored, Rows, kMost>(values, d, out, weights, from, to);
    if constexpr (kMost > 1) {
      for (; d < values.size; d += kStrip) add_strips<Stored, Rows, 1>(values, d, out, weights, from, to);
    }
  }

  template <class Stored, int Rows, int Strips>
  static INLINE void add_strips(const Stretch& values, ptrdiff_t d, float* out, const float* weights,
                                ptrdiff_t position, ptrdiff_t to) {
    const ptrdiff_t size = values.size;
    Sums<Rows, Strips> sums;
    sums.each([&](Floats& sum, int row, int i) { sum = load<Floats>(out + row * size + d + i * kLanes); });
    // The range is never empty. A do-while tells the compiler so, and it then keeps the sums in registers.
    do {
      const ptrdiff_t page = size_t(position) / kPageTokens, slot = size_t(position) % kPageTokens;
      const ptrdiff_t stop = at_most((page + 1) * kPageTokens, to);
      const Stored* own = static_cast<const Stored*>(values.pages[page]) + slot * values.stride + d;
      const Stored* later = static_cast<const Stored*>(values.later[page]) + (d + slot * Strips) * kStrip;
      do {
#pragma GCC unroll 4
        for (size_t i = 0; i < Strips * kStrip; i += 64 / sizeof(Stored)) __builtin_prefetch(later + i);
        sums.add([&](int strip) { return own + strip * kStrip; }, weights + position, kSegmentTokens);
        own += values.stride;
        later += Strips * kStrip;
      } while (++position < stop);
    } while (position < to);
    sums.each([&](Floats& sum, int row, int i) { store(out + row * size + d + i * kLanes, sum); });
  }
};

// Returns the kernel for `rows` queries. Types other than float16 must be widened to float32 first.
template <class Kernel, int Most = kTileRows>
TileKernel* kernel_for(Type type, int rows) {
  if constexpr (Most > 1) {
    if (rows < Most) return kernel_for<Kernel, Most - 1>(type, rows);
  }
  return type == Type::F16 ? Kernel::template run<uint16_t, Most> : Kernel::template run<float, Most>;
}

// Returns kernel_for<ScoreColumns> for float32, without compiling those kernels once more.
TileKernel* float_column_scorer(int rows);

}  // namespace ISA
