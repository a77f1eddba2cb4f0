// Picks a token from one row of logits. The choice depends only on the row, the settings and the position.
#pragma once

#include <cstdint>

// As in layerline.protocol.proto.
struct Sampling {
  double temperature;
  uint32_t top_k;
  double top_p;
  double min_p;
  uint64_t seed;
};

// Temperature, then top_k, top_p and min_p, as transformers orders them. Ties at a cut are all kept.
// Returns -1 if a logit is not finite. For one caller at a time.
int sample(const float* logits, int vocabulary, const Sampling&, uint64_t position);
