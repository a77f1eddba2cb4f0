// Picks a token from one row of logits. The choice depends only on the row, the settings and the position.
#pragma once

#include <cstdint>

// The fields are those of the message Sampling in layerline.proto.
struct Sampling {
  double temperature;
  uint32_t top_k;
  double top_p;
  double min_p;
  uint64_t seed;
};

// Applies the temperature, and then top_k, top_p and min_p, in transformers' order. Tokens that tie at a cut
// are all kept. Returns -1 if a logit is not finite. Only one thread may call it at a time.
int sample(const float* logits, int vocabulary, const Sampling&, uint64_t position);
