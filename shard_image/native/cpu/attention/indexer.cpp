// Scores a cache's rows for each token, and keeps the best. A score is one chain of multiply-adds, and ranks
// are a total order, so neither the batch nor the way that threads divide the rows changes a selection.
#include "attention/row_lists.h"
#include "attention/shortlist.h"
#include "attention/tiles.h"
#include "runtime/workers.h"

namespace ISA {
namespace {

// Neighbouring tokens share a pass over the keys, as far as these allow. The rooms are in floats for each
// task, and the planner's memory model relies on them.
constexpr int kMaxTokens = 16;
constexpr size_t kQueryRoom = 1 << 15, kShortlistRoom = 1 << 15;
constexpr int kTasksPerThread = 2;
// Fewer rows than this are not worth handing to another thread.
constexpr int kLeastShare = 4 * kStretchTokens;

template <int Half, int... Lane>
INLINE Floats interleaved(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, b, (Half * kLanes / 2 + Lane / 2 + Lane % 2 * kLanes)...);
}

// Writes the rows side by side as lanes of a page that is stored by column.
template <class Stored>
void transpose(const uint8_t* const* rows, int size, float* columns) {
  for (int d = 0; d < size; d += kLanes) {
    Floats x[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) x[i] = load_stored(reinterpret_cast<const Stored*>(rows[i]) + d);
#pragma GCC unroll 4
    for (int step = 1; step < kLanes; step *= 2) {
      Floats mixed[kLanes];
#pragma GCC unroll 8
      for (int i = 0; i < kLanes / 2; ++i) {
        mixed[2 * i] = interleaved<0>(x[i], x[i + kLanes / 2], EachLane());
        mixed[2 * i + 1] = interleaved<1>(x[i], x[i + kLanes / 2], EachLane());
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) x[i] = mixed[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) store(columns + (d + i) * kPageTokens, x[i]);
  }
}

// Some neighbouring tokens of a chunk, and the entries [from, to) of their rows.
struct Task {
  int token;
  int tokens;
  int from;
  int to;
  int parts;  // how many neighbouring tasks share these tokens
  int place;  // which of the shortlists that wait to be merged are its own, if `parts` is over 1
};

// The arguments that all the tasks of one call share.
struct Call {
  const Indexer& indexer;
  const Cache& cache;
  const Batch& batch;
  const View& out;

  int budget() const { return out.size; }
  int lists() const { return out.heads; }

  RowList rows_of(int token) const {
    const int visible = (position_of(chunk_with(batch, token), token) + 1) / cache.ratio;
    return rows_seen(indexer.within, token, 0, visible);
  }

  float* list_of(int token, int list) const {
    return out.values + token * out.token_stride + list * out.head_stride;
  }

  // Each token has its own candidates, so with those none can share a pass.
  int tokens_per_task() const {
    if (indexer.within.blocks.values) return 1;
    const size_t queries = size_t(indexer.queries.heads) * cache.keys.size;
    const int fitting = at_most(int(kQueryRoom / queries), int(kShortlistRoom / shortlist_words(1)));
    return at_least(at_most(fitting, kMaxTokens), 1);
  }

  size_t shortlist_words(int tokens) const { return size_t(tokens) * lists() * Shortlist::words(budget()); }

  Shortlist& shortlist(int32_t* memory, int index) const {
    return *reinterpret_cast<Shortlist*>(memory + index * Shortlist::words(budget()));
  }
};

// Runs one task, and leaves a shortlist for each of its tokens' lists.
class Scorer {
 public:
  static size_t scratch_floats(const Call& call, int tokens) {
    const size_t rows = size_t(tokens) * call.indexer.queries.heads + kStretchTokens + kLanes;
    return rows * call.cache.keys.size + kTileRows * kSegmentTokens + kStretchTokens;
  }

  Scorer(const Call& call, const Task& task, float* scratch, int32_t* shortlists)
      : call_(call),
        task_(task),
        size_(call.cache.keys.size),
        heads_(call.indexer.queries.heads),
        rows_{&call.cache, page_table(call.cache, call.batch, chunk_with(call.batch, task.token)), 0},
        list_(call.rows_of(task.token + task.tokens - 1)),
        columns_(scratch),
        widened_(columns_ + kStretchTokens * size_),
        products_(widened_ + kLanes * size_),
        totals_(products_ + kTileRows * kSegmentTokens),
        queries_(totals_ + kStretchTokens),
        shortlists_(shortlists) {}

  void run() {
    const View& queries = call_.indexer.queries;
    for (int i = 0; i < task_.tokens; ++i) {
      counts_[i] = i + 1 < task_.tokens ? call_.rows_of(task_.token + i).count : list_.count;
      for (int head = 0; head < heads_; ++head) {
        const float* from = queries.values + (task_.token + i) * queries.token_stride;
        __builtin_memcpy(queries_ + (size_t(i) * heads_ + head) * size_, from + head * queries.head_stride,
                         size_ * sizeof(float));
      }
    }
    for (int i = 0; i < task_.tokens * call_.lists(); ++i)
      call_.shortlist(shortlists_, i).start(call_.budget());
    for (int at = task_.from; at < task_.to; at += kStretchTokens) {
      gather(at);
      score(at);
    }
  }

 private:
  // Turns a stretch of rows into float32 pages that are stored by column. The last row fills what is left.
  void gather(int at) {
    const KvPart& keys = call_.cache.keys;
    for (int first = 0; first < kStretchTokens; first += kLanes) {
      const uint8_t* rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int entry = at + first + lane;
        rows[lane] = rows_.at(keys, list_[at_most(entry, task_.to - 1)]);
        if (entry + kStretchTokens < task_.to)
          prefetch_bytes(rows_.at(keys, list_[entry + kStretchTokens]), keys.row_bytes);
        if (keys.type == Type::F16 || keys.type == Type::F32) continue;
        widen_page(keys.type, rows[lane], size_, false, widened_ + lane * size_);
        rows[lane] = reinterpret_cast<const uint8_t*>(widened_ + lane * size_);
      }
      float* columns = columns_ + first / kPageTokens * kPageTokens * size_ + first % kPageTokens;
      (keys.type == Type::F16 ? transpose<uint16_t> : transpose<float>)(rows, size_, columns);
    }
  }

  void score(int at) {
    Stretch keys = {{}, {}, size_, size_};
    for (int i = 0; i < kStretchPages; ++i)
      keys.pages[i] = keys.later[i] = columns_ + i * kPageTokens * size_;
    const int all = task_.tokens * heads_, each_list = heads_ / call_.lists();
    const Input& weights = call_.indexer.weights;
    const Floats floor = splat(call_.indexer.rectified ? 0.0f : -__builtin_inff());
    int token = 0, head = 0, summed = 0, list = 0;
    for (int first = 0; first < all; first += kTileRows) {
      const int rows = at_most(all - first, kTileRows);
      float_column_scorer(rows)(keys, queries_ + size_t(first) * size_, products_, 0, kStretchTokens);
      for (int row = 0; row < rows; ++row) {
        const Floats weight =
            splat(weights.values ? weights.values[(task_.token + token) * weights.stride + head] : 1.0f);
        for (int i = 0; i < kStretchTokens; i += kLanes) {
          const Floats product = larger(floor, load<Floats>(products_ + row * kSegmentTokens + i));
          store(totals_ + i, multiply_add(product, weight, summed ? load<Floats>(totals_ + i) : Floats{}));
        }
        if (++summed == each_list) {
          offer(at, counts_[token], call_.shortlist(shortlists_, list++));
          summed = 0;
        }
        if (++head == heads_) head = 0, ++token;
      }
    }
  }

  // Offers the blocks that end in this stretch, for a token that has `count` entries.
  void offer(int at, int count, Shortlist& shortlist) const {
    const int block = call_.indexer.block, end = at_most(at_most(at + kStretchTokens, task_.to), count);
    const int first_pinned = blocks_for(count, block) - call_.indexer.pinned;
    int32_t ranks[kStretchTokens];
    for (int i = 0; i < kStretchTokens; i += kLanes) store(ranks + i, ranks_of(load<Floats>(totals_ + i)));
    if (block == 1) {
      for (int entry = at_least(first_pinned, at); entry < end; ++entry) ranks[entry - at] = kHighestRank;
      return shortlist.offer(ranks, end - at, [&](int i) { return list_[at + i]; });
    }
    for (int entry = at, number = at / block; entry < end; ++number) {
      const int block_end = at_most((number + 1) * block, count);
      int32_t best = entry == number * block ? kLowestRank : shortlist.unfinished;
      for (const int stop = at_most(block_end, end); entry < stop; ++entry)
        best = at_least(best, ranks[entry - at]);
      shortlist.unfinished = number >= first_pinned ? kHighestRank : best;
      if (entry == block_end) shortlist.offer(&shortlist.unfinished, 1, [&](int) { return number; });
    }
  }

  const Call& call_;
  const Task& task_;
  const int size_;
  const int heads_;
  const SequenceRows rows_;
  const RowList list_;  // the last token's rows, which start with those of the others
  int counts_[kMaxTokens];
  float* const columns_;
  float* const widened_;
  float* const products_;
  float* const totals_;
  float* const queries_;
  int32_t* const shortlists_;
};

// Writes a token's lists if all its blocks fit the budget. Returns how many rows it must score otherwise.
int select_all(const Call& call, int token) {
  const RowList rows = call.rows_of(token);
  const int block = call.indexer.block, count = blocks_for(rows.count, block);
  if (count > call.budget()) return rows.count;
  for (int list = 0; list < call.lists(); ++list) {
    float* to = call.list_of(token, list);
    for (int i = 0; i < count; ++i) to[i] = float(block == 1 ? rows[i] : i);
    for (int i = count; i < call.budget(); ++i) to[i] = -1.0f;
  }
  return 0;
}

// Merges the shortlists of a task's parts, which are `stride` apart, and writes the result.
void finish(const Call& call, const Task& task, int32_t* shortlists, size_t stride) {
  for (int i = 0; i < task.tokens * call.lists(); ++i) {
    Shortlist& best = call.shortlist(shortlists, i);
    for (int part = 1; part < task.parts; ++part) best.take_in(call.shortlist(shortlists + part * stride, i));
    best.write(call.list_of(task.token + i / call.lists(), i % call.lists()));
  }
}

// Calls visit(first token, tokens, rows to score) for each run of tokens that will share a pass.
template <class Visit>
void each_run(const Batch& batch, const int* counts, int most, Visit visit) {
  for (const SequenceChunk* chunk = batch.chunks; chunk < batch.chunks + batch.chunk_count; ++chunk) {
    for (int token = chunk->row, end = token + chunk->length; token < end;) {
      const int tokens = counts[token] ? at_most(most, end - token) : 1;
      if (counts[token]) visit(token, tokens, counts[token + tokens - 1]);
      token += tokens;
    }
  }
}

}  // namespace

void select(Workers& workers, const Indexer& indexer, const Cache& cache, const Batch& batch,
            const View& out) {
  const Call call = {indexer, cache, batch, out};
  const int tokens = indexer.queries.tokens, threads = workers.pool.size(), most = call.tokens_per_task();
  int* counts = workers.groups.reserve<int>(tokens);
  workers.pool.for_each(tokens, [&](int token, int) { counts[token] = select_all(call, token); });
  int64_t total = 0;
  each_run(batch, counts, most, [&](int, int, int rows) { total += rows; });
  if (!total) return;

  // A run with more than its share of the rows is divided, which makes at most 2 * `enough` parts.
  const int enough = threads > 1 ? kTasksPerThread * threads : 1;
  const int64_t share = total / enough < kLeastShare ? kLeastShare : (total + enough - 1) / enough;
  Task* tasks = workers.places.reserve<Task>(tokens + 2 * enough);
  int count = 0, waiting = 0, widest = 0;
  each_run(batch, counts, most, [&](int token, int length, int rows) {
    const int unit = blocks_for(kStretchTokens, indexer.block) * indexer.block;
    const int each = blocks_for(blocks_for(rows, int((rows + share - 1) / share)), unit) * unit;
    const int parts = blocks_for(rows, each);
    for (int from = 0; from < rows; from += each)
      tasks[count++] = {token, length, from, at_most(from + each, rows), parts, parts > 1 ? waiting++ : 0};
    widest = at_least(widest, length);
  });

  const size_t floats = Scorer::scratch_floats(call, widest), words = call.shortlist_words(widest);
  float* scratch = workers.intermediate.reserve<float>(threads * floats + (threads + waiting) * words);
  int32_t* shortlists = reinterpret_cast<int32_t*>(scratch + threads * floats);
  workers.pool.for_each(count, [&](int index, int thread) {
    const Task& task = tasks[index];
    int32_t* own = shortlists + (task.parts > 1 ? threads + task.place : thread) * words;
    Scorer(call, task, scratch + thread * floats, own).run();
    if (task.parts == 1) finish(call, task, own, words);
  });
  if (!waiting) return;
  workers.pool.for_each(count, [&](int index, int) {
    const Task& task = tasks[index];
    if (task.parts > 1 && !task.from) finish(call, task, shortlists + (threads + task.place) * words, words);
  });
}

}  // namespace ISA
