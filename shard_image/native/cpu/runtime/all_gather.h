// How the ranks of a team give each other their rows: straight over sockets that Python has connected.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

// So many runs of bytes, each `stride` after the one before.
struct Runs {
  char* first;
  size_t bytes, stride, count;
};

class Exchange {
 public:
  // Sends or receives on the socket at `index` without waiting, and returns how many bytes that took.
  using Mover = std::function<size_t(size_t index, bool sending, char* at, size_t bytes)>;

  Exchange(int rank, int ranks);

  // A descriptor for each other rank, in order. They stay the caller's, who may shut them down at any time.
  // With a `mover`, which is how TLS comes in, all bytes go through it and the sockets are only waited on.
  void connect(std::vector<int> sockets, Mover mover = {});

  // Sends `own` to all, and puts what rank r has, this one included, r * `spacing` bytes after `all`.
  // Throws a std::system_error once a socket is closed.
  void gather(const Runs& own, const Runs& all, size_t spacing) const;

  const int rank, ranks;

 private:
  std::vector<int> sockets_;
  Mover mover_;
};
