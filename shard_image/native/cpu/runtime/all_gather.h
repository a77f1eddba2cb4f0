// The all-gather between the ranks of a tensor-parallel group, over sockets that Python has connected.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

// `count` runs of `bytes` bytes, each of which starts `stride` after the one before.
struct Runs {
  char* first;
  size_t bytes, stride, count;
};

// One rank's end of the all-gather.
class Exchange {
 public:
  // Sends or receives on the socket at `index` without blocking, and returns how many bytes it moved.
  using Mover = std::function<size_t(size_t index, bool sending, char* at, size_t bytes)>;

  Exchange(int rank, int ranks);

  // Takes a descriptor for each other rank, in rank order. The caller still owns them, and may shut them down
  // at any time. With a `mover`, which provides TLS, all bytes go through that and the sockets are only
  // polled.
  void connect(std::vector<int> sockets, Mover mover = {});

  // Sends `own` to every rank, and puts rank r's bytes r * `spacing` bytes into `all`, this rank's included.
  // Throws std::system_error once a socket is closed.
  void gather(const Runs& own, const Runs& all, size_t spacing) const;

  const int rank, ranks;

 private:
  std::vector<int> sockets_;
  Mover mover_;
};
