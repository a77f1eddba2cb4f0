// What each instruction set provides. The kernels are written once, over the few primitives that an
// isa_*.h defines, and compiled once for each.
//
// One answer: every output value is computed by one thread, in an order that depends only on the shapes
// of the weights and on absolute positions, never on which other rows share the call.
#pragma once

#include <cstddef>
#include <cstdint>

// A matrix's rows are padded to a multiple of this, so that it takes the same memory on any instruction set.
constexpr int kWidestPanel = 16;
constexpr int kPageTokens = 16;

// The numbers are GGUF's.
enum class Type : int {
  F32 = 0,
  F16 = 1,
  Q4_0 = 2,
  Q4_1 = 3,
  Q5_0 = 6,
  Q5_1 = 7,
  Q8_0 = 8,
  Q2_K = 10,
  Q3_K = 11,
  Q4_K = 12,
  Q5_K = 13,
  Q6_K = 14,
  IQ4_NL = 20,
  IQ4_XS = 23,
  BF16 = 30,
  MXFP4 = 39
};

// The numbers are those of layerline.models.registry.Activation.
enum class Activation : int { kSilu, kGelu, kClamped };

struct Matrix {
  Type type;
  int rows;
  int columns;
  uint8_t* panels;
};

struct Layout {
  size_t file_row_bytes;  // 0 if the type is unknown or the columns are not whole blocks
  size_t held_row_bytes;
};

struct Linear {
  Matrix matrix;
  const float* bias;  // or null
};

// An RMS norm, or none if `weights` is null.
struct Norm {
  const float* weights;
  int size;
  float epsilon;
};

// The rows to multiply, and the norm that they go through first.
struct Input {
  const float* values;
  int tokens;
  int columns;
  Norm norm;
};

struct Gating {
  Linear gate;
  Linear up;
  Activation activation;
};

// Each matrix and bias is those of all the experts, one after another.
struct Experts {
  int count;
  Gating gating;
  Linear down;
};

// [token][used]
struct Choices {
  int used;
  const int32_t* experts;
  const float* weights;
};

struct Span {
  int32_t row;  // of its first token in the batch
  int32_t length;
  int32_t position;    // of its first token in its sequence
  int32_t first_page;  // where its pages start in the batch's list
};

struct Batch {
  const Span* spans;
  int span_count;
  const int32_t* pages;
};

// The keys or the values of a layer.
struct KvPart {
  Type type;
  int size;
  size_t row_bytes;
  size_t offset;  // in a head's share of a page
};

// [page][head]{keys, values}; kv_layout.h has the order within them.
struct Cache {
  uint8_t* memory;
  int heads;
  size_t head_bytes;
  KvPart keys;
  KvPart values;
  bool latent;  // a value is the start of its key, and has no bytes of its own
};

// A row is a token's queries, its keys and, unless the cache is latent, its values.
struct Heads {
  float* rows;
  int tokens;
  size_t width;
  int queries;
};

struct Rotation {
  const float* turns;  // [token][pair]{cosine, sine}
  int first;
  int size;
  bool halves;  // a pair is half of `size` apart, not neighbours
  Norm query_norm;
  Norm key_norm;
};

struct Scoring {
  float scale;
  int window;          // or 0
  float cap;           // or 0
  const float* sinks;  // for each query head, or null
};

struct Workers;

struct Kernels {
  Layout (*layout)(Type, int columns);
  void (*repack)(const Matrix&, int first_row, int rows, const uint8_t* file_rows);
  void (*read_row)(const Matrix&, int row, float* out);
  // The results side by side in `out`, or added to it.
  void (*project)(Workers&, const Input&, const Linear*, int count, float* out, bool add);
  // Row i of the input meets matrix i % heads of the stack.
  void (*project_heads)(Workers&, const Input&, const Matrix& stack, int heads, float* out);
  void (*gate)(Workers&, const Input&, const Gating&, float* out);
  // `out` may be the input's own values.
  void (*add_experts)(Workers&, const Input&, const Experts&, const Choices&, float* out);
  void (*add_normalised)(const Input&, float* out);
  void (*soft_cap)(Workers&, float* values, size_t count, float cap);
  void (*rotate_and_store)(Workers&, const Heads&, const Cache&, const Batch&, const Rotation&);
  void (*attend)(Workers&, const Heads&, const Cache&, const Batch&, const Scoring&, float* out);
  // The sum of the 32-bit words. Each thread prefetches one stream, or leaves several to the processor.
  uint32_t (*read_memory)(Workers&, const uint8_t* memory, size_t bytes, bool in_streams);
  // Returns how many products of bytes it made.
  uint64_t (*multiply_in_registers)(Workers&, int rounds);
};

namespace portable {
extern const Kernels kKernels;
}

namespace avx2 {
extern const Kernels kKernels;
}

namespace avx512 {
extern const Kernels kKernels;
}

namespace neon {
extern const Kernels kKernels;
}
