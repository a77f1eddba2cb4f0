// The threads that run an op, and their scratch memory.
#pragma once

#include "runtime/mapped_memory.h"
#include "runtime/thread_pool.h"

struct Workers {
  explicit Workers(int threads) : pool(threads) {}
  ThreadPool pool;
  Scratch converted;     // a product's quantised input
  Scratch forms;         // where each form of that input is
  Scratch intermediate;  // attention's scores, or the experts' outputs
  Scratch groups;
  Scratch places;
};
