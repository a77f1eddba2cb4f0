#include "runtime/thread_pool.h"

#include <algorithm>
#include <chrono>

namespace {

// This is longer than Python takes between two ops, and shorter than a step's trip through the pipeline.
constexpr auto kSpin = std::chrono::microseconds(150);
constexpr int kPausesPerRound = 64;

void pause_briefly() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` does nothing on most cores
#endif
}

// Spins until `done`, and returns false if the time runs out. It calls `between_rounds` every few
// microseconds.
template <class Done, class Between>
bool spin_until(Done done, Between between_rounds) {
  if (done()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < kPausesPerRound; ++i) {
      pause_briefly();
      if (done()) return true;
    }
    between_rounds();
  } while (std::chrono::steady_clock::now() < deadline);
  return done();
}

void wake(std::atomic<int>& asleep) {
  if (asleep.load() && asleep.exchange(0)) asleep.notify_one();
}

}  // namespace

ThreadPool::ThreadPool(int threads) : started_(threads), in_use_(threads), shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
  } catch (...) {
    stop();  // a container may limit its threads
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  for (Share& share : shares_) wake(share.asleep);
  for (auto& worker : workers_) worker.join();
}

void ThreadPool::run(int count, const void* task, Call call) {
  const int sharers = std::min(count, in_use_);
  if (sharers <= 1) {
    for (int index = 0; index < count; ++index) call(task, index, 0);
    return;
  }
  unfinished_.store(count, std::memory_order_relaxed);
  // The boundaries are rounded up, because the caller starts soonest and so should get the most.
  const auto start = [&](int64_t thread) { return int((thread * count + sharers - 1) / sharers); };
  for (int thread = 0; thread < sharers; ++thread) {
    Share& share = shares_[thread];
    share.task = task;
    share.call = call;
    share.sharers = sharers;
    share.unclaimed.store({start(thread), start(thread + 1)}, std::memory_order_release);
  }
  // A worker on its way to sleep either sees its indices or is seen here.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (int thread = 1; thread < sharers; ++thread) wake(shares_[thread].asleep);

  // The wait is for tasks, not for workers: one that the kernel has not yet woken delays nothing. It does not
  // yield, which could hand another process a whole time slice for the sake of a few microseconds.
  const int done = drain(0);
  if (done == count || unfinished_.fetch_sub(done) == done) return;
  if (spin_until([&] { return unfinished_.load() == 0; }, [] {})) return;
  for (int left; (left = unfinished_.load());) unfinished_.wait(left);
}

// Runs the thread's own tasks and then steals the others'. Returns how many tasks it ran.
int ThreadPool::drain(int thread) {
  int done = 0;
  const auto take_all = [&](Share& share, bool own) {
    for (Indices left = share.unclaimed.load(); left.first < left.end;) {
      const Indices rest = own ? Indices{left.first + 1, left.end} : Indices{left.first, left.end - 1};
      if (!share.unclaimed.compare_exchange_weak(left, rest)) continue;
      share.call(share.task, own ? left.first : rest.end, thread);
      ++done;
      left = share.unclaimed.load();
    }
  };
  take_all(shares_[thread], true);
  // A worker that came too late for its own indices may already be looking at the next job.
  if (thread && !done) return 0;
  const int sharers = shares_[thread].sharers;
  for (int step = 1; step < sharers; ++step) take_all(shares_[(thread + step) % sharers], false);
  return done;
}

void ThreadPool::work(int thread) {
  Share& own = shares_[thread];
  const auto wanted = [&] {
    const Indices left = own.unclaimed.load();
    return left.first < left.end || stopping_;
  };
  while (!stopping_) {
    // Yielding gives the core to whatever else wants it: another shard, the coordinator, or the caller.
    if (spin_until(wanted, std::this_thread::yield)) {
      const int done = drain(thread);
      if (done && unfinished_.fetch_sub(done) == done) unfinished_.notify_one();
      continue;
    }
    own.asleep = 1;
    if (!wanted()) own.asleep.wait(1);
    own.asleep = 0;
  }
}
