// Ops are checked once, when they are made. A program of them then runs any number of times with no Python
// in between, each time over another batch.
#pragma once

#include <cfloat>
#include <chrono>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "bindings/argument_checks.h"
#include "runtime/workers.h"

struct Op {
  // `tokens` is how many of the rows that it was made for are in use.
  using Run = std::function<void(Workers&, const Batch&, int tokens)>;

  Run run;
  int tokens;  // the rows of its arrays
  bool reads_batch = false;
  size_t pool_pages = SIZE_MAX;     // of the cache that it touches
  std::shared_ptr<void> arguments;  // which `run` points into
};

// The body turns the given bytes into the rows of `x`, and the ending goes on from those.
class Program {
 public:
  // How many seconds the body took, and which rows it left not finite.
  using Report = std::pair<double, std::vector<int>>;

  Program(Array<uint8_t, 2> given, std::vector<Op> body, Array<const float, 2> x, std::vector<Op> ending)
      : given_(given), x_(x), body_(std::move(body)), ending_(std::move(ending)) {
    tokens_ = std::min({given.shape(0), x.shape(0), kMaxSide});
    for (const auto* ops : {&body_, &ending_}) {
      for (const Op& op : *ops) {
        tokens_ = std::min(tokens_, size_t(op.tokens));
        pool_pages_ = std::min(pool_pages_, op.pool_pages);
      }
    }
  }

  // Over as many leading rows as the batch has.
  Report run(Workers& workers, std::string_view given, const BatchArgument& argument) const {
    const auto started = std::chrono::steady_clock::now();
    const Batch batch = batch_of(argument, pool_pages_);
    const size_t tokens = tokens_in(batch);
    require(tokens <= tokens_, "the batch has more rows than the program");
    require(given.size() == tokens * given_.shape(1), "the tokens or activations do not match the spans");
    std::memcpy(given_.data(), given.data(), given.size());
    for (const Op& op : body_) op.run(workers, batch, int(tokens));
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - started;
    Report report = {took.count(), broken_rows(int(tokens))};
    for (const Op& op : ending_) op.run(workers, batch, int(tokens));
    return report;
  }

 private:
  std::vector<int> broken_rows(int tokens) const {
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

  Array<uint8_t, 2> given_;
  Array<const float, 2> x_;
  std::vector<Op> body_, ending_;
  size_t tokens_;
  size_t pool_pages_ = SIZE_MAX;
};

// Over all of its rows.
inline void run_alone(const Op& op, Workers& workers, const std::optional<BatchArgument>& argument) {
  const Batch batch = argument ? batch_of(*argument, op.pool_pages) : Batch{};
  require(!op.reads_batch || tokens_in(batch) == size_t(op.tokens), "the spans do not cover the rows");
  op.run(workers, batch, op.tokens);
}
