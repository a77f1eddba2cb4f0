// Makes the ops on a residual of several streams.
#include "bindings/ops.h"

using namespace nb::literals;

namespace {

// Returns rows with `columns` values for each of the streams' tokens.
Input rows_for(const View& streams, const StridedRows& rows, int columns) {
  const Input input = input_of(rows, {});
  require(input.tokens == streams.tokens && input.columns == columns, "the rows do not match the streams");
  return input;
}

Op mixing_weights(const Kernels* kernels, StridedRows logits, int streams, Array<const float, 1> scales,
                  Array<const float, 1> bias, int iterations, float epsilon, Rows out) {
  const Input input = input_of(logits, {});
  require(streams > 0 && streams <= kMaxMixedStreams, "there are too many streams to mix");
  const bool whole = input.columns == (2 + streams) * streams;
  require(whole || input.columns == streams, "the logits do not match the streams");
  const char* mismatch = "the scales or the bias do not match the logits";
  const StreamMixing mixing = {streams, vector_of(scales, whole ? 3 : 1, mismatch),
                               vector_of(bias, input.columns, mismatch), iterations, epsilon};
  require_shape(out, input.tokens, input.columns);
  return {[=, to = out.data()](Workers& workers, const Batch&, int tokens) {
            kernels->mixing_weights(workers, leading(input, tokens), mixing, to);
          },
          input.tokens};
}

Op score_streams(const Kernels* kernels, ViewArgument x, NormArgument argument, Rows out) {
  const View streams = view_of(x, x);
  require(argument.has_value(), "there is no norm");
  const Norm query = norm_of(argument, streams.size, streams.size);
  require_shape(out, streams.tokens, streams.heads);
  return {[=, to = out.data()](Workers& workers, const Batch&, int tokens) {
            kernels->score_streams(workers, leading(streams, tokens), query, to);
          },
          streams.tokens};
}

Op gate_streams(const Kernels* kernels, ViewArgument x, ViewArgument others, NormArgument argument,
                Rows out) {
  const View streams = view_of(x, x), keys = view_of(others, x);
  require(argument.has_value(), "there is no norm");
  const size_t width = size_t(streams.heads) * streams.size;
  const Norm norm = norm_of(argument, width, width);
  require_shape(out, streams.tokens, streams.heads);
  return {[=, to = out.data()](Workers& workers, const Batch&, int tokens) {
            kernels->gate_streams(workers, leading(streams, tokens), keys, norm, to);
          },
          streams.tokens};
}

Op sum_streams(const Kernels* kernels, ViewArgument x, StridedRows factors, Rows out) {
  const View streams = view_of(x, x);
  const Input weights = rows_for(streams, factors, streams.heads);
  require_shape(out, streams.tokens, streams.size);
  return {[=, to = out.data()](Workers& workers, const Batch&, int tokens) {
            kernels->sum_streams(workers, leading(streams, tokens), weights, to);
          },
          streams.tokens};
}

Op update_streams(const Kernels* kernels, ViewArgument x, StridedRows added, StridedRows factors,
                  std::optional<StridedRows> matrices) {
  const View streams = view_of(x, x);
  require(streams.heads <= kMaxMixedStreams, "there are too many streams to mix");
  const Input output = rows_for(streams, added, streams.size),
              shares = rows_for(streams, factors, streams.heads);
  const Input mixing = matrices ? rows_for(streams, *matrices, streams.heads * streams.heads) : Input{};
  return {[=](Workers& workers, const Batch&, int tokens) {
            kernels->update_streams(workers, leading(streams, tokens), output, shares, mixing);
          },
          streams.tokens};
}

}  // namespace

void bind_stream_ops(nb::class_<Ops>& ops) {
  ops.def("mixing_weights", method(mixing_weights), shared("logits"), "streams"_a, "scales"_a, "bias"_a,
          "iterations"_a, "epsilon"_a, shared("out"))
      .def("score_streams", method(score_streams), shared("streams"), "query"_a, shared("out"))
      .def("gate_streams", method(gate_streams), shared("streams"), shared("keys"), "norm"_a, shared("out"))
      .def("sum_streams", method(sum_streams), shared("streams"), shared("weights"), shared("out"))
      .def("update_streams", method(update_streams), shared("streams"), shared("output"), shared("shares"),
           shared("mixing").none());
}
