// The fused matrix products. A plain matrix is treated as a stack of one, which every token uses. A place is
// one use of an input row with one matrix of a stack.
#include "isa/elementwise.h"
#include "matmul/activation_quantization.h"
#include "matmul/weight_formats.h"
#include "runtime/workers.h"

namespace ISA {
namespace {

constexpr int kTaskTokens = 8;
// Weights that are costly to unpack are unpacked once for this many tokens.
constexpr int kSpanTokens = 256;

// The places [first, end), which all use the same matrix of a stack.
struct Group {
  int matrix;
  int first;
  int end;
};

// Says which rows of the input are multiplied by which matrix. A row may have several places.
struct Pairing {
  int matrices;  // how many the stack has
  const Group* groups;
  int group_count;
  const int* sources;  // the row for each place; if null, the place itself

  int places() const { return groups[group_count - 1].end; }
  int source(int place) const { return sources ? sources[place] : place; }
  int rows_of(const Linear& stack) const { return stack.matrix.rows / matrices; }

  // Tasks are whole panels, and a stack's matrix may start inside one.
  int tasks_for(const Linear& stack) const {
    const int rows = rows_of(stack);
    return blocks_for(matrices > 1 && rows % kPanelRows ? rows + kPanelRows : rows, kTaskRows);
  }
};

// Neighbouring places of a group: a tile of up to kTileTokens, or a span of several tiles.
struct Places {
  int first;
  int tokens;
};

INLINE Places places_from(const Group& group, int first, int most) {
  return {first, at_most(group.end - first, most)};
}

// The first tile prefetches its own weights just ahead, and the other tiles find them in the cache. With
// AVX-512 the first would outrun the memory, so there the tiles share the prefetching of the next task's
// weights. That task is usually this thread's.
INLINE Prefetcher prefetcher_for(const Group& group, Places tile, const Format& format, int blocks) {
  const int tiles = blocks_for(group.end - group.first, kTileTokens);
  const int turn = (tile.first - group.first) / kTileTokens;
  if (kLanes == 16 && tiles > 1) return {kTaskRows / kPanelRows * blocks, tiles, turn};
  return {turn ? 0 : format.blocks_ahead, 1, 0};
}

// The products of one task's rows with one span of tokens.
struct Results {
  int first_row;  // counted within their matrix
  int rows;
  int skipped;  // lanes of the first panel that belong to the matrix before
  float scale;
  const float* bias;
  alignas(Floats) float of[kSpanTokens][kTaskRows];

  INLINE Floats from(int row, int token) const {
    const Floats products = load_some(of[token] + skipped + row, rows - row) * scale;
    return bias ? products + load_some(bias + row, rows - row) : products;
  }
};

// An input, converted once into each form that some matrix needs.
class Product {
 public:
  Product(Workers& workers, const Input& input, const Pairing& pairing, const Linear* linears, int count)
      : input_(input), pairing_(pairing), converted_(workers.forms.reserve<Converted>(count)) {
    size_t bytes = 0;
    bool refined = false;
    for (int i = 0; i < count; ++i) {
      const Format& format = *format_of(linears[i].matrix.type);
      if (format.multiply_tiles) span_tokens_ = kSpanTokens;
      if (find(format.form)) continue;
      const size_t place_bytes = blocks_for(input.columns, format.form->columns) * format.form->bytes;
      // A kernel may read a whole tile's blocks where the last tile has fewer.
      size_t size = pairing.places() * place_bytes + kTileTokens * format.form->bytes;
      size += -size % kLineBytes;
      converted_[forms_++] = {format.form, bytes, bytes + size, place_bytes};
      bytes += format.form->convert_remainder ? 2 * size : size;
      refined |= format.form->convert_remainder != nullptr;
    }
    memory_ = workers.converted.reserve<uint8_t>(bytes + pairing.places());
    has_outlier_ = memory_ + bytes;

    workers.pool.for_each(blocks_for(pairing.places(), kTaskTokens), [&](int task, int) {
      const Group* group = pairing.groups;
      for (int place = task * kTaskTokens; place < at_most((task + 1) * kTaskTokens, pairing.places());
           ++place) {
        while (place >= group->end) ++group;
        const Places tile = places_from(*group, place - (place - group->first) % kTileTokens, kTileTokens);
        const float* row = input.values + pairing.source(place) * input.stride;
        has_outlier_[place] = refined && has_outlier(input, row);
        for (const Converted* to = converted_; to < converted_ + forms_; ++to) {
          const RowForm& form = *to->form;
          form.convert(input, row, start_of(*to, tile) + (place - tile.first) * form.bytes, tile.tokens);
          if (form.convert_remainder && has_outlier_[place])
            form.convert_remainder(input, row, remainder_of(*to, place));
        }
      }
    });
  }

  // Returns how many tokens `multiply` should be given at a time.
  int span_tokens() const { return span_tokens_; }

  void multiply(const Linear& stack, const Group& group, int task, Places span, Results& results) const {
    const Format& format = *format_of(stack.matrix.type);
    const Converted& x = *find(format.form);
    const int blocks = blocks_for(input_.columns, format.form->columns), rows = pairing_.rows_of(stack);
    const int start = group.matrix * rows, first_panel = (start + task * kTaskRows) / kPanelRows;
    const int first = at_least(first_panel * kPanelRows, start);
    results.first_row = first - start;
    results.rows = at_most(first_panel * kPanelRows + kTaskRows, start + rows) - first;
    results.skipped = first % kPanelRows;
    results.scale = stack.scales ? stack.scales[group.matrix] : 1.0f;
    results.bias = stack.bias ? stack.bias + first : nullptr;
    const int panels = blocks_for(results.skipped + results.rows, kPanelRows);
    if (format.multiply_tiles && group.end - group.first > kTileTokens) {
      format.multiply_tiles(stack.matrix, first_panel, panels, start_of(x, span), span.tokens, results.of[0]);
    } else {
      for (int done = 0; done < span.tokens; done += kTileTokens) {
        const Places tile = places_from(group, span.first + done, kTileTokens);
        const Prefetcher prefetcher = prefetcher_for(group, tile, format, blocks);
        for (int i = 0; i < panels; ++i) {
          format.multiply[tile.tokens - 1](stack.matrix, first_panel + i, start_of(x, tile), tile.tokens,
                                           prefetcher, results.of[done] + i * kPanelRows);
        }
      }
    }
    if (!x.form->convert_remainder) return;
    for (int token = 0; token < span.tokens; ++token) {
      if (!has_outlier_[span.first + token]) continue;
      for (int i = 0; i < panels; ++i) {
        alignas(Floats) float rest[kPanelRows];
        format.multiply[0](stack.matrix, first_panel + i, remainder_of(x, span.first + token), 1, {0, 1, 0},
                           rest);
        float* sums = results.of[token] + i * kPanelRows;
        store(sums, load<Floats>(sums) + load<Floats>(rest));
      }
    }
  }

 private:
  // Says where the input is in one form.
  struct Converted {
    const RowForm* form;
    size_t offset;
    size_t remainders_offset;
    size_t place_bytes;
  };

  const Converted* find(const RowForm* form) const {
    for (int i = 0; i < forms_; ++i) {
      if (converted_[i].form == form) return converted_ + i;
    }
    return nullptr;
  }

  uint8_t* start_of(const Converted& x, Places places) const {
    return memory_ + x.offset + places.first * x.place_bytes;
  }

  uint8_t* remainder_of(const Converted& x, int place) const {
    return memory_ + x.remainders_offset + place * x.place_bytes;
  }

  const Input input_;
  const Pairing& pairing_;
  Converted* const converted_;
  int forms_ = 0;
  uint8_t* memory_;
  uint8_t* has_outlier_;  // for each place
  int span_tokens_ = kTileTokens;
};

// Writes each result to the row of `out` that has its source's number.
void project_paired(Workers& workers, const Input& input, const Pairing& pairing, const Linear* linears,
                    int count, float* out, bool add) {
  const Product product(workers, input, pairing, linears, count);
  int tasks = 0;
  size_t width = 0;
  for (int i = 0; i < count; ++i) {
    tasks += pairing.tasks_for(linears[i]);
    width += pairing.rows_of(linears[i]);
  }
  workers.pool.for_each(pairing.group_count * tasks, [&](int index, int) {
    const Group& group = pairing.groups[index / tasks];
    const Linear* linear = linears;
    float* columns = out;
    int task = index % tasks;
    for (; task >= pairing.tasks_for(*linear); ++linear) {
      task -= pairing.tasks_for(*linear);
      columns += pairing.rows_of(*linear);
    }
    for (int first = group.first; first < group.end; first += product.span_tokens()) {
      const Places span = places_from(group, first, product.span_tokens());
      Results results;
      product.multiply(*linear, group, task, span, results);
      for (int token = 0; token < span.tokens; ++token) {
        float* to = columns + pairing.source(first + token) * width + results.first_row;
        for (int row = 0; row < results.rows; row += kPanelRows) {
          const Floats some = results.from(row, token);
          store_some(to + row, add ? load_some(to + row, results.rows - row) + some : some,
                     results.rows - row);
        }
      }
    }
  });
}

INLINE Floats activate(const GateUp& mlp, Floats gate, Floats up) {
  const Activation activation = mlp.activation;
  if (activation == Activation::kSilu) return silu(gate) * up;
  if (activation == Activation::kGelu) return gelu(gate) * up;
  if (activation == Activation::kReluSquared) return larger(Floats{}, up) * larger(Floats{}, up);
  if (activation == Activation::kClampedSilu) {
    return silu(smaller(splat(mlp.gate_limit), gate)) *
           smaller(splat(mlp.up_limit), larger(splat(-mlp.up_limit), up));
  }
  if (activation == Activation::kSitu) {
    return times_sigmoid(soft_capped(gate, mlp.gate_limit), gate) *
           (mlp.up_limit ? soft_capped(up, mlp.up_limit) : up);
  }
  gate = smaller(splat(7.0f), gate);
  return times_sigmoid(gate, gate * 1.702f) * (smaller(splat(7.0f), larger(splat(-7.0f), up)) + 1.0f);
}

// Writes each result to the row of `out` that has its place's number.
void gate_paired(Workers& workers, const Input& input, const Pairing& pairing, const GateUp& mlp,
                 float* out) {
  const bool gated = mlp.activation != Activation::kReluSquared;
  const Linear both[] = {mlp.up, mlp.gate};
  const Product product(workers, input, pairing, both, 1 + gated);
  const int tasks = pairing.tasks_for(mlp.up);
  const size_t width = pairing.rows_of(mlp.up);
  workers.pool.for_each(pairing.group_count * tasks, [&](int index, int) {
    const Group& group = pairing.groups[index / tasks];
    for (int first = group.first; first < group.end; first += product.span_tokens()) {
      const Places span = places_from(group, first, product.span_tokens());
      Results gates, ups;
      if (gated) product.multiply(mlp.gate, group, index % tasks, span, gates);
      product.multiply(mlp.up, group, index % tasks, span, ups);
      for (int token = 0; token < span.tokens; ++token) {
        float* to = out + (first + token) * width + ups.first_row;
        for (int row = 0; row < ups.rows; row += kPanelRows) {
          const Floats gate = gated ? gates.from(row, token) : Floats{};
          store_some(to + row, activate(mlp, gate, ups.from(row, token)), ups.rows - row);
        }
      }
    }
  });
}

// Groups the choices by expert, with a counting sort. `places` receives each choice's place.
Pairing pair_with_experts(Workers& workers, int experts, const Choices& choices, int count, int* sources,
                          int* places) {
  Group* groups = workers.groups.reserve<Group>(experts);
  for (int expert = 0; expert < experts; ++expert) groups[expert] = {expert, 0, 0};
  for (int i = 0; i < count; ++i) ++groups[choices.experts[i]].end;
  for (int expert = 0, first = 0; expert < experts; ++expert) {
    const int size = groups[expert].end;
    groups[expert].first = groups[expert].end = first;
    first += size;
  }
  for (int i = 0; i < count; ++i) {
    places[i] = groups[choices.experts[i]].end++;
    sources[places[i]] = i / choices.used;
  }
  int chosen = 0;
  for (int expert = 0; expert < experts; ++expert) {
    if (groups[expert].first < groups[expert].end) groups[chosen++] = groups[expert];
  }
  return {experts, groups, chosen, sources};
}

}  // namespace

void project(Workers& workers, const Input& input, const Linear* linears, int count, float* out, bool add) {
  const Group all = {0, 0, input.tokens};
  project_paired(workers, input, {1, &all, 1, nullptr}, linears, count, out, add);
}

void gate(Workers& workers, const Input& input, const GateUp& mlp, float* out) {
  const Group all = {0, 0, input.tokens};
  gate_paired(workers, input, {1, &all, 1, nullptr}, mlp, out);
}

void project_heads(Workers& workers, const Input& input, const Matrix& stack, int heads, float* out) {
  const int tokens = input.tokens / heads;
  Group* groups = workers.groups.reserve<Group>(heads);
  int* sources = workers.places.reserve<int>(input.tokens);
  for (int head = 0; head < heads; ++head) {
    groups[head] = {head, head * tokens, (head + 1) * tokens};
    for (int token = 0; token < tokens; ++token) sources[head * tokens + token] = token * heads + head;
  }
  const Linear linear = {stack, nullptr, nullptr};
  project_paired(workers, input, {heads, groups, heads, sources}, &linear, 1, out, false);
}

void add_experts(Workers& workers, const Input& input, const Experts& experts, const Choices& choices,
                 float* out) {
  const int count = input.tokens * choices.used, inner = experts.down.matrix.columns;
  const int width = experts.down.matrix.rows / experts.count;
  int* sources = workers.places.reserve<int>(2 * count);
  int* places = sources + count;
  Pairing pairing = pair_with_experts(workers, experts.count, choices, count, sources, places);
  float* gated = workers.intermediate.reserve<float>(size_t(count) * (inner + width));
  float* outputs = gated + size_t(count) * inner;
  gate_paired(workers, input, pairing, experts.gate_up, gated);
  pairing.sources = nullptr;
  project_paired(workers, {gated, count, inner, inner, {}}, pairing, &experts.down, 1, outputs, false);

  workers.pool.for_each(input.tokens, [&](int token, int) {
    float* row = out + size_t(token) * width;
    for (int column = 0; column < width; column += kLanes) {
      Floats sum = {};
      for (int i = token * choices.used; i < (token + 1) * choices.used; ++i) {
        sum = multiply_add(load_some(outputs + size_t(places[i]) * width + column, width - column),
                           splat(choices.weights[i]), sum);
      }
      store_some(row + column, load_some(row + column, width - column) + sum, width - column);
    }
  });
}

}  // namespace ISA
