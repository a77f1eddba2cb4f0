// The layout of a matrix's blocks in memory. A core reads several runs of memory side by side much faster
// than one, so the weights are spread over stripes, and a product switches stripe every few cache lines. A
// cursor points at one block, and moves along a panel.
#pragma once

#include "isa/isa.h"

namespace ISA {

constexpr int kStripes = 4, kLineBytes = 64;
// This is how far ahead each stripe is prefetched. A longer distance was slower with AVX2.
constexpr int kAheadBytes = kLanes == 16 ? 2048 : 768;

// Decides which weights to prefetch while a block is used. The prefetches are spread between the products,
// because a burst would stall the processor until most of it had been served.
struct Prefetcher {
  int blocks_ahead;
  int period;  // only one block in this many prefetches
  int countdown;

  INLINE int next() {
    const bool due = !countdown;
    countdown = (due ? period : countdown) - 1;
    return due ? blocks_ahead : 0;
  }
};

// The address is computed as an integer, because it may be past the matrix's end.
template <class Item>
INLINE void prefetch(const Item& item, size_t items_ahead) {
  if (!items_ahead) return;
  const uintptr_t start = uintptr_t(&item) + items_ahead * sizeof item;
#pragma GCC unroll 32
  for (size_t offset = 0; offset < sizeof item; offset += kLineBytes)
    __builtin_prefetch(reinterpret_cast<const void*>(start + offset));
}

// A block's number, counted through all the panels, and how many the matrix has.
struct BlockPlace {
  size_t index;
  size_t count;

  INLINE BlockPlace(const Matrix& matrix, int panel, int blocks, int block = 0)
      : index(size_t(panel) * blocks + block), count(size_t(blocks_for(matrix.rows, kPanelRows)) * blocks) {}
};

// The cursor over narrow blocks, which are short and so go whole to each stripe in turn.
template <class Block>
class NarrowCursor {
 public:
  static constexpr int kBlockBytes = sizeof(Block);
  static constexpr int kBlocksAhead = kStripes * (1 + (kAheadBytes - 1) / kBlockBytes);

  INLINE NarrowCursor(uint8_t* memory, BlockPlace place) {
    const size_t each = place.count / kStripes, longer = place.count % kStripes;
#pragma GCC unroll 4
    for (int i = 0; i < kStripes; ++i) {
      const size_t index = place.index + i, stripe = index % kStripes;
      const size_t start = stripe * each + (stripe < longer ? stripe : longer);
      coming_[i] = uintptr_t(memory) + (start + index / kStripes) * sizeof(Block);
    }
  }

  INLINE void advance() {
    const uintptr_t last = coming_[0] + sizeof(Block);
#pragma GCC unroll 4
    for (int i = 1; i < kStripes; ++i) coming_[i - 1] = coming_[i];
    coming_[kStripes - 1] = last;
  }

  INLINE Block& block() const { return *reinterpret_cast<Block*>(coming_[0]); }
  INLINE void set_row(int row, const uint8_t* file) const { block().set_row(row, file); }
  INLINE float value(int row, int column) const { return block().value(row, column); }

  template <int Tokens>
  INLINE void accumulate(const typename Block::Row* x, Floats* totals, size_t blocks_ahead) const {
    prefetch(block(), blocks_ahead / kStripes);
    block().template accumulate<Tokens>(x, totals);
  }

 private:
  uintptr_t coming_[kStripes];
};

// The codes of a wide block's eight parts.
template <class Part>
struct Parts {
  static constexpr int kInEachStripe = 8 / kStripes;
  Part* first;
  size_t stripe_length;
  size_t blocks_ahead = 0;

  INLINE Part& operator[](unsigned part) const {
    return first[part % kStripes * stripe_length + part / kStripes];
  }

  // Returns the part, and prefetches the same part of a later block.
  INLINE const Part& fetch(unsigned part) const {
    prefetch((*this)[part], blocks_ahead * kInEachStripe);
    return (*this)[part];
  }
};

// The cursor over wide blocks. Each has codes in every stripe, and its scales follow the stripes as one more
// run.
template <class Block>
class WideCursor {
  using Part = typename Block::Part;

 public:
  static constexpr int kBlockBytes = sizeof(Block) + 8 * sizeof(Part);
  static constexpr int kBlocksAhead = 1 + (kStripes * kAheadBytes - 1) / kBlockBytes;

  INLINE WideCursor(uint8_t* memory, BlockPlace place)
      : scales_(reinterpret_cast<Block*>(memory + place.count * 8 * sizeof(Part)) + place.index),
        parts_{reinterpret_cast<Part*>(memory) + place.index * Parts<Part>::kInEachStripe,
               place.count * Parts<Part>::kInEachStripe} {}

  INLINE void advance() {
    ++scales_;
    parts_.first += Parts<Part>::kInEachStripe;
  }

  INLINE Block& block() const { return *scales_; }
  INLINE Parts<Part> parts(size_t blocks_ahead = 0) const {
    return {parts_.first, parts_.stripe_length, blocks_ahead};
  }

  INLINE void set_row(int row, const uint8_t* file) const { scales_->set_row(parts_, row, file); }
  INLINE float value(int row, int column) const { return scales_->value(parts_, row, column); }

  template <int Tokens>
  INLINE void accumulate(const typename Block::Row* x, Floats* totals, size_t blocks_ahead) const {
    prefetch(*scales_, blocks_ahead);
    scales_->template accumulate<Tokens>(parts(blocks_ahead), x, totals);
  }

 private:
  Block* scales_;
  Parts<Part> parts_;
};

}  // namespace ISA
