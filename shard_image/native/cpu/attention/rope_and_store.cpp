// Prepares heads for attention: applies their norms and RoPE, and writes keys and values to the paged cache.
#include "attention/kv_layout.h"
#include "each_token.h"

namespace ISA {
namespace {

constexpr int kTaskTokens = 64;

// A `direction` of -1 undoes the rotation.
void rotate_halves(float* first, const float* cos_sin, int size, float direction) {
  float* second = first + size / 2;
  for (int i = 0; i < size / 2; ++i) {
    const float x = first[i], y = second[i], cosine = cos_sin[2 * i], sine = cos_sin[2 * i + 1] * direction;
    first[i] = x * cosine - y * sine;
    second[i] = x * sine + y * cosine;
  }
}

// This is written in vectors, because GCC 12 fuses the plain loop's arithmetic even when told not to.
template <int... Lane>
void rotate_neighbours(float* first, const float* cos_sin, int size, float direction,
                       std::integer_sequence<int, Lane...> lanes) {
  for (int i = 0; i < size; i += kLanes) {
    const Floats x = load_some(first + i, size - i), t = load_some(cos_sin + i, size - i);
    const Floats cosines = __builtin_shufflevector(t, t, (Lane & ~1)...);
    const Floats sines =
        __builtin_shufflevector(t, t, (Lane | 1)...) * Floats{(Lane % 2 ? direction : -direction)...};
    store_some(first + i, x * cosines + exchanged<1>(x, lanes) * sines, size - i);
  }
}

void prepare(float* head, const Norm& norm, const Rotation& rotation, int token) {
  if (norm.weights) {
    const float factor = inverse_rms(norm, head);
    for (int d = 0; d < norm.size; d += kLanes)
      store_some(head + d, normalised(norm, head, factor, d), norm.size - d);
  }
  float* first = head + rotation.first;
  const float* cos_sin = rotation.cos_sin + size_t(token) * rotation.size;
  if (rotation.halves) return rotate_halves(first, cos_sin, rotation.size, 1);
  rotate_neighbours(first, cos_sin, rotation.size, 1, EachLane());
}

// Prepares one KV head's key, and writes it and its value to a slot of the page.
void store_head(const Heads& heads, const Cache& cache, const Rotation& rotation, int token, int kv_head,
                int page, int slot) {
  float* keys = heads.rows + token * heads.stride + size_t(heads.queries) * heads.size;
  float* key = keys + size_t(kv_head) * heads.size;
  prepare(key, rotation.key_norm, rotation, token);
  const auto put = [&](const KvPart& part, const float* values, bool by_column) {
    put_row(part, values, {page_of(cache, part, page, kv_head), part.row_bytes, slot, by_column});
  };
  put(cache.keys, key, !cache.latent);
  if (cache.latent) return;
  put(cache.values, keys + size_t(cache.heads) * heads.size + size_t(kv_head) * cache.values.size, false);
}

}  // namespace

void rotate(Workers& workers, const View& x, const float* cos_sin, bool halves, bool inverse) {
  const float direction = inverse ? -1 : 1;
  each_token(workers, x.tokens, x.heads * x.size, [&](int token) {
    const float* own = cos_sin + size_t(token) * x.size;
    for (int head = 0; head < x.heads; ++head) {
      float* first = x.values + token * x.token_stride + head * x.head_stride;
      halves ? rotate_halves(first, own, x.size, direction)
             : rotate_neighbours(first, own, x.size, direction, EachLane());
    }
  });
}

void rotate_and_store(Workers& workers, const Heads& heads, const Cache* cache, const Batch& batch,
                      const Rotation& rotation) {
  const int kv_heads = cache ? cache->heads : 1, group = heads.queries / kv_heads;
  workers.pool.for_each(kv_heads * blocks_for(heads.tokens, kTaskTokens), [&](int task, int) {
    const int kv_head = task % kv_heads, first = task / kv_heads * kTaskTokens;
    const SequenceChunk* chunk = batch.chunks;
    for (int token = first; token < at_most(first + kTaskTokens, heads.tokens); ++token) {
      float* row = heads.rows + token * heads.stride;
      for (int head = kv_head * group; head < (kv_head + 1) * group; ++head)
        prepare(row + size_t(head) * heads.size, rotation.query_norm, rotation, token);
      if (!cache) continue;
      while (token >= chunk->row + chunk->length) ++chunk;
      const int position = chunk->position + token - chunk->row;
      const int page = page_table(*cache, batch, *chunk)[position / kPageTokens];
      store_head(heads, *cache, rotation, token, kv_head, page, position % kPageTokens);
    }
  });
}

}  // namespace ISA
