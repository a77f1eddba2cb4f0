// Elementwise functions that give the same bits in every lane and at every call.

INLINE float half_to_float(uint16_t half) {
  const uint16_t lanes[8] = {half};
  return load_halves(lanes)[0];
}

// Relative error under 2e-7. NaN stays NaN, so that a broken model is noticed.
INLINE Floats exponential(Floats x) {
  const Floats clamped = smaller(splat(88.0f), larger(splat(-87.0f), x));
  const Ints power = rounded(clamped * 1.44269504f);
  // ln 2 in two parts, the first with few enough bits that its product is exact.
  Floats rest = multiply_add(to_floats(power), splat(-0.693145751953125f), clamped);
  rest = multiply_add(to_floats(power), splat(-1.42860682e-6f), rest);
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Floats series = splat(1.0f / 5040);
  for (float term : kTaylor) series = multiply_add(series, rest, splat(term));
  // Exactly 0 far below the maximum, because subnormal products are slow.
  return x < splat(-60.0f) ? Floats{} : series * Floats(Quads(power + 127) << 23);
}

INLINE Floats silu(Floats x) { return x / (exponential(-x) + 1.0f); }

// The first `count` lanes; the others are 0.
INLINE Floats load_some(const float* from, int count) {
  if (count >= 8) return load<Floats>(from);
  Floats x = {};
  for (int lane = 0; lane < count; ++lane) x[lane] = from[lane];
  return x;
}

INLINE void store_some(float* to, Floats x, int count) {
  if (count >= 8) return store(to, x);
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
}
