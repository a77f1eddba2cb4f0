// Counts the written slots of each KV page, by layer and page.
#pragma once

#include <algorithm>

#include "bindings/batch_checks.h"

// Throws if the batch would read a position that was never written, and otherwise counts what it writes.
// With a sliding `window`, the pages that it has left behind are not read, and so are not checked.
inline void fill_pages(const Array<uint8_t, 2>& filled, const std::pair<ChunkTable, PageTables>& argument,
                       size_t window) {
  const Batch batch = chunks_of(argument.first, argument.second.size());
  const int32_t* pages = pages_of(argument.second, filled.shape(1));
  const int seen_before = int(std::min(window ? window - 1 : kMaxSide, kMaxSide));
  const auto each_page = [&](bool of_history, auto visit) {
    for (size_t layer = 0; layer < filled.shape(0); ++layer) {
      uint8_t* counts = filled.data() + layer * filled.shape(1);
      for (const SequenceChunk* chunk = batch.chunks; chunk < batch.chunks + batch.chunk_count; ++chunk) {
        const int end = chunk->position + (of_history ? 0 : chunk->length);
        const int start = std::max(chunk->position - (of_history ? seen_before : 0), 0);
        for (int page = start / kPageTokens; start < end && page * kPageTokens < end; ++page)
          visit(counts[pages[chunk->first_page + page]], std::min(end - page * kPageTokens, kPageTokens));
      }
    }
  };
  each_page(true, [](uint8_t count, int slots) {
    require(count >= slots, "a chunk starts past the positions that this shard has seen");
  });
  // A count is never lowered, because a sequence that rewrites the start of a shared page leaves the rest
  // valid for the others.
  each_page(false, [](uint8_t& count, int slots) { count = std::max(count, uint8_t(slots)); });
}
