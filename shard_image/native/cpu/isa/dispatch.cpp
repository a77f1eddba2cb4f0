#include "isa/dispatch.h"

#include <stdexcept>

#ifdef __linux__
#include <sys/auxv.h>
#endif

// Each instruction set lays a matrix out in its own way, but in the same number of bytes.
std::vector<std::pair<std::string, const Kernels*>> usable_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> usable;
#ifdef LAYERLINE_X86
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    usable.emplace_back("avx512", &avx512::kKernels);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    usable.emplace_back("avx2", &avx2::kKernels);
#elif defined(LAYERLINE_ARM) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.emplace_back("neon", &neon::kKernels);
#elif defined(LAYERLINE_ARM) && defined(__APPLE__)
  usable.emplace_back("neon", &neon::kKernels);  // every such Mac has the dot product
#endif
  usable.emplace_back("portable", &portable::kKernels);
  return usable;
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (const auto& [name, kernels] : usable_kernels()) {
    if (name == instruction_set) return *kernels;
  }
  throw std::invalid_argument("this processor lacks that instruction set");
}
