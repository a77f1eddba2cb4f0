// The products of the low-bit types, whose weights take more work to unpack than to multiply. One tile of
// tokens meets the weights as they are unpacked. For more tokens, a strip of the task's rows is unpacked into
// the L1 cache, and all the tiles pass over it.
//
// A type's block holds the scales of one block of the file for each of a panel's rows, and offers:
//   Part        the codes of 32 columns
//   set_scales  copy one row's scales in from the file's layout
//   set_part    and then each of its parts, in order
//   prepare     do the first of two steps that look a part's codes up in the type's codebook, if it has one
//   find        and the second
//   half        unpack the levels of 16 columns
//   scale       one of the block's scales, each of which is for kScaleColumns columns
#include "matmul/low_bit/grid_block.h"
#include "matmul/low_bit/level_products.h"
#include "matmul/low_bit/plain_blocks.h"

namespace ISA {
namespace {

constexpr int kStripColumns = 256, kTaskPanels = kTaskRows / kPanelRows;
// A pass over a strip takes this many panels and tokens. Two panels share each load of activations.
constexpr int kPassPanels = kWidePartials ? 2 : 1, kPassTokens = kTileTokens / kPassPanels;

template <class Block>
constexpr int kPartsIn = Block::Row::kColumns / kPartColumns;
template <class Block>
constexpr int kScaleGroups = Block::kScaleColumns < kPartColumns ? 4 : 8;

// A block that is too short to be dealt out to the stripes.
template <class Block>
struct WithParts {
  using Row = typename Block::Row;
  typename Block::Part parts[kPartsIn<Block>];
  Block scales;
};

// The blocks of one panel, as they are held.
template <class Block>
class Packed {
  static constexpr bool kWide = kPartsIn<Block> == 8;
  using Found = typename Block::Found;

 public:
  using Cursor = std::conditional_t<kWide, WideCursor<Block>, NarrowCursor<WithParts<Block>>>;

  INLINE Packed(const Matrix& matrix, const Codebook* book, int panel, int first_block = 0,
                int blocks_ahead = 0)
      : cursor_(matrix.panels, {matrix, panel, matrix.columns / Block::Row::kColumns, first_block}),
        book_(book),
        blocks_ahead_(blocks_ahead) {}

  INLINE void advance() { cursor_.advance(); }

  INLINE void set_row(int row, const uint8_t* file) const {
    scales().set_scales(row, file);
#pragma GCC unroll 1
    for (int part = 0; part < kPartsIn<Block>; ++part) scales().set_part(codes(part), part, row, file, book_);
  }

  // The Weights of level_products.h.
  struct PartView {
    const Packed& packed;
    int part;
    Found found;
    const Floats* scales;

    INLINE Half half(int, int which) const {
      return packed.scales().half(packed.codes(part), found, part, which);
    }
    INLINE Floats scale(int, int which) const {
      return scales[(2 * part + which) * 16u / Block::kScaleColumns];
    }
  };

  // Look-ups take long, so a part's are made while the one before it is used.
  template <class Use>
  INLINE void for_each_part(Use use) const {
    prefetch(cursor_.block(), kWide ? blocks_ahead_ : (blocks_ahead_ + kStripes - 1) / kStripes);
    typename Block::Prepared prepared[kPartsIn<Block>];
#pragma GCC unroll 8
    for (int part = 0; part < kPartsIn<Block>; ++part) scales().prepare(codes(part), part, prepared[part]);
    Floats floats[Block::Row::kColumns / Block::kScaleColumns];
#pragma GCC unroll 16
    for (int i = 0; i < Block::Row::kColumns / Block::kScaleColumns; ++i) floats[i] = scales().scale(i);
    Found next = scales().find(codes(0), 0, prepared[0], book_);
#pragma GCC unroll 1
    for (int part = 0; part < kPartsIn<Block>; ++part) {
      if constexpr (kWide) cursor_.parts(blocks_ahead_).fetch(part);
      const Found found = next;
      if (part + 1 < kPartsIn<Block>)
        next = scales().find(codes(part + 1), part + 1, prepared[part + 1], book_);
      use(part, PartView{*this, part, found, floats});
    }
  }

 private:
  INLINE Block& scales() const {
    if constexpr (kWide)
      return cursor_.block();
    else
      return cursor_.block().scales;
  }

  INLINE typename Block::Part& codes(int part) const {
    if constexpr (kWide)
      return cursor_.parts()[part];
    else
      return cursor_.block().parts[part];
  }

  Cursor cursor_;
  const Codebook* book_;
  size_t blocks_ahead_;
};

// kStripColumns columns of one panel, unpacked.
struct Strip {
  Quads levels[kStripColumns / 16][4];
  Floats scales[kStripColumns / 16];
};

// One block of some neighbouring panels' strips.
template <class Row>
struct Unpacked {
  // With this many, the passes over a tile prefetch the whole of the next.
  static constexpr int kBytesToPrefetch = sizeof(Row) * kTileTokens / kTaskPanels;

  const Strip* strips;
  int first_part;
  uintptr_t coming;  // activations that a later pass needs

  struct PartView {
    const Strip* strips;
    int part;

    INLINE Half half(int panel, int which) const {
      const Quads* levels = strips[panel].levels[2 * part + which];
      return {
          {in_register(levels[0]), in_register(levels[1]), in_register(levels[2]), in_register(levels[3])}};
    }

    INLINE Floats scale(int panel, int which) const { return strips[panel].scales[2 * part + which]; }
  };

  template <class Use>
  INLINE void for_each_part(Use use) const {
    constexpr int kParts = Row::kColumns / kPartColumns;
#pragma GCC unroll 1
    for (int part = 0; part < kParts; ++part) {
      for (int offset = 0; offset < kBytesToPrefetch / kParts; offset += kLineBytes)
        __builtin_prefetch(
            reinterpret_cast<const void*>(coming + part * (kBytesToPrefetch / kParts) + offset));
      use(part, PartView{strips, first_part + part});
    }
  }
};

template <class Block>
void unpack(const Matrix& matrix, const Codebook* book, int panel, int first_column, int blocks_ahead,
            Strip& __restrict strip) {
  Packed<Block> block(matrix, book, panel, first_column / Block::Row::kColumns, blocks_ahead);
  const int parts = at_most(matrix.columns - first_column, kStripColumns) / kPartColumns;
  for (int first = 0; first < parts; first += kPartsIn<Block>, block.advance()) {
    block.for_each_part([&](int part, const auto& weights) INLINE_LAMBDA {
#pragma GCC unroll 2
      for (int which = 0; which < 2; ++which) {
        const Half half = weights.half(0, which);
        const int index = 2 * (first + part) + which;
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) strip.levels[index][i] = half.levels[i];
        strip.scales[index] = weights.scale(0, which);
      }
    });
  }
}

using Unpack = void(const Matrix&, const Codebook*, int panel, int first_column, int blocks_ahead, Strip&);

// Types that unpack to the same form share this.
template <class Row, int ScaleGroups>
__attribute__((noinline)) void multiply_strips(Unpack* unpack, const Matrix& matrix, int first_panel,
                                               int panels, const Row* x, int tokens, float* results) {
  const Codebook* book = codebook_of(matrix.type);
  const int blocks = matrix.columns / Row::kColumns;
  __builtin_memset(results, 0, blocks_for(tokens, kTileTokens) * kTileTokens * kTaskRows * sizeof *results);
  Strip strips[kTaskPanels];
  for (int column = 0; column < matrix.columns; column += kStripColumns) {
    const int first_block = column / Row::kColumns;
    const int strip_blocks = at_most(blocks - first_block, kStripColumns / Row::kColumns);
    // The next strip is prefetched. After the last comes the next task's first, which is usually this
    // thread's.
    const int ahead = strip_blocks + (first_block + strip_blocks < blocks ? 0 : (kTaskPanels - 1) * blocks);
    for (int i = 0; i < blocks_for(panels, kPassPanels) * kPassPanels; ++i)
      unpack(matrix, book, first_panel + at_most(i, panels - 1), column, ahead, strips[i]);
    for (int first = 0; first < tokens; first += kTileTokens) {
      const int count = at_most(tokens - first, kTileTokens);
      const Row* tile = x + size_t(first) * blocks + first_block * count;
      const bool last = first + kTileTokens >= tokens;
      uintptr_t coming = last ? uintptr_t(x) + (first_block + strip_blocks) * kTileTokens * sizeof(Row)
                              : uintptr_t(tile) + blocks * kTileTokens * sizeof(Row);
      for (int block = 0; block < strip_blocks; ++block, tile += count) {
        for (int panel = 0; panel < panels; panel += kPassPanels) {
          for (int token = 0; token < count; token += kPassTokens) {
            const Unpacked<Row> weights = {strips + panel, block * Row::kColumns / kPartColumns, coming};
            add_block<ScaleGroups, kPassPanels, kPassTokens>(
                weights, tile + token, count - token,
                results + (first + token) * kTaskRows + panel * kPanelRows);
            coming += weights.kBytesToPrefetch;
          }
        }
      }
    }
  }
}

template <class Block>
void multiply_tiles(const Matrix& matrix, int first_panel, int panels, const uint8_t* tiles, int tokens,
                    float* results) {
  using Row = typename Block::Row;
  multiply_strips<Row, kScaleGroups<Block>>(unpack<Block>, matrix, first_panel, panels,
                                            reinterpret_cast<const Row*>(tiles), tokens, results);
}

template <class Block, int Tokens>
void multiply(const Matrix& matrix, int panel, const uint8_t* tile, int tokens, Prefetcher prefetcher,
              float* __restrict results) {
  Packed<Block> block(matrix, codebook_of(matrix.type), panel, 0, prefetcher.blocks_ahead);
  const auto* x = reinterpret_cast<const typename Block::Row*>(tile);
  for (int token = 0; token < Tokens; ++token) store(results + token * kTaskRows, Floats{});
  for (int left = matrix.columns; left > 0; left -= Block::Row::kColumns, block.advance(), x += tokens) {
    add_block<kScaleGroups<Block>, 1, Tokens>(block, x, tokens, results);
  }
}

template <class Block>
void set_row(const Matrix& matrix, int row, const uint8_t* file, size_t bytes) {
  Packed<Block> block(matrix, codebook_of(matrix.type), row / kPanelRows);
  for (size_t offset = 0; offset < bytes; offset += Block::kFileBytes, block.advance())
    block.set_row(row % kPanelRows, file + offset);
}

__attribute__((noinline)) void read_strips(Unpack* unpack, const Matrix& matrix, int row, float* out) {
  const int lane = row % kPanelRows;
  Strip strip;
  for (int first = 0; first < matrix.columns; first += kStripColumns) {
    unpack(matrix, codebook_of(matrix.type), row / kPanelRows, first, 0, strip);
    for (int half = 0; half < at_most(matrix.columns - first, kStripColumns) / 16; ++half) {
      for (int column = 0; column < 16; ++column) {
        const int place = place_in_half(column),
                  level = strip.levels[half][place / 4][lane] >> place % 4 * 8 & 0xFF;
        *out++ = strip.scales[half][lane] * float(level - kLevelOffset);
      }
    }
  }
}

template <class Block>
void read_values(const Matrix& matrix, int row, float* out) {
  read_strips(unpack<Block>, matrix, row, out);
}

// Returns how many tokens the kernel computes that serves `tokens`. Few sizes keep the build short.
constexpr int kernel_tokens(int tokens) {
  return tokens == 1 ? 1 : kWidePartials ? (tokens + 1) / 2 * 2 : kTileTokens;
}

template <class Block, int... Others>
constexpr Format describe(std::integer_sequence<int, Others...>) {
  using Cursor = typename Packed<Block>::Cursor;
  return {&kRowForm<typename Block::Row>,
          Block::kFileBytes,
          Cursor::kBlockBytes,
          Cursor::kBlocksAhead,
          set_row<Block>,
          read_values<Block>,
          {multiply<Block, kernel_tokens(1 + Others)>...},
          multiply_tiles<Block>};
}

template <class Block>
constexpr Format kFormat = describe<Block>(std::make_integer_sequence<int, kTileTokens>());

}  // namespace

const Format* low_bit_format_of(Type type) {
  // clang-format off
  switch (type) {
    case Type::IQ1_S:   return &kFormat<GridBlock<Iq1S>>;
    case Type::IQ1_M:   return &kFormat<GridBlock<Iq1M>>;
    case Type::IQ2_XXS: return &kFormat<GridBlock<Iq2Xxs>>;
    case Type::IQ2_XS:  return &kFormat<GridBlock<Iq2Xs>>;
    case Type::IQ2_S:   return &kFormat<GridBlock<Iq2S>>;
    case Type::IQ3_XXS: return &kFormat<GridBlock<Iq3Xxs>>;
    case Type::IQ3_S:   return &kFormat<GridBlock<Iq3S>>;
    case Type::TQ1_0:   return &kFormat<GridBlock<Tq1>>;
    case Type::TQ2_0:   return &kFormat<OneScaleBlock<Type::TQ2_0, 2, 256>>;
    case Type::Q1_0:    return &kFormat<OneScaleBlock<Type::Q1_0, 1, 128>>;
    case Type::Q2_0:    return &kFormat<OneScaleBlock<Type::Q2_0, 2, 64>>;
    case Type::NVFP4:   return &kFormat<FloatScaledBlock>;
    default:            return nullptr;
  }
  // clang-format on
}

}  // namespace ISA
