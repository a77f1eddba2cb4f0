// Elementwise functions that give the same bits in every lane and at every call.
#pragma once

#include "isa/isa.h"

namespace ISA {

INLINE float half_to_float(uint16_t half) {
  // An array would be written in pieces and read whole, which stalls the processor.
  const Quads lanes = {half};
  return load_halves(reinterpret_cast<const uint16_t*>(&lanes))[0];
}

INLINE uint16_t float_to_half(float x) {
  uint16_t lanes[kLanes];
  store_halves(lanes, splat(x));
  return lanes[0];
}

// Returns e^x with a relative error under 2e-7. NaN stays NaN, so that a broken model is noticed.
INLINE Floats exponential(Floats x) {
  const Floats clamped = smaller(splat(88.0f), larger(splat(-87.0f), x));
  const Ints power = rounded(clamped * 1.44269504f);
  // This subtracts ln 2 in two parts. The first has few enough bits that its product is exact.
  Floats rest = multiply_add(to_floats(power), splat(-0.693145751953125f), clamped);
  rest = multiply_add(to_floats(power), splat(-1.42860682e-6f), rest);
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Floats series = splat(1.0f / 5040);
  for (float term : kTaylor) series = multiply_add(series, rest, splat(term));
  // The result is exactly 0 for a very negative x, because subnormal products are slow.
  return x < splat(-60.0f) ? Floats{} : series * Floats(Quads(power + 127) << 23);
}

INLINE Floats times_sigmoid(Floats x, Floats of) { return x / (exponential(-of) + 1.0f); }

INLINE Floats sigmoid(Floats x) { return times_sigmoid(splat(1.0f), x); }
INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

// This is the tanh approximation. (1 + tanh(x)) / 2 is sigmoid(2 x), and the constant is 2 sqrt(2 / pi).
INLINE Floats gelu(Floats x) { return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x)); }

// Returns log(1 + e^x), as max(x, 0) + log(1 + y) with y = e^-|x|. That logarithm is 2 atanh(y / (2 + y)),
// whose series converges quickly and keeps its precision for a tiny y.
INLINE Floats softplus(Floats x) {
  const Floats y = exponential(Floats(Quads(x) | 0x80000000)), z = y / (y + 2.0f);
  constexpr float kTaylor[] = {2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f};
  Floats series = splat(2.0f / 13);
  for (float term : kTaylor) series = multiply_add(series, z * z, splat(term));
  return multiply_add(series, z, larger(Floats{}, x));
}

// Returns cap * tanh(x / cap).
INLINE Floats soft_capped(Floats x, float cap) {
  const Floats grown = exponential(x * (2.0f / cap));
  return (grown - 1.0f) / (grown + 1.0f) * cap;
}

// Loads the first `count` lanes, and sets the others to 0.
INLINE Floats load_some(const float* from, int count) {
  if (count >= kLanes) return load<Floats>(from);
  Floats x = {};
  for (int lane = 0; lane < count; ++lane) x[lane] = from[lane];
  return x;
}

INLINE void store_some(float* to, Floats x, int count) {
  if (count >= kLanes) return store(to, x);
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
}

// Returns the factor that an RMS norm multiplies by, besides its weights.
inline float inverse_rms(const Norm& norm, const float* x) {
  Floats squares = {};
  for (int i = 0; i < norm.size; i += kLanes) {
    const Floats some = load_some(x + i, norm.size - i);
    squares = multiply_add(some, some, squares);
  }
  return 1.0f / __builtin_sqrtf(sum_of(squares) / float(norm.size) + norm.epsilon);
}

INLINE Floats normalised(const Norm& norm, const float* x, float inverse_rms, int column) {
  const int count = norm.size - column;
  return load_some(x + column, count) * inverse_rms * load_some(norm.weights + column, count);
}

}  // namespace ISA
