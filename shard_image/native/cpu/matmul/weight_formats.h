// The interface through which the products use a tensor type.
#pragma once

#include "matmul/activation_quantization.h"
#include "matmul/stripes.h"

namespace ISA {

// A task's panels stay in the L2 cache while every tile of tokens passes over them.
constexpr int kTaskRows = 64;

// One tensor type's sizes and functions.
struct Format {
  // Computes one vector of the panel's rows for each token of a tile, whose converted rows are laid out as
  // [block][token]. The vectors are written kTaskRows values apart. It may read and write a whole tile's
  // worth.
  using Multiply = void(const Matrix&, int panel, const uint8_t* tile, int tokens, Prefetcher,
                        float* results);
  // Does the same for up to a task's panels, and for several tiles that follow each other.
  using MultiplyTiles = void(const Matrix&, int first_panel, int panels, const uint8_t* tiles, int tokens,
                             float* results);

  const RowForm* form;  // the one that activations take for this type, in blocks as wide as its own
  // These two sizes are those of one block.
  int file_bytes;
  int panel_bytes;
  int blocks_ahead;  // how many blocks make kAheadBytes in each stripe
  void (*set_row)(const Matrix&, int row, const uint8_t* file, size_t bytes);
  void (*read_row)(const Matrix&, int row, float* out);
  Multiply* multiply[kTileTokens];  // for one token, two, and so on
  MultiplyTiles* multiply_tiles;    // null if the type gains nothing from it
};

// Returns null if the type is unknown.
const Format* format_of(Type);
const Format* low_bit_format_of(Type);

}  // namespace ISA
