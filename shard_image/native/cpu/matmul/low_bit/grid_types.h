// How a file stores each type whose weights are entries of a grid. A block has 256 columns, and a weight is
//   the block's factor * kUnit * (2 * its scale + 1) * level(its number in the entry, its sign).
// Each type reads its factor, its scale number i and its entry number i from a block.
#pragma once

#include "isa/isa.h"

namespace ISA {

// Says what has a sign of its own.
enum class Signed { kNothing, kWeights, kEntries, kScales };

struct FileEntry {
  int index;
  int signs = 0;  // one bit for each weight, or one for the entry
};

INLINE int nibble_in(const uint8_t* bytes, int i) { return bytes[i / 2] >> i % 2 * 4 & 15; }

// Seven signs are stored, and the eighth makes the number of negative weights even.
INLINE int with_parity(uint32_t bits) { return (bits & 127) | __builtin_parity(bits & 127) << 7; }

struct LeadingFactor {
  static INLINE uint16_t factor(const uint8_t* file) { return load<uint16_t>(file); }
};

// Weights are -1, 0 or 1, and the sign is that of an eighth which is added to them.
struct Iq1Levels {
  static constexpr float kUnit = 0.125f;
  static constexpr int kLargestLevel = 9;
  static constexpr int level(int number, bool negative) { return 8 * (number - 1) + (negative ? -1 : 1); }
};

struct Iq1S : Iq1Levels, LeadingFactor {
  static constexpr Type kType = Type::IQ1_S;
  static constexpr Signed kSigned = Signed::kScales;  // in the fourth bit
  static constexpr int kFileBytes = 50, kScaleColumns = 32, kScaleBits = 4;

  static INLINE int scale(const uint8_t* file, int i) { return file[35 + 2 * i] >> 4; }
  static INLINE FileEntry entry(const uint8_t* file, int i) {
    return {file[2 + i] | (load<uint16_t>(file + 34 + i / 4 * 2) >> i % 4 * 3 & 7) << 8};
  }
};

struct Iq1M : Iq1Levels {
  static constexpr Type kType = Type::IQ1_M;
  static constexpr Signed kSigned = Signed::kEntries;
  static constexpr int kFileBytes = 56, kScaleColumns = 16, kScaleBits = 3;

  // The factor is spread over the top nibbles of the four words of scales.
  static INLINE uint16_t factor(const uint8_t* file) {
    return file[49] >> 4 | (file[51] & 0xF0) | file[53] >> 4 << 8 | (file[55] & 0xF0) << 8;
  }
  static INLINE int scale(const uint8_t* file, int i) {
    return load<uint16_t>(file + 48 + i / 4 * 2) >> i % 4 * 3 & 7;
  }
  static INLINE FileEntry entry(const uint8_t* file, int i) {
    const int high = nibble_in(file + 32, i);
    return {file[i] | (high & 7) << 8, high >> 3};
  }
};

struct Iq2Levels : LeadingFactor {
  static constexpr Signed kSigned = Signed::kWeights;
  static constexpr float kUnit = 0.125f;
  static constexpr int kLargestLevel = 43, kScaleBits = 4;
  static constexpr int level(int number, bool negative) {
    return (number == 0 ? 8 : number == 1 ? 25 : 43) * (negative ? -1 : 1);
  }
};

struct Iq2Xxs : Iq2Levels {
  static constexpr Type kType = Type::IQ2_XXS;
  static constexpr int kFileBytes = 66, kScaleColumns = 32;

  static INLINE int scale(const uint8_t* file, int i) { return file[9 + 8 * i] >> 4; }
  static INLINE FileEntry entry(const uint8_t* file, int i) {
    const uint8_t* part = file + 2 + i / 4 * 8;
    return {part[i % 4], with_parity(load<uint32_t>(part + 4) >> i % 4 * 7)};
  }
};

struct Iq2Xs : Iq2Levels {
  static constexpr Type kType = Type::IQ2_XS;
  static constexpr int kFileBytes = 74, kScaleColumns = 16;

  static INLINE int scale(const uint8_t* file, int i) { return nibble_in(file + 66, i); }
  static INLINE FileEntry entry(const uint8_t* file, int i) {
    const int both = load<uint16_t>(file + 2 + 2 * i);
    return {both & 511, with_parity(both >> 9)};
  }
};

struct Iq2S : Iq2Levels {
  static constexpr Type kType = Type::IQ2_S;
  static constexpr int kFileBytes = 82, kScaleColumns = 16;

  static INLINE int scale(const uint8_t* file, int i) { return nibble_in(file + 74, i); }
  static INLINE FileEntry entry(const uint8_t* file, int i) {
    return {file[2 + i] | (file[66 + i / 4] >> i % 4 * 2 & 3) << 8, file[34 + i]};
  }
};

struct Iq3Xxs : LeadingFactor {
  static constexpr Type kType = Type::IQ3_XXS;
  static constexpr Signed kSigned = Signed::kWeights;
  static constexpr float kUnit = 0.5f;
  static constexpr int kFileBytes = 98, kScaleColumns = 32, kScaleBits = 4, kLargestLevel = 31;

  static constexpr int level(int number, bool negative) {
    return (number == 7 ? 31 : 4 * number + 2) * (negative ? -1 : 1);
  }
  static INLINE int scale(const uint8_t* file, int i) { return file[69 + 4 * i] >> 4; }
  static INLINE FileEntry entry(const uint8_t* file, int i) {
    const int of_two = with_parity(load<uint32_t>(file + 66 + i / 8 * 4) >> i / 2 % 4 * 7);
    return {file[2 + i], of_two >> i % 2 * 4 & 15};
  }
};

struct Iq3S : LeadingFactor {
  static constexpr Type kType = Type::IQ3_S;
  static constexpr Signed kSigned = Signed::kWeights;
  static constexpr float kUnit = 1.0f;
  static constexpr int kFileBytes = 110, kScaleColumns = 32, kScaleBits = 4, kLargestLevel = 15;

  static constexpr int level(int number, bool negative) { return (2 * number + 1) * (negative ? -1 : 1); }
  static INLINE int scale(const uint8_t* file, int i) { return nibble_in(file + 106, i); }
  static INLINE FileEntry entry(const uint8_t* file, int i) {
    return {file[2 + i] | (file[66 + i / 8] >> i % 8 & 1) << 8, nibble_in(file + 74, i)};
  }
};

// TQ1_0's grid is every row of eight digits in base 3.
struct Tq1 {
  static constexpr Type kType = Type::TQ1_0;
  static constexpr Signed kSigned = Signed::kNothing;
  static constexpr float kUnit = 1.0f;
  static constexpr int kFileBytes = 54, kScaleColumns = 256, kScaleBits = 0, kLargestLevel = 1;

  static constexpr int level(int number, bool) { return number - 1; }
  static INLINE uint16_t factor(const uint8_t* file) { return load<uint16_t>(file + 52); }
  static INLINE int scale(const uint8_t*, int) { return 0; }

  // A byte is a fraction in base 3. Runs of 32, 16 and 4 bytes give all their first digits, then all their
  // second ones, and so on.
  static INLINE FileEntry entry(const uint8_t* file, int i) {
    constexpr uint64_t kPowers[] = {1, 3, 9, 27, 81}, kEachWord = 0x0001000100010001;
    int index = 0;
    for (int quad = 2 * i + 1; quad >= 2 * i; --quad) {
      const int first = quad < 40 ? quad % 8 : quad < 60 ? 8 + quad % 4 : 12;
      const int digit = quad < 40 ? quad / 8 : quad < 60 ? quad / 4 - 10 : quad - 60;
      // Four bytes are worked on at once, each in 16 bits: those of columns 0, 2, 1 and 3.
      const uint64_t bytes = load<uint32_t>(file + 4 * first);
      const uint64_t words = (bytes & 0x00FF00FF) | (bytes & 0xFF00FF00) << 24;
      const uint64_t digits = (words * kPowers[digit] & 0xFF * kEachWord) * 3 >> 8 & 3 * kEachWord;
      index = 81 * index + (digits * 0x0001'0009'0003'001B >> 48);
    }
    return {index};
  }
};

}  // namespace ISA
