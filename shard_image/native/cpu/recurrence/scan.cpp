// The recurrence of Gated DeltaNet, Kimi Delta Attention and Mamba-2. Every token takes the same steps, one
// token after another, so the bits do not depend on the chunks.
//
// The columns of a head's state are independent. So a strip of them stays in the L1 cache while a block of
// tokens passes over it, and a decoded token takes the state from memory and back only once.
#include "recurrence/strips.h"
#include "runtime/workers.h"

namespace ISA {
namespace {

// A chunk's last block also has its pending tokens.
constexpr int kBlockTokens = 32, kMaxBlockTokens = kBlockTokens + kMaxPendingTokens;
constexpr int kTaskHistoryColumns = 2048;
constexpr float kZeros[kStripColumns] = {};

// Where one token's inputs are.
struct Row {
  const float* channels;
  const float* decay;
  const float* beta;
};

// The arguments that all the tasks of one call share.
struct Call {
  const RecurrentInputs& inputs;
  const StateCache& cache;
  const Batch& batch;
  const Recurrence& recurrence;
  const float* zero_row;
  float* out;

  bool mamba() const { return cache.rule == StateRule::kMamba2; }
  int behind() const { return cache.conv_width - 1; }
  int row_width() const { return cache.conv_channels + cache.decay_width + cache.beta_width; }

  float* state(int slot, int head) const {
    return cache.memory + slot * cache.slot_values + size_t(head) * cache.key_size * cache.value_size;
  }

  float* history(int slot, int row) const { return state(slot, cache.heads) + size_t(row) * row_width(); }

  // Numbers the heads so that those of one key head are neighbours.
  int head_at(int index) const {
    const int group = cache.heads / cache.key_heads;
    return recurrence.tiled ? index / group + index % group * cache.key_heads : index;
  }

  // Tokens count from the first that the source's state lacks, so the convolution's history is negative.
  Row row(int chunk, int token) const {
    const StateSlots& slots = batch.states[chunk];
    if (token < slots.applied) {
      const float* held = slots.source < 0 ? zero_row : history(slots.source, behind() + token);
      return {held, held + cache.conv_channels, held + cache.conv_channels + cache.decay_width};
    }
    const int index = batch.chunks[chunk].row + token - slots.applied;
    const auto in = [&](const Input& input) { return input.values + index * input.stride; };
    return {in(inputs.channels), in(inputs.decay), in(inputs.beta)};
  }

  // Returns how many of a chunk's tokens the target's state takes in, counted as for `row`.
  int committed(int chunk) const {
    return batch.states[chunk].applied + batch.chunks[chunk].length - batch.states[chunk].pending;
  }
};

INLINE float dot_product(const float* one, const float* other, int size) {
  Floats sums = {};
  for (int d = 0; d < size; d += kLanes)
    sums = multiply_add(load_some(one + d, size - d), load_some(other + d, size - d), sums);
  return sum_of(sums);
}

// Runs one chunk through some heads that share a key head.
class Scan {
 public:
  Scan(const Call& call, int chunk, float* scratch)
      : call_(call), cache_(call.cache), chunk_(chunk), slots_(call.batch.states[chunk]), local_(scratch) {
    scratch += cache_.key_size * kStripColumns;
    for (int i = 0; i < at_most(call.committed(chunk) + slots_.pending, kMaxBlockTokens); ++i) {
      Update& one = updates_[i];
      for (float** vector : {&one.query, &one.key, &one.decays, &one.decayed_query, &one.decayed_key})
        *vector = std::exchange(scratch, scratch + padded(cache_.key_size));
      one.value = std::exchange(scratch, scratch + padded(cache_.value_size));
    }
  }

  static size_t scratch_floats(const StateCache& cache) {
    return cache.key_size * kStripColumns +
           kMaxBlockTokens * (5 * padded(cache.key_size) + padded(cache.value_size));
  }

  // Runs the heads [first, end), as `Call::head_at` numbers them.
  void run(int first, int end) {
    const int committed = call_.committed(chunk_);
    for (start_ = 0; start_ < committed; start_ += kBlockTokens) {
      committed_ = at_most(committed - start_, kBlockTokens);
      tokens_ = committed_ + (start_ + committed_ == committed ? slots_.pending : 0);
      for (int i = 0; i < call_.behind() + tokens_; ++i)
        rows_[i] = call_.row(chunk_, start_ - call_.behind() + i);
      prepare_keys(first / (cache_.heads / cache_.key_heads));
      for (int index = first; index < end; ++index) {
        head_ = call_.head_at(index);
        later_ = start_ ? nullptr : state_after(index);
        prepare_head();
        call_.mamba() ? run_head<true>() : run_head<false>();
      }
    }
  }

 private:
  static size_t padded(int size) { return blocks_for(size, kLineValues) * kLineValues; }

  // Returns the state that this thread is likely to read next, or null.
  const float* state_after(int index) const {
    const int chunk = chunk_ + (index + 1) / cache_.heads;
    if (chunk == call_.batch.chunk_count || call_.batch.states[chunk].source < 0) return nullptr;
    return call_.state(call_.batch.states[chunk].source, call_.head_at((index + 1) % cache_.heads));
  }

  // Writes the convolution and SiLU of `size` channels from `first` on, for each of the block's tokens. The
  // last vector is filled with zeros.
  void convolve(int first, int size, float* Update::* field) const {
    const int taps = cache_.conv_width;
    const ptrdiff_t channels = cache_.conv_channels;
    const float *bias = call_.recurrence.conv_bias, *weights = call_.recurrence.conv + first;
    for (int i = 0; i < tokens_; ++i) {
      float* out = updates_[i].*field;
      const Row *rows = rows_ + i, &later = rows_[at_most(i + 2, tokens_ - 1) + taps - 1];
      for (int d = 0; d < size; d += kLanes) {
        __builtin_prefetch(later.channels + first + d);
        Floats sum = bias ? load_some(bias + first + d, size - d) : Floats{};
        for (int tap = 0; tap < taps; ++tap) {
          sum = multiply_add(load_some(rows[tap].channels + first + d, size - d),
                             load_some(weights + tap * channels + d, size - d), sum);
        }
        store(out + d, sum);
      }
      for (int d = 0; d < size; d += kLanes) store(out + d, silu(load<Floats>(out + d)));
    }
  }

  void set_length(float* x, float length) const {
    const int size = cache_.key_size;
    const float factor = length / __builtin_sqrtf(dot_product(x, x, size) + call_.recurrence.epsilon);
    for (int d = 0; d < size; d += kLanes) store(x + d, load<Floats>(x + d) * factor);
  }

  // Computes the block's queries and keys.
  void prepare_keys(int key_head) {
    const int size = cache_.key_size, keys = cache_.key_heads * size,
              values = cache_.heads * cache_.value_size;
    convolve((call_.mamba() ? values + keys : 0) + key_head * size, size, &Update::query);
    convolve((call_.mamba() ? values : keys) + key_head * size, size, &Update::key);
    for (int i = 0; i < tokens_; ++i) {
      Update& update = updates_[i];
      if (!call_.mamba()) {
        set_length(update.query, 1.0f / __builtin_sqrtf(float(size)));
        set_length(update.key, 1.0f);
      }
      update.overlap = dot_product(update.query, update.key, size);
    }
  }

  // Computes the rest of the block's updates, for the current head.
  void prepare_head() {
    const Recurrence& recurrence = call_.recurrence;
    const int size = cache_.key_size, first_value = call_.mamba() ? 0 : 2 * cache_.key_heads * size;
    const bool by_channel = cache_.rule == StateRule::kChannelDelta;
    const int first_decay = by_channel ? head_ * size : head_;
    const float *bias = recurrence.decay_bias + first_decay, rate = recurrence.decay_rate[head_];
    const float floor = recurrence.decay_floor;
    convolve(first_value + head_ * cache_.value_size, cache_.value_size, &Update::value);
    for (int i = 0; i < tokens_; ++i) {
      const Update update = updates_[i];
      const Row& row = rows_[call_.behind() + i];
      const float* decay = row.decay + first_decay;
      const Floats step = softplus(splat(*decay + *bias));
      Floats decays = exponential(step * rate);
      updates_[i].gain = call_.mamba() ? step[0] : sigmoid(splat(row.beta[head_]))[0];
      for (int d = 0; d < size; d += kLanes) {
        if (by_channel) {
          const Floats x = load_some(decay + d, size - d) + load_some(bias + d, size - d);
          decays = exponential(floor ? sigmoid(x * -rate) * floor : softplus(x) * rate);
        }
        store(update.decays + d, decays);
        store(update.decayed_query + d, load<Floats>(update.query + d) * decays);
        store(update.decayed_key + d, load<Floats>(update.key + d) * decays);
      }
    }
  }

  template <bool Mamba>
  void run_head() const {
    const int size = cache_.value_size;
    int column = 0;
    for (; column + kStripColumns <= size; column += kStripColumns)
      run_strip<Mamba, Columns<kStripColumns / kLanes>>(column, kStripColumns);
    for (; column < size; column += kLanes)
      run_strip<Mamba, Columns<1, true>>(column, at_most(size - column, kLanes));
  }

  // Runs the block over `count` columns from `column` on. Only its last committed token writes to the slot.
  template <bool Mamba, class Some>
  void run_strip(int column, int count) const {
    const int rows = cache_.key_size, size = cache_.value_size, slot = start_ ? slots_.target : slots_.source;
    const Strip<float> target = {call_.state(slots_.target, head_) + column, size},
                       local = {local_, kStripColumns};
    Strip<const float> from = {kZeros, 0};
    if (slot >= 0) from = {call_.state(slot, head_) + column, size};
    for (int i = 0; i < tokens_; ++i) {
      const Update& update = updates_[i];
      // The first token prefetches as much of the next head's state as a strip has.
      const float* later = later_ && !i && count == kStripColumns ? later_ + size_t(column) * rows : local_;
      Some results = {count, {}}, changes = {count, {}};
      read_strip<!Mamba>(from, rows, update, later, results, changes);
      changes.each([&](Floats& change, int v) {
        const Floats value = changes.read(update.value + column, v);
        change = (value - change) * update.gain;
        results.of[v] = multiply_add(change, splat(update.overlap), results.of[v]);
        if (Mamba) results.of[v] = multiply_add(value, splat(call_.recurrence.skip[head_]), results.of[v]);
      });
      if (const int own = start_ + i - slots_.applied; own >= 0) {
        const size_t token = call_.batch.chunks[chunk_].row + own;
        float* out = call_.out + (token * cache_.heads + head_) * size + column;
        results.each([&](Floats& result, int v) { results.write(out, v, result); });
      }
      if (i >= committed_ && i + 1 == tokens_) break;

      const Strip<float> to = i + 1 == committed_ ? target : local;
      write_strip(from, to, rows, update, later + rows * kLineValues, changes);
      from = {to.values, to.stride};
    }
  }

  const Call& call_;
  const StateCache& cache_;
  const int chunk_;
  const StateSlots slots_;
  float* const local_;  // the strip's state between the tokens of a block
  Update updates_[kMaxBlockTokens];
  Row rows_[kMaxConvWidth - 1 + kMaxBlockTokens];  // the block's inputs, after those of the tokens before it
  // The current block has `tokens_` tokens from `start_` on, of which the first `committed_` are not pending.
  int start_;
  int tokens_;
  int committed_;
  int head_;
  const float* later_;
};

// Writes the columns [first, end) of the target's history. Rows only move forward, so it may be the source's.
void keep_history(const Call& call, int chunk, int first, int end) {
  const StateSlots& slots = call.batch.states[chunk];
  for (int index = 0; index < call.behind() + slots.pending; ++index) {
    const Row row = call.row(chunk, call.committed(chunk) - call.behind() + index);
    float* to = call.history(slots.target, index);
    int offset = 0;
    const auto keep = [&](const float* part, int width) {
      const int from = at_least(first, offset), count = at_most(end, offset + width) - from;
      if (count > 0) __builtin_memcpy(to + from, part + (from - offset), count * sizeof(float));
      offset += width;
    };
    keep(row.channels, call.cache.conv_channels);
    keep(row.decay, call.cache.decay_width);
    keep(row.beta, call.cache.beta_width);
  }
}

}  // namespace

void recur(Workers& workers, const RecurrentInputs& inputs, const StateCache& cache, const Batch& batch,
           const Recurrence& recurrence, float* out) {
  Call call = {inputs, cache, batch, recurrence, nullptr, out};
  const int threads = workers.pool.size();
  const size_t each = Scan::scratch_floats(cache);
  float* scratch = workers.intermediate.reserve<float>(threads * each + call.row_width());
  for (int chunk = 0; chunk < batch.chunk_count && !call.zero_row; ++chunk) {
    if (batch.states[chunk].source >= 0) continue;
    call.zero_row = scratch + threads * each;
    __builtin_memset(scratch + threads * each, 0, call.row_width() * sizeof(float));
  }

  // Heads that share a key head also share the work on it, unless that would leave threads without tasks.
  const int tasks = threads == 1 || cache.key_heads >= 4 * threads ? cache.key_heads : cache.heads;
  const int heads_per_task = cache.heads / tasks;
  workers.pool.for_each(batch.chunk_count * tasks, [&](int task, int thread) {
    const int first = task % tasks * heads_per_task;
    Scan(call, task / tasks, scratch + thread * each).run(first, first + heads_per_task);
  });

  const int pieces = at_most(blocks_for(call.row_width(), kTaskHistoryColumns), threads);
  const int columns = blocks_for(call.row_width(), pieces);
  workers.pool.for_each(batch.chunk_count * pieces, [&](int task, int) {
    keep_history(call, task / pieces, task % pieces * columns, (task % pieces + 1) * columns);
  });
}

}  // namespace ISA
