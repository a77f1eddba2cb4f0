// The ops that work on each row of activations alone, and read no matrix or cache.
#include "each_token.h"
#include "isa/elementwise.h"

namespace ISA {
namespace {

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

void layer_norm(Workers& workers, const View& x, const Norm& norm, const float* bias) {
  each_head(workers, x, x, [&](float* head, float*, int) {
    Floats sums = {};
    for (int d = 0; d < x.size; d += kLanes) sums += load_some(head + d, x.size - d);
    const float mean = sum_of(sums) / float(x.size);
    for (int d = 0; d < x.size; d += kLanes)
      store_some(head + d, load_some(head + d, x.size - d) - mean, x.size - d);
    const float factor = inverse_rms(norm, head);
    for (int d = 0; d < x.size; d += kLanes)
      store_some(head + d, normalised(norm, head, factor, d) + load_some(bias + d, x.size - d), x.size - d);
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
