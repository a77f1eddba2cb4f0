// The product of a block's levels with a few tokens. Every batch size goes through the same float operations
// in the same order, and the sums before those are whole numbers.
//
// `Weights` are one part of each panel, and offer half(panel, which) and that half's scale(panel, which).
#pragma once

#include "matmul/low_bit/level_row.h"
#include "matmul/weight_formats.h"

namespace ISA {

template <class Row>
INLINE Partial seed_of(const Row& x, int part, int group) {
  return Partial(spread(x.seeds + part * (8 / Row::kRunGroups) + group / Row::kRunGroups));
}

// Keeps the Partials of all the panels and tokens in registers, and goes through the groups once.
template <int ScaleGroups, int Panels, int Tokens, class Weights, class Row>
INLINE void add_part_by_groups(const Weights& weights, int part, const Row* x, Floats (*sums)[Panels]) {
  Partial partials[Tokens][Panels];
#pragma GCC unroll 2
  for (int which = 0; which < 2; ++which) {
    Half halves[Panels];
#pragma GCC unroll 4
    for (int panel = 0; panel < Panels; ++panel) halves[panel] = weights.half(panel, which);
#pragma GCC unroll 4
    for (int group = 4 * which; group < 4 * which + 4; ++group) {
#pragma GCC unroll 8
      for (int token = 0; token < Tokens; ++token) {
        const int8_t* codes = x[token].codes + part * kPartColumns + 4 * group;
#pragma GCC unroll 4
        for (int panel = 0; panel < Panels; ++panel) {
          Partial& partial = partials[token][panel];
          if (group % ScaleGroups == 0) partial = seed_of(x[token], part, group);
          const Quads levels = halves[panel].levels[group % 4];
          partial = Panels == 1 ? dot(partial, levels, codes) : dot(partial, levels, Quads(spread(codes)));
          if ((group + 1) % ScaleGroups == 0)
            sums[token][panel] = multiply_add(x[token].in_units(widen(partial), part),
                                              weights.scale(panel, which), sums[token][panel]);
        }
      }
    }
  }
}

// Keeps the part's levels in registers, and takes one token at a time. This suits 16-bit Partials, whose
// processors have too few registers for the other order.
template <int ScaleGroups, class Weights, class Row>
INLINE void add_part_by_tokens(const Weights& weights, int part, const Row* x, int tokens,
                               Floats (*sums)[1]) {
  const Half halves[] = {weights.half(0, 0), weights.half(0, 1)};
#pragma GCC unroll 1
  for (int token = 0; token < tokens; ++token) {
    Floats sum = sums[token][0];
    Partial partial;
    Ints whole = {};
#pragma GCC unroll 8
    for (int group = 0; group < 8; ++group) {
      if (group % Row::kRunGroups == 0) partial = seed_of(x[token], part, group);
      partial =
          dot(partial, halves[group / 4].levels[group % 4], x[token].codes + part * kPartColumns + 4 * group);
      if ((group + 1) % Row::kRunGroups == 0) whole += widen(partial);
      if ((group + 1) % ScaleGroups == 0) {
        sum = multiply_add(x[token].in_units(whole, part), weights.scale(0, group / 4), sum);
        whole = Ints{};
      }
    }
    sums[token][0] = sum;
  }
}

// Adds the products of one block of each panel to `totals`, which are laid out as a Format's results. It may
// compute all of `Tokens` where `tokens` is less, from whatever follows the rows in memory.
template <int ScaleGroups, int Panels, int Tokens, class Blocks, class Row>
INLINE void add_block(const Blocks& blocks, const Row* x, int tokens, float* totals) {
  Floats sums[Tokens][Panels];
#pragma GCC unroll 16
  for (int i = 0; i < Tokens * Panels; ++i) sums[i / Panels][i % Panels] = Floats{};
  blocks.for_each_part([&](int part, const auto& weights) INLINE_LAMBDA {
    if constexpr (kWidePartials)
      add_part_by_groups<ScaleGroups, Panels, Tokens>(weights, part, x, sums);
    else
      add_part_by_tokens<ScaleGroups>(weights, part, x, Tokens == 1 ? 1 : tokens, sums);
  });
#pragma GCC unroll 16
  for (int i = 0; i < Tokens * Panels; ++i) {
    const int token = i / Panels, panel = i % Panels;
    float* total = totals + token * kTaskRows + panel * kPanelRows;
    store(total, multiply_add(sums[token][panel], splat(x[token].scale), load<Floats>(total)));
  }
}

}  // namespace ISA
