// Sampling is an exponential race: each token gets its own random waiting time, and the token with the
// highest chance divided by that time wins. A draft model with similar chances therefore picks the same
// token. The winner among many tokens also wins among any subset that includes it, which lets top_p do
// without sorting.
#include "scalar/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

// This marks loops without branches, which the compiler vectorises. Both clones give the same bits.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define VECTOR_LOOP __attribute__((target_clones("avx2", "default")))
#else
#define VECTOR_LOOP
#endif

namespace {

constexpr int kBlock = 128;
constexpr int32_t kInfinity = 0x7F800000;
// Chances are integers, so their sum does not depend on its order. The likeliest token's is 2^kChanceBits.
constexpr int kChanceBits = 30;

// Returns an integer that orders as the float does, with NaN and the infinities at the two ends.
inline int32_t rank_of(float x) {
  const int32_t bits = std::bit_cast<int32_t>(x), sign = bits >> 31;
  return ((bits & 0x7FFFFFFF) ^ sign) - sign;
}

inline float value_of(int32_t rank) {
  const int32_t sign = rank >> 31;
  return std::bit_cast<float>(((rank ^ sign) - sign) | (sign & INT32_MIN));
}

// Writes the highest rank in each block to `peaks`. Returns false if a logit is not finite.
VECTOR_LOOP bool find_peaks(const float* logits, int count, int32_t* peaks) {
  int32_t largest = 0;
  for (int first = 0; first < count; first += kBlock) {
    int32_t peak = INT32_MIN;
    for (int i = first, end = std::min(first + kBlock, count); i < end; ++i) {
      peak = std::max(peak, rank_of(logits[i]));
      largest = std::max(largest, std::bit_cast<int32_t>(logits[i]) & 0x7FFFFFFF);
    }
    *peaks++ = peak;
  }
  return largest < kInfinity;
}

// Returns 2^x for an x that is not positive, with a relative error under 3e-7.
inline float two_to_the(float x) {
  x = -std::bit_cast<float>(std::min(std::bit_cast<int32_t>(x) & 0x7FFFFFFF, std::bit_cast<int32_t>(40.0f)));
  // Beside 1.5 * 2^23, a float's last bit is worth 1.
  const float shifted = x + 0x1.8p23f, rest = x - (shifted - 0x1.8p23f);
  float series = 1.5403530e-4f;
  for (float term : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.0f})
    series = series * rest + term;
  return series * std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127) << 23);
}

VECTOR_LOOP void turn_into_chances(int32_t* ranks, int count, float top, float scale) {
  for (int i = 0; i < count; ++i)
    ranks[i] = int32_t(two_to_the((value_of(ranks[i]) - top) * scale) * float(1 << kChanceBits) + 0.5f);
}

VECTOR_LOOP uint64_t total_above(int32_t bar, const int32_t* chances, int count) {
  uint64_t total = 0;
  for (int i = 0; i < count; ++i) total += uint32_t(chances[i] & -int32_t(chances[i] > bar));
  return total;
}

int32_t nth_largest(std::vector<int32_t> values, size_t n) {
  std::nth_element(values.begin(), values.end() - n, values.end());
  return values.end()[-n];
}

// Returns SplitMix64's output number `index`, counting from 0.
uint64_t random_bits(uint64_t key, uint64_t index) {
  uint64_t bits = key + (index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

// The tokens that can still be drawn. Their merits are ranks at first, and then chances.
struct Candidates {
  std::vector<int32_t> tokens, merits;
  int count = 0;

  void gather(const float* logits, int vocabulary, const std::vector<int32_t>& peaks, int32_t least) {
    tokens.resize(vocabulary), merits.resize(vocabulary);
    int kept = 0;
    for (int first = 0; first < vocabulary; first += kBlock) {
      if (peaks[first / kBlock] < least) continue;
      for (int token = first, end = std::min(first + kBlock, vocabulary); token < end; ++token) {
        const int32_t rank = rank_of(logits[token]);
        tokens[kept] = token, merits[kept] = rank;
        kept += rank >= least;
      }
    }
    count = kept;
  }

  void keep_from(int32_t least) {
    int kept = 0;
    for (int i = 0, end = count; i < end; ++i) {
      const int32_t merit = merits[i];
      tokens[kept] = tokens[i], merits[kept] = merit;
      kept += merit >= least;
    }
    count = kept;
  }

  // Returns the winner's index among the candidates.
  int race(uint64_t key) const {
    int winner = 0;
    double best = 0;
    for (int i = 0; i < count; ++i) {
      const double uniform = double(int64_t(random_bits(key, tokens[i]) >> 11 | 1)) * 0x1p-53;
      if (merits[i] <= best * uniform) continue;  // the waiting time is at least `uniform`
      const double speed = merits[i] / -std::log1p(-uniform);
      if (speed > best) best = speed, winner = i;
    }
    return winner;
  }
};

// Clamps x to [0, 1]. NaN counts as 0.
double share(double x) { return x > 0 ? std::min(x, 1.0) : 0; }

}  // namespace

int sample(const float* logits, int vocabulary, const Sampling& sampling, uint64_t position) {
  std::vector<int32_t> peaks((vocabulary + kBlock - 1) / kBlock);
  if (!find_peaks(logits, vocabulary, peaks.data())) return -1;
  const auto peak = std::max_element(peaks.begin(), peaks.end());
  const float top = value_of(*peak);
  if (!(sampling.temperature > 0))
    return int(std::find(logits + (peak - peaks.begin()) * kBlock, logits + vocabulary, top) - logits);

  // top_p is a share of what top_k leaves, so min_p can cut early only without it.
  const double scale = std::clamp(M_LOG2E / sampling.temperature, 1e-30, 1e30), min_p = share(sampling.min_p);
  const double halvings = sampling.top_p < 1 ? kChanceBits : std::min(-std::log2(min_p), double(kChanceBits));
  int32_t least = rank_of(float(top - (halvings + 1) / scale));
  if (sampling.top_k && sampling.top_k <= peaks.size())
    least = std::max(least, nth_largest(peaks, sampling.top_k));

  static Candidates candidates;  // reused, so that a draw takes no page faults
  candidates.gather(logits, vocabulary, peaks, least);
  int32_t* merits = candidates.merits.data();
  if (sampling.top_k && sampling.top_k < uint32_t(candidates.count))
    candidates.keep_from(nth_largest({merits, merits + candidates.count}, sampling.top_k));
  turn_into_chances(merits, candidates.count, top, float(scale));
  const double quota = share(sampling.top_p) * double(total_above(0, merits, candidates.count));
  if (min_p > 0) candidates.keep_from(int32_t(min_p * (1 << kChanceBits)));

  for (const uint64_t key = random_bits(random_bits(sampling.seed, 0), position);;) {
    const int winner = candidates.race(key);
    const uint64_t ahead = total_above(merits[winner], merits, candidates.count);
    if (!ahead || double(ahead) < quota) return candidates.tokens[winner];
    candidates.keep_from(merits[winner] + 1);
  }
}
