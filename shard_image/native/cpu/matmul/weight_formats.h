// The interface through which the products use a tensor type.
#pragma once

#include "matmul/stripes.h"

namespace ISA {

// A task's panels stay in the L2 cache while every tile of tokens passes over them.
constexpr int kTaskRows = 64;

// One tensor type's sizes and functions.
struct Format {
  // Computes one vector of the panel's rows for each token of a tile, whose converted rows are laid out as
  // [block][token]. The vectors are written kTaskRows values apart.
  using Multiply = void(const Matrix&, int panel, const uint8_t* tile, Prefetcher, float* results);

  int row_kind;  // the form that activations take for this type
  // These three sizes are those of one block.
  int columns;
  int file_bytes;
  int panel_bytes;
  int blocks_ahead;  // how many blocks make kAheadBytes in each stripe
  void (*set_row)(const Matrix&, int row, const uint8_t* file, size_t bytes);
  void (*read_row)(const Matrix&, int row, float* out);
  Multiply* multiply[kTileTokens];  // for one token, two, and so on
};

// Returns null if the type is unknown.
const Format* format_of(Type);

}  // namespace ISA
