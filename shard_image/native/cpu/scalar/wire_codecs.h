// Encodes a row of activations in fewer bytes, for the hop between two layers. Every instruction set and
// backend writes the same bytes, which layerline.protocol.wire_types describes.
#pragma once

#include "kernels.h"

// The codec of one wire type, for rows of one width.
struct Wire {
  size_t row_bytes;
  void (*encode)(const float* row, int columns, uint8_t* out);
  void (*decode)(const uint8_t* bytes, int columns, float* out);
};

// Throws std::invalid_argument unless the type is F16, BF16 or Q8_0.
Wire wire_of(Type, int columns);
