// Checks a paged cache, and the queries and settings that go with it.
#pragma once

#include "bindings/batch_checks.h"

// A cache comes as its memory, which is [page, head, byte], the keys' type and size, the values' type and
// size, whether it is latent, whether it belongs to the windows' cache group, and its ratio.
using CacheArgument = std::tuple<Array<uint8_t, 3>, int, int, int, int, bool, bool, int>;

inline KvPart kv_part_of(const Kernels& kernels, Type type, int size, size_t offset,
                         int most = kMaxHeadSize) {
  require(type == Type::F32 || type == Type::F16 || type == Type::BF16 || type == Type::Q8_0 ||
              type == Type::Q4_0,
          "unknown cache type");
  require(size > 0 && size <= most && size % 16 == 0, "the head size is out of range");
  const size_t row_bytes = kernels.layout(type, size).file_row_bytes;
  require(row_bytes, "the head size is not whole blocks");
  return {type, size, row_bytes, offset};
}

// Only a cache that attention does not read may have rows wider than a head.
inline Cache cache_of(const Kernels& kernels, const CacheArgument& argument, bool any_ratio = false,
                      int widest = kMaxHeadSize) {
  const auto& [memory, key_type, key_size, value_type, value_size, latent, windowed, ratio] = argument;
  require(ratio == 1 || (any_ratio && latent), "this cache must have a row for each token");
  require(kPageTokens % side_of(ratio) == 0 || ratio % kPageTokens == 0, "the ratio does not suit a page");
  const int page_rows = std::max(kPageTokens / ratio, 1);
  const KvPart keys = kv_part_of(kernels, Type(key_type), key_size, 0, widest);
  KvPart values = {keys.type, value_size, keys.row_bytes, 0};
  if (latent) {
    require(value_size > 0 && value_size <= key_size && value_size % 16 == 0,
            "the head size is out of range");
  } else {
    values = kv_part_of(kernels, Type(value_type), value_size, kPageTokens * keys.row_bytes);
  }
  require(memory.shape(1) && memory.shape(1) <= kMaxSide &&
              memory.shape(2) == values.offset + page_rows * values.row_bytes,
          "the cache has the wrong shape");
  require_aligned(memory.data());
  const int heads = int(memory.shape(1));
  return {memory.data(), heads, memory.shape(2), keys, values, latent, windowed, ratio, page_rows};
}

inline BatchNeeds needs_of(const CacheArgument& argument, const Cache& cache) {
  BatchNeeds needs = {.chunks = true};
  (cache.windowed ? needs.window_pages : needs.pages) = std::get<0>(argument).shape(0);
  return needs;
}

// `kv_heads` must divide the queries, after which a row has at least `stored` more values.
inline Heads heads_of(const StridedRows& qkv, size_t queries, size_t size, size_t kv_heads, size_t stored) {
  const Input input = input_of(qkv, {});
  side_of(side_of(queries) * input.tokens);
  require(queries % kv_heads == 0 && queries * side_of(size) + stored <= qkv.shape(1),
          "the rows do not match the cache");
  return {qkv.data(), input.tokens, input.stride, int(queries), int(size)};
}

inline Scoring scoring_of(const Heads& heads, float scale, size_t window, float cap,
                          const OptionalVector& sinks) {
  require(scale > 0 && cap >= 0, "the scale and the cap must be positive");
  return {scale, int(std::min(window, kMaxSide)), cap,
          vector_of(sinks, heads.queries, "the sinks do not match the heads")};
}
