// Counts the written slots of each KV page, by layer and page.
#pragma once

#include <algorithm>

#include "bindings/argument_checks.h"

// Throws if the batch would read a position that was never written, and otherwise counts what it writes.
inline void fill_pages(const Array<uint8_t, 2>& filled, const BatchArgument& argument) {
  const Batch batch = batch_of(argument, filled.shape(1));
  const auto each_page = [&](bool of_history, auto visit) {
    for (size_t layer = 0; layer < filled.shape(0); ++layer) {
      uint8_t* counts = filled.data() + layer * filled.shape(1);
      for (const SequenceChunk* chunk = batch.chunks; chunk < batch.chunks + batch.chunk_count; ++chunk) {
        const int end = chunk->position + (of_history ? 0 : chunk->length);
        for (int page = of_history ? 0 : chunk->position / kPageTokens; page * kPageTokens < end; ++page)
          visit(counts[batch.pages[chunk->first_page + page]],
                std::min(end - page * kPageTokens, kPageTokens));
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
