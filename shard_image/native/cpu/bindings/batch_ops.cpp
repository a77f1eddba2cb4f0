// Makes the ops that read a batch's positions, pages or slots: RoPE, attention and the recurrence.
#include "bindings/cache_checks.h"
#include "bindings/ops.h"
#include "scalar/routing_and_rope.h"

using namespace nb::literals;

namespace {

// Recurrent state comes as its memory, which is [slot, byte], and the fields of its shape.
using StateArgument = std::tuple<Array<uint8_t, 2>, int, size_t, size_t, size_t, size_t, size_t>;
using Vector = Array<const float, 1>;

StateCache state_cache_of(const StateArgument& argument) {
  const auto& [memory, number, heads, key_heads, key_size, value_size, conv_width] = argument;
  require(number >= 0 && number <= int(StateRule::kMamba2), "unknown state rule");
  for (const size_t size : {heads, key_heads, key_size, value_size})
    require(size && size <= kMaxHeadSize, "a size of the recurrent state is out of range");
  require(conv_width && conv_width <= kMaxConvWidth, "the convolution's width is out of range");
  require(heads % key_heads == 0, "the key heads do not divide the heads");
  const StateRule rule = StateRule(number);
  const size_t channels = 2 * key_heads * key_size + heads * value_size;
  const size_t decays = heads * (rule == StateRule::kChannelDelta ? key_size : 1);
  const size_t betas = rule == StateRule::kMamba2 ? 0 : heads, row_width = side_of(channels + decays + betas);
  const size_t slot_values = heads * key_size * value_size + (conv_width - 1 + kMaxPendingTokens) * row_width;
  require(memory.shape(1) == slot_values * sizeof(float), "the cache has the wrong shape");
  require_aligned(memory.data());
  return {reinterpret_cast<float*>(memory.data()),
          rule,
          int(heads),
          int(key_heads),
          int(key_size),
          int(value_size),
          int(conv_width),
          int(channels),
          int(decays),
          int(betas),
          slot_values};
}

// Calls visit(row, position) for each token.
template <class Visit>
void each_token(const Batch& batch, Visit visit) {
  for (const SequenceChunk* chunk = batch.chunks; chunk < batch.chunks + batch.chunk_count; ++chunk) {
    for (int i = 0; i < chunk->length; ++i) visit(size_t(chunk->row) + i, chunk->position + i);
  }
}

Op rope_cos_sin(const Kernels*, Array<const double, 1> frequencies, double magnitude, Rows out, int ratio) {
  side_of(ratio);
  const size_t count = frequencies.size();
  require_shape(out, side_of(out.shape(0)), 2 * count);
  return {[=, from = frequencies.data(), to = out.data()](Workers&, const Batch& batch, int) {
            each_token(batch, [&](size_t row, int position) {
              fill_cos_sin(position / ratio * ratio, from, count, magnitude, to + 2 * count * row);
            });
          },
          int(out.shape(0)),
          {.chunks = true}};
}

Op query_scales(const Kernels*, int64_t period, double slope, Rows out) {
  require(period > 0, "the period must be positive");
  require_shape(out, side_of(out.shape(0)), 1);
  return {[=, to = out.data()](Workers&, const Batch& batch, int) {
            each_token(batch, [&](size_t row, int position) {
              to[row] = float(1 + slope * std::log1p(double(position / period)));
            });
          },
          int(out.shape(0)),
          {.chunks = true}};
}

Op rotate_and_store(const Kernels* kernels, StridedRows qkv, size_t queries, size_t size,
                    std::optional<CacheArgument> pool, std::optional<Rows> cos_sin, size_t first, bool halves,
                    NormArgument query_norm, NormArgument key_norm) {
  const Cache cache = pool ? cache_of(*kernels, *pool) : Cache{};
  require(!pool || size_t(cache.keys.size) == size, "the rows do not match the cache");
  const size_t stored = cache.heads * (size + (cache.latent ? 0 : cache.values.size));
  const Heads heads = heads_of(qkv, queries, size, pool ? cache.heads : 1, stored);
  const size_t rotary_size = cos_sin ? cos_sin->shape(1) : 0;
  require((!cos_sin || cos_sin->shape(0) == qkv.shape(0)) && rotary_size % 2 == 0 && first <= size &&
              rotary_size <= size - first,
          "the cosines and sines have the wrong shape");
  const Rotation rotation = {
      cos_sin ? cos_sin->data() : nullptr, int(first), int(rotary_size), halves, norm_of(query_norm, 1, size),
      norm_of(key_norm, 1, size)};
  return {[=](Workers& workers, const Batch& batch, int tokens) {
            kernels->rotate_and_store(workers, leading(heads, tokens), stored ? &cache : nullptr, batch,
                                      rotation);
          },
          heads.tokens, pool ? needs_of(*pool, cache) : BatchNeeds{}};
}

Op attend(const Kernels* kernels, StridedRows qkv, size_t queries, CacheArgument pool, float scale,
          size_t window, float cap, OptionalVector sinks, Rows out) {
  const Cache cache = cache_of(*kernels, pool);
  const Heads heads = heads_of(qkv, queries, cache.keys.size, cache.heads, 0);
  require_shape(out, heads.tokens, size_t(heads.queries) * cache.values.size);
  const Scoring scoring = scoring_of(heads, scale, window, cap, sinks);
  return {[=, to = out.data()](Workers& workers, const Batch& batch, int tokens) {
            kernels->attend(workers, leading(heads, tokens), cache, batch, scoring, to);
          },
          heads.tokens, needs_of(pool, cache)};
}

Op recur(const Kernels* kernels, StridedRows channels, StridedRows decay, std::optional<StridedRows> beta,
         StateArgument pool, Array<const float, 2> conv, OptionalVector conv_bias, Vector decay_bias,
         Vector decay_rate, OptionalVector skip, float epsilon, bool tiled, float decay_floor, Rows out) {
  const StateCache cache = state_cache_of(pool);
  const RecurrentInputs inputs = {input_of(channels, {}), input_of(decay, {}),
                                  beta ? input_of(*beta, {}) : Input{}};
  const int tokens = inputs.channels.tokens;
  require(inputs.channels.columns == cache.conv_channels && inputs.decay.columns == cache.decay_width &&
              inputs.beta.columns == cache.beta_width && inputs.decay.tokens == tokens &&
              (!beta || inputs.beta.tokens == tokens),
          "the rows do not match the state");
  require_shape(out, tokens, size_t(cache.heads) * cache.value_size);
  side_of(size_t(tokens) * cache.heads);
  const char* mismatch = "the recurrence's weights do not match the state";
  require_shape(conv, cache.conv_width, cache.conv_channels, mismatch);
  require(skip.has_value() == (cache.rule == StateRule::kMamba2), mismatch);
  const Recurrence recurrence = {conv.data(),
                                 vector_of(conv_bias, cache.conv_channels, mismatch),
                                 vector_of(decay_bias, cache.decay_width, mismatch),
                                 vector_of(decay_rate, cache.heads, mismatch),
                                 vector_of(skip, cache.heads, mismatch),
                                 epsilon,
                                 tiled,
                                 decay_floor};
  return {[=, to = out.data()](Workers& workers, const Batch& batch, int) {
            kernels->recur(workers, inputs, cache, batch, recurrence, to);
          },
          tokens,
          {.chunks = true, .state_slots = std::get<0>(pool).shape(0)}};
}

}  // namespace

void bind_batch_ops(nb::class_<Ops>& ops) {
  ops.def("rope_cos_sin", method(rope_cos_sin), "frequencies"_a, "magnitude"_a, shared("out"), "ratio"_a = 1)
      .def("query_scales", method(query_scales), "period"_a, "slope"_a, shared("out"))
      .def("rotate_and_store", method(rotate_and_store), shared("qkv"), "heads"_a, "size"_a,
           shared("cache").none(), shared("cos_sin").none(), "first"_a, "halves"_a, "query_norm"_a.none(),
           "key_norm"_a.none())
      .def("attend", method(attend), shared("qkv"), "heads"_a, shared("cache"), "scale"_a, "window"_a,
           "cap"_a, "sinks"_a.none(), shared("out"))
      .def("recur", method(recur), shared("channels"), shared("decay"), shared("beta").none(),
           shared("cache"), "conv"_a, "conv_bias"_a.none(), "decay_bias"_a, "decay_rate"_a, "skip"_a.none(),
           "epsilon"_a, "tiled"_a, "decay_floor"_a, shared("out"));
}
