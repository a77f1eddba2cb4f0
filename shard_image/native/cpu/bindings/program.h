// Ops are checked once, when they are made. A program of them then runs any number of times, each time on
// another batch, with no Python between its ops.
#pragma once

#include <cfloat>
#include <chrono>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "bindings/batch_checks.h"
#include "runtime/workers.h"

// A kernel call whose arguments have been checked and bound.
struct Op {
  // `tokens` says how many of the op's rows are in use.
  using Run = std::function<void(Workers&, const Batch&, int tokens)>;

  Run run;
  int tokens;  // how many rows its arrays have
  BatchNeeds needs;
  std::shared_ptr<void> arguments;  // keeps alive what `run` points into
};

// A recorded forward pass. The body turns the input bytes into the rows of `x`, and the ending turns those
// into the output.
class Program {
 public:
  // A report has the seconds that the body took, and the rows that it left not finite.
  using Report = std::pair<double, std::vector<int>>;

  Program(Array<uint8_t, 2> inputs, std::vector<Op> body, Array<const float, 2> x, std::vector<Op> ending)
      : inputs_(inputs), x_(x), body_(std::move(body)), ending_(std::move(ending)) {
    tokens_ = std::min({inputs.shape(0), x.shape(0), kMaxSide});
    for (const auto* ops : {&body_, &ending_}) {
      for (const Op& op : *ops) {
        tokens_ = std::min(tokens_, size_t(op.tokens));
        needs_.include(op.needs);
      }
    }
  }

  // Runs the ops on as many leading rows as the batch has.
  Report run(Workers& workers, std::string_view inputs, const BatchArgument& argument) const {
    const auto started = std::chrono::steady_clock::now();
    const Batch batch = batch_of(argument, needs_);
    const size_t tokens = tokens_in(batch);
    require(tokens <= tokens_, "the batch has more rows than the program");
    require(inputs.size() == tokens * inputs_.shape(1), "the tokens or activations do not match the chunks");
    std::memcpy(inputs_.data(), inputs.data(), inputs.size());
    for (const Op& op : body_) op.run(workers, batch, int(tokens));
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - started;
    Report report = {took.count(), non_finite_rows(int(tokens))};
    for (const Op& op : ending_) op.run(workers, batch, int(tokens));
    return report;
  }

 private:
  std::vector<int> non_finite_rows(int tokens) const {
    std::vector<int> rows;
    const size_t columns = x_.shape(1);
    for (int token = 0; token < tokens; ++token) {
      const float* row = x_.data() + token * columns;
      int broken = 0;
      for (size_t column = 0; column < columns; ++column) broken |= !(std::abs(row[column]) <= FLT_MAX);
      if (broken) rows.push_back(token);
    }
    return rows;
  }

  Array<uint8_t, 2> inputs_;
  Array<const float, 2> x_;
  std::vector<Op> body_, ending_;
  size_t tokens_;
  BatchNeeds needs_;
};

// Runs one op on all of its rows.
inline void run_alone(const Op& op, Workers& workers, const std::optional<BatchArgument>& argument) {
  const Batch batch = argument ? batch_of(*argument, op.needs) : Batch{};
  require(!op.needs.chunks || tokens_in(batch) == size_t(op.tokens), "the chunks do not cover the rows");
  op.run(workers, batch, op.tokens);
}
