// The kernels that each instruction set provides, and their arguments. The kernels are written once, over the
// few primitives that an isa_*.h defines, and are compiled once for each instruction set.
//
// They are deterministic. Every output value is computed by one thread, in an order that depends only on the
// shapes of the weights and on absolute positions, and never on which other rows share the call.
#pragma once

#include <cstddef>
#include <cstdint>

// A matrix's rows are padded to a multiple of this, so that it takes the same memory on any instruction set.
constexpr int kWidestPanel = 16;
constexpr int kPageTokens = 16;

// The tensor types, with GGUF's numbers.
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

// The MLP's activations, with the numbers of layerline.models.features.Activation.
enum class Activation : int { kSilu, kGelu, kClamped };

// A weight matrix, repacked into one instruction set's panels.
struct Matrix {
  Type type;
  int rows;
  int columns;
  uint8_t* panels;
};

// The size of a matrix's row, in the file and once repacked.
struct Layout {
  size_t file_row_bytes;  // 0 if the type is unknown or the columns are not whole blocks
  size_t held_row_bytes;
};

struct Linear {
  Matrix matrix;
  const float* bias;  // null if there is none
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

// The first half of a gated MLP, which computes activation(gate(x), up(x)).
struct Gating {
  Linear gate;
  Linear up;
  Activation activation;
};

// The MLPs of a mixture of experts. Each matrix and bias holds those of all the experts, one after another.
struct Experts {
  int count;
  Gating gating;
  Linear down;
};

// The experts that each token uses, and their weights. Both arrays are [token][used].
struct Choices {
  int used;
  const int32_t* experts;
  const float* weights;
};

// Consecutive tokens of one sequence in a batch.
struct SequenceChunk {
  int32_t row;  // its first token's row in the batch
  int32_t length;
  int32_t position;    // its first token's position in the sequence
  int32_t first_page;  // where its pages start in the batch's list
};

struct Batch {
  const SequenceChunk* chunks;
  int chunk_count;
  const int32_t* pages;
};

// Describes the keys or the values of a layer.
struct KvPart {
  Type type;
  int size;
  size_t row_bytes;
  size_t offset;  // where they start in a head's share of a page
};

// One layer's KV pages, as [page][head]{keys, values}. attention/kv_layout.h has the order within those.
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

// RoPE over `size` dimensions of each head from `first` on, and the norms that come before it.
struct Rotation {
  const float* cos_sin;  // [token][pair]{cosine, sine}
  int first;
  int size;
  bool halves;  // if set, a pair is `size` / 2 apart, and otherwise it is two neighbours
  Norm query_norm;
  Norm key_norm;
};

// Says how attention turns the products of queries and keys into scores.
struct Scoring {
  float scale;
  int window;          // 0 if there is no sliding window
  float cap;           // 0 if scores are not soft-capped
  const float* sinks;  // one for each query head, or null
};

struct Workers;

// One instruction set's kernels. `Backend` in layerline_shard/backends/interface.py describes the ops.
struct Kernels {
  Layout (*layout)(Type, int columns);
  void (*repack)(const Matrix&, int first_row, int rows, const uint8_t* file_rows);
  void (*read_row)(const Matrix&, int row, float* out);
  // Writes the products side by side to `out`, or adds them to it.
  void (*project)(Workers&, const Input&, const Linear*, int count, float* out, bool add);
  // Multiplies row i of the input by matrix i % heads of the stack.
  void (*project_heads)(Workers&, const Input&, const Matrix& stack, int heads, float* out);
  void (*gate)(Workers&, const Input&, const Gating&, float* out);
  // `out` may be the input's own values.
  void (*add_experts)(Workers&, const Input&, const Experts&, const Choices&, float* out);
  void (*add_normalised)(const Input&, float* out);
  void (*soft_cap)(Workers&, float* values, size_t count, float cap);
  void (*rotate_and_store)(Workers&, const Heads&, const Cache&, const Batch&, const Rotation&);
  void (*attend)(Workers&, const Heads&, const Cache&, const Batch&, const Scoring&, float* out);
  // Returns the sum of the 32-bit words. Each thread either prefetches one stream itself, or with
  // `in_streams` reads several and leaves the prefetching to the processor.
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
