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
// A slot of recurrent state has room for the inputs of this many draft tokens.
constexpr int kMaxPendingTokens = 7;
constexpr int kMaxConvWidth = 16;
constexpr int kMaxMixedStreams = 8;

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
  IQ2_XXS = 16,
  IQ2_XS = 17,
  IQ3_XXS = 18,
  IQ1_S = 19,
  IQ4_NL = 20,
  IQ3_S = 21,
  IQ2_S = 22,
  IQ4_XS = 23,
  IQ1_M = 29,
  BF16 = 30,
  TQ1_0 = 34,
  TQ2_0 = 35,
  MXFP4 = 39,
  NVFP4 = 40,
  Q1_0 = 41,
  Q2_0 = 42,
  F8_E4M3 = 43
};

// These three have the numbers of their namesakes in layerline.models.features.
enum class Activation : int { kSilu, kGelu, kClamped, kReluSquared, kClampedSilu, kSitu };
enum class Gating : int { kIdentity, kSigmoid, kSilu, kGelu };
enum class StateRule : int { kDelta, kChannelDelta, kMamba2 };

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
  const float* bias;    // null if there is none
  const float* scales;  // a factor for the products of each matrix in the stack, or null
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
  ptrdiff_t stride;  // the values from one row to the next
  Norm norm;
};

// A view of activations as [token][head][dimension].
struct View {
  float* values;
  int tokens;
  int heads;
  int size;
  // Along an axis whose stride is 0, one value stands for all.
  ptrdiff_t token_stride;
  ptrdiff_t head_stride;
  ptrdiff_t value_stride;  // 0 or 1
};

// The first half of an MLP, which computes activation(gate(x), up(x)).
struct GateUp {
  Linear gate;  // not used by kReluSquared
  Linear up;
  Activation activation;
  float gate_limit = 0.0f;  // These two are for the activations that take limits.
  float up_limit = 0.0f;
};

// The MLPs of a mixture of experts. Each matrix and bias holds those of all the experts, one after another.
struct Experts {
  int count;
  GateUp gate_up;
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

// Where a chunk finds and leaves its recurrent state.
struct StateSlots {
  int32_t source;  // -1 to start from zeros
  int32_t target;
  int32_t applied;  // how many of the source's pending tokens come before the chunk's own
  int32_t pending;  // how many of the chunk's last tokens stay out of the target's state
};

// The fields are those of layerline_shard.backends.batch.Batch.
struct Batch {
  const SequenceChunk* chunks;
  int chunk_count;
  const int32_t* pages;
  const int32_t* window_pages;  // the same as `pages` if windows have no pool of their own
  const StateSlots* states;     // one for each chunk, or null
  const int64_t* tokens;        // one for each row, or null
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
  bool latent;    // a value is the start of its key, and has no bytes of its own
  bool windowed;  // its page tables are the batch's `window_pages`
  int ratio = 1;  // how many tokens a row stands for, which is 1 unless the cache is latent
  int page_rows = kPageTokens;
};

// A row is a token's queries and then, if they are to be stored, its keys and any values.
struct Heads {
  float* rows;
  int tokens;
  ptrdiff_t stride;
  int queries;
  int size;  // of a query or a key
};

// RoPE over `size` dimensions of each head from `first` on, and the norms that come before it.
struct Rotation {
  const float* cos_sin;  // [token][pair]{cosine, sine}
  int first;
  int size;     // 0 if nothing rotates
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

// The next three structs have the fields of the classes in layerline_shard/backends/sparse.py.
struct Pooling {
  int ratio;
  int size;  // of the result
  bool gated;
  bool overlap;
  const float* bias;  // null if there is none
};

struct Selection {
  View blocks;  // [token][list][budget], or null values to select every row
  int block;
  bool tail;
};

// An indexer's inputs, and its `Ranking`.
struct Indexer {
  View queries;
  Input weights;  // null values if they are all 1
  bool rectified;
  int block;
  int pinned;
  Selection within;
};

// One layer's slots of recurrent state, which layerline.models.features.StateShape describes.
struct StateCache {
  float* memory;
  StateRule rule;
  int heads;
  int key_heads;
  int key_size;
  int value_size;
  int conv_width;
  // A row of the history has these three parts.
  int conv_channels;
  int decay_width;
  int beta_width;
  size_t slot_values;
};

// The fields are those of layerline_shard.backends.interface.Recurrence.
struct Recurrence {
  const float* conv;
  const float* conv_bias;  // null if there is none
  const float* decay_bias;
  const float* decay_rate;
  const float* skip;  // only for Mamba-2
  float epsilon;
  bool tiled;
  float decay_floor = 0.0f;
};

// The inputs of a recurrence. Mamba-2 has no `beta`.
struct RecurrentInputs {
  Input channels;
  Input decay;
  Input beta;
};

// The fields are those of layerline_shard.backends.interface.StreamMixing.
struct StreamMixing {
  int streams;
  const float* scales;
  const float* bias;
  int iterations;
  float epsilon;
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
  void (*gate)(Workers&, const Input&, const GateUp&, float* out);
  // `out` may be the input's own values.
  void (*add_experts)(Workers&, const Input&, const Experts&, const Choices&, float* out);
  void (*add_normalised)(Workers&, const Input&, float* out);
  void (*soft_cap)(Workers&, float* values, size_t count, float cap);
  void (*copy)(Workers&, const View& source, const View& target);
  // The norm's size says whether it has weights for one head or for all.
  void (*normalize)(Workers&, const View& x, const Norm&, const View& out);
  void (*multiply)(Workers&, const View& x, const View& factors, Gating);
  void (*add)(Workers&, const View& x, const View& addend);
  void (*mixing_weights)(Workers&, const Input& logits, const StreamMixing&, float* out);
  void (*score_streams)(Workers&, const View& streams, const Norm& query, float* out);
  void (*gate_streams)(Workers&, const View& streams, const View& keys, const Norm&, float* out);
  void (*sum_streams)(Workers&, const View& streams, const Input& weights, float* out);
  // The values of `mixing` may be null.
  void (*update_streams)(Workers&, const View& streams, const Input& output, const Input& shares,
                         const Input& mixing);
  // The cache is null if the rows have only queries.
  void (*rotate_and_store)(Workers&, const Heads&, const Cache*, const Batch&, const Rotation&);
  void (*attend)(Workers&, const Heads&, const Cache&, const Batch&, const Scoring&, float* out);
  void (*rotate)(Workers&, const View& x, const float* cos_sin, bool halves, bool inverse);
  void (*layer_norm)(Workers&, const View& x, const Norm&, const float* bias);
  void (*store_rows)(Workers&, const Input&, const Cache&, const Batch&);
  void (*pool)(Workers&, int tokens, const Cache& recent, const Batch&, const Pooling&, float* out);
  void (*add_convolution)(Workers&, int tokens, const Cache& recent, const Batch&, const Input& taps,
                          int dilation, float* x);
  void (*select)(Workers&, const Indexer&, const Cache& keys, const Batch&, const View& out);
  // `recent` is null if there is no window.
  void (*attend_sparse)(Workers&, const Heads&, const Cache&, const Cache* recent, const Batch&,
                        const Scoring&, const Selection&, float* out);
  void (*recur)(Workers&, const RecurrentInputs&, const StateCache&, const Batch&, const Recurrence&,
                float* out);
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
