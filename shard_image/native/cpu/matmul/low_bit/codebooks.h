// The codes in which a loaded matrix names the entries of a type's grid.
//
// An entry is held as a 16-bit word of level numbers. AVX-512 looks words up in registers, at a cost that
// grows with the table, so a large grid is written as sums: each entry is one of a few hundred bases plus one
// of a few offsets. That takes a bit or two more than the file's index. A code's low bits pick the base, and
// its high bits the offset.
#pragma once

#include "kernels.h"

// Returns where a column's level number starts in a word. An entry of eight columns has two bits for each.
// One of four has three, above a bit that means nothing.
constexpr int bit_in_word(int entry_columns, int column) {
  return column % 2 * 8 + (entry_columns == 8 ? column / 2 * 2 : column / 2 * 4 + 1);
}

// A two-bit level number of 3 means the same as this one, which gives the sums more ways to meet an entry.
constexpr int kRepeatedLevel = 1;

struct CodeShape {
  int entry_columns;
  int base_bits;
  int offset_bits;
};

constexpr CodeShape code_shape(Type type) {
  // clang-format off
  switch (type) {
    case Type::IQ1_S: case Type::IQ1_M: return {8, 9, 3};
    case Type::IQ2_XXS: return {8, 8, 0};
    case Type::IQ2_XS:  return {8, 9, 0};
    case Type::IQ2_S:   return {8, 8, 4};
    case Type::IQ3_XXS: return {4, 8, 0};
    case Type::IQ3_S:   return {4, 8, 2};
    case Type::TQ1_0:   return {8, 8, 5};
    default:            return {};
  }
  // clang-format on
}

struct alignas(64) Codebook {
  uint16_t bases[512];
  uint16_t offsets[32];     // by a code's bits 8 to 12, whatever those above the code are
  uint16_t words[1 << 13];  // by the whole code
  // By the file's index. TQ1_0 has none, so its index is the number that eight digits make in base 3.
  uint16_t codes[6561];
};

// Makes the type's codebook on first use, in a few milliseconds. Returns null if the type has no grid.
const Codebook* codebook_of(Type);
