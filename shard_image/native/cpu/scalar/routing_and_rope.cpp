#include "scalar/routing_and_rope.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace {

// Puts the best `count` of the indices first, in order. Ties go to the lower index, and NaN beats all, so
// that a broken model is noticed.
void rank(const std::vector<float>& worth, int* first, int* end, int count) {
  const auto key = [&](int index) { return std::isnan(worth[index]) ? INFINITY : worth[index]; };
  std::partial_sort(first, first + count, end,
                    [&](int a, int b) { return key(a) != key(b) ? key(a) > key(b) : a < b; });
}

void score(const Routing& routing, const float* logits, std::vector<float>& scores) {
  if (routing.scoring == ExpertScoring::kSqrtSoftplus) {
    for (int i = 0; i < routing.experts; ++i)
      scores[i] = std::sqrt(std::max(logits[i], 0.0f) + std::log1p(std::exp(-std::abs(logits[i]))));
    return;
  }
  if (routing.scoring == ExpertScoring::kSigmoid) {
    for (int i = 0; i < routing.experts; ++i) scores[i] = 1.0f / (1.0f + std::exp(-logits[i]));
    return;
  }
  const float largest = *std::max_element(logits, logits + routing.experts);
  float total = 0.0f;
  for (int i = 0; i < routing.experts; ++i) total += scores[i] = std::exp(logits[i] - largest);
  for (float& one : scores) one /= total;
}

// Lists the experts of the best groups in `candidates`.
void list_candidates(const Routing& routing, const std::vector<float>& worth, std::vector<int>& candidates) {
  candidates.resize(routing.experts);
  std::iota(candidates.begin(), candidates.end(), 0);
  if (routing.groups_used == routing.groups) return;

  const int size = routing.experts / routing.groups;
  std::vector<float> group_worth(routing.groups);
  std::vector<int> groups(routing.groups);
  for (int group = 0; group < routing.groups; ++group) {
    int* members = candidates.data() + group * size;
    rank(worth, members, members + size, routing.group_best);
    for (int i = 0; i < routing.group_best; ++i) group_worth[group] += worth[members[i]];
    groups[group] = group;
  }
  rank(group_worth, groups.data(), groups.data() + routing.groups, routing.groups_used);
  candidates.resize(routing.groups_used * size);
  for (int i = 0; i < routing.groups_used * size; ++i) candidates[i] = groups[i / size] * size + i % size;
}

// Turns the chosen experts' scores into their weights.
void weigh(const Routing& routing, float* weights) {
  const float divisor =
      routing.normalize ? std::accumulate(weights, weights + routing.used, 0.0f) + 1e-20f : 1.0f;
  for (int i = 0; i < routing.used; ++i) weights[i] = weights[i] / divisor * routing.scale;
}

}  // namespace

void fill_cos_sin(int64_t position, const double* frequencies, size_t count, double magnitude, float* out) {
  for (size_t i = 0; i < count; ++i) {
    const double angle = double(position) * frequencies[i];
    out[2 * i] = float(magnitude * std::cos(angle));
    out[2 * i + 1] = float(magnitude * std::sin(angle));
  }
}

void route(const Routing& routing, const float* logits, ptrdiff_t stride, size_t tokens, int32_t* chosen,
           float* weights) {
  std::vector<float> scores(routing.experts), worth(routing.experts);
  std::vector<int> candidates;
  const float* bias = routing.bias;
  for (size_t token = 0; token < tokens; ++token, chosen += routing.used, weights += routing.used) {
    score(routing, logits + ptrdiff_t(token) * stride, scores);
    for (int i = 0; i < routing.experts; ++i) worth[i] = bias ? scores[i] + bias[i] : scores[i];
    list_candidates(routing, worth, candidates);
    rank(worth, candidates.data(), candidates.data() + candidates.size(), routing.used);
    for (int i = 0; i < routing.used; ++i) weights[i] = scores[chosen[i] = candidates[i]];
    weigh(routing, weights);
  }
}

void route_as_listed(const Routing& routing, const float* logits, const int16_t* listed, int32_t* chosen,
                     float* weights) {
  std::vector<float> scores(routing.experts);
  score(routing, logits, scores);
  for (int i = 0; i < routing.used; ++i)
    weights[i] = scores[chosen[i] = listed[i]] * listed[routing.used + i];
  weigh(routing, weights);
}
