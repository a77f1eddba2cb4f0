// Expert routing and RoPE's table, which are too small to need vectors. They are not left to torch, whose
// vector and scalar paths round differently, so that a row's result would depend on its place in the batch.
#pragma once

#include <cstddef>
#include <cstdint>

// The fields are those of layerline.models.features.ExpertRouting.
struct Routing {
  int experts;
  int used;
  bool sigmoid;
  bool normalize;
  float scale;
  int groups;
  int groups_used;
  int group_best;
};

// Writes a cosine and a sine for each frequency.
void fill_cos_sin(int64_t position, const double* frequencies, size_t count, double magnitude, float* out);

// Writes each token's experts, best first, and their weights. `bias` may be null.
void route(const Routing&, const float* logits, size_t tokens, const float* bias, int32_t* chosen,
           float* weights);
