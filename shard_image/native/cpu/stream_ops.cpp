// The ops on a residual of several streams, which are the heads of a view.
#include "isa/elementwise.h"
#include "runtime/workers.h"

namespace ISA {
namespace {

// A task takes so many of one token's dimensions, through all the streams.
constexpr int kTaskDimensions = 4096;

// Calls visit(token, first dimension, end) for each task.
template <class Visit>
void each_span(Workers& workers, const View& streams, Visit visit) {
  const int spans = blocks_for(streams.size, kTaskDimensions);
  workers.pool.for_each(streams.tokens * spans, [&](int task, int) {
    const int first = task % spans * kTaskDimensions;
    visit(task / spans, first, at_most(first + kTaskDimensions, streams.size));
  });
}

INLINE float* stream_of(const View& streams, int token, int stream) {
  return streams.values + token * streams.token_stride + stream * streams.head_stride;
}

// Replaces the values with their softmax.
void softmax(float* values, int count) {
  float largest = values[0], total = 0.0f;
  for (int i = 1; i < count; ++i) largest = values[i] > largest ? values[i] : largest;
  for (int i = 0; i < count; ++i) total += values[i] = exponential(splat(values[i] - largest))[0];
  for (int i = 0; i < count; ++i) values[i] /= total;
}

// Divides each line of a square matrix by its sum. A line's values are `along` apart, and lines `across`.
INLINE void divide_by_sums(float* matrix, int size, int along, int across, float epsilon) {
  for (int line = 0; line < size; ++line, matrix += across) {
    float total = 0.0f;
    for (int i = 0; i < size; ++i) total += matrix[i * along];
    const float inverse = 1.0f / (total + epsilon);
    for (int i = 0; i < size; ++i) matrix[i * along] *= inverse;
  }
}

void make_doubly_stochastic(float* matrix, const StreamMixing& mixing) {
  const int size = mixing.streams;
  for (int row = 0; row < size; ++row) softmax(matrix + row * size, size);
  for (int i = 0; i < size * size; ++i) matrix[i] += mixing.epsilon;
  for (int iteration = 0; iteration < mixing.iterations; ++iteration) {
    if (iteration) divide_by_sums(matrix, size, 1, size, mixing.epsilon);
    divide_by_sums(matrix, size, size, 1, mixing.epsilon);
  }
}

}  // namespace

void mixing_weights(Workers& workers, const Input& logits, const StreamMixing& mixing, float* out) {
  const int count = mixing.streams, width = logits.columns;
  workers.pool.for_each(logits.tokens, [&](int token, int) {
    float* weights = out + size_t(token) * width;
    for (int i = 0; i < width; ++i) {
      const int kind = at_most(i / count, 2);
      const float x = logits.values[token * logits.stride + i] * mixing.scales[kind] + mixing.bias[i];
      const float gate = sigmoid(splat(x))[0];
      weights[i] = kind == 0 ? gate + mixing.epsilon : kind == 1 ? 2.0f * gate : x;
    }
    if (width > count) make_doubly_stochastic(weights + 2 * count, mixing);
  });
}

void score_streams(Workers& workers, const View& streams, const Norm& query, float* out) {
  workers.pool.for_each(streams.tokens, [&](int token, int) {
    float* scores = out + size_t(token) * streams.heads;
    for (int stream = 0; stream < streams.heads; ++stream) {
      const float* x = stream_of(streams, token, stream);
      Floats products = {};
      for (int d = 0; d < query.size; d += kLanes) {
        products = multiply_add(load_some(x + d, query.size - d),
                                load_some(query.weights + d, query.size - d), products);
      }
      scores[stream] = sum_of(products) * inverse_rms(query, x);
    }
    softmax(scores, streams.heads);
  });
}

void gate_streams(Workers& workers, const View& streams, const View& keys, const Norm& norm, float* out) {
  const int size = streams.size;
  const Norm of_one = {norm.weights, size, norm.epsilon};
  workers.pool.for_each(streams.tokens, [&](int token, int) {
    for (int stream = 0; stream < streams.heads; ++stream) {
      const float *x = stream_of(streams, token, stream), *key = stream_of(keys, token, stream);
      const float* weights = norm.weights + size_t(stream) * size;
      Floats products = {};
      for (int d = 0; d < size; d += kLanes) {
        products = multiply_add(load_some(x + d, size - d) * load_some(weights + d, size - d),
                                load_some(key + d, size - d), products);
      }
      const float score = sum_of(products) * inverse_rms(of_one, x) * inverse_rms(of_one, key);
      const float magnitude = __builtin_fabsf(score) < 1e-6f ? 1e-6f : __builtin_fabsf(score);
      out[size_t(token) * streams.heads + stream] =
          sigmoid(splat(__builtin_copysignf(__builtin_sqrtf(magnitude), score)))[0];
    }
  });
}

void sum_streams(Workers& workers, const View& streams, const Input& weights, float* out) {
  each_span(workers, streams, [&](int token, int first, int end) {
    const float* own = weights.values + token * weights.stride;
    for (int d = first; d < end; d += kLanes) {
      Floats sum = {};
      for (int stream = 0; stream < streams.heads; ++stream)
        sum =
            multiply_add(load_some(stream_of(streams, token, stream) + d, end - d), splat(own[stream]), sum);
      store_some(out + size_t(token) * streams.size + d, sum, end - d);
    }
  });
}

void update_streams(Workers& workers, const View& streams, const Input& output, const Input& shares,
                    const Input& mixing) {
  const int count = streams.heads;
  each_span(workers, streams, [&](int token, int first, int end) {
    const float* share = shares.values + token * shares.stride;
    const float* matrix = mixing.values ? mixing.values + token * mixing.stride : nullptr;
    for (int d = first; d < end; d += kLanes) {
      const Floats added = load_some(output.values + token * output.stride + d, end - d);
      Floats old[kMaxMixedStreams];
      for (int i = 0; i < count; ++i) old[i] = load_some(stream_of(streams, token, i) + d, end - d);
      for (int j = 0; j < count; ++j) {
        Floats sum = matrix ? Floats{} : old[j];
        for (int i = 0; matrix && i < count; ++i)
          sum = multiply_add(old[i], splat(matrix[i * count + j]), sum);
        store_some(stream_of(streams, token, j) + d, multiply_add(added, splat(share[j]), sum), end - d);
      }
    }
  });
}

}  // namespace ISA
