// Matrices as panels. A type's block holds one block of the file for each of a panel's rows, and offers:
//   set_row     copy one row's block in from the file's layout, without loss
//   value       one weight
//   accumulate  add the block's product with each token's row to that token's totals
#include "matmul/weight_formats.h"

#include <type_traits>

#include "matmul/narrow_blocks.h"
#include "matmul/wide_blocks.h"

namespace ISA {
namespace {

template <class Block>
using Cursor =
    std::conditional_t<std::is_same_v<typename Block::Row, WideRow>, WideCursor<Block>, NarrowCursor<Block>>;

template <class Block>
INLINE Cursor<Block> start_of(const Matrix& matrix, int panel) {
  return {matrix.panels, {matrix, panel, blocks_for(matrix.columns, Block::Row::kColumns)}};
}

template <class Block>
void set_row(const Matrix& matrix, int row, const uint8_t* file, size_t bytes) {
  uint8_t padded[Block::kFileBytes] = {};
  auto block = start_of<Block>(matrix, row / kPanelRows);
  for (size_t offset = 0; offset < bytes; offset += Block::kFileBytes, block.advance()) {
    const bool whole = offset + Block::kFileBytes <= bytes;  // a row of floats need not be whole blocks
    if (!whole) __builtin_memcpy(padded, file + offset, bytes - offset);
    block.set_row(row % kPanelRows, whole ? file + offset : padded);
  }
}

template <class Block>
void read_values(const Matrix& matrix, int row, float* __restrict out) {
  auto block = start_of<Block>(matrix, row / kPanelRows);
  for (int first = 0; first < matrix.columns; first += Block::Row::kColumns, block.advance()) {
    for (int i = 0; i < at_most(Block::Row::kColumns, matrix.columns - first); ++i)
      out[first + i] = block.value(row % kPanelRows, i);
  }
}

template <class Block, int Tokens>
void multiply(const Matrix& matrix, int panel, const uint8_t* tile, int, Prefetcher prefetcher,
              float* results) {
  auto block = start_of<Block>(matrix, panel);
  const auto* x = reinterpret_cast<const typename Block::Row*>(tile);
  Floats totals[Tokens] = {};
  for (int left = matrix.columns; left > 0; left -= Block::Row::kColumns, block.advance(), x += Tokens)
    block.template accumulate<Tokens>(x, totals, prefetcher.next());
  for (int token = 0; token < Tokens; ++token) store(results + token * kTaskRows, totals[token]);
}

template <class Block, int... Others>
constexpr Format describe(std::integer_sequence<int, Others...>) {
  return {&kRowForm<typename Block::Row>,
          Block::kFileBytes,
          Cursor<Block>::kBlockBytes,
          Cursor<Block>::kBlocksAhead,
          set_row<Block>,
          read_values<Block>,
          {multiply<Block, 1 + Others>...},
          nullptr};
}

template <class Block>
constexpr Format kFormat = describe<Block>(std::make_integer_sequence<int, kTileTokens>());

}  // namespace

const Format* format_of(Type type) {
  // clang-format off
  switch (type) {
    case Type::F32:    return &kFormat<FloatBlock<Type::F32, float>>;
    case Type::F16:    return &kFormat<FloatBlock<Type::F16, uint16_t>>;
    case Type::BF16:   return &kFormat<FloatBlock<Type::BF16, uint16_t>>;
    case Type::F8_E4M3: return &kFormat<ByteFloatBlock>;
    case Type::Q8_0:   return &kFormat<ByteBlock>;
    case Type::Q4_0:   return &kFormat<SmallBlock<4, false>>;
    case Type::Q4_1:   return &kFormat<SmallBlock<4, true>>;
    case Type::Q5_0:   return &kFormat<SmallBlock<5, false>>;
    case Type::Q5_1:   return &kFormat<SmallBlock<5, true>>;
    case Type::IQ4_NL: return &kFormat<NonLinearBlock>;
    case Type::MXFP4:  return &kFormat<MicroFloatBlock>;
    case Type::Q2_K:   return &kFormat<TwoBitBlock>;
    case Type::Q3_K:   return &kFormat<CentredBlock<3>>;
    case Type::Q4_K:   return &kFormat<PartedBlock<4>>;
    case Type::Q5_K:   return &kFormat<PartedBlock<5>>;
    case Type::Q6_K:   return &kFormat<CentredBlock<6>>;
    case Type::IQ4_XS: return &kFormat<PartedNonLinearBlock>;
    default:           return low_bit_format_of(type);
  }
  // clang-format on
}

Layout layout(Type type, int columns) {
  const Format* format = format_of(type);
  if (!format || (columns % format->form->columns && format->form != &kRowForm<FloatRow>)) return {};
  return {size_t(columns) * format->file_bytes / format->form->columns,
          size_t(blocks_for(columns, format->form->columns)) * format->panel_bytes / kPanelRows};
}

void repack(const Matrix& matrix, int first_row, int rows, const uint8_t* file_rows) {
  const Format& format = *format_of(matrix.type);
  const size_t row_bytes = layout(matrix.type, matrix.columns).file_row_bytes;
  for (int row = first_row; row < first_row + rows; ++row, file_rows += row_bytes) {
    format.set_row(matrix, row, file_rows, row_bytes);
  }
}

void read_row(const Matrix& matrix, int row, float* out) {
  format_of(matrix.type)->read_row(matrix, row, out);
}

}  // namespace ISA
