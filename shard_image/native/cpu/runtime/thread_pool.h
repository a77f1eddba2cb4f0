// A pool of threads that spin briefly between ops and then sleep, so that an idle shard uses no CPU.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // Returns how many threads are in use.
  int size() const { return in_use_; }
  // Makes later calls run on the first `threads` threads. The others are not woken.
  void use(int threads) { in_use_ = threads < started_ ? threads : started_; }

  // Calls task(index, thread) for each index below `count`. The caller works too, as thread 0. Each thread
  // goes up through a run of neighbouring indices, and then takes what the others have left, from the end.
  template <class Task>
  void for_each(int count, const Task& task) {
    run(count, &task, [](const void* erased, int index, int thread) {
      (*static_cast<const Task*>(erased))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int);

  struct alignas(8) Indices {
    int first;
    int end;
  };

  // This holds all that a thread needs to start, in one cache line. It is aligned to two lines, because
  // processors fetch them in pairs.
  struct alignas(128) Share {
    std::atomic<Indices> unclaimed{};
    std::atomic<int> asleep{0};
    // Only a thread that has claimed an index reads these, and the job cannot end before that thread reports.
    const void* task = nullptr;
    Call call = nullptr;
    int sharers = 0;
  };

  void run(int count, const void* task, Call call);
  int drain(int thread);
  void work(int thread);
  void stop();

  const int started_;
  int in_use_;
  std::vector<std::thread> workers_;
  alignas(128) std::vector<Share> shares_;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
};
