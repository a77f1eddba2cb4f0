// Threads that spin briefly between ops and then sleep, so that an idle shard uses no CPU.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return size_; }

  // Calls task(index, thread) for each index below `count`. The caller works too, as thread 0.
  template <class Task>
  void for_each(int count, const Task& task) {
    run(count, &task, [](const void* erased, int index, int thread) {
      (*static_cast<const Task*>(erased))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int);

  void run(int count, const void* task, Call call);
  void drain(int thread);
  void work(int thread);

  // Only a thread that has claimed an index reads these, and the job cannot end before that one does.
  const void* task_ = nullptr;
  Call call_ = nullptr;
  int count_ = 0;

  const int size_;
  alignas(64) std::atomic<int> unclaimed_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint32_t> jobs_{0};
  std::atomic<bool> stopping_{false};
  std::vector<std::thread> workers_;
};
