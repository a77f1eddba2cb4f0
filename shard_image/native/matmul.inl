// Matrices as panels: loading them, reading a row back, and the fused products.

// A task's panels stay in the L2 cache while every tile of tokens passes over them.
constexpr int kTaskPanels = 8;
constexpr int kPrefetchBytes = 2048;

Layout layout(Type type, int columns) {
  Layout result = {};
  with_block(type, [&]<class Block>(Block*) {
    static_assert(sizeof(Block) == kPanelRows * Block::kFileBytes, "the planner counts the file's bytes");
    constexpr int kColumns = Block::Row::kColumns;
    if (columns % kColumns && Block::Row::kKind != FloatRow::kKind) return;
    result = {size_t(columns) * Block::kFileBytes / kColumns, blocks_for(columns, kColumns) * sizeof(Block)};
  });
  return result;
}

template <class Block>
INLINE Block* panel_of(const Matrix& matrix, int panel) {
  return reinterpret_cast<Block*>(matrix.panels) +
         size_t(panel) * blocks_for(matrix.columns, Block::Row::kColumns);
}

void repack(const Matrix& matrix, int first_row, int rows, const uint8_t* file_rows) {
  const size_t row_bytes = layout(matrix.type, matrix.columns).file_row_bytes;
  with_block(matrix.type, [&]<class Block>(Block*) {
    for (int row = first_row; row < first_row + rows; ++row, file_rows += row_bytes) {
      Block* block = panel_of<Block>(matrix, row / kPanelRows);
      size_t offset = 0;
      for (; offset + Block::kFileBytes <= row_bytes; offset += Block::kFileBytes) {
        block++->set_row(row % kPanelRows, file_rows + offset);
      }
      if (offset < row_bytes) {  // a row of floats need not be whole blocks
        uint8_t padded[Block::kFileBytes] = {};
        __builtin_memcpy(padded, file_rows + offset, row_bytes - offset);
        block->set_row(row % kPanelRows, padded);
      }
    }
  });
}

void read_row(const Matrix& matrix, int row, float* out) {
  with_block(matrix.type, [&]<class Block>(Block*) {
    const Block* blocks = panel_of<Block>(matrix, row / kPanelRows);
    for (int column = 0; column < matrix.columns; ++column) {
      out[column] =
          blocks[column / Block::Row::kColumns].value(row % kPanelRows, column % Block::Row::kColumns);
    }
  });
}

template <class Block, int Tokens>
void multiply_panel(const Matrix& matrix, int panel, const uint8_t* converted, int tile, Floats* results) {
  using Row = typename Block::Row;
  const int blocks = blocks_for(matrix.columns, Row::kColumns);
  const Block* weights = panel_of<Block>(matrix, panel);
  const Row* x = reinterpret_cast<const Row*>(converted) + size_t(tile) * blocks * kTileTokens;
  Floats totals[Tokens] = {};
  for (int block = 0; block < blocks; ++block, ++weights, x += kTileTokens) {
    if (tile == 0) {  // later tiles find the weights in the cache
      for (size_t line = 0; line < sizeof(Block); line += 64) {
        __builtin_prefetch(reinterpret_cast<const char*>(weights) + kPrefetchBytes + line);
      }
    }
    weights->template accumulate<Tokens>(x, totals);
  }
  for (int token = 0; token < Tokens; ++token) results[token] = totals[token];
}

// An input, converted once into each form that some matrix needs.
class Product {
 public:
  Product(Workers& workers, const Input& input, const Matrix* matrices, int count) : tokens_(input.tokens) {
    size_t offsets[kRowKinds + 1] = {};
    for (int i = 0; i < count; ++i) {
      with_block(matrices[i].type, [&]<class Block>(Block*) {
        offsets[Block::Row::kKind + 1] = converted_bytes<typename Block::Row>(input);
      });
    }
    for (int kind = 0; kind < kRowKinds; ++kind) offsets[kind + 1] += offsets[kind];
    uint8_t* memory = workers.shared.reserve(offsets[kRowKinds]);
    for (int kind = 0; kind < kRowKinds; ++kind) {
      forms_[kind] = offsets[kind] < offsets[kind + 1] ? memory + offsets[kind] : nullptr;
    }
    workers.pool.for_each(tiles(), [&](int tile, int) {
      convert<FloatRow>(input, tile);
      convert<NarrowRow>(input, tile);
      convert<WideRow>(input, tile);
    });
  }

  int tiles() const { return blocks_for(tokens_, kTileTokens); }
  int tokens_in(int tile) const { return at_most(tokens_ - tile * kTileTokens, kTileTokens); }

  // One vector of the panel's rows for each token of the tile.
  void multiply(const Matrix& matrix, int panel, int tile, Floats* results) const {
    with_block(matrix.type, [&]<class Block>(Block*) {
      with_constant<kTileTokens>(tokens_in(tile), [&](auto tokens) {
        multiply_panel<Block, tokens.value>(matrix, panel, forms_[Block::Row::kKind], tile, results);
      });
    });
  }

 private:
  template <class Row>
  void convert(const Input& input, int tile) {
    if (forms_[Row::kKind]) convert_tile(input, tile, reinterpret_cast<Row*>(forms_[Row::kKind]));
  }

  int tokens_;
  uint8_t* forms_[kRowKinds];
};

INLINE int tasks_for(const Matrix& matrix) { return blocks_for(matrix.rows, kTaskPanels * kPanelRows); }
INLINE int end_of_task(const Matrix& matrix, int task) {
  return at_most((task + 1) * kTaskPanels, blocks_for(matrix.rows, kPanelRows));
}

void project(Workers& workers, const Input& input, const Matrix* matrices, int count, float* out, bool add) {
  const Product product(workers, input, matrices, count);
  int tasks = 0;
  size_t width = 0;
  for (int i = 0; i < count; ++i) {
    tasks += tasks_for(matrices[i]);
    width += matrices[i].rows;
  }
  workers.pool.for_each(tasks, [&](int task, int) {
    const Matrix* matrix = matrices;
    float* columns = out;
    for (; task >= tasks_for(*matrix); ++matrix) {
      task -= tasks_for(*matrix);
      columns += matrix->rows;
    }
    for (int tile = 0; tile < product.tiles(); ++tile) {
      for (int panel = task * kTaskPanels; panel < end_of_task(*matrix, task); ++panel) {
        Floats results[kTileTokens];
        product.multiply(*matrix, panel, tile, results);
        const int rows = matrix->rows - panel * kPanelRows;
        for (int token = 0; token < product.tokens_in(tile); ++token) {
          float* to = columns + (tile * kTileTokens + token) * width + panel * kPanelRows;
          store_some(to, add ? load_some(to, rows) + results[token] : results[token], rows);
        }
      }
    }
  });
}

void gate(Workers& workers, const Input& input, const Matrix& gates, const Matrix& ups, float* out) {
  const Matrix both[] = {gates, ups};
  const Product product(workers, input, both, 2);
  workers.pool.for_each(tasks_for(gates), [&](int task, int) {
    const int first = task * kTaskPanels, panels = end_of_task(gates, task) - first;
    for (int tile = 0; tile < product.tiles(); ++tile) {
      Floats results[2][kTaskPanels][kTileTokens];
      for (int which = 0; which < 2; ++which) {
        for (int i = 0; i < panels; ++i) product.multiply(both[which], first + i, tile, results[which][i]);
      }
      for (int token = 0; token < product.tokens_in(tile); ++token) {
        for (int i = 0, row = first * kPanelRows; i < panels; ++i, row += kPanelRows) {
          float* to = out + size_t(tile * kTileTokens + token) * gates.rows + row;
          store_some(to, silu(results[0][i][token]) * results[1][i][token], gates.rows - row);
        }
      }
    }
  });
}
