// Memory that is mapped rather than allocated, so that freeing it gives it back to the system at once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

// Owns a range from mmap. Failures are thrown as std::bad_alloc or std::system_error.
class Mapping {
 public:
  // Maps zeros or, given a descriptor, the start of that file.
  explicit Mapping(size_t bytes, int descriptor = -1);
  // Takes over the first pages of `whole`, or throws std::length_error if it has too few.
  Mapping(Mapping& whole, size_t bytes);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }
  void lock();
  // Asks for huge pages. Without this call the mapping has none, whatever the system's default is.
  void prefer_huge_pages();
  // Spreads the pages that are not yet written over all the NUMA nodes that this process may use.
  void interleave();
  // Frees the whole pages in this range, which take no memory until they are written again.
  void discard(size_t start, size_t end);
  // Under AddressSanitizer, makes it a fault to touch anything past the first `bytes` bytes.
  void confine(size_t bytes);

 private:
  uint8_t* data_;
  size_t size_;
};

// Scratch memory that grows and is reused, so that a step takes no page faults.
class Scratch {
 public:
  template <class Value>
  Value* reserve(size_t count) {
    return reinterpret_cast<Value*>(reserve_bytes(count * sizeof(Value)));
  }

 private:
  uint8_t* reserve_bytes(size_t bytes);

  std::optional<Mapping> mapping_;
};
