// The loops have no branches, so that the compiler turns them into vectors on any processor.
#include "scalar/wire_codecs.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>

namespace {

constexpr int kBlockValues = 32;
constexpr int kBlockBytes = 2 + kBlockValues;
constexpr int32_t kInfinity = 0x7F800000;

float as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
uint32_t as_bits(float x) { return std::bit_cast<uint32_t>(x); }
int32_t magnitude_bits(float x) { return int32_t(as_bits(x) & 0x7FFFFFFF); }
uint32_t either(bool first, uint32_t a, uint32_t b) { return b ^ ((a ^ b) & -uint32_t(first)); }

template <class Value>
Value get(const uint8_t* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
void put(uint8_t* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

// Returns the largest magnitude as bits, an order in which NaN beats every number.
int32_t peak_of(const float* values, int count) {
  int32_t peak = 0;
  for (int i = 0; i < count; ++i) peak = std::max(peak, magnitude_bits(values[i]));
  return peak;
}

// Drops the `dropped` lowest bits, rounding to the nearest even.
uint32_t shortened(uint32_t bits, int dropped) {
  return (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

inline uint16_t to_half(float x) {
  const int32_t size = magnitude_bits(x);
  const uint32_t normal = shortened(size - (112 << 23), 13);
  // Beside 0.5, a float's last bit is worth as much as a subnormal half's.
  const uint32_t subnormal = as_bits(as_float(size) + 0.5f) - as_bits(0.5f);
  const uint32_t finite = either(size < 113 << 23, subnormal, normal);
  return uint16_t(either(size < 143 << 23, finite, 0x7C00) | (as_bits(x) >> 16 & 0x8000));
}

inline float from_half(uint16_t half) {
  const int32_t size = half & 0x7FFF;
  const uint32_t finite = either(size < 0x400, as_bits(float(size) * 0x1p-24f), (size << 13) + (112 << 23));
  return as_float(either(size < 0x7C00, finite, kInfinity | size << 13) | uint32_t(half & 0x8000) << 16);
}

void encode_f16(const float* row, int columns, uint8_t* out) {
  const int shift = std::max((peak_of(row, columns) >> 23) - 127 - 14, 0);
  put(out, as_float((127 + shift) << 23));
  const float inverse = as_float((127 - shift) << 23);
  for (int i = 0; i < columns; ++i) put(out + 4 + 2 * size_t(i), to_half(row[i] * inverse));
}

void decode_f16(const uint8_t* bytes, int columns, float* out) {
  const float scale = get<float>(bytes);
  for (int i = 0; i < columns; ++i) out[i] = from_half(get<uint16_t>(bytes + 4 + 2 * size_t(i))) * scale;
}

void encode_bf16(const float* row, int columns, uint8_t* out) {
  for (int i = 0; i < columns; ++i) {
    const bool nan = magnitude_bits(row[i]) > kInfinity;
    put(out + 2 * size_t(i), uint16_t(either(nan, 0x7FC0, shortened(as_bits(row[i]), 16))));
  }
}

void decode_bf16(const uint8_t* bytes, int columns, float* out) {
  for (int i = 0; i < columns; ++i) out[i] = as_float(uint32_t(get<uint16_t>(bytes + 2 * size_t(i))) << 16);
}

void encode_q8(const float* row, int columns, uint8_t* out) {
  for (int first = 0; first < columns; first += kBlockValues, out += kBlockBytes) {
    float values[kBlockValues] = {};
    std::copy_n(row + first, std::min(kBlockValues, columns - first), values);
    const int32_t peak = peak_of(values, kBlockValues);
    const float scale = as_float(peak) / 127.0f, inverse = scale > 1e-32f ? 1.0f / scale : 0.0f;
    put(out, to_half(scale));
    // the scale alone shows that it is not finite
    if (peak >= kInfinity) std::fill_n(values, kBlockValues, 0.0f);
    for (int i = 0; i < kBlockValues; ++i) {
      const float scaled = values[i] * inverse;
      const int whole = int(scaled);
      out[2 + i] = uint8_t(whole + int(2.0f * (scaled - float(whole))));
    }
  }
}

void decode_q8(const uint8_t* bytes, int columns, float* out) {
  for (int first = 0; first < columns; first += kBlockValues, bytes += kBlockBytes) {
    const float scale = from_half(get<uint16_t>(bytes));
    float values[kBlockValues];
    for (int i = 0; i < kBlockValues; ++i) values[i] = float(int8_t(bytes[2 + i])) * scale;
    std::copy_n(values, std::min(kBlockValues, columns - first), out + first);
  }
}

}  // namespace

Wire wire_of(Type type, int columns) {
  const size_t size = columns;
  if (type == Type::F16) return {4 + 2 * size, encode_f16, decode_f16};
  if (type == Type::BF16) return {2 * size, encode_bf16, decode_bf16};
  if (type == Type::Q8_0)
    return {(size + kBlockValues - 1) / kBlockValues * kBlockBytes, encode_q8, decode_q8};
  throw std::invalid_argument("unknown wire type");
}
