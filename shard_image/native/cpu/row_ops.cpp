// The ops that work on each row of activations alone, and read no matrix or cache.
#include "isa/elementwise.h"
#include "runtime/workers.h"

namespace ISA {
namespace {

// Fewer values than this are not worth handing to another thread.
constexpr int kTaskValues = 1 << 14;

// Calls visit(token) for each of the rows, which have `width` values.
template <class Visit>
void each_token(Workers& workers, int tokens, int width, Visit visit) {
  const int each = blocks_for(kTaskValues, width);
  workers.pool.for_each(blocks_for(tokens, each), [&](int task, int) {
    for (int token = task * each; token < at_most((task + 1) * each, tokens); ++token) visit(token);
  });
}

// Calls visit(values of `one`, values of `other`, head) for each head of each of `one`'s tokens.
template <class Visit>
void each_head(Workers& workers, const View& one, const View& other, Visit visit) {
  each_token(workers, one.tokens, one.heads * one.size, [&](int token) {
    for (int head = 0; head < one.heads; ++head) {
      visit(one.values + token * one.token_stride + head * one.head_stride,
            other.values + token * other.token_stride + head * other.head_stride, head);
    }
  });
}

// Replaces `x` with combine(x, transform(operand)).
template <class Transform, class Combine>
void update(Workers& workers, const View& x, const View& operand, Transform transform, Combine combine) {
  const int size = x.size;
  each_head(workers, x, operand, [&](float* to, const float* from, int) {
    const Floats repeated = operand.value_stride ? Floats{} : transform(splat(*from));
    for (int d = 0; d < size; d += kLanes) {
      const Floats some = operand.value_stride ? transform(load_some(from + d, size - d)) : repeated;
      store_some(to + d, combine(load_some(to + d, size - d), some), size - d);
    }
  });
}

constexpr auto kUnchanged = [](Floats x) { return x; };

}  // namespace

void copy(Workers& workers, const View& source, const View& target) {
  each_head(workers, source, target, [&](const float* from, float* to, int) {
    __builtin_memmove(to, from, source.size * sizeof(float));
  });
}

void normalize(Workers& workers, const View& x, const Norm& norm, const View& out) {
  each_head(workers, x, out, [&](const float* from, float* to, int head) {
    const Norm own = {norm.weights + (norm.size > x.size ? head * x.size : 0), x.size, norm.epsilon};
    const float factor = inverse_rms(own, from);
    for (int d = 0; d < own.size; d += kLanes)
      store_some(to + d, normalised(own, from, factor, d), own.size - d);
  });
}

void multiply(Workers& workers, const View& x, const View& factors, Gating gating) {
  const auto by = [&](auto transform) {
    update(workers, x, factors, transform, [](Floats a, Floats b) { return a * b; });
  };
  if (gating == Gating::kSigmoid) return by([](Floats some) { return sigmoid(some); });
  if (gating == Gating::kSilu) return by([](Floats some) { return silu(some); });
  if (gating == Gating::kGelu) return by([](Floats some) { return gelu(some); });
  by(kUnchanged);
}

void add(Workers& workers, const View& x, const View& addend) {
  update(workers, x, addend, kUnchanged, [](Floats a, Floats b) { return a + b; });
}

void add_normalised(Workers& workers, const Input& input, float* out) {
  each_token(workers, input.tokens, input.columns, [&](int token) {
    const Norm norm = input.norm;
    const float *x = input.values + token * input.stride, factor = inverse_rms(norm, x);
    float* to = out + size_t(token) * norm.size;
    for (int d = 0; d < norm.size; d += kLanes)
      store_some(to + d, load_some(to + d, norm.size - d) + normalised(norm, x, factor, d), norm.size - d);
  });
}

void soft_cap(Workers& workers, float* values, size_t count, float cap) {
  workers.pool.for_each(int((count + kTaskValues - 1) / kTaskValues), [&](int task, int) {
    float* own = values + size_t(task) * kTaskValues;
    const size_t left = count - size_t(task) * kTaskValues;
    const int size = left < kTaskValues ? int(left) : kTaskValues;
    for (int i = 0; i < size; i += kLanes)
      store_some(own + i, soft_capped(load_some(own + i, size - i), cap), size - i);
  });
}

}  // namespace ISA
