// A row of activations between two layers, in fewer bytes. layerline.protocol.wire_types describes the bytes, which every
// instruction set and back end writes alike.
#pragma once

#include "kernels.h"

struct Wire {
  size_t row_bytes;
  void (*encode)(const float* row, int columns, uint8_t* out);
  void (*decode)(const uint8_t* bytes, int columns, float* out);
};

// Throws std::invalid_argument unless the type is F16, BF16 or Q8_0.
Wire wire_of(Type, int columns);
