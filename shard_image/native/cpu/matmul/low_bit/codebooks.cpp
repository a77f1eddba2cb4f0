#include "matmul/low_bit/codebooks.h"

#include <algorithm>
#include <span>
#include <stdexcept>
#include <vector>

#include "matmul/low_bit/grids.h"

namespace {

constexpr int kWords = 1 << 16;
using Table = std::span<const uint16_t>;

// Any offsets will do with which the bases fit their bits. These were found by hill climbing on that count.
constexpr uint16_t kNoOffsets[] = {0};
constexpr uint16_t kIq1Offsets[] = {0x0000, 0x97F6, 0xFFDE, 0x905F, 0x81D8, 0xE45E, 0x19E0, 0x79D8};
constexpr uint16_t kIq2SOffsets[] = {0x0000, 0x003C, 0x000F, 0xBC00, 0xF004, 0xD400, 0x4CFF, 0x4100,
                                     0xFB50, 0x3BFE, 0xFFF1, 0x7BF0, 0x0D0F, 0xFC40, 0x1A0F, 0x7BFF};
constexpr uint16_t kIq3SOffsets[] = {0x0000, 0x03CF, 0x24FE, 0x32F1};

// Returns, for each word, the index of the grid's entry that it stands for, or else the grid's size.
std::vector<uint16_t> entries_by_word(Table grid, int columns) {
  const int bits = columns == 8 ? 2 : 3;
  std::vector<uint16_t> by_levels(kWords, grid.size()), by_word(kWords);
  for (size_t index = 0; index < grid.size(); ++index) by_levels[grid[index]] = index;
  for (int word = 0; word < kWords; ++word) {
    int levels = 0;
    for (int column = 0; column < columns; ++column) {
      const int level = word >> bit_in_word(columns, column) & ((1 << bits) - 1);
      levels |= (bits == 2 && level == 3 ? kRepeatedLevel : level) << column * bits;
    }
    by_word[word] = by_levels[levels];
  }
  return by_word;
}

// Covers the grid greedily: it takes the bases that give the most entries their first code.
void choose_bases(Table grid, Table offsets, CodeShape shape, Codebook& book) {
  const std::vector<uint16_t> entries = entries_by_word(grid, shape.entry_columns);
  std::vector<bool> coded(grid.size() + 1);
  coded.back() = true;
  // A base's gain can only fall, so its last one tells when it is worth another look.
  std::vector<uint8_t> last_gains(kWords, offsets.size());
  std::vector<int> gained;
  int bases = 0;
  for (size_t least = offsets.size(); least > 0; --least) {
    for (int base = 0; base < kWords; ++base) {
      if (last_gains[base] < least) continue;
      gained.clear();
      for (size_t offset = 0; offset < offsets.size(); ++offset) {
        const int entry = entries[uint16_t(base + offsets[offset])];
        if (coded[entry]) continue;
        coded[entry] = true;
        book.codes[entry] = offset << shape.base_bits | bases;
        gained.push_back(entry);
      }
      last_gains[base] = gained.size();
      if (gained.size() < least) {
        for (int entry : gained) coded[entry] = false;
        continue;
      }
      if (bases >> shape.base_bits) throw std::logic_error("a grid needs more bases than its codes can name");
      book.bases[bases++] = base;
    }
  }
}

Codebook make_codebook(Type type, Table grid, Table offsets) {
  const CodeShape shape = code_shape(type);
  Codebook book = {};
  choose_bases(grid, offsets, shape, book);
  for (size_t code = 0; code < std::size(book.words); ++code) {
    const size_t offset = (code >> shape.base_bits) % (1 << shape.offset_bits);
    book.offsets[code >> 8] = offset < offsets.size() ? offsets[offset] : 0;
    book.words[code] = book.bases[code % (1 << shape.base_bits)] + book.offsets[code >> 8];
  }
  return book;
}

// Returns every row of `digits` digits in base 3, in two bits each from the bit `first` up.
std::vector<uint16_t> ternary_rows(int digits, int first) {
  std::vector<uint16_t> rows = {0};
  for (int digit = 0; digit < digits; ++digit) {
    const size_t known = rows.size();
    for (size_t i = 0; i < 2 * known; ++i) rows.push_back(rows[i] + (1 << (first + 2 * digit)));
  }
  return rows;
}

template <Type Kind>
const Codebook* made_once(Table grid, Table offsets) {
  static const Codebook book = make_codebook(Kind, grid, offsets);
  return &book;
}

}  // namespace

const Codebook* codebook_of(Type type) {
  // clang-format off
  switch (type) {
    case Type::IQ1_S:
    case Type::IQ1_M:   return made_once<Type::IQ1_S>(kIq1Grid, kIq1Offsets);
    case Type::IQ2_XXS: return made_once<Type::IQ2_XXS>(kIq2XxsGrid, kNoOffsets);
    case Type::IQ2_XS:  return made_once<Type::IQ2_XS>(kIq2XsGrid, kNoOffsets);
    case Type::IQ2_S:   return made_once<Type::IQ2_S>(kIq2SGrid, kIq2SOffsets);
    case Type::IQ3_XXS: return made_once<Type::IQ3_XXS>(kIq3XxsGrid, kNoOffsets);
    case Type::IQ3_S:   return made_once<Type::IQ3_S>(kIq3SGrid, kIq3SOffsets);
    case Type::TQ1_0: {
      static const Codebook book = make_codebook(type, ternary_rows(8, 0), ternary_rows(3, 10));
      return &book;
    }
    default:            return nullptr;
  }
  // clang-format on
}
