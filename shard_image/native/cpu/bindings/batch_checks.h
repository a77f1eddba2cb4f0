// Checks a batch against the caches that it will index. Unlike an op's own arguments, it is new at every
// step.
#pragma once

#include <algorithm>

#include "bindings/argument_checks.h"

using ChunkTable = Array<const int32_t, 2>;
using PageTables = Array<const int32_t, 1>;
// A batch comes as its chunks, its pages, and any window pages, slots of state and token ids.
using BatchArgument = std::tuple<ChunkTable, PageTables, std::optional<PageTables>, std::optional<ChunkTable>,
                                 std::optional<Array<const int64_t, 1>>>;

// What some ops read from a batch, and the sizes of the smallest caches that they index with it.
struct BatchNeeds {
  static constexpr size_t kUnused = SIZE_MAX;

  bool chunks = false;
  bool tokens = false;
  size_t pages = kUnused;
  size_t window_pages = kUnused;
  size_t state_slots = kUnused;

  void include(const BatchNeeds& other) {
    *this = {chunks || other.chunks, tokens || other.tokens, std::min(pages, other.pages),
             std::min(window_pages, other.window_pages), std::min(state_slots, other.state_slots)};
  }
};

inline size_t tokens_in(const Batch& batch) {
  if (!batch.chunk_count) return 0;
  const SequenceChunk& last = batch.chunks[batch.chunk_count - 1];
  return size_t(last.row) + last.length;
}

// Returns a batch of the chunks alone, whose page tables have `entries` entries in all.
inline Batch chunks_of(const ChunkTable& chunks, size_t entries) {
  require(chunks.shape(0) && chunks.shape(1) * sizeof(int32_t) == sizeof(SequenceChunk),
          "the chunks have the wrong shape");
  const auto* first = reinterpret_cast<const SequenceChunk*>(chunks.data());
  size_t rows = 0;
  for (const SequenceChunk* chunk = first; chunk < first + chunks.shape(0); ++chunk) {
    require(size_t(chunk->row) == rows && chunk->length > 0 && chunk->position >= 0 && chunk->first_page >= 0,
            "a chunk is out of order");
    const size_t end = size_t(chunk->position) + chunk->length;
    require(end <= kMaxSide && chunk->first_page + (end - 1) / kPageTokens < entries,
            "a chunk has too few pages");
    rows = side_of(rows + chunk->length);
  }
  return {first, int(chunks.shape(0))};
}

inline const int32_t* pages_of(const PageTables& tables, size_t pool_pages) {
  const int32_t* pages = tables.data();
  uint32_t highest = 0;
  for (size_t i = 0, count = tables.size(); i < count; ++i) highest = std::max(highest, uint32_t(pages[i]));
  require(highest <= INT32_MAX && highest < pool_pages, "a page is outside the pool");
  return pages;
}

inline const StateSlots* states_of(const ChunkTable& table, const Batch& batch, size_t pool_slots) {
  require_shape(table, batch.chunk_count, sizeof(StateSlots) / sizeof(int32_t),
                "the slots do not match the chunks");
  const auto* states = reinterpret_cast<const StateSlots*>(table.data());
  std::vector<int32_t> targets;
  for (int i = 0; i < batch.chunk_count; ++i) {
    const auto [source, target, applied, pending] = states[i];
    require((source == -1 || size_t(source) < pool_slots) && size_t(target) < pool_slots,
            "a slot is outside the pool");
    require(applied >= 0 && applied <= (source < 0 ? 0 : kMaxPendingTokens) && pending >= 0 &&
                pending <= std::min(kMaxPendingTokens, batch.chunks[i].length - 1),
            "a count of pending tokens is out of range");
    targets.push_back(target);
  }
  // Chunks run side by side, so a shared slot would make the result depend on the threads.
  std::ranges::sort(targets);
  bool shared = std::ranges::adjacent_find(targets) != targets.end();
  for (const StateSlots* own = states; own < states + batch.chunk_count; ++own)
    shared |= own->source != own->target && std::ranges::binary_search(targets, own->source);
  require(!shared, "a chunk writes a slot that another uses");
  return states;
}

inline Batch batch_of(const BatchArgument& argument, const BatchNeeds& needs) {
  const auto& [chunks, pages, window_pages, states, tokens] = argument;
  Batch batch = chunks_of(chunks, pages.size());
  if (needs.pages != BatchNeeds::kUnused) batch.pages = pages_of(pages, needs.pages);
  if (needs.window_pages != BatchNeeds::kUnused) {
    require(!window_pages || window_pages->size() == pages.size(), "the window pages do not match the pages");
    batch.window_pages = pages_of(window_pages ? *window_pages : pages, needs.window_pages);
  }
  if (needs.state_slots != BatchNeeds::kUnused) {
    require(states.has_value(), "a step lacks the slots of the recurrent state");
    batch.states = states_of(*states, batch, needs.state_slots);
  }
  if (needs.tokens) {
    require(tokens && tokens->size() == tokens_in(batch),
            "a step lacks the token ids that these layers need");
    batch.tokens = tokens->data();
  }
  return batch;
}
