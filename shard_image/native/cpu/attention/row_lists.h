// Finds the rows of a cache that a token sees, with or without a selection.
#pragma once

#include "attention/kv_layout.h"

namespace ISA {

// Returns the chunk that has the batch's row `token`.
INLINE const SequenceChunk& chunk_with(const Batch& batch, int token) {
  int low = 0;
  for (int high = batch.chunk_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (batch.chunks[middle].row <= token ? low : high) = middle;
  }
  return batch.chunks[low];
}

INLINE int position_of(const SequenceChunk& chunk, int token) { return chunk.position + token - chunk.row; }

// One head's rows of one sequence.
struct SequenceRows {
  const Cache* cache;
  const int32_t* pages;
  int head;

  // A row lies in the page of the last token that it stands for.
  INLINE uint8_t* page(const KvPart& part, int row) const {
    return page_of(*cache, part, pages[((row + 1) * cache->ratio - 1) / kPageTokens], head);
  }

  INLINE int slot(int row) const { return row & (cache->page_rows - 1); }
  INLINE uint8_t* at(const KvPart& part, int row) const {
    return page(part, row) + slot(row) * part.row_bytes;
  }
};

// The ascending rows that one token sees: those of its selected blocks, and then a run of neighbours.
struct RowList {
  const float* blocks;
  int block;
  int selected;  // how many rows the blocks give
  int run_start;
  int count;

  INLINE int operator[](int index) const {
    if (index >= selected) return run_start + index - selected;
    return block == 1 ? int(blocks[index]) : int(blocks[index / block]) * block + index % block;
  }
};

INLINE RowList run_of_rows(int from, int to) { return {nullptr, 1, 0, from, to - from}; }

// A selection may have crossed the network, so a list ends at the first entry that is not a later block with
// a visible row. Only its last block can then be incomplete.
inline RowList rows_seen(const Selection& selection, int token, int list, int visible) {
  const View& view = selection.blocks;
  if (!view.values) return run_of_rows(0, visible);
  const float* blocks = view.values + token * view.token_stride + list * view.head_stride;
  const int block = selection.block, end = selection.tail ? visible / block * block : visible;
  const float limit = float(blocks_for(end, block));
  int used = 0, last = -1;
  for (; used < view.size && blocks[used] >= float(last + 1) && blocks[used] < limit; ++used)
    last = int(blocks[used]);
  const int selected = used * block - at_least((last + 1) * block - end, 0);
  return {blocks, block, selected, end, selected + visible - end};
}

INLINE void prefetch_bytes(const uint8_t* from, size_t bytes) {
  for (size_t line = 0; line < bytes; line += 64) __builtin_prefetch(from + line, 0, 2);
}

}  // namespace ISA
