// Stores rows in a cache, and pools or convolves a sequence's recent ones.
#include "attention/row_lists.h"
#include "each_token.h"

namespace ISA {
namespace {

// A task pools this many columns of one group.
constexpr int kTaskColumns = 128;

// Pools the columns [from, from + count) of the group whose last row is just before `end`.
void pool_columns(const SequenceRows& rows, const Pooling& pooling, int end, int from, int count,
                  float* out) {
  const int ratio = pooling.ratio, width = pooling.size * (1 + pooling.overlap);
  const int first = at_least(end - ratio * (1 + pooling.overlap), 0);
  // Calls visit(vector's number, values, gates) for each vector of each row.
  const auto each = [&](auto visit) {
    for (int row = first; row < end; ++row) {
      const int column = from + (pooling.overlap && row >= end - ratio ? pooling.size : 0);
      const float* values = reinterpret_cast<const float*>(rows.at(rows.cache->keys, row)) + column;
      const float* bias = pooling.bias ? pooling.bias + size_t(row % ratio) * width + column : nullptr;
      for (int d = 0; d < count; d += kLanes) {
        const Floats gates = pooling.gated ? load_some(values + width + d, count - d) : Floats{};
        visit(d / kLanes, load_some(values + d, count - d),
              bias ? gates + load_some(bias + d, count - d) : gates);
      }
    }
  };
  Floats peaks[kTaskColumns / kLanes], totals[kTaskColumns / kLanes] = {}, sums[kTaskColumns / kLanes] = {};
  for (Floats& peak : peaks) peak = splat(-__builtin_inff());
  each([&](int i, Floats, Floats gates) { peaks[i] = larger(peaks[i], gates); });
  each([&](int i, Floats values, Floats gates) {
    const Floats weights = exponential(gates - peaks[i]);
    totals[i] += weights;
    sums[i] = multiply_add(weights, values, sums[i]);
  });
  for (int d = 0; d < count; d += kLanes)
    store_some(out + d, sums[d / kLanes] / totals[d / kLanes], count - d);
}

}  // namespace

void store_rows(Workers& workers, const Input& input, const Cache& cache, const Batch& batch) {
  each_token(workers, input.tokens, input.columns, [&](int token) {
    const SequenceChunk& chunk = chunk_with(batch, token);
    const int position = position_of(chunk, token), row = position / cache.ratio;
    if ((position + 1) % cache.ratio) return;
    const SequenceRows rows = {&cache, page_table(cache, batch, chunk), 0};
    put_row(cache.keys, input.values + token * input.stride,
            {rows.page(cache.keys, row), cache.keys.row_bytes, rows.slot(row), false});
  });
}

void pool(Workers& workers, int tokens, const Cache& recent, const Batch& batch, const Pooling& pooling,
          float* out) {
  const int parts = blocks_for(pooling.size, kTaskColumns);
  each_token(workers, tokens * parts, kTaskColumns * 4, [&](int task) {
    const int token = task / parts, from = task % parts * kTaskColumns;
    const SequenceChunk& chunk = chunk_with(batch, token);
    const int end = position_of(chunk, token) + 1, count = at_most(pooling.size - from, kTaskColumns);
    float* to = out + size_t(token) * pooling.size + from;
    if (end % pooling.ratio) return void(__builtin_memset(to, 0, count * sizeof(float)));
    pool_columns({&recent, page_table(recent, batch, chunk), 0}, pooling, end, from, count, to);
  });
}

void add_convolution(Workers& workers, int tokens, const Cache& recent, const Batch& batch, const Input& taps,
                     int dilation, float* x) {
  const int width = taps.columns, count = taps.tokens, parts = blocks_for(width, kTaskColumns);
  each_token(workers, tokens * parts, kTaskColumns * 4, [&](int task) {
    const int token = task / parts, from = task % parts * kTaskColumns;
    const SequenceChunk& chunk = chunk_with(batch, token);
    const SequenceRows rows = {&recent, page_table(recent, batch, chunk), 0};
    const int position = position_of(chunk, token), size = at_most(width - from, kTaskColumns);
    Floats sums[kTaskColumns / kLanes] = {};
    for (int back = at_most(count - 1, position / dilation); back >= 0; --back) {
      const float* row = reinterpret_cast<const float*>(rows.at(recent.keys, position - back * dilation));
      const float* tap = taps.values + (count - 1 - back) * taps.stride;
      for (int d = 0; d < size; d += kLanes) {
        sums[d / kLanes] = multiply_add(load_some(row + from + d, size - d),
                                        load_some(tap + from + d, size - d), sums[d / kLanes]);
      }
    }
    float* to = x + size_t(token) * width + from;
    for (int d = 0; d < size; d += kLanes)
      store_some(to + d, load_some(to + d, size - d) + silu(sums[d / kLanes]), size - d);
  });
}

}  // namespace ISA
