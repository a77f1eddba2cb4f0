// The layout of one head's keys or values in a page. A token's row has the bytes that GGUF gives its type.
//
// Values, and a latent cache's keys, are stored by row: [slot][row's bytes]. Other keys are stored by column,
// so that each slot owns a lane: every field of the row (a float, a block's scale, a byte of codes) becomes
// [slot][field].
#pragma once

#include "isa/elementwise.h"
#include "matmul/activation_quantization.h"

namespace ISA {

INLINE uint8_t* page_of(const Cache& cache, const KvPart& part, int page, int head) {
  return cache.memory + (size_t(page) * cache.heads + head) * cache.head_bytes + part.offset;
}

INLINE const int32_t* page_table(const Cache& cache, const Batch& batch, const SequenceChunk& chunk) {
  return (cache.windowed ? batch.window_pages : batch.pages) + chunk.first_page;
}

// Where one token's row goes in a page.
struct Slot {
  uint8_t* page;
  size_t row_bytes;
  int index;
  bool by_column;

  // Writes `count` fields, the first of which is `offset` bytes into the row.
  template <class Field>
  INLINE void put(size_t offset, const Field* fields, int count) const {
    if (!by_column)
      return void(__builtin_memcpy(page + index * row_bytes + offset, fields, count * sizeof(Field)));
    uint8_t* to = page + offset * kPageTokens + index * sizeof(Field);
    for (int i = 0; i < count; ++i) store(to + i * kPageTokens * sizeof(Field), fields[i]);
  }
};

INLINE uint16_t float_to_bfloat(float x) {
  const uint32_t bits = load<uint32_t>(&x);
  return x != x ? 0x7FC0 : uint16_t((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

INLINE Ints truncated(Floats x) { return __builtin_convertvector(x, Ints); }

// These two round as ggml does. A block that is not finite gets NaN for its scale.
INLINE void put_q8_block(const Floats* x, const Slot& slot, size_t offset) {
  const float scale = peak_of_part(x) / 127.0f, inverse = inverse_or_zero(scale);
  int8_t codes[32];
  for (int i = 0; i < kPartVectors; ++i) {
    const Floats scaled = x[i] * inverse;
    const Ints whole = truncated(scaled);
    store_bytes(codes + kLanes * i,
                Ints(Quads(whole) + Quads(truncated((scaled - to_floats(whole)) * 2.0f))));
  }
  const uint16_t half = float_to_half(scale);
  slot.put(offset, &half, 1);
  slot.put(offset + 2, codes, 32);
}

INLINE void put_q4_block(const Floats* x, const Slot& slot, size_t offset) {
  float peak = peak_of_part(x);
  for (int i = 0; i < 32; ++i) {
    if (__builtin_fabsf(x[i / kLanes][i % kLanes]) != peak) continue;
    peak = x[i / kLanes][i % kLanes];
    break;
  }
  const float scale = peak / -8.0f, inverse = inverse_or_zero(scale);
  const auto code = [&](Floats some) {
    return Quads(truncated(smaller(some * inverse + 8.5f, splat(15.0f))));
  };
  int8_t nibbles[16];
  // The value is sign-extended, because storing bytes may saturate.
  for (int i = 0; i < kPartVectors / 2; ++i)
    store_bytes(nibbles + kLanes * i, Ints((code(x[i]) | code(x[i + kPartVectors / 2]) << 4) << 24) >> 24);
  const uint16_t half = float_to_half(scale);
  slot.put(offset, &half, 1);
  slot.put(offset + 2, nibbles, 16);
}

inline void put_row(const KvPart& part, const float* row, const Slot& slot) {
  if (part.type == Type::F32) return slot.put(0, row, part.size);
  if (part.type == Type::F16 || part.type == Type::BF16) {
    for (int d = 0; d < part.size; d += kLanes) {
      uint16_t halves[kLanes];
      if (part.type == Type::F16) {
        store_halves(halves, load<Floats>(row + d));
      } else {
        for (int lane = 0; lane < kLanes; ++lane) halves[lane] = float_to_bfloat(row[d + lane]);
      }
      slot.put(2 * d, halves, kLanes);
    }
    return;
  }
  for (int block = 0; block < part.size / 32; ++block) {
    Floats x[kPartVectors];
    __builtin_memcpy(x, row + 32 * block, sizeof x);
    part.type == Type::Q8_0 ? put_q8_block(x, slot, 34 * block) : put_q4_block(x, slot, 18 * block);
  }
}

// Sixteen codes share a scale, or have one each if they are stored by column.
constexpr int kScaleVectors = kPageTokens / kLanes;

// Converts a block's `count` bytes of codes to floats.
template <Type Kind>
INLINE void widen_codes(const uint8_t* codes, int count, const Floats* scales, float* out) {
  for (int i = 0; i < count; i += kPageTokens) {
    for (int part = 0; part < kScaleVectors; ++part) {
      const Ints bytes = load_bytes(reinterpret_cast<const int8_t*>(codes) + i + kLanes * part);
      float* to = out + i + kLanes * part;
      if constexpr (Kind == Type::Q8_0) {
        store(to, to_floats(bytes) * scales[part]);
      } else {
        store(to, to_floats((bytes & 15) - 8) * scales[part]);
        store(to + count, to_floats((bytes >> 4 & 15) - 8) * scales[part]);
      }
    }
  }
}

template <Type Kind>
INLINE void widen_blocks(const uint8_t* from, int values, bool by_column, float* out) {
  constexpr int kCodeBytes = Kind == Type::Q8_0 ? 32 : 16;
  Floats scales[kScaleVectors];
  if (by_column) {
    for (int i = 0; i < values; i += 32 * kPageTokens, from += (2 + kCodeBytes) * kPageTokens) {
      for (int part = 0; part < kScaleVectors; ++part)
        scales[part] = load_halves(reinterpret_cast<const uint16_t*>(from) + kLanes * part);
      widen_codes<Kind>(from + 2 * kPageTokens, kCodeBytes * kPageTokens, scales, out + i);
    }
  } else {
    for (int i = 0; i < values; i += 32, from += 2 + kCodeBytes) {
      for (Floats& scale : scales) scale = splat(half_to_float(load<uint16_t>(from)));
      widen_codes<Kind>(from + 2, kCodeBytes, scales, out + i);
    }
  }
}

// Converts a page or a row of BF16, Q8_0 or Q4_0 to floats, in the same order.
inline void widen_page(Type type, const uint8_t* from, int values, bool by_column, float* out) {
  if (type == Type::Q8_0) return widen_blocks<Type::Q8_0>(from, values, by_column, out);
  if (type == Type::Q4_0) return widen_blocks<Type::Q4_0>(from, values, by_column, out);
  for (int i = 0; i < values; i += kLanes)
    store(out + i, load_bfloats(reinterpret_cast<const uint16_t*>(from) + i));
}

}  // namespace ISA
