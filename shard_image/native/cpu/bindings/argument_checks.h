// Converts Python's arguments to the kernels' structs. Every size and index is checked here or in ops.cpp, so
// that the kernels need no checks.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "kernels.h"

namespace nb = nanobind;

template <class Value, int Dimensions>
using Array = nb::ndarray<Value, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using OptionalVector = std::optional<Array<const float, 1>>;

constexpr size_t kMaxSide = size_t(1) << 24;
constexpr int kMaxHeadSize = 1 << 14;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class Value>
void require_shape(const Array<Value, 2>& array, size_t rows, size_t columns,
                   const char* message = "the output has the wrong shape") {
  require(array.shape(0) == rows && array.shape(1) == columns, message);
}

inline void require_aligned(const void* memory) {
  require(uintptr_t(memory) % 4 == 0, "the memory is not aligned");
}

inline const float* vector_of(const OptionalVector& vector, size_t size, const char* message) {
  require(!vector || vector->size() == size, message);
  return vector ? vector->data() : nullptr;
}

// A norm comes as its weights and its epsilon.
using NormArgument = std::optional<std::pair<Array<const float, 1>, float>>;

inline Norm norm_of(const NormArgument& norm, size_t least, size_t most) {
  if (!norm) return {};
  require(norm->first.size() >= least && norm->first.size() <= most, "the norm does not match the input");
  return {norm->first.data(), int(norm->first.size()), norm->second};
}

template <class Value>
Input input_of(const Array<Value, 2>& x, const NormArgument& norm) {
  require(x.size() && x.shape(0) <= kMaxSide && x.shape(1) <= kMaxSide, "the input's size is out of range");
  return {x.data(), int(x.shape(0)), int(x.shape(1)), norm_of(norm, x.shape(1), x.shape(1))};
}

// A cache comes as its memory, which is [page, head, byte], the keys' type and size, the values' type and
// size, and whether it is latent.
using CacheArgument = std::tuple<Array<uint8_t, 3>, int, int, int, int, bool>;
// A batch comes as its chunks and their pages.
using BatchArgument = std::pair<Array<const int32_t, 2>, Array<const int32_t, 1>>;

inline KvPart kv_part_of(const Kernels& kernels, Type type, int size, size_t offset) {
  require(type == Type::F32 || type == Type::F16 || type == Type::BF16 || type == Type::Q8_0 ||
              type == Type::Q4_0,
          "unknown cache type");
  require(size > 0 && size <= kMaxHeadSize && size % 16 == 0, "the head size is out of range");
  const size_t row_bytes = kernels.layout(type, size).file_row_bytes;
  require(row_bytes, "the head size is not whole blocks");
  return {type, size, row_bytes, offset};
}

inline Cache cache_of(const Kernels& kernels, const CacheArgument& argument) {
  const auto& [memory, key_type, key_size, value_type, value_size, latent] = argument;
  const KvPart keys = kv_part_of(kernels, Type(key_type), key_size, 0);
  KvPart values = {keys.type, value_size, keys.row_bytes, 0};
  if (latent) {
    require(value_size > 0 && value_size <= key_size && value_size % 16 == 0,
            "the head size is out of range");
  } else {
    values = kv_part_of(kernels, Type(value_type), value_size, kPageTokens * keys.row_bytes);
  }
  require(memory.shape(1) && memory.shape(1) <= kMaxSide &&
              memory.shape(2) == values.offset + kPageTokens * values.row_bytes,
          "the cache has the wrong shape");
  require_aligned(memory.data());
  return {memory.data(), int(memory.shape(1)), memory.shape(2), keys, values, latent};
}

inline Heads heads_of(const Array<float, 2>& qkv, const Cache& cache) {
  const size_t stored = size_t(cache.heads) * (cache.keys.size + (cache.latent ? 0 : cache.values.size));
  require(qkv.shape(1) > stored && (qkv.shape(1) - stored) % (size_t(cache.heads) * cache.keys.size) == 0,
          "the rows do not match the cache");
  const size_t queries = (qkv.shape(1) - stored) / cache.keys.size;
  require(qkv.shape(0) && qkv.shape(0) * queries <= kMaxSide, "the input's size is out of range");
  return {qkv.data(), int(qkv.shape(0)), qkv.shape(1), int(queries)};
}

inline size_t pages_in(const CacheArgument& cache) { return std::get<0>(cache).shape(0); }

inline Batch batch_of(const BatchArgument& argument, size_t pool_pages) {
  const auto& [chunks, pages] = argument;
  require(chunks.shape(0) && chunks.shape(1) * sizeof(int32_t) == sizeof(SequenceChunk),
          "the chunks have the wrong shape");
  const auto* first = reinterpret_cast<const SequenceChunk*>(chunks.data());
  size_t rows = 0;
  for (const SequenceChunk* chunk = first; chunk < first + chunks.shape(0); ++chunk) {
    require(size_t(chunk->row) == rows && chunk->length > 0 && chunk->position >= 0 && chunk->first_page >= 0,
            "a chunk is out of order");
    const size_t end = size_t(chunk->position) + chunk->length;
    require(end <= kMaxSide && chunk->first_page + (end - 1) / kPageTokens < pages.size(),
            "a chunk has too few pages");
    rows += chunk->length;
  }
  for (size_t i = 0; i < pages.size(); ++i)
    require(size_t(pages(i)) < pool_pages, "a page is outside the pool");
  return {first, int(chunks.shape(0)), pages.data()};
}

inline size_t tokens_in(const Batch& batch) {
  if (!batch.chunk_count) return 0;
  const SequenceChunk& last = batch.chunks[batch.chunk_count - 1];
  return size_t(last.row) + last.length;
}
