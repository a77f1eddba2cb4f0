#include "thread_pool.h"

#include <chrono>

namespace {

// Longer than Python takes between two ops, and shorter than a step's trip round the ring.
constexpr auto kSpin = std::chrono::microseconds(150);

// Waits until `done(value)` holds.
template <class Value, class Done>
void await(const std::atomic<Value>& watched, Done done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  for (Value value; !done(value = watched.load());) {
    if (std::chrono::steady_clock::now() > deadline) watched.wait(value);
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) : size_(threads) {
  for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++jobs_;
  jobs_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void ThreadPool::run(int count, const void* task, Call call) {
  if (count == 1 || workers_.empty()) {
    for (int index = 0; index < count; ++index) call(task, index, 0);
    return;
  }
  task_ = task;
  call_ = call;
  count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  ++jobs_;
  jobs_.notify_all();
  drain(0);
  // For the tasks, not the workers: one that the kernel has not yet woken delays nothing.
  await(unfinished_, [](int left) { return left == 0; });
}

void ThreadPool::drain(int thread) {
  for (int left = unclaimed_.load(); left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    call_(task_, count_ - left, thread);
    if (--unfinished_ == 0) unfinished_.notify_one();
    left = unclaimed_.load();
  }
}

void ThreadPool::work(int thread) {
  for (uint32_t seen = 0;;) {
    await(jobs_, [seen](uint32_t jobs) { return jobs != seen; });
    seen = jobs_.load();
    if (stopping_) return;
    drain(thread);
  }
}
