// Attention over the paged cache. Keys and values are always read back from it, in segments that start at
// fixed positions. So prefill and decode give the same bits, whichever thread takes a segment.
#include "attention/kv_layout.h"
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

// The arguments that all the tasks of one call share.
struct Call {
  const Heads& heads;
  const Cache& cache;
  const Batch& batch;
  const Scoring& scoring;
  float* out;

  int group() const { return heads.queries / cache.heads; }
  int bundles_in(const SequenceChunk& chunk, int rows) const {
    return blocks_for(chunk.length * group(), rows);
  }

  // Returns the first position that a query sees, if the last is just before `end`.
  int first_seen(int end) const { return scoring.window ? at_least(end - scoring.window, 0) : 0; }

  // Returns the most segments that any chunk's queries see.
  int segments() const {
    int most = 0;
    for (const SequenceChunk* chunk = batch.chunks; chunk < batch.chunks + batch.chunk_count; ++chunk) {
      const int first = first_seen(chunk->position + 1) / kSegmentTokens;
      most = at_least(most, blocks_for(chunk->position + chunk->length, kSegmentTokens) - first);
    }
    return most;
  }

  int bundles(int rows) const {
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
    const SequenceChunk* chunk = call.batch.chunks;
    for (; index >= call.bundles_in(*chunk, max_rows); ++chunk) index -= call.bundles_in(*chunk, max_rows);
    pages_ = page_table(cache_, call.batch, *chunk);
    rows_ = at_most(chunk->length * group - index * max_rows, max_rows);
    for (int row = 0; row < rows_; ++row) {
      const int offset = (index * max_rows + row) / group, end = chunk->position + offset + 1;
      const size_t token = chunk->row + offset, head = head_ * group + (index * max_rows + row) % group;
      queries_[row] = {token * call.heads.queries + head,
                       call.heads.rows + ptrdiff_t(token) * call.heads.stride + head * cache_.keys.size,
                       call.first_seen(end), end,
                       call.scoring.sinks ? Weight{call.scoring.sinks[head], 1} : Weight{kNever, 0}};
    }
  }

  static size_t floats_per_row(const Cache& cache) {
    return kSegmentTokens + cache.keys.size + cache.values.size;
  }

  static size_t scratch_floats(const Cache& cache, int rows) {
    return rows * floats_per_row(cache) + kStretchTokens * at_least(cache.keys.size, cache.values.size);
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
    const bool by_column = &part == &cache_.keys && !cache_.latent;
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

  const Call& call_;
  const Cache& cache_;
  const int32_t* pages_;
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

}  // namespace

void attend(Workers& workers, const Heads& heads, const Cache& cache, const Batch& batch,
            const Scoring& scoring, float* out) {
  const Call call = {heads, cache, batch, scoring, out};
  const int threads = workers.pool.size(), enough = threads > 1 ? kTasksPerThread * threads : 1;
  const int segments = call.segments();
  int rows = kMaxRows;
  while (rows > kMinRows && rows * Bundle::floats_per_row(cache) > kQueryRoom) rows /= 2;

  // With too few bundles for the threads, each segment is a task. Failing that, the bundles get smaller.
  const size_t each_waiting = cache.values.size + sizeof(Weight) / sizeof(float);
  const size_t all_waiting = size_t(heads.tokens) * heads.queries * segments * each_waiting;
  const bool split = call.bundles(rows) < enough && segments > 1 && all_waiting <= threads * kWaitingRoom;
  while (!split && rows > kMinRows && call.bundles(rows) < enough) rows /= 2;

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

}  // namespace ISA
