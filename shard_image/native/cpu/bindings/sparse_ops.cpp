// Makes the ops of sparse attention. The kernels themselves check a selection's entries, which are data.
#include "bindings/cache_checks.h"
#include "bindings/ops.h"

using namespace nb::literals;

namespace {

// A row that is only stored and convolved may have so many values.
constexpr int kMaxStoredRow = 1 << 16;

// A selection comes as its blocks, the rows in a block, and whether it has a tail.
using SelectionArgument = std::optional<std::tuple<ViewArgument, size_t, bool>>;

Selection selection_of(const SelectionArgument& argument, int tokens) {
  if (!argument) return {};
  const auto& [blocks, block, tail] = *argument;
  require(blocks.shape(0) == size_t(tokens), "the selection does not match the rows");
  return {view_of(blocks, blocks), int(side_of(block)), tail};
}

Cache rows_cache_of(const Kernels& kernels, const CacheArgument& argument, int widest = kMaxHeadSize) {
  const Cache cache = cache_of(kernels, argument, true, widest);
  require(cache.latent && cache.heads == 1, "the cache is not one of plain rows");
  return cache;
}

Op rotate(const Kernels* kernels, ViewArgument x, Rows cos_sin, bool halves, bool inverse) {
  const View heads = view_of(x, x);
  const char* mismatch = "the cosines and sines have the wrong shape";
  require_shape(cos_sin, heads.tokens, heads.size, mismatch);
  require(heads.size % 2 == 0, mismatch);
  return {[=, table = cos_sin.data()](Workers& workers, const Batch&, int tokens) {
            kernels->rotate(workers, leading(heads, tokens), table, halves, inverse);
          },
          heads.tokens};
}

Op layer_norm(const Kernels* kernels, ViewArgument x, NormArgument argument, Array<const float, 1> bias) {
  const View heads = view_of(x, x);
  require(argument && bias.size() == size_t(heads.size), "the norm does not match the input");
  const Norm norm = norm_of(argument, heads.size, heads.size);
  return {[=, shift = bias.data()](Workers& workers, const Batch&, int tokens) {
            kernels->layer_norm(workers, leading(heads, tokens), norm, shift);
          },
          heads.tokens};
}

Op store_rows(const Kernels* kernels, StridedRows rows, CacheArgument argument) {
  const Cache cache = rows_cache_of(*kernels, argument, kMaxStoredRow);
  const Input input = input_of(rows, {});
  require(input.columns == cache.keys.size, "the rows do not match the cache");
  return {[=](Workers& workers, const Batch& batch, int tokens) {
            kernels->store_rows(workers, leading(input, tokens), cache, batch);
          },
          input.tokens, needs_of(argument, cache)};
}

Op pool(const Kernels* kernels, CacheArgument argument, size_t ratio, bool gated,
        std::optional<Array<const float, 2>> bias, bool overlap, Rows out) {
  const Cache cache = rows_cache_of(*kernels, argument);
  require(cache.keys.type == Type::F32 && cache.ratio == 1, "only an exact row for each token can be pooled");
  const size_t size = out.shape(1), width = size * (1 + overlap);
  require(width * (1 + gated) == size_t(cache.keys.size), "the output has the wrong shape");
  require(!bias || (gated && bias->shape(0) == ratio && bias->shape(1) == width),
          "the bias does not match the gates");
  const Pooling pooling = {int(side_of(ratio)), int(size), gated, overlap, bias ? bias->data() : nullptr};
  return {[=, to = out.data()](Workers& workers, const Batch& batch, int tokens) {
            kernels->pool(workers, tokens, cache, batch, pooling, to);
          },
          int(side_of(out.shape(0))), needs_of(argument, cache)};
}

Op add_convolution(const Kernels* kernels, Rows x, CacheArgument argument, StridedRows weights,
                   size_t dilation) {
  const Cache cache = rows_cache_of(*kernels, argument, kMaxStoredRow);
  require(cache.keys.type == Type::F32 && cache.ratio == 1,
          "only an exact row for each token can be convolved");
  const Input taps = input_of(weights, {});
  require(taps.columns == cache.keys.size && x.shape(1) == size_t(taps.columns),
          "the taps or the rows do not match the cache");
  const int step = int(side_of(dilation));
  return {[=, to = x.data()](Workers& workers, const Batch& batch, int tokens) {
            kernels->add_convolution(workers, tokens, cache, batch, taps, step, to);
          },
          int(side_of(x.shape(0))), needs_of(argument, cache)};
}

Op select_rows(const Kernels* kernels, ViewArgument queries, std::optional<StridedRows> weights,
               CacheArgument argument, bool rectified, size_t block, size_t pinned, SelectionArgument within,
               ViewArgument out) {
  const Cache cache = rows_cache_of(*kernels, argument);
  const View heads = view_of(queries, queries), lists = view_of(out, out);
  const Indexer indexer = {heads,
                           weights ? input_of(*weights, {}) : Input{},
                           rectified,
                           int(side_of(block)),
                           int(std::min(pinned, kMaxSide)),
                           selection_of(within, heads.tokens)};
  require(heads.size == cache.keys.size, "the rows do not match the cache");
  require(!weights || (indexer.weights.tokens == heads.tokens && indexer.weights.columns == heads.heads),
          "the weights do not match the heads");
  require(lists.tokens == heads.tokens && heads.heads % lists.heads == 0, "the output has the wrong shape");
  require(!within || (block == 1 && indexer.within.blocks.heads == 1),
          "candidates have one list, whose rows are ranked one by one");
  return {[=](Workers& workers, const Batch& batch, int tokens) {
            Indexer some = indexer;
            some.queries.tokens = tokens;
            kernels->select(workers, some, cache, batch, lists);
          },
          heads.tokens, needs_of(argument, cache)};
}

Op attend_sparse(const Kernels* kernels, StridedRows qkv, size_t queries, CacheArgument argument, float scale,
                 size_t window, float cap, OptionalVector sinks, SelectionArgument chosen,
                 std::optional<CacheArgument> recent_argument, Rows out) {
  const Cache cache = cache_of(*kernels, argument, true);
  const Heads heads = heads_of(qkv, queries, cache.keys.size, cache.heads, 0);
  const Scoring scoring = scoring_of(heads, scale, window, cap, sinks);
  require_shape(out, heads.tokens, size_t(heads.queries) * cache.values.size);
  const Selection selection = selection_of(chosen, heads.tokens);
  require(selection.blocks.heads <= 1 || selection.blocks.heads == cache.heads,
          "the selection does not match the heads");
  require(recent_argument.has_value() == (window > 0), "a window and its cache come together");
  const Cache recent = recent_argument ? cache_of(*kernels, *recent_argument) : Cache{};
  BatchNeeds needs = needs_of(argument, cache);
  if (recent_argument) {
    require(cache.latent && recent.latent && recent.heads == cache.heads &&
                recent.keys.type == cache.keys.type && recent.keys.size == cache.keys.size,
            "the two caches have different rows");
    needs.include(needs_of(*recent_argument, recent));
  }
  return {[=, to = out.data()](Workers& workers, const Batch& batch, int tokens) {
            kernels->attend_sparse(workers, leading(heads, tokens), cache, window ? &recent : nullptr, batch,
                                   scoring, selection, to);
          },
          heads.tokens, needs};
}

}  // namespace

void bind_sparse_ops(nb::class_<Ops>& ops) {
  ops.def("rotate", method(rotate), shared("x"), shared("cos_sin"), "halves"_a, "inverse"_a)
      .def("layer_norm", method(layer_norm), shared("x"), "norm"_a, "bias"_a)
      .def("store_rows", method(store_rows), shared("rows"), shared("cache"))
      .def("pool", method(pool), shared("cache"), "ratio"_a, "gated"_a, "bias"_a.none(), "overlap"_a,
           shared("out"))
      .def("add_convolution", method(add_convolution), shared("x"), shared("cache"), shared("taps"),
           "dilation"_a)
      .def("select", method(select_rows), shared("queries"), shared("weights").none(), shared("cache"),
           "rectified"_a, "block"_a, "pinned"_a, shared("within").none(), shared("out"))
      .def("attend_sparse", method(attend_sparse), shared("qkv"), "heads"_a, shared("cache"), "scale"_a,
           "window"_a, "cap"_a, "sinks"_a.none(), shared("selection").none(), shared("recent").none(),
           shared("out"));
}
