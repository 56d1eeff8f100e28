#include "core/cpu.h"

#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace cpu_ops {

Features host_features() {
  Features features;
#if defined(__x86_64__)
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  if (__get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0) features.cpuid_1_ecx = ecx;
  if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0) features.cpuid_7_ebx = ebx;
  if ((features.cpuid_1_ecx & bit_OSXSAVE) != 0) {
    asm volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    features.xcr0 = eax;
  }
#endif
  return features;
}

Caches reported_caches() {
#if defined(_SC_LEVEL2_CACHE_SIZE)
  return {sysconf(_SC_LEVEL1_DCACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE)};
#else
  return {};
#endif
}

Caches plausible(Caches reported) {
  constexpr Index kKiB = 1024;
  const auto within = [](Index size, Index low, Index high, Index fallback) {
    return size >= low * kKiB && size <= high * kKiB ? size : fallback * kKiB;
  };
  return {within(reported.l1, 16, 256, 32), within(reported.l2, 128, 4096, 512)};
}

bool supports(const Features& has, const Features& needs) {
  const auto all = [&](std::uint64_t Features::* word) { return (has.*word & needs.*word) == needs.*word; };
  return all(&Features::cpuid_1_ecx) && all(&Features::cpuid_7_ebx) && all(&Features::xcr0);
}

}  // namespace cpu_ops
