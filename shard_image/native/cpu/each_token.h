// Shares out the rows of activations among the threads.
#pragma once

#include "isa/isa.h"
#include "runtime/workers.h"

namespace ISA {

// Fewer values than this are not worth handing to another thread.
constexpr int kTaskValues = 1 << 14;

// Calls visit(token) for each of the rows, which have `width` values.
template <class Visit>
void each_token(Workers& workers, int tokens, int width, Visit visit) {
  const int each = blocks_for(kTaskValues, width);
  workers.pool.for_each(blocks_for(tokens, each), [&](int task, int) {
    for (int token = task * each; token < at_most((task + 1) * each, tokens); ++token) visit(token);
  });
}

// Calls visit(values of `one`, values of `other`, head) for each head of each of `one`'s tokens.
template <class Visit>
void each_head(Workers& workers, const View& one, const View& other, Visit visit) {
  each_token(workers, one.tokens, one.heads * one.size, [&](int token) {
    for (int head = 0; head < one.heads; ++head) {
      visit(one.values + token * one.token_stride + head * one.head_stride,
            other.values + token * other.token_stride + head * other.head_stride, head);
    }
  });
}

}  // namespace ISA
