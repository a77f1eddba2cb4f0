// Runs kernels on arrays from standard input and writes their results to standard output, for a processor
// that has no Python here. The tests beside this file say what the numbers in its arguments are.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "isa/dispatch.h"
#include "runtime/workers.h"

namespace {

char** arguments;
int number() { return std::atoi(*arguments++); }

template <class Value>
std::vector<Value> take(size_t count) {
  std::vector<Value> values(count);
  if (std::fread(values.data(), sizeof(Value), count, stdin) != count) std::abort();
  return values;
}

template <class Value>
void give(const std::vector<Value>& values) {
  std::fwrite(values.data(), sizeof(Value), values.size(), stdout);
}

// Calls step(first, count) for each chunk of the tokens.
template <class Step>
void in_chunks(int tokens, int chunk, Step step) {
  for (int first = 0; first < tokens; first += chunk) step(first, std::min(chunk, tokens - first));
}

void products(const Kernels& kernels, Workers& workers, int tokens, int chunk) {
  const Type type = Type(number());
  const int rows = number(), columns = number();
  const Layout layout = kernels.layout(type, columns);
  const Mapping panels((rows + kWidestPanel) * layout.held_row_bytes);
  const Linear linear = {{type, rows, columns, panels.data()}, nullptr};
  kernels.repack(linear.matrix, 0, rows, take<uint8_t>(rows * layout.file_row_bytes).data());
  const auto x = take<float>(tokens * columns), norm = take<float>(columns);

  std::vector<float> held(rows * columns), product(tokens * rows), gated(tokens * rows);
  for (int row = 0; row < rows; ++row) kernels.read_row(linear.matrix, row, &held[row * columns]);
  in_chunks(tokens, chunk, [&](int first, int count) {
    Input input = {&x[first * columns], count, columns, columns, {}};
    kernels.project(workers, input, &linear, 1, &product[first * rows], false);
    input.norm = {norm.data(), columns, 1e-5f};
    kernels.gate(workers, input, {linear, linear, Activation::kSilu}, &gated[first * rows]);
  });
  give(held);
  give(product);
  give(gated);
}

void attention(const Kernels& kernels, Workers& workers, int tokens, int chunk) {
  const auto part = [&](size_t offset) {
    const Type type = Type(number());
    const int size = number();
    return KvPart{type, size, kernels.layout(type, size).file_row_bytes, offset};
  };
  const int queries = number(), kv_heads = number(), latent = number();
  const KvPart keys = part(0);
  KvPart values = part(kPageTokens * keys.row_bytes);
  if (latent) values = {keys.type, values.size, keys.row_bytes, 0};
  const int rotary_size = number(), halves = number(), window = number(), cap = number();

  const size_t width = (queries + kv_heads) * keys.size + !latent * kv_heads * values.size;
  auto rows = take<float>(tokens * width);
  const auto cos_sin = take<float>(tokens * rotary_size), scale = take<float>(1);
  std::vector<int32_t> pages;
  for (int page = 0; page * kPageTokens < tokens; ++page) pages.push_back(page);
  const size_t head_bytes = values.offset + kPageTokens * values.row_bytes;
  std::vector<uint8_t> memory(pages.size() * kv_heads * head_bytes, 0xFF);
  const Cache cache = {memory.data(), kv_heads, head_bytes, keys, values, bool(latent), false};

  std::vector<float> out(tokens * queries * values.size);
  in_chunks(tokens, chunk, [&](int first, int count) {
    const SequenceChunk sequence = {0, count, first, 0};
    const Batch batch = {&sequence, 1, pages.data()};
    const Heads heads = {&rows[first * width], count, ptrdiff_t(width), queries, keys.size};
    kernels.rotate_and_store(workers, heads, &cache, batch,
                             {&cos_sin[first * rotary_size], 0, rotary_size, bool(halves), {}, {}});
    kernels.attend(workers, heads, cache, batch, {scale[0], window, float(cap), nullptr},
                   &out[first * queries * values.size]);
  });
  give(rows);
  give(out);
  give(memory);
}

// Pools each token's row into a compressed cache, selects among its rows, and attends to those and a window.
void sparse(const Kernels& kernels, Workers& workers, int tokens, int chunk) {
  const Type type = Type(number());
  const int size = number(), heads = number(), ratio = number(), budget = number(), window = number();
  auto rows = take<float>(tokens * 2 * size), queries = take<float>(tokens * heads * size);
  std::vector<int32_t> pages;
  for (int page = 0; page * kPageTokens < tokens; ++page) pages.push_back(page);
  std::vector<std::vector<uint8_t>> memories;
  const auto cache_of = [&](Type type, int size, int ratio) {
    const KvPart part = {type, size, kernels.layout(type, size).file_row_bytes, 0};
    const size_t page_bytes = kPageTokens / ratio * part.row_bytes;
    uint8_t* memory = memories.emplace_back(pages.size() * page_bytes, 0xFF).data();
    return Cache{memory, 1, page_bytes, part, part, true, false, ratio, kPageTokens / ratio};
  };
  const Cache exact = cache_of(Type::F32, 2 * size, 1), recent = cache_of(type, size, 1);
  const Cache compressed = cache_of(type, size, ratio);

  std::vector<float> pooled(tokens * size), chosen(tokens * budget), out(queries.size());
  in_chunks(tokens, chunk, [&](int first, int count) {
    const SequenceChunk sequence = {0, count, first, 0};
    const Batch batch = {&sequence, 1, pages.data()};
    kernels.store_rows(workers, {&rows[first * 2 * size], count, 2 * size, 2 * size}, exact, batch);
    kernels.store_rows(workers, {&rows[first * 2 * size], count, size, 2 * size}, recent, batch);
    kernels.pool(workers, count, exact, batch, {ratio, size, true}, &pooled[first * size]);
    kernels.store_rows(workers, {&pooled[first * size], count, size, size}, compressed, batch);
    const View own = {&queries[first * heads * size], count, heads, size, heads * size, size, 1};
    const View lists = {&chosen[first * budget], count, 1, budget, budget, 0, 1};
    kernels.select(workers, {own, {}, true, 1}, compressed, batch, lists);
    kernels.attend_sparse(workers, {own.values, count, own.token_stride, heads, size}, compressed, &recent,
                          batch, {0.25f, window}, {lists, 1}, &out[first * heads * size]);
  });
  give(pooled);
  give(chosen);
  give(out);
}

// Every chunk but the last leaves up to two tokens pending, which the next one applies.
void recurrence(const Kernels& kernels, Workers& workers, int tokens, int chunk) {
  StateCache cache = {nullptr, StateRule(number())};
  for (int* size : {&cache.heads, &cache.key_heads, &cache.key_size, &cache.value_size, &cache.conv_width,
                    &cache.conv_channels, &cache.decay_width, &cache.beta_width})
    *size = number();
  cache.slot_values = number();
  const bool tiled = number(), mamba = cache.rule == StateRule::kMamba2;
  const int channels = cache.conv_channels, width = channels + cache.decay_width + cache.beta_width;
  const auto rows = take<float>(tokens * width), epsilon = take<float>(1),
             conv = take<float>(cache.conv_width * channels);
  const auto conv_bias = take<float>(mamba * channels), decay_bias = take<float>(cache.decay_width);
  const auto rate = take<float>(cache.heads), skip = take<float>(mamba * cache.heads);
  const Recurrence weights = {conv.data(),
                              mamba ? conv_bias.data() : nullptr,
                              decay_bias.data(),
                              rate.data(),
                              skip.data(),
                              epsilon[0],
                              tiled};

  const int results = cache.heads * cache.value_size;
  std::vector<float> slot(cache.slot_values, __builtin_nanf("")), out(tokens * results);
  cache.memory = slot.data();
  int pending = 0;
  in_chunks(tokens, chunk, [&](int first, int count) {
    const SequenceChunk sequence = {0, count, first, 0};
    const StateSlots slots = {first ? 0 : -1, 0, pending,
                              first + count < tokens ? std::min(count - 1, 2) : 0};
    const auto part = [&](int column, int columns) {
      return Input{&rows[first * width] + column, count, columns, width, {}};
    };
    const RecurrentInputs inputs = {part(0, channels), part(channels, cache.decay_width),
                                    part(width - cache.beta_width, cache.beta_width)};
    kernels.recur(workers, inputs, cache, {&sequence, 1, nullptr, nullptr, &slots}, weights,
                  &out[first * results]);
    pending = slots.pending;
  });
  give(out);
  slot.resize(results * cache.key_size);
  give(slot);
}

}  // namespace

int main(int, char** given) {
#ifdef EMULATED
  const std::pair<std::string, const Kernels*> best = {"avx512", &avx512::kKernels};
#else
  const auto best = usable_kernels().front();
#endif
  const std::string job = given[1];
  if (job == "name") return std::printf("%s", best.first.c_str()) < 0;
  arguments = given + 2;
  Workers workers(number());
  const int tokens = number(), chunk = number();
  (job == "products"    ? products
   : job == "attention" ? attention
   : job == "sparse"    ? sparse
                        : recurrence)(*best.second, workers, tokens, chunk);
}
