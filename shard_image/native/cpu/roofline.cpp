// Measures the machine's peak memory bandwidth and arithmetic rate, to compare the kernels' speed with.
#include "matmul/stripes.h"
#include "runtime/workers.h"

namespace ISA {
namespace {

// Makes the compiler assume that the value is used and changed here, so that it keeps the work.
template <class Vector>
INLINE void conceal(Vector& x) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(x));
#elif defined(__aarch64__)
  if constexpr (sizeof x == 16) {
    asm volatile("" : "+w"(x));
  } else {
    asm volatile("" : "+m"(x));
  }
#else
  asm volatile("" : "+m"(x));
#endif
}

constexpr size_t kTaskBytes = 4 << 20;

template <size_t Streams>
uint32_t sum_words(const uint8_t* memory) {
  constexpr size_t kStreamBytes = kTaskBytes / Streams;
  Quads sums = {};
  for (size_t offset = 0; offset < kStreamBytes; offset += kLineBytes) {
    for (size_t stream = 0; stream < Streams; ++stream) {
      const uint8_t* line = memory + stream * kStreamBytes + offset;
      if (Streams == 1) __builtin_prefetch(line + kStripes * kAheadBytes);
      for (size_t i = 0; i < kLineBytes; i += sizeof sums) sums += load<Quads>(line + i);
    }
  }
  return combine_lanes(sums, [](Quads a, Quads b) { return a + b; });
}

}  // namespace

uint32_t read_memory(Workers& workers, const uint8_t* memory, size_t bytes, bool in_streams) {
  std::atomic<uint32_t> total = 0;
  workers.pool.for_each(int(bytes / kTaskBytes), [&](int task, int) {
    total += (in_streams ? sum_words<4> : sum_words<1>)(memory + task * kTaskBytes);
  });
  for (size_t i = bytes / kTaskBytes * kTaskBytes; i + 4 <= bytes; i += 4)
    total += load<uint32_t>(memory + i);
  return total;
}

uint64_t multiply_in_registers(Workers& workers, int rounds) {
  // This many independent sums hide the instructions' latency.
  constexpr int kSums = kWidePartials ? 12 : 6;
  workers.pool.for_each(workers.pool.size(), [&](int, int) {
    int8_t x[kSums][4];
    for (int i = 0; i < 4 * kSums; ++i) x[i / 4][i % 4] = int8_t(37 * i);
    Partial sums[kSums] = {};
    Quads codes = Quads{} + 1;
    for (int round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
      for (int i = 0; i < kSums; ++i) {
        conceal(codes);
        sums[i] = dot(sums[i], codes, x[i]);
      }
    }
#pragma GCC unroll 12
    for (Partial& sum : sums) conceal(sum);
  });
  return uint64_t(workers.pool.size()) * rounds * kSums * sizeof(Quads);
}

}  // namespace ISA
