// Ops too small to need vectors. They are here, not in torch, whose vector and scalar paths round
// differently depending on where a row falls.
#pragma once

#include <cstddef>
#include <cstdint>

// As layerline.models.registry.Routing.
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

// A cosine and a sine for each frequency.
void fill_turns(int64_t position, const double* frequencies, size_t count, double magnitude, float* out);

// Each token's experts, best first, and their weights. `bias` may be null.
void route(const Routing&, const float* logits, size_t tokens, const float* bias, int32_t* chosen,
           float* weights);
