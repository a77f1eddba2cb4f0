// The primitives of the instruction set being compiled, and the kernels' names in its namespace, ISA.
#pragma once

#include "kernels.h"
#include ISA_HEADER

namespace ISA {

Layout layout(Type, int columns);
void repack(const Matrix&, int first_row, int rows, const uint8_t* file_rows);
void read_row(const Matrix&, int row, float* out);
void project(Workers&, const Input&, const Linear*, int count, float* out, bool add);
void project_heads(Workers&, const Input&, const Matrix& stack, int heads, float* out);
void gate(Workers&, const Input&, const GateUp&, float* out);
void add_experts(Workers&, const Input&, const Experts&, const Choices&, float* out);
void add_normalised(Workers&, const Input&, float* out);
void soft_cap(Workers&, float* values, size_t count, float cap);
void copy(Workers&, const View& source, const View& target);
void normalize(Workers&, const View& x, const Norm&, const View& out);
void multiply(Workers&, const View& x, const View& factors, Gating);
void add(Workers&, const View& x, const View& addend);
void mixing_weights(Workers&, const Input& logits, const StreamMixing&, float* out);
void score_streams(Workers&, const View& streams, const Norm& query, float* out);
void gate_streams(Workers&, const View& streams, const View& keys, const Norm&, float* out);
void sum_streams(Workers&, const View& streams, const Input& weights, float* out);
void update_streams(Workers&, const View& streams, const Input& output, const Input& shares,
                    const Input& mixing);
void rotate_and_store(Workers&, const Heads&, const Cache*, const Batch&, const Rotation&);
void attend(Workers&, const Heads&, const Cache&, const Batch&, const Scoring&, float* out);
void rotate(Workers&, const View& x, const float* cos_sin, bool halves, bool inverse);
void layer_norm(Workers&, const View& x, const Norm&, const float* bias);
void store_rows(Workers&, const Input&, const Cache&, const Batch&);
void pool(Workers&, int tokens, const Cache& recent, const Batch&, const Pooling&, float* out);
void add_convolution(Workers&, int tokens, const Cache& recent, const Batch&, const Input& taps, int dilation,
                     float* x);
void select(Workers&, const Indexer&, const Cache& keys, const Batch&, const View& out);
void attend_sparse(Workers&, const Heads&, const Cache&, const Cache* recent, const Batch&, const Scoring&,
                   const Selection&, float* out);
void recur(Workers&, const RecurrentInputs&, const StateCache&, const Batch&, const Recurrence&, float* out);
uint32_t read_memory(Workers&, const uint8_t* memory, size_t bytes, bool in_streams);
uint64_t multiply_in_registers(Workers&, int rounds);

}  // namespace ISA
