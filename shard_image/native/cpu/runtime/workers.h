// The threads that run an op, and their scratch memory.
#pragma once

#include "runtime/mapped_memory.h"
#include "runtime/thread_pool.h"

struct Workers {
  explicit Workers(int threads) : pool(threads) {}
  ThreadPool pool;
  Scratch converted;     // a product's input
  Scratch intermediate;  // attention's scores, or what experts yield
  Scratch groups;
  Scratch places;
};
