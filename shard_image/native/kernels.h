// What each instruction set provides. The kernels are written once, in the .inl files, over the few
// primitives that an isa_*.cpp defines, and compiled once for each.
//
// One answer: every output value is computed by one thread, in an order that depends only on the shapes
// of the weights and on absolute positions, never on which other rows share the call.
#pragma once

#include <cstddef>
#include <cstdint>

#include "thread_pool.h"

// Rows are interleaved in panels, so that each row owns one lane of a vector.
constexpr int kPanelRows = 8;
constexpr int kPageTokens = 16;
constexpr int kAttentionRows = 6;

// The numbers are GGUF's.
enum class Type : int {
  F32 = 0,
  F16 = 1,
  Q4_0 = 2,
  Q5_0 = 6,
  Q5_1 = 7,
  Q8_0 = 8,
  Q4_K = 12,
  Q5_K = 13,
  Q6_K = 14,
  BF16 = 30
};

struct Matrix {
  Type type;
  int rows;
  int columns;
  uint8_t* panels;
};

struct Layout {
  size_t file_row_bytes;  // 0 if the type is unknown or the columns are not whole blocks
  size_t panel_bytes;
};

// The rows to multiply, RMS-normalised first if `norm` is set.
struct Input {
  const float* values;
  int tokens;
  int columns;
  const float* norm;
  float epsilon;
};

struct Span {
  int32_t row;  // of its first token in the batch
  int32_t length;
  int32_t position;    // of its first token in its sequence
  int32_t first_page;  // where its pages start in the batch's list
};

struct Attention {
  float* qkv;  // [token][queries, keys, values]
  int heads;
  int kv_heads;
  int head_size;
  uint16_t* cache;  // float16 [page][kv head]{keys [dimension][slot], values [slot][dimension]}
  const Span* spans;
  int span_count;
  const int32_t* pages;
};

// Grows and is reused, so that a step takes no page faults.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch();
  uint8_t* reserve(size_t bytes);

 private:
  uint8_t* data_ = nullptr;
  size_t size_ = 0;
};

struct Workers {
  explicit Workers(int threads) : pool(threads) {}
  ThreadPool pool;
  Scratch shared;
  Scratch per_thread;
};

struct Kernels {
  const char* name;
  Layout (*layout)(Type, int columns);
  void (*repack)(const Matrix&, int first_row, int rows, const uint8_t* file_rows);
  void (*read_row)(const Matrix&, int row, float* out);
  // The matrices' results side by side in `out`, or added to it.
  void (*project)(Workers&, const Input&, const Matrix*, int count, float* out, bool add);
  void (*gate)(Workers&, const Input&, const Matrix& gate, const Matrix& up, float* out);
  void (*rotate_and_store)(Workers&, const Attention&, const float* turns);
  void (*attend)(Workers&, const Attention&, float scale, float* out);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
