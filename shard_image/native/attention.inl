// RoPE, the write to the paged cache, and attention over it. Keys and values are always read back from
// the cache, one page at a time in order of position, so prefill and decode give the same bits.

INLINE size_t qkv_width(const Attention& a) { return size_t(a.heads + 2 * a.kv_heads) * a.head_size; }

// One head's keys in one page; its values follow them.
INLINE uint16_t* keys_of(const Attention& a, const Span& span, int page, int kv_head) {
  return a.cache +
         (size_t(a.pages[span.first_page + page]) * a.kv_heads + kv_head) * 2 * kPageTokens * a.head_size;
}

// `turns` has a cosine and a sine for each pair of neighbouring dimensions.
INLINE void rotate(float* head, const float* turns, int size) {
  for (int i = 0; i < size; i += 2) {
    const float x = head[i], y = head[i + 1];
    head[i] = x * turns[i] - y * turns[i + 1];
    head[i + 1] = x * turns[i + 1] + y * turns[i];
  }
}

void rotate_and_store(Workers& workers, const Attention& a, const float* turns) {
  const int group = a.heads / a.kv_heads, size = a.head_size;
  workers.pool.for_each(a.kv_heads, [&](int kv_head, int) {
    for (const Span* span = a.spans; span < a.spans + a.span_count; ++span) {
      for (int i = 0; i < span->length; ++i) {
        float* row = a.qkv + (span->row + i) * qkv_width(a);
        const float* turn = turns + size_t(span->row + i) * size;
        for (int head = kv_head * group; head < (kv_head + 1) * group; ++head)
          rotate(row + head * size, turn, size);
        float* key = row + (a.heads + kv_head) * size;
        const float* value = key + a.kv_heads * size;
        rotate(key, turn, size);

        const int position = span->position + i, slot = position % kPageTokens;
        uint16_t* keys = keys_of(a, *span, position / kPageTokens, kv_head);
        for (int d = 0; d < size; d += 8) {
          uint16_t halves[8];
          store_halves(halves, load<Floats>(key + d));
          for (int lane = 0; lane < 8; ++lane) keys[(d + lane) * kPageTokens + slot] = halves[lane];
          store_halves(keys + (kPageTokens + slot) * size + d, load<Floats>(value + d));
        }
      }
    }
  });
}

// One query head of one token.
struct Query {
  const float* values;
  float* scores;
  float* out;
  int keys;  // how many it may see
};

// The queries that share a key head and so one pass over its pages. Later ones see at least as many keys.
class QueryTile {
 public:
  QueryTile(const Attention& a, const Span& span, int kv_head) : a_(a), span_(span), kv_head_(kv_head) {}

  template <int Rows>
  void attend(const Query* queries, float scale) const {
    score<Rows>(queries);
    float totals[Rows];
    for (int row = 0; row < Rows; ++row) {
      totals[row] = exponentiate(queries[row], scale);
      for (int d = 0; d < a_.head_size; ++d) queries[row].out[d] = 0.0f;
    }
    mix<Rows>(queries, 0, queries[0].keys);
    for (int row = 0; row < Rows; ++row) {
      mix<1>(queries + row, queries[0].keys, queries[row].keys);
      for (int d = 0; d < a_.head_size; ++d) queries[row].out[d] /= totals[row];
    }
  }

 private:
  template <int Rows>
  void score(const Query* queries) const {
    const int pages = blocks_for(queries[Rows - 1].keys, kPageTokens);
    for (int page = 0; page < pages; ++page) {
      const uint16_t* keys = keys_of(a_, span_, page, kv_head_);
      const uint16_t* next = keys_of(a_, span_, at_most(page + 1, pages - 1), kv_head_);
      Floats early[Rows] = {}, late[Rows] = {};
      for (int d = 0; d < a_.head_size; ++d) {
        __builtin_prefetch(next + d * kPageTokens);
        const Floats first = load_halves(keys + d * kPageTokens),
                     second = load_halves(keys + d * kPageTokens + 8);
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
          early[row] = multiply_add(first, splat(queries[row].values[d]), early[row]);
          late[row] = multiply_add(second, splat(queries[row].values[d]), late[row]);
        }
      }
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        store(queries[row].scores + page * kPageTokens, early[row]);
        store(queries[row].scores + page * kPageTokens + 8, late[row]);
      }
    }
  }

  // Turns scores into softmax's numerators and returns their sum.
  static float exponentiate(const Query& query, float scale) {
    const int end = blocks_for(query.keys, 8) * 8;
    for (int i = query.keys; i < end; ++i) query.scores[i] = -__builtin_inff();
    Floats peak = splat(-__builtin_inff()), total = {};
    for (int i = 0; i < end; i += 8) peak = larger(peak, load<Floats>(query.scores + i));
    const float largest = max_of(peak);
    for (int i = 0; i < end; i += 8) {
      const Floats weights = exponential((load<Floats>(query.scores + i) - largest) * scale);
      store(query.scores + i, weights);
      total += weights;
    }
    return sum_of(total);
  }

  // Adds the weighted values at positions [from, to) to each query's output.
  template <int Rows>
  void mix(const Query* queries, int from, int to) const {
    const int size = a_.head_size;
    for (int stop; from < to; from = stop) {
      const int page = from / kPageTokens;
      stop = at_most((page + 1) * kPageTokens, to);
      const uint16_t* values = keys_of(a_, span_, page, kv_head_) + kPageTokens * size;
      const uint16_t* next =
          keys_of(a_, span_, at_most(page + 1, (to - 1) / kPageTokens), kv_head_) + kPageTokens * size;
      for (int d = 0; d < size; d += 16) {
        Floats low[Rows], high[Rows];
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
          low[row] = load<Floats>(queries[row].out + d);
          high[row] = load<Floats>(queries[row].out + d + 8);
        }
        for (int position = from, slot = from % kPageTokens; position < stop; ++position, ++slot) {
          __builtin_prefetch(next + (d + slot) * kPageTokens);
          const Floats first = load_halves(values + slot * size + d),
                       second = load_halves(values + slot * size + d + 8);
#pragma GCC unroll 8
          for (int row = 0; row < Rows; ++row) {
            low[row] = multiply_add(first, splat(queries[row].scores[position]), low[row]);
            high[row] = multiply_add(second, splat(queries[row].scores[position]), high[row]);
          }
        }
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
          store(queries[row].out + d, low[row]);
          store(queries[row].out + d + 8, high[row]);
        }
      }
    }
  }

  const Attention& a_;
  const Span& span_;
  int kv_head_;
};

void attend(Workers& workers, const Attention& a, float scale, float* out) {
  const int group = a.heads / a.kv_heads, size = a.head_size;
  const auto tiles_in = [&](const Span& span) { return blocks_for(span.length * group, kAttentionRows); };
  int tiles = 0, longest = 0;
  for (const Span* span = a.spans; span < a.spans + a.span_count; ++span) {
    tiles += tiles_in(*span);
    longest = at_least(longest, span->position + span->length);
  }
  const size_t stride = size_t(blocks_for(longest, kPageTokens)) * kPageTokens;
  auto* scores = reinterpret_cast<float*>(
      workers.per_thread.reserve(workers.pool.size() * kAttentionRows * stride * sizeof(float)));

  workers.pool.for_each(a.kv_heads * tiles, [&](int task, int thread) {
    const int kv_head = task / tiles;
    int tile = task % tiles;
    const Span* span = a.spans;
    for (; tile >= tiles_in(*span); ++span) tile -= tiles_in(*span);

    Query queries[kAttentionRows] = {};
    const int rows = at_most(span->length * group - tile * kAttentionRows, kAttentionRows);
    for (int row = 0; row < rows; ++row) {
      const int token = (tile * kAttentionRows + row) / group;
      const int head = kv_head * group + (tile * kAttentionRows + row) % group;
      queries[row] = {a.qkv + (span->row + token) * qkv_width(a) + head * size,
                      scores + (thread * kAttentionRows + row) * stride,
                      out + (size_t(span->row + token) * a.heads + head) * size, span->position + token + 1};
    }
    const QueryTile pages(a, *span, kv_head);
    with_constant<kAttentionRows>(rows,
                                  [&](auto count) { pages.template attend<count.value>(queries, scale); });
  });
}
