#include "runtime/all_gather.h"

#include <poll.h>
#include <sched.h>
#include <sys/socket.h>

#include <cerrno>
#include <chrono>
#include <cstring>
#include <stdexcept>
#include <system_error>

namespace {

using Clock = std::chrono::steady_clock;
// Similar ranks arrive within this time of each other in a decode step, and a sleeping thread is slow to
// wake.
constexpr auto kSpin = std::chrono::microseconds(400);

[[noreturn]] void broken() { throw std::system_error(ECONNRESET, std::generic_category()); }

// The progress of sending to, or receiving from, one other rank.
struct Transfer {
  size_t index;
  int socket;
  bool sending;
  Runs runs;
  size_t done = 0;
  bool stalled = false;  // the mover's last attempt moved nothing

  bool finished() const { return done == runs.bytes * runs.count; }

  pollfd awaited() const { return {socket, short(sending ? POLLOUT : POLLIN), 0}; }

  // Moves what it can without blocking, and returns whether any byte moved.
  bool advance(const Exchange::Mover& mover) {
    const size_t within = done % runs.bytes, left = runs.bytes - within;
    char* at = runs.first + done / runs.bytes * runs.stride + within;
    if (mover) {
      // Polling is much cheaper than calling the mover, but it cannot see bytes that are already decrypted,
      // so it is trusted only after an attempt that moved nothing.
      if (pollfd one = awaited(); stalled && poll(&one, 1, 0) <= 0) return false;
      const size_t moved = mover(index, sending, at, left);
      if (moved > left) broken();
      done += moved;
      stalled = !moved;
      return moved;
    }
    const ssize_t moved =
        sending ? send(socket, at, left, MSG_DONTWAIT | MSG_NOSIGNAL) : recv(socket, at, left, MSG_DONTWAIT);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (moved <= 0) broken();
    done += moved;
    return true;
  }
};

void sleep_until_ready(const std::vector<Transfer>& transfers) {
  std::vector<pollfd> awaited;
  for (const Transfer& one : transfers) {
    if (!one.finished()) awaited.push_back(one.awaited());
  }
  poll(awaited.data(), awaited.size(), -1);
}

}  // namespace

Exchange::Exchange(int rank, int ranks) : rank(rank), ranks(ranks) {
  if (rank < 0 || rank >= ranks || ranks < 2) throw std::invalid_argument("the rank is out of range");
}

void Exchange::connect(std::vector<int> sockets, Mover mover) {
  if (sockets.size() != size_t(ranks - 1)) throw std::invalid_argument("each other rank needs a socket");
  sockets_ = std::move(sockets);
  mover_ = std::move(mover);
}

void Exchange::gather(const Runs& own, const Runs& all, size_t spacing) const {
  if (sockets_.empty()) broken();
  std::vector<Transfer> transfers;
  for (size_t i = 0; i < sockets_.size(); ++i) transfers.push_back({i, sockets_[i], true, own});
  for (int i = 0; i < ranks - 1; ++i) {
    Runs theirs = all;
    theirs.first += (i + (i >= rank)) * spacing;
    transfers.push_back({size_t(i), sockets_[i], false, theirs});
  }
  // The transfers run together, or two ranks that each send more than their sockets can buffer would wait for
  // each other for ever.
  for (auto moved_at = Clock::now();;) {
    bool finished = true, moved = false;
    for (Transfer& one : transfers) {
      if (!one.finished()) moved |= one.advance(mover_);
      finished &= one.finished();
    }
    if (finished) break;
    if (moved) {
      moved_at = Clock::now();
    } else if (Clock::now() - moved_at < kSpin) {
      sched_yield();
    } else {
      sleep_until_ready(transfers);
    }
  }
  for (size_t run = 0; run < own.count; ++run)
    std::memcpy(all.first + rank * spacing + run * all.stride, own.first + run * own.stride, own.bytes);
}
