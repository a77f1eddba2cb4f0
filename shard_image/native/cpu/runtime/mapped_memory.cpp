#include "runtime/mapped_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <stdexcept>
#include <system_error>

#ifdef __linux__
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#endif

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
// The sanitizer puts no guards of its own around mapped memory.
constexpr size_t kGuardBytes = 1 << 16;
#else
constexpr size_t kGuardBytes = 0;
#endif

Mapping::Mapping(size_t bytes, int descriptor) : size_(bytes) {
  const int flags = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  void* memory = mmap(nullptr, bytes + kGuardBytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (memory == MAP_FAILED && errno == ENOMEM) throw std::bad_alloc();
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  data_ = static_cast<uint8_t*>(memory);
#ifdef MADV_NOHUGEPAGE
  // Where huge pages are the default, one written byte would take 2 MiB, and what `discard` frees beside it
  // would be filled in again. The planner counts only what is written.
  if (descriptor < 0) madvise(data_, bytes + kGuardBytes, MADV_NOHUGEPAGE);
#endif
  confine(bytes);
}

Mapping::Mapping(Mapping& whole, size_t bytes) : data_(whole.data_), size_(bytes) {
  static const size_t page = sysconf(_SC_PAGESIZE);
  const size_t taken = (bytes + kGuardBytes + page - 1) / page * page;
  if (!bytes || bytes > whole.size_ || taken > whole.size_) throw std::length_error("there is no such room");
  whole.data_ += taken;
  whole.size_ -= taken;
  confine(bytes);
}

Mapping::~Mapping() {
  confine(size_ + kGuardBytes);
  munmap(data_, size_ + kGuardBytes);
}

void Mapping::lock() {
  if (mlock(data_, size_)) throw std::system_error(errno, std::generic_category());
}

void Mapping::prefer_huge_pages() {
#ifdef MADV_HUGEPAGE
  madvise(data_, size_, MADV_HUGEPAGE);
#endif
}

void Mapping::interleave() {
#ifdef __linux__
  constexpr unsigned long kMaxNodes = 1024;
  unsigned long allowed[kMaxNodes / (8 * sizeof(long))] = {};
  // Both calls take one more than the number of bits in the mask.
  if (syscall(SYS_get_mempolicy, nullptr, allowed, kMaxNodes + 1, nullptr, MPOL_F_MEMS_ALLOWED) ||
      syscall(SYS_mbind, data_, size_, MPOL_INTERLEAVE, allowed, kMaxNodes + 1, 0)) {
    throw std::system_error(errno, std::generic_category());
  }
#else
  throw std::system_error(ENOSYS, std::generic_category());
#endif
}

void Mapping::discard(size_t start, size_t end) {
  static const size_t page = sysconf(_SC_PAGESIZE);
  start = (std::min(start, size_) + page - 1) / page * page;
  end = std::min(end, size_) / page * page;
  if (start < end) madvise(data_ + start, end - start, MADV_DONTNEED);
}

void Mapping::confine([[maybe_unused]] size_t bytes) {
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(data_, bytes);
  ASAN_POISON_MEMORY_REGION(data_ + bytes, size_ + kGuardBytes - bytes);
#endif
}

uint8_t* Scratch::reserve_bytes(size_t bytes) {
  // Map twice what is needed, to leave room for growth. Pages that are never touched take no memory.
  if (!mapping_ || bytes > mapping_->size()) mapping_.emplace(2 * bytes);
  mapping_->confine(bytes);
  return mapping_->data();
}
