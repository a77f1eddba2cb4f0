// Attention over the paged cache. Keys and values are always read back from it, in segments that start at
// fixed positions. So prefill and decode give the same bits, whichever thread takes a segment.
//
// In sparse attention, the rows that a token sees take the place of positions, and are numbered from 0.
#include "attention/listed_pages.h"
#include "attention/tiles.h"
#include "runtime/workers.h"

namespace ISA {
namespace {

// These bound how many queries share one pass over the cache.
constexpr int kMaxRows = 16 * kTileRows, kMinRows = 2 * kTileRows;
constexpr int kTasksPerThread = 4;
// A thread may use this many floats for its queries, and for segments that wait to be merged. The planner's
// memory model relies on both numbers.
constexpr size_t kQueryRoom = 1 << 16, kWaitingRoom = 1 << 17;
constexpr float kNever = -__builtin_inff();

// The state of an online softmax over some positions.
struct Weight {
  float peak;   // the largest score
  float total;  // the sum of exp(score - peak)
};

// One query head of one token.
struct Query {
  size_t index;  // its number among the batch's queries
  const float* values;
  // It sees the positions [first, end).
  int first;
  int end;
  Weight weight;  // covers the segments merged so far

  bool sees(int from, int to) const { return first < to && from < end; }
};

// Turns the scores [from, to) of a segment into softmax's numerators. A position always has the same lane.
Weight exponentiate(float* scores, int from, int to, float cap) {
  const int start = from / kLanes * kLanes, end = blocks_for(to, kLanes) * kLanes;
  if (cap) {
    for (int i = start; i < end; i += kLanes) store(scores + i, soft_capped(load<Floats>(scores + i), cap));
  }
  for (int i = start; i < from; ++i) scores[i] = kNever;
  for (int i = to; i < end; ++i) scores[i] = kNever;
  Floats peaks = splat(kNever), total = {};
  for (int i = start; i < end; i += kLanes) peaks = larger(peaks, load<Floats>(scores + i));
  const float peak = max_of(peaks);
  for (int i = start; i < end; i += kLanes) {
    const Floats weights = exponential(load<Floats>(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  return {peak, sum_of(total)};
}

// The tokens that each see rows of their own.
struct Listed {
  const int* tokens;
  int count;
  const RowList* lists;  // [token of the batch][list]
  int lists_each;
  const Cache* recent;  // null if there is no window
};

// The arguments that all the tasks of one call share.
struct Call {
  const Heads& heads;
  const Cache& cache;
  const Batch& batch;
  const Scoring& scoring;
  float* out;
  const Listed* listed;  // if this is set, only its tokens attend

  int group() const { return heads.queries / cache.heads; }
  int bundles_in(const SequenceChunk& chunk, int rows) const {
    return blocks_for(chunk.length * group(), rows);
  }

  // Returns the first position that a query sees, if the last is just before `end`.
  int first_seen(int end) const { return scoring.window ? at_least(end - scoring.window, 0) : 0; }

  ListedPages listed_pages(int token, int head) const {
    const SequenceChunk& chunk = chunk_with(batch, token);
    const int end = position_of(chunk, token) + 1;
    const Cache& recent = listed->recent ? *listed->recent : cache;
    return {{&recent, page_table(recent, batch, chunk), head},
            run_of_rows(listed->recent ? first_seen(end) : end, end),
            {&cache, page_table(cache, batch, chunk), head},
            listed->lists[size_t(token) * listed->lists_each + head % listed->lists_each]};
  }

  // Returns the most segments that any chunk's queries see.
  int segments() const {
    int most = 0;
    if (listed) {
      for (int i = 0; i < listed->count * listed->lists_each; ++i) {
        const int token = listed->tokens[i / listed->lists_each];
        most = at_least(most, listed_pages(token, i % listed->lists_each).count());
      }
      return blocks_for(most, kSegmentTokens);
    }
    for (const SequenceChunk* chunk = batch.chunks; chunk < batch.chunks + batch.chunk_count; ++chunk) {
      const int first = first_seen(chunk->position + 1) / kSegmentTokens;
      most = at_least(most, blocks_for(chunk->position + chunk->length, kSegmentTokens) - first);
    }
    return most;
  }

  int bundles(int rows) const {
    if (listed) return listed->count * blocks_for(group(), rows) * cache.heads;
    int count = 0;
    for (int i = 0; i < batch.chunk_count; ++i) count += bundles_in(batch.chunks[i], rows);
    return count * cache.heads;
  }
};

// Neighbouring queries of one sequence that share a key head. Each query's positions start and end no earlier
// than the previous query's.
class Bundle {
 public:
  Bundle(const Call& call, int max_rows, int index, int count) : call_(call), cache_(call.cache) {
    const int each_head = count / cache_.heads, group = call.group();
    head_ = index / each_head;
    index %= each_head;
    if (call.listed) {
      take_listed(max_rows, index);
      return;
    }
    const SequenceChunk* chunk = call.batch.chunks;
    for (; index >= call.bundles_in(*chunk, max_rows); ++chunk) index -= call.bundles_in(*chunk, max_rows);
    pages_ = page_table(cache_, call.batch, *chunk);
    rows_ = at_most(chunk->length * group - index * max_rows, max_rows);
    for (int row = 0; row < rows_; ++row) {
      const int offset = (index * max_rows + row) / group, end = chunk->position + offset + 1;
      queries_[row] = query(chunk->row + offset, (index * max_rows + row) % group, call.first_seen(end), end);
    }
  }

  static size_t floats_per_row(const Cache& cache) {
    return kSegmentTokens + cache.keys.size + cache.values.size;
  }

  static size_t scratch_floats(const Cache& cache, int rows) {
    // After a widened stretch comes room to gather one page, of at most two bytes a value.
    const int widened = kStretchTokens + kPageTokens / 2;
    return rows * floats_per_row(cache) + widened * at_least(cache.keys.size, cache.values.size);
  }

  // Calls take(query, weight, sums) for each query and each of the segments [first, end) that it sees.
  // The range counts from the first segment that the bundle sees, so those behind a window cost nothing.
  template <class Take>
  void weigh(int first, int end, float* scratch, Take take) {
    const int behind = queries_[0].first / kSegmentTokens;
    from_ = at_least(queries_[0].first, (behind + first) * kSegmentTokens);
    to_ = at_most(queries_[rows_ - 1].end, (behind + end) * kSegmentTokens);
    if (from_ >= to_) return;
    const int key_size = cache_.keys.size, value_size = cache_.values.size;
    scores_ = scratch;
    scaled_ = scores_ + rows_ * kSegmentTokens;
    sums_ = scaled_ + rows_ * key_size;
    widened_ = sums_ + rows_ * value_size;
    for (int row = 0; row < rows_; ++row) {
      for (int d = 0; d < key_size; d += kLanes)
        store(scaled_ + row * key_size + d, load<Floats>(queries_[row].values + d) * call_.scoring.scale);
    }
    for (int segment = from_ / kSegmentTokens; segment * kSegmentTokens < to_; ++segment) {
      Weight weights[kMaxRows];
      weigh_segment(segment * kSegmentTokens, weights);
      for (int row = 0; row < rows_; ++row) {
        if (queries_[row].sees(segment * kSegmentTokens, (segment + 1) * kSegmentTokens))
          take(queries_[row], segment, weights[row], sums_ + row * value_size);
      }
    }
  }

  Query* begin() { return queries_; }
  Query* end() { return queries_ + rows_; }

 private:
  Query query(size_t token, int in_group, int first, int end) const {
    const size_t head = head_ * call_.group() + in_group;
    const Heads& heads = call_.heads;
    const float* values = heads.rows + ptrdiff_t(token) * heads.stride + head * cache_.keys.size;
    const Weight sink = call_.scoring.sinks ? Weight{call_.scoring.sinks[head], 1} : Weight{kNever, 0};
    return {token * heads.queries + head, values, first, end, sink};
  }

  // Takes some heads of one token. Its bundles are about equal, in whole tiles.
  void take_listed(int max_rows, int index) {
    const int group = call_.group(), each_token = blocks_for(group, max_rows);
    const int rows = blocks_for(blocks_for(group, each_token), kTileRows) * kTileRows;
    const int token = call_.listed->tokens[index / each_token], first = index % each_token * rows;
    listed_ = call_.listed_pages(token, head_);
    rows_ = at_most(group - first, rows);
    for (int row = 0; row < rows_; ++row) queries_[row] = query(token, first + row, 0, listed_.count());
  }

  void weigh_segment(int start, Weight* weights) {
    const int stop = at_most(start + kSegmentTokens, to_);
    const int first = at_least(from_ / kStretchTokens * kStretchTokens, start);
    // While one stretch is read, the next is fetched. Latent values are the keys again.
    for (int at = first; at < stop; at += kStretchTokens) {
      const bool turning = at + kStretchTokens >= stop && !cache_.latent;
      score(at, stretch_at(cache_.keys, at, turning ? cache_.values : cache_.keys,
                           turning ? first : at + kStretchTokens));
    }
    for (int row = 0; row < rows_; ++row) {
      const Query& query = queries_[row];
      if (!query.sees(start, stop)) continue;
      weights[row] = exponentiate(scores_ + row * kSegmentTokens, at_least(query.first - start, 0),
                                  at_most(query.end, stop) - start, call_.scoring.cap);
    }
    __builtin_memset(sums_, 0, rows_ * cache_.values.size * sizeof(float));
    for (int at = first; at < stop; at += kStretchTokens) {
      const bool turning = at + kStretchTokens >= stop;
      mix(at, stretch_at(cache_.values, at, turning ? cache_.keys : cache_.values, at + kStretchTokens));
    }
  }

  // Computes the queries' scores for the stretch of keys at position `at`.
  void score(int at, const Stretch& keys) const {
    for (int row = 0; row < rows_; row += kTileRows) {
      const int rows = at_most(rows_ - row, kTileRows);
      const int from = at_least(queries_[row].first - at, 0);
      const int to = at_most(queries_[row + rows - 1].end - at, kStretchTokens);
      if (from >= to) continue;
      const Type type = cache_.keys.type;
      (cache_.latent ? kernel_for<ScoreRows>(type, rows) : kernel_for<ScoreColumns>(type, rows))(
          keys, scaled_ + row * keys.size, scores_at(row, at), from, to);
    }
  }

  // Adds the stretch of values at position `at` to the queries' sums, weighted by their scores.
  void mix(int at, const Stretch& values) const {
    const auto add = [&](int row, int rows, int from, int to) {
      from = at_least(from - at, 0);
      to = at_most(to - at, kStretchTokens);
      if (from >= to) return;
      kernel_for<Mix>(cache_.values.type, rows)(values, sums_ + row * values.size, scores_at(row, at), from,
                                                to);
    };
    for (int first = 0; first < rows_; first += kTileRows) {
      const int end = at_most(first + kTileRows, rows_);
      // The positions that the whole tile sees are read once, and those at the edges once for each query.
      const int shared_from = queries_[end - 1].first, shared_to = at_least(queries_[first].end, shared_from);
      for (int row = first; row < end && shared_from > at; ++row)
        add(row, 1, queries_[row].first, at_most(shared_from, queries_[row].end));
      add(first, end - first, shared_from, shared_to);
      for (int row = first; row < end && shared_to < at + kStretchTokens; ++row)
        add(row, 1, shared_to, queries_[row].end);
    }
  }

  float* scores_at(int row, int position) const {
    return scores_ + row * kSegmentTokens + position % kSegmentTokens;
  }

  // A page that no query sees is replaced by the nearest that one does.
  const uint8_t* page_at(const KvPart& part, int position) const {
    return page_of(cache_, part, pages_[at_most(at_least(position, from_), to_ - 1) / kPageTokens], head_);
  }

  Stretch stretch_at(const KvPart& part, int at, const KvPart& later_part, int later_at) const {
    Stretch stretch = {{}, {}, cache_.latent ? cache_.keys.size : part.size, part.size};
    const bool by_column = stored_by_column(part);
    if (call_.listed) return gathered(stretch, part, at, later_part, later_at);
    for (int i = 0; i < kStretchPages; ++i) {
      const uint8_t *page = page_at(part, at + i * kPageTokens),
                    *later = page_at(later_part, later_at + i * kPageTokens);
      if (part.type == Type::F16 || part.type == Type::F32) {
        stretch.pages[i] = page;
        stretch.later[i] = later;
        continue;
      }
      for (size_t line = 0; line < kPageTokens * later_part.row_bytes; line += 64)
        __builtin_prefetch(later + line);
      float* own = widened_ + i * kPageTokens * stretch.stride;
      widen_page(part.type, page, kPageTokens * stretch.stride, by_column, own);
      stretch.pages[i] = stretch.later[i] = own;
    }
    return stretch;
  }

  bool stored_by_column(const KvPart& part) const { return &part == &cache_.keys && !cache_.latent; }

  // Does for listed rows what `stretch_at` does for positions.
  Stretch gathered(Stretch stretch, const KvPart& part, int at, const KvPart& later_part,
                   int later_at) const {
    const bool by_column = stored_by_column(part);
    const bool as_stored = part.type == Type::F16 || part.type == Type::F32;
    const bool fetched = cache_.latent && &later_part == &cache_.values;
    for (int i = 0; i < kStretchPages; ++i) {
      const int first = at + i * kPageTokens, later_first = later_at + i * kPageTokens;
      const void* later = nullptr;
      if (!fetched && later_first < to_) {
        if (as_stored) later = listed_.whole_page(later_part, later_first);
        if (!later) listed_.prefetch(later_part, stored_by_column(later_part), later_first);
      }
      // Gathered float16 pages are packed closely, which spares the first-level cache.
      float* own = widened_ + i * kPageTokens * stretch.stride / (part.type == Type::F16 ? 2 : 1);
      if (first >= to_) {
        stretch.pages[i] = stretch.pages[0];
      } else if (as_stored) {
        stretch.pages[i] = listed_.page(part, by_column, first, reinterpret_cast<uint8_t*>(own));
      } else {
        auto* room = reinterpret_cast<uint8_t*>(widened_ + kStretchTokens * stretch.stride);
        const uint8_t* page = listed_.page(part, by_column, first, room);
        widen_page(part.type, page, kPageTokens * stretch.stride, by_column, own);
        stretch.pages[i] = own;
      }
      stretch.later[i] = later ? later : stretch.pages[i];
    }
    return stretch;
  }

  const Call& call_;
  const Cache& cache_;
  const int32_t* pages_;
  ListedPages listed_;  // takes the place of `pages_` in sparse attention
  int head_;
  int rows_;
  Query queries_[kMaxRows];
  // These are the positions and the scratch memory of the current call of `weigh`.
  int from_;
  int to_;
  float* scores_;
  float* scaled_;
  float* sums_;
  float* widened_;
};

// Adds a segment to a query's output. Its first segment starts the output, and its last completes it.
void merge(const Call& call, Query& query, int segment, Weight weight, const float* sums) {
  const float peak = weight.peak > query.weight.peak ? weight.peak : query.weight.peak;
  const Floats factors = exponential(Floats{query.weight.peak, weight.peak} - peak);
  query.weight = {peak, query.weight.total * factors[0] + weight.total * factors[1]};
  const bool first = segment == query.first / kSegmentTokens,
             last = segment == (query.end - 1) / kSegmentTokens;
  const float share = last ? 1.0f / query.weight.total : 1.0f;
  const int size = call.cache.values.size;
  float* out = call.out + query.index * size;
  for (int d = 0; d < size; d += kLanes) {
    const Floats before = first ? Floats{} : load<Floats>(out + d) * factors[0];
    store(out + d, multiply_add(load<Floats>(sums + d), splat(factors[1]), before) * share);
  }
}

void run(Workers& workers, const Call& call) {
  const Heads& heads = call.heads;
  const Cache& cache = call.cache;
  const int threads = workers.pool.size(), enough = threads > 1 ? kTasksPerThread * threads : 1;
  const int segments = call.segments();
  int rows = kMaxRows;
  while (rows > kMinRows && rows * Bundle::floats_per_row(cache) > kQueryRoom) rows /= 2;

  // With too few bundles for the threads, each segment is a task. Failing that, the bundles get smaller.
  const size_t each_waiting = cache.values.size + sizeof(Weight) / sizeof(float);
  const size_t all_waiting = size_t(heads.tokens) * heads.queries * segments * each_waiting;
  const bool split = call.bundles(rows) < enough && segments > 1 && all_waiting <= threads * kWaitingRoom;
  // Each bundle gathers listed rows anew, so there are no more of those than it takes to use every thread.
  while (!split && rows > kMinRows && call.bundles(rows) < (call.listed ? threads : enough)) rows /= 2;

  const int bundles = call.bundles(rows);
  const size_t each = Bundle::scratch_floats(cache, rows);
  float* scratch = workers.intermediate.reserve<float>(threads * each + split * all_waiting);
  if (!split) {
    return workers.pool.for_each(bundles, [&](int task, int thread) {
      Bundle(call, rows, task, bundles).weigh(0, segments, scratch + thread * each, [&](auto&&... result) {
        merge(call, result...);
      });
    });
  }

  const auto waiting = [&](const Query& query, int segment) {
    const size_t place = query.index * segments + (segment - query.first / kSegmentTokens);
    return scratch + threads * each + place * each_waiting;
  };
  const auto keep = [&](const Query& query, int segment, Weight weight, const float* sums) {
    __builtin_memcpy(waiting(query, segment), sums, cache.values.size * sizeof(float));
    store(waiting(query, segment) + cache.values.size, weight);
  };
  workers.pool.for_each(bundles * segments, [&](int task, int thread) {
    const int segment = task % segments;
    Bundle(call, rows, task / segments, bundles).weigh(segment, segment + 1, scratch + thread * each, keep);
  });
  workers.pool.for_each(bundles, [&](int task, int) {
    for (Query& query : Bundle(call, rows, task, bundles)) {
      for (int segment = query.first / kSegmentTokens; segment * kSegmentTokens < query.end; ++segment) {
        const float* sums = waiting(query, segment);
        merge(call, query, segment, load<Weight>(sums + cache.values.size), sums);
      }
    }
  });
}

}  // namespace

TileKernel* float_column_scorer(int rows) { return kernel_for<ScoreColumns>(Type::F32, rows); }

void attend(Workers& workers, const Heads& heads, const Cache& cache, const Batch& batch,
            const Scoring& scoring, float* out) {
  run(workers, {heads, cache, batch, scoring, out, nullptr});
}

void attend_sparse(Workers& workers, const Heads& heads, const Cache& cache, const Cache* recent,
                   const Batch& batch, const Scoring& scoring, const Selection& selection, float* out) {
  const int each = at_least(selection.blocks.heads, 1);
  const size_t results = size_t(heads.queries / each) * cache.values.size;
  RowList* lists = workers.groups.reserve<RowList>(size_t(heads.tokens) * each);
  workers.pool.for_each(heads.tokens * each, [&](int list, int) {
    const int token = list / each, visible = (position_of(chunk_with(batch, token), token) + 1) / cache.ratio;
    lists[list] = rows_seen(selection, token, list % each, visible);
    if (!lists[list].count) __builtin_memset(out + list * results, 0, results * sizeof(float));
  });

  // A chunk's first tokens may see every position. They then share passes over the cache, to the same bits.
  const size_t chunk_ints = batch.chunk_count * sizeof(SequenceChunk) / sizeof(int);
  int* tokens = workers.places.reserve<int>(heads.tokens + chunk_ints);
  auto* whole = reinterpret_cast<SequenceChunk*>(tokens + heads.tokens);
  Batch dense = batch;
  dense.chunks = whole;
  dense.chunk_count = 0;
  Listed listed = {tokens, 0, lists, each, recent};
  for (const SequenceChunk* chunk = batch.chunks; chunk < batch.chunks + batch.chunk_count; ++chunk) {
    int full = 0;
    while (!recent && cache.ratio == 1 && full < chunk->length * each &&
           lists[chunk->row * each + full].count == chunk->position + full / each + 1)
      ++full;
    if (full >= each)
      whole[dense.chunk_count++] = {chunk->row, full / each, chunk->position, chunk->first_page};
    for (int i = full / each; i < chunk->length; ++i) tokens[listed.count++] = chunk->row + i;
  }
  if (dense.chunk_count) attend(workers, heads, cache, dense, scoring, out);
  if (listed.count) run(workers, {heads, cache, batch, scoring, out, &listed});
}

}  // namespace ISA
