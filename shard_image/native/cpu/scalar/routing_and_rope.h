// Expert routing and RoPE's table, which are too small to need vectors. They are not left to torch, whose
// vector and scalar paths round differently, so that a row's result would depend on its place in the batch.
#pragma once

#include <cstddef>
#include <cstdint>

// It has the numbers of its namesake in layerline.models.features.
enum class ExpertScoring : int { kSoftmax, kSigmoid, kSqrtSoftplus };

// The fields are those of layerline.models.features.ExpertRouting, and then a bias that may be null.
struct Routing {
  int experts;
  int used;
  ExpertScoring scoring;
  bool normalize;
  float scale;
  int groups;
  int groups_used;
  int group_best;
  const float* bias;
};

// Writes a cosine and a sine for each frequency.
void fill_cos_sin(int64_t position, const double* frequencies, size_t count, double magnitude, float* out);

// Writes each token's experts, best first, and their weights. Rows of `logits` are `stride` values apart.
void route(const Routing&, const float* logits, ptrdiff_t stride, size_t tokens, int32_t* chosen,
           float* weights);

// Writes one token's experts and their weights. `listed` has those experts, and then their scores' factors.
void route_as_listed(const Routing&, const float* logits, const int16_t* listed, int32_t* chosen,
                     float* weights);
