// Keeps the best of any number of ranked blocks, in memory that depends only on how many it keeps.
#pragma once

#include "isa/elementwise.h"

namespace ISA {

// These are the ranks of the two infinities.
constexpr int32_t kHighestRank = 0x7F800000, kLowestRank = -kHighestRank;

// Returns integers in the order of the scores. Both zeros have one rank, and NaN has the lowest.
INLINE Ints ranks_of(Floats scores) {
  const Ints bits = Ints(scores), magnitude = bits & 0x7FFFFFFF;
  return magnitude > kHighestRank ? Ints{} + kLowestRank : bits < 0 ? -magnitude : magnitude;
}

// Blocks are offered in ascending order and stay in it, so ties go to the lower number and nothing is sorted.
// The ranks and the numbers follow this header in memory.
class alignas(64) Shortlist {
 public:
  static size_t words(int budget) { return sizeof(Shortlist) / 4 + 2 * size_t(capacity_for(budget)); }

  void start(int budget) {
    budget_ = budget;
    count_ = 0;
    threshold_ = kLowestRank - 1;
  }

  template <class NumberOf>
  INLINE void offer(const int32_t* offered, int count, NumberOf number_of) {
    const int capacity = capacity_for(budget_);
    for (int i = 0; i < count; ++i) {
      if (offered[i] <= threshold_) continue;
      ranks()[count_] = offered[i];
      numbers()[count_] = number_of(i);
      if (++count_ == capacity) trim();
    }
  }

  // Offers the blocks of a list whose numbers are all higher.
  void take_in(Shortlist& later) {
    offer(later.ranks(), later.count_, [&](int i) { return later.numbers()[i]; });
  }

  void write(float* out) {
    trim();
    for (int i = 0; i < budget_; ++i) out[i] = i < count_ ? float(numbers()[i]) : -1.0f;
  }

  int32_t unfinished;  // the best rank so far in a block that has not been offered yet

 private:
  static int capacity_for(int budget) { return blocks_for(2 * budget, 16) * 16; }

  int32_t* ranks() { return reinterpret_cast<int32_t*>(this + 1); }
  int32_t* numbers() { return ranks() + capacity_for(budget_); }

  int count_above(int32_t rank) {
    Ints counts = {};
    for (int i = 0; i < count_; i += kLanes) counts -= load<Ints>(ranks() + i) > rank;
    return combine_lanes(counts, [](Ints a, Ints b) { return a + b; });
  }

  // Drops all but the best `budget_`, the last of which it finds by bisection.
  void trim() {
    if (count_ <= budget_) return;
    int32_t *ranks = this->ranks(), *numbers = this->numbers();
    for (int i = count_; i % kLanes; ++i) ranks[i] = kLowestRank - 1;
    int32_t low = at_least(threshold_, kLowestRank), high = kHighestRank;
    while (low < high) {
      const int32_t middle = int32_t((int64_t(low) + high) >> 1);
      if (count_above(middle) < budget_) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    int ties = budget_ - count_above(low), kept = 0;
    for (int i = 0, count = count_; i < count; ++i) {
      const int32_t rank = ranks[i];
      const bool tied = (rank == low) & (ties > 0);
      ranks[kept] = rank;
      numbers[kept] = numbers[i];
      kept += (rank > low) | tied;
      ties -= tied;
    }
    count_ = kept;
    threshold_ = low;
  }

  int budget_;
  int count_;
  int32_t threshold_;  // a block that is offered from now on must rank above this
};

}  // namespace ISA
